"""RMSNorm over the last axis."""

from typing import Any

import numpy as np

from workbench import _checks
from workbench.tensor import _flat
from workbench.tensor._dtypes import F32
from workbench.tensor.operation import Operation, as_rows
from workbench.tensor.ops import _rmsnorm_backward
from workbench.tensor.rows import RowKernel
from workbench.tensor.storage import fill_zeros
from workbench_kernels.tensor import rmsnorm as kernels

# Two packs per thread at width 4,096 are 2% faster than four (H100, bfloat16).
_forward = RowKernel(kernels.rmsnorm, packs_per_thread=3)


def rmsnorm(x: Any, weight: Any, eps: float = 1e-5, *, out: Any = None, stream: Any = None) -> Any:
    """x / sqrt(mean(x^2) + eps) * weight, for x [..., D] and a weight [D] of x's type or float32. `out` may be x."""
    with Operation("rmsnorm", x, stream) as op:
        x, weight, eps = _checked(op, x, weight, eps)
        y = op.output("out", out, x.shape, x.dtype, may_be=[x])
        if x.size and op.on_gpu:
            _forward.launch(op, as_rows(x), None, weight, None, as_rows(y), eps)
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
            _forward.launch(op, *arguments)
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
            extra = None if residual is None else as_rows(residual)
            _rmsnorm_backward.queue(op, as_rows(dy), as_rows(x), extra, weight, as_rows(dx), dweight, eps)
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
