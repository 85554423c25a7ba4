"""RMSNorm over the last axis."""

import numpy as np

from workbench import _checks
from workbench.tensor import _flat
from workbench.tensor._calls import repeatable
from workbench.tensor._copying import fill_zeros
from workbench.tensor._dtypes import F32, Array, Stream
from workbench.tensor.operation import Operation, as_rows
from workbench.tensor.ops import _rmsnorm_backward
from workbench.tensor.rows import RowKernel
from workbench_kernels.tensor import rmsnorm as kernels

# Two packs per thread at width 4,096 are 2% faster than four (H100, bfloat16).
_forward = RowKernel(kernels.rmsnorm, packs_per_thread=3, boundscheck=False)


@repeatable
def rmsnorm(x: Array, weight: Array, eps: float = 1e-5, *, out: Array = None, stream: Stream = None) -> Array:
    """x / sqrt(mean(x^2) + eps) * weight, for x [..., D] and a weight [D] of x's type or float32. `out` may be x.

    >>> tensor.to_numpy(tensor.rmsnorm(tensor.array([3.0, -3.0]), tensor.array([1.0, 2.0]))).round(3)
    array([ 1., -2.], dtype=float32)
    """
    with Operation("rmsnorm", x, stream) as op:
        x, weight, eps = _checked(op, x, weight, eps)
        y = op.output("out", out, x.shape, x.dtype, may_be=[x])
        if x.size and op.on_gpu:
            _forward.launch(op, as_rows(x), None, weight, None, as_rows(y), eps)
        elif x.size:
            op.in_pieces(kernels.rmsnorm_on_cpu, [as_rows(x), as_rows(y)], weight, np.float32(eps))
        return op.result(y)


@repeatable
def add_rmsnorm(
    x: Array, branch: Array, weight: Array, eps: float = 1e-5, *, out: Array = None, stream: Stream = None
) -> tuple[Array, Array]:
    """(x + branch, the `rmsnorm` of that sum) in one pass, for x and branch [..., D] and a weight [D].

    `out` is such a pair, and each may be x or branch.

    >>> x = tensor.array([1.0, -1.0])
    >>> total, normed = tensor.add_rmsnorm(x, x, tensor.array([1.0, 1.0]))
    >>> tensor.to_numpy(total), tensor.to_numpy(normed).round(3)
    (array([ 2., -2.], dtype=float32), array([ 1., -1.], dtype=float32))
    """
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
            op.in_pieces(_add_on_cpu, _flat.flattened(x, branch, total))
            op.in_pieces(kernels.rmsnorm_on_cpu, [as_rows(total), as_rows(y)], weight, np.float32(eps))
        return op.result(total), op.result(y)


@repeatable
def rmsnorm_backward(
    dy: Array,
    x: Array,
    weight: Array,
    eps: float = 1e-5,
    *,
    residual: Array = None,
    out: Array = None,
    stream: Stream = None,
) -> tuple[Array, Array]:
    """The gradients (dx, dweight) of `rmsnorm`.

    Args:
        dy: The gradient of the result, [..., D].
        x, weight, eps: As in the forward call.
        residual: A gradient [..., D] that reaches x by another path, and is added to dx.
        out: A pair of arrays, or None for one to allocate. dx may be dy, x or `residual`. dweight is float32, unless an
            array of the weight's type is given for it.
        stream: The stream to queue the work on.

    >>> x, weight = tensor.array([[3.0, -3.0]]), tensor.array([1.0, 1.0])
    >>> dx, dweight = tensor.rmsnorm_backward(tensor.array([[1.0, 1.0]]), x, weight)
    >>> tensor.to_numpy(dweight).round(3)
    array([ 1., -1.], dtype=float32)
    """
    with Operation("rmsnorm_backward", x, stream) as op:
        x, weight, eps = _checked(op, x, weight, eps)
        dy = op.input("dy", dy, (x.dtype,), x.shape)
        residual = None if residual is None else op.input("residual", residual, (x.dtype,), x.shape)
        dx, dweight = op.outputs(out, "dx", "dweight")
        dx = op.output("dx", dx, x.shape, x.dtype, may_be=[dy, x, residual])
        dtype = F32 if dweight is None else op.dtype_of("dweight", dweight, (F32, weight.dtype))
        dweight = op.output("dweight", dweight, weight.shape, dtype)
        if not x.size:
            fill_zeros(dweight)
        elif op.on_gpu:
            extra = None if residual is None else as_rows(residual)
            _rmsnorm_backward.queue(op, as_rows(dy), as_rows(x), extra, weight, as_rows(dx), dweight, eps)
        else:
            _backward_on_cpu(op, dy, x, residual, weight, dx, dweight, eps)
        return op.result(dx), op.result(dweight)


def _checked(op: Operation, x: Array, weight: Array, eps: float) -> tuple[Array, Array, float]:
    x = op.input("x", x, min_rank=1)
    return x, op.input("weight", weight, (x.dtype, F32), x.shape[-1:]), _checks.real("eps", eps, 0)


def _backward_on_cpu(
    op: Operation, dy: Array, x: Array, residual: Array, weight: Array, dx: Array, dweight: Array, eps: float
) -> None:
    extra = np.empty((len(as_rows(x)), 0), F32) if residual is None else as_rows(residual)
    op.in_pieces(
        kernels.rmsnorm_backward_on_cpu,
        [as_rows(dy), as_rows(x), extra, as_rows(dx)],
        weight,
        np.float32(eps),
        finish=lambda parts: np.copyto(dweight, sum(parts), casting="unsafe"),
    )


def _add_on_cpu(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    np.add(a, b, out)
