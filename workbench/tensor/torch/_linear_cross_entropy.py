"""A language model's last product and its loss, for a strip of rows at a time.

The gradients of a sum are worked out with the loss, while each strip's logits are at hand, and the backward pass only
scales them. A loss for each row has gradients that depend on what follows, so its backward pass makes the logits again.
"""

from collections.abc import Sequence
from typing import Any

from workbench import _checks, tensor
from workbench.tensor._dtypes import Array
from workbench.tensor.ops.cross_entropy import Reduction, check_targets, losses_in_place
from workbench.tensor.ops.gemm import backward_to_weights
from workbench.tensor.torch._arrays import Tensor, autocast, check_tensors, run, torch
from workbench.tensor.torch._library import operator, refuse_second_derivative

# Each strip reads and writes the weight's whole gradient, which its products take long enough to hide at these heights.
_GPU_ROWS, _CPU_ROWS = 4096, 512
_LEAST_LOGITS = 1 << 22  # of a strip, so that a small vocabulary does not make many small launches
_FLOAT16_SCALE = 256.0  # lifts small probabilities out of the subnormal numbers


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    soft_cap: float | None = None,
    z_loss: float = 0.0,
    *,
    check: bool = True,
) -> Tensor:
    """`cross_entropy(hidden @ weight.T, targets)` in float32, without ever holding all the logits.

    Args:
        hidden: [..., D].
        weight: [V, D].
        targets: [...], each from 0 to V - 1 or `ignore_index`.
        ignore_index, reduction, check: As for `cross_entropy`.
        soft_cap: With a cap c, each logit becomes c * tanh(logit / c).
        z_loss: Adds this times logsumexp(logits)^2 to the loss of each position that counts.
    """
    check_tensors(hidden=hidden, weight=weight, targets=targets)
    if weight.ndim != 2 or not len(weight) or hidden.shape != (*targets.shape, weight.shape[1]):
        shapes = ", ".join([str(tuple(each.shape)) for each in (hidden, weight, targets)])
        raise ValueError(f"linear_cross_entropy takes hidden [..., D], weight [V, D] and targets [...], got {shapes}")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", got {reduction!r}')
    hidden, weight = autocast([hidden.reshape(targets.numel(), weight.shape[1]), weight])
    arguments = hidden, weight, targets.reshape(-1), (ignore_index, soft_cap, z_loss, check)
    if reduction == "none" or not torch.is_grad_enabled():
        losses = _Losses.apply(*arguments)
        if reduction == "none":
            return losses.reshape(targets.shape)
        total = losses.sum()
    else:
        total = _Sum.apply(*arguments, hidden.requires_grad, weight.requires_grad)
    if reduction == "sum":
        return total
    # As in PyTorch, the mean of no targets is NaN and its gradients are 0.
    count = (targets != ignore_index).sum()
    return torch.where(count > 0, total / count.clamp(min=1), torch.nan)


class _Sum(torch.autograd.Function):  # type: ignore[name-defined, misc]
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, settings: Any, of_hidden: bool, of_weight: bool
    ) -> Tensor:
        losses, *gradients = _strips(hidden, weight, targets, None, *settings, of_hidden, of_weight)
        ctx.save_for_backward(*gradients)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, d_sum: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        return *_scaled(ctx, ctx.saved_tensors, d_sum), None, None, None, None


class _Losses(torch.autograd.Function):  # type: ignore[name-defined, misc]
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, settings: Any) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.settings = settings[:-1]
        return _strips(hidden, weight, targets, None, *settings, False, False)[0]

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        # The strips' gradients have the inputs' type, in which a large or small factor might not fit.
        largest = torch.nn.functional.pad(d_losses.abs(), (0, 1), value=torch.finfo(torch.float32).tiny).max()
        _, *gradients = _strips(*ctx.saved_tensors, d_losses / largest, *ctx.settings, False, *ctx.needs_input_grad[:2])
        return *_scaled(ctx, gradients, largest), None, None


def _scale_of(dtype: Any) -> float:
    return _FLOAT16_SCALE if dtype == torch.float16 else 1.0


def _scaled(ctx: Any, gradients: Sequence[Tensor], factor: Tensor) -> list[Tensor | None]:
    """The gradients of hidden and the weight, multiplied in float32 and rounded to the inputs' type."""
    dtype = gradients[0].dtype
    factor = factor.reshape(1) / _scale_of(dtype)
    return [
        torch.mul(each, factor, out=each.new_empty(each.shape, dtype=dtype)) if is_wanted else None
        for each, is_wanted in zip(gradients, ctx.needs_input_grad, strict=False)
    ]


def _allocate(hidden: Tensor, weight: Tensor, targets: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    *_, of_hidden, of_weight = settings
    return (
        hidden.new_empty(targets.shape, dtype=torch.float32),
        hidden.new_empty(hidden.shape if of_hidden else 0),
        weight.new_empty(weight.shape if of_weight else 0, dtype=torch.float32),
    )


@operator(
    "linear_cross_entropy(Tensor hidden, Tensor weight, Tensor targets, Tensor? d_losses, int ignore_index, "
    "float? soft_cap, float z_loss, bool check, bool of_hidden, bool of_weight) -> (Tensor, Tensor, Tensor)",
    _allocate,
)
def _strips(
    results: tuple[Tensor, ...], hidden: Tensor, weight: Tensor, targets: Tensor, d_losses: Tensor, *settings: Any
) -> None:
    """Each row's loss, and the gradients asked for, times `_scale_of` the type."""
    (losses, d_hidden, d_weight), (ignore_index, soft_cap, z_loss, check, of_hidden, of_weight) = results, settings
    if soft_cap is not None and not _checks.real("soft_cap", soft_cap, 0):
        raise ValueError("soft_cap must be over 0, or None")
    formula = (
        _checks.integer("ignore_index", ignore_index, -(2**63), 2**63 - 1),
        soft_cap,
        _checks.real("z_loss", z_loss),
    )
    run(check_targets, targets, len(weight), ignore_index, check)
    scale = _scale_of(hidden.dtype) if of_hidden or of_weight else None
    height = max(_GPU_ROWS if hidden.is_cuda else _CPU_ROWS, _LEAST_LOGITS // len(weight))
    scratch = hidden.new_empty(min(height, len(hidden)), len(weight))
    for first in range(0, max(len(hidden), 1), height):
        rows = slice(first, first + height)
        logits = torch.mm(hidden[rows], weight.T, out=scratch[: len(hidden) - first])
        factors = None if d_losses is None else d_losses[rows]
        run(losses_in_place, logits, targets[rows], losses[rows], factors, scale, *formula)
        if of_hidden:
            torch.mm(logits, weight, out=d_hidden[rows])
        if of_weight and logits.dtype == torch.float32:
            d_weight.addmm_(logits.T, hidden[rows], beta=int(first > 0))
        elif of_weight:
            run(_add_product, logits, hidden[rows], d_weight, first > 0)


def _add_product(d_logits: Array, hidden: Array, d_weight: Array, accumulate: bool) -> None:
    """PyTorch cannot add a product of 16-bit matrices to float32 sums on every device."""
    with tensor.Operation("linear_cross_entropy", d_logits) as op:
        d_logits, hidden = op.input("logits", d_logits), op.input("hidden", hidden)
        backward_to_weights(op, d_logits, hidden, d_weight, None, accumulate, tf32=False)
