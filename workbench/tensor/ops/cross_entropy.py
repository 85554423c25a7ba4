"""Cross-entropy of logits and integer targets."""

import math
from typing import Any, Literal

import numpy as np

from workbench import _checks
from workbench._runtime.recording import run_on_host
from workbench.launch import kernel
from workbench.tensor._calls import profiled
from workbench.tensor._dtypes import F32, IDS, Array, Stream
from workbench.tensor.formulas import elementwise
from workbench.tensor.operation import Operation, as_rows
from workbench.tensor.ops.argmax import checked_logits
from workbench.tensor.rows import MAX_WIDTH, RowKernel
from workbench_kernels.tensor import cross_entropy as kernels
from workbench_kernels.tensor.cross_entropy import THREADS, Extras
from workbench_kernels.tensor.softmax import softmax_on_cpu

Reduction = Literal["mean", "sum", "none"]

_NO_EXTRAS = Extras(np.float32(0), np.float32(0), used=False)
_cross_entropy = RowKernel(kernels.cross_entropy, boundscheck=False)
_count_targets = kernel(kernels.count_targets, max_threads=THREADS, boundscheck=False)
_add_losses = kernel(kernels.add_losses, max_threads=THREADS, boundscheck=False)


@profiled
def cross_entropy(
    logits: Array,
    targets: Array,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    log_probs: Array = None,
    *,
    out: Array = None,
    stream: Stream = None,
    check: bool = True,
) -> Array:
    """The loss -log softmax(logits)[target], in float32.

    Args:
        logits: [..., V].
        targets: [...], int32 or int64, each from 0 to V - 1 or `ignore_index`.
        ignore_index: Rows with this target have loss 0, and do not count towards the mean.
        reduction: "mean" or "sum" for a 0-d result, or "none" for a loss per row.
        log_probs: An array like the logits, or float32, to fill with their log-softmax.
        out: The array for the loss.
        stream: The stream to queue the work on.
        check: Whether to wait and raise if a target is out of range. Otherwise `tensor.check` does.

    >>> loss = tensor.cross_entropy(tensor.zeros((3, 2)), tensor.array([0, 1, -100]))
    >>> round(float(tensor.to_numpy(loss)), 3)
    0.693
    """
    with Operation("cross_entropy", logits, stream) as op:
        call = _Call(op, logits, targets, ignore_index, reduction)
        loss = op.output("out", out, call.loss_shape, F32)
        if log_probs is not None:
            dtype = op.dtype_of("log_probs", log_probs, (call.logits.dtype, F32))
            log_probs = op.output("log_probs", log_probs, call.logits.shape, dtype, may_be=[call.logits])
        call.run(check, loss, log_probs=log_probs)
        return op.result(loss)


@profiled
def cross_entropy_backward(
    d_loss: Array | float,
    logits: Array,
    targets: Array,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    *,
    out: Array = None,
    stream: Stream = None,
    check: bool = True,
) -> Array:
    """The gradient of the logits [..., V] of `cross_entropy`, whose other arguments this shares.

    `d_loss` is a number, or a float32 array shaped like the loss. `out` may be the logits.
    """
    with Operation("cross_entropy_backward", logits, stream) as op:
        call = _Call(op, logits, targets, ignore_index, reduction)
        if hasattr(d_loss, "shape") and not isinstance(d_loss, np.generic):
            scale, d_loss = 1.0, op.input("d_loss", d_loss, (F32,), call.loss_shape).reshape(-1)
        else:
            scale, d_loss = _checks.real("d_loss", d_loss), None
        gradient = op.output("out", out, call.logits.shape, call.logits.dtype, may_be=[call.logits])
        call.run(check, None, gradient=gradient, d_loss=d_loss, scale=scale)
        return op.result(gradient)


@profiled
def fused_cross_entropy(
    logits: Array,
    targets: Array,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    *,
    grad_scale: float = 1.0,
    out: Array = None,
    stream: Stream = None,
    check: bool = True,
) -> Array:
    """`cross_entropy`, which also replaces the logits [..., V] by `grad_scale` times their gradient.

    It reads the logits once and needs no second array of their size. The other arguments are `cross_entropy`'s.

    >>> logits = tensor.zeros((1, 2))
    >>> loss = tensor.fused_cross_entropy(logits, tensor.array([0]))
    >>> tensor.to_numpy(logits)
    array([[-0.5,  0.5]], dtype=float32)
    """
    grad_scale = _checks.real("grad_scale", grad_scale)
    with Operation("fused_cross_entropy", logits, stream) as op:
        call = _Call(op, logits, targets, ignore_index, reduction)
        gradient = op.output("logits", logits, call.logits.shape, call.logits.dtype, may_be=[call.logits])
        loss = op.output("out", out, call.loss_shape, F32)
        call.run(check, loss, gradient=gradient, scale=grad_scale)
        return op.result(loss)


def losses_in_place(
    logits: Array,
    targets: Array,
    losses: Array,
    d_losses: Array | None,
    scale: float | None,
    ignore_index: int,
    soft_cap: float | None,
    z_loss: float,
) -> None:
    """The `losses` of a strip of logits [rows, V], whose targets have been through `check_targets`.

    The logits are overwritten. Given a `scale`, they become their gradient, times that and any `d_losses`.
    """
    if soft_cap is not None:
        _capped(logits, soft_cap, out=logits)
    extras = Extras(np.float32(z_loss), np.float32(1 / soft_cap if soft_cap else 0), used=bool(z_loss or soft_cap))
    with Operation("linear_cross_entropy", logits) as op:
        call = _Call(op, logits, targets, ignore_index, "none")
        d_losses = None if d_losses is None else op.input("d_losses", d_losses, (F32,), call.loss_shape)
        losses = op.output("losses", losses, call.loss_shape, F32)
        if scale is None:
            call.queue(losses, extras=extras)
        else:
            gradient = op.output("logits", logits, call.logits.shape, call.logits.dtype, may_be=[call.logits])
            call.queue(losses, gradient=gradient, d_loss=d_losses, scale=scale, extras=extras)


def check_targets(targets: Array, vocabulary: int, ignore_index: int, check: bool) -> None:
    with Operation("linear_cross_entropy", targets) as op:
        _count(op, op.input("targets", targets, IDS), vocabulary, ignore_index, check)


@elementwise
def _capped(x: float, cap: float = 1.0) -> float:
    return cap * math.tanh(x / cap)


class _Call:
    """The checked arguments that all the forms share."""

    def __init__(self, op: Operation, logits: Array, targets: Array, ignore_index: int, reduction: Reduction) -> None:
        if not isinstance(reduction, str) or reduction not in ("mean", "sum", "none"):
            raise ValueError(f'{op.name}: reduction must be "mean", "sum" or "none", got {reduction!r}')
        self._op, self._reduction = op, reduction
        self._ignored = _checks.integer("ignore_index", ignore_index, -(2**63), 2**63 - 1)
        self.logits = checked_logits(op, logits, MAX_WIDTH)
        self._targets = op.input("targets", targets, IDS, self.logits.shape[:-1]).reshape(-1)
        self.loss_shape = self.logits.shape[:-1] if reduction == "none" else ()

    def run(self, check: bool, loss: Array, **others: Any) -> None:
        """`others` are for `queue`."""
        op = self._op
        count = _count(op, self._targets, self.logits.shape[-1], self._ignored, check)
        count = count if self._reduction == "mean" else None
        is_reduced = loss is not None and self._reduction != "none"
        losses = op.empty(self._targets.shape, F32) if loss is None or is_reduced else loss.reshape(-1)
        self.queue(losses, count, **others)
        if is_reduced and op.on_gpu:
            _add_losses.launch_async(losses, count, loss.reshape(1), grid=1, block=THREADS)
        elif is_reduced:
            op.on_cpu(kernels.add_losses_on_cpu, losses, count, loss.reshape(1))

    def queue(
        self,
        losses: Array,
        count: Array = None,
        *,
        gradient: Array = None,
        log_probs: Array = None,
        d_loss: Array = None,
        scale: float = 1.0,
        extras: Extras = _NO_EXTRAS,
    ) -> None:
        op, logits, targets = self._op, as_rows(self.logits), self._targets
        gradient, log_probs = (None if each is None else as_rows(each) for each in (gradient, log_probs))
        if targets.size and op.on_gpu:
            operands = targets, d_loss, count, losses, gradient, log_probs
            _cross_entropy.launch(op, logits, *operands, self._ignored, scale, extras)
        elif targets.size:
            weights = op.empty(targets.shape, F32)
            factors = np.float32(scale), 1 if d_loss is None else d_loss
            run_on_host(lambda: np.divide(np.multiply(*factors), 1 if count is None else count, weights))
            gradient = np.empty((targets.size, 0), F32) if gradient is None else gradient
            split = [logits, targets, weights, losses, gradient]
            op.in_pieces(kernels.cross_entropy_on_cpu, split, self._ignored, extras.z_loss, extras.inverse_cap)
            if log_probs is not None:
                op.in_pieces(softmax_on_cpu, [logits, log_probs], True)


def _count(op: Operation, targets: Array, vocabulary: int, ignored: int, check: bool) -> Array:
    message = f"targets must be from 0 to {vocabulary - 1}, or ignore_index ({ignored}), and one is not"
    count, flag = op.empty((1,), F32), op.error_flag(message, check)
    if op.on_gpu:
        _count_targets.launch_async(targets, vocabulary, ignored, count, flag, grid=1, block=THREADS)
    else:
        op.on_cpu(kernels.count_targets_on_cpu, targets, vocabulary, ignored, count, flag)
    op.raise_if_flagged()
    return count
