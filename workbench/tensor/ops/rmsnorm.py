"""RMSNorm over the last axis."""

import math
from typing import Any

import numpy as np

from workbench import _checks
from workbench.launch import kernel
from workbench.tensor import _flat
from workbench.tensor._operation import F32, Operation, as_rows
from workbench.tensor._rows import BLOCK_OVERHEAD_BYTES, Layout, RowKernel, Shape
from workbench.tensor.storage import fill_zeros
from workbench_kernels.collectives import WARP
from workbench_kernels.tensor import rmsnorm as kernels

_RESIDENT_THREADS = 1024  # a multiprocessor's, at the 64 registers that the backward kernel may use
# Two packs a thread at width 4,096 are 2% faster than four going forward, and 6% going backward (H100, bfloat16).
_forward = RowKernel(kernels.rmsnorm, Shape(packs_a_thread=3))
_backward = RowKernel(kernels.rmsnorm_backward, Shape(packs_a_thread=3, least_threads=256))
_add_parts = kernel(kernels.add_parts, max_threads=WARP * WARP)


def rmsnorm(x: Any, weight: Any, eps: float = 1e-5, *, out: Any = None, stream: Any = None) -> Any:
    """x / sqrt(mean(x^2) + eps) * weight, for x [..., D] and a weight [D] of x's type or float32. `out` may be x."""
    with Operation("rmsnorm", x, stream) as op:
        x, weight, eps = _checked(op, x, weight, eps)
        y = op.output("out", out, x.shape, x.dtype, may_be=[x])
        if x.size and op.on_gpu:
            _forward.over_rows(op, as_rows(x), None, weight, None, as_rows(y), eps, stashes=(True, False))
        elif x.size:
            op.in_pieces(kernels.rmsnorm_on_cpu, [as_rows(x), as_rows(y)], weight, eps)
        return op.result(y)


def add_rmsnorm(
    x: Any, branch: Any, weight: Any, eps: float = 1e-5, *, out: Any = None, stream: Any = None
) -> tuple[Any, Any]:
    """(x + branch, the `rmsnorm` of that sum) in one pass. `out` is such a pair, and each may be x or branch."""
    with Operation("add_rmsnorm", x, stream) as op:
        x, weight, eps = _checked(op, x, weight, eps)
        branch = op.input("branch", branch, (x.dtype,), x.shape)
        total, y = op.outputs(out, "sum", "normed")
        total = op.output("sum", total, x.shape, x.dtype, may_be=[x, branch])
        y = op.output("normed", y, x.shape, x.dtype, may_be=[x, branch])
        if x.size and op.on_gpu:
            arguments = as_rows(x), as_rows(branch), weight, as_rows(total), as_rows(y), eps
            _forward.over_rows(op, *arguments, stashes=(True, True))
        elif x.size:
            op.in_pieces(np.add, _flat.flattened(x, branch, total))
            op.in_pieces(kernels.rmsnorm_on_cpu, [as_rows(total), as_rows(y)], weight, eps)
        return op.result(total), op.result(y)


def rmsnorm_backward(
    dy: Any, x: Any, weight: Any, eps: float = 1e-5, *, residual: Any = None, out: Any = None, stream: Any = None
) -> tuple[Any, Any]:
    """The gradients (dx, dweight); dweight is float32. `out` is such a pair, whose dx may be dy, x or `residual`.

    `residual` is a gradient that reaches x by another path, and is added to dx.
    """
    with Operation("rmsnorm_backward", x, stream) as op:
        x, weight, eps = _checked(op, x, weight, eps)
        dy = op.input("dy", dy, (x.dtype,), x.shape)
        residual = None if residual is None else op.input("residual", residual, (x.dtype,), x.shape)
        dx, dweight = op.outputs(out, "dx", "dweight")
        dx = op.output("dx", dx, x.shape, x.dtype, may_be=[dy, x, residual])
        dweight = op.output("dweight", dweight, weight.shape, F32)
        if not x.size:
            fill_zeros(dweight)
        elif op.on_gpu:
            rows = [None if each is None else as_rows(each) for each in (dy, x, residual, dx)]
            _queue_backward(op, *rows, weight, dweight, eps)  # type: ignore[call-arg, arg-type]
        else:
            extra = np.empty((len(as_rows(x)), 0), F32) if residual is None else as_rows(residual)
            op.in_pieces(
                kernels.rmsnorm_backward_on_cpu,
                [as_rows(dy), as_rows(x), extra, as_rows(dx)],
                weight,
                eps,
                finish=lambda parts: np.copyto(dweight, sum(parts)),
            )
        return op.result(dx), op.result(dweight)


def _checked(op: Operation, x: Any, weight: Any, eps: float) -> tuple[Any, Any, Any]:
    x = op.input("x", x, min_rank=1)
    return x, op.input("weight", weight, (x.dtype, F32), x.shape[-1:]), np.float32(_checks.real("eps", eps, 0))


def _queue_backward(
    op: Operation, dy: Any, x: Any, residual: Any, dx: Any, weight: Any, dweight: Any, eps: Any
) -> None:
    stashes = True, True, residual is not None
    stash_bytes = x.itemsize * sum(stashes) + F32.itemsize
    chosen = _backward.layout(op, x, stash_bytes)
    clusters = _clusters(op, chosen, x, stash_bytes)
    parts = op.empty((clusters, x.shape[1]), F32)
    overflow = None if chosen.team.held else op.empty((clusters * chosen.cluster, int(chosen.team.pitch)), F32)
    _backward.launch(chosen, clusters, dy, x, residual, weight, dx, parts, overflow, eps, stashes=(*stashes, True))
    _add_parts.launch_async(parts, dweight, grid=-(-dweight.size // WARP), block=(WARP, WARP))


def _clusters(op: Operation, chosen: Layout, x: Any, stash_bytes: int) -> int:
    """About as many as run at once, each with the same number of groups to work through."""
    device, groups = op.device, chosen.groups(len(x))
    by_memory = device.max_shared_bytes // (chosen.stash * stash_bytes + BLOCK_OVERHEAD_BYTES)
    blocks = device.processors * max(1, min(by_memory, _RESIDENT_THREADS // math.prod(chosen.block)))
    if chosen.cluster > 2:
        # Large clusters cannot fill every multiprocessor, and one left waiting takes half as long again (H100).
        blocks = blocks * 6 // 7
    # With a multiple of `step` clusters, a team's rows are a whole number of packs apart.
    vector = _flat.vector_length(x)
    step = vector // math.gcd(vector, x.shape[1] * chosen.block[1])
    rounds = -(-groups // max(step, blocks // (chosen.cluster * step) * step))
    return min(groups, -(-groups // (rounds * step)) * step)
