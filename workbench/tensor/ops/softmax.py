"""Softmax and log-softmax over the last axis."""

from workbench.tensor._calls import repeatable
from workbench.tensor._dtypes import Array, Stream
from workbench.tensor.operation import Operation, as_rows
from workbench.tensor.rows import RowKernel
from workbench_kernels.tensor import softmax as kernels

_forward = RowKernel(kernels.softmax, boundscheck=False)
_backward = RowKernel(kernels.softmax_backward, boundscheck=False)


@repeatable
def softmax(x: Array, *, out: Array = None, stream: Stream = None) -> Array:
    """exp(x) / sum(exp(x)) over the last axis of x [..., D]. An entry of -inf gives exactly 0. `out` may be x.

    >>> tensor.to_numpy(tensor.softmax(tensor.array([1.0, 1.0, -np.inf])))
    array([0.5, 0.5, 0. ], dtype=float32)
    """
    return _normalised("softmax", x, False, out, stream)


@repeatable
def log_softmax(x: Array, *, out: Array = None, stream: Stream = None) -> Array:
    """x - log(sum(exp(x))) over the last axis of x [..., D]. `out` may be x."""
    return _normalised("log_softmax", x, True, out, stream)


@repeatable
def softmax_backward(dy: Array, y: Array, *, out: Array = None, stream: Stream = None) -> Array:
    """The gradient of `softmax`'s input, from its output `y` and that one's gradient `dy`, both [..., D].

    `out` may be dy or y.
    """
    return _gradient("softmax_backward", dy, y, False, out, stream)


@repeatable
def log_softmax_backward(dy: Array, y: Array, *, out: Array = None, stream: Stream = None) -> Array:
    """The gradient of `log_softmax`'s input, from its output `y` and that one's gradient `dy`, both [..., D].

    `out` may be dy or y.
    """
    return _gradient("log_softmax_backward", dy, y, True, out, stream)


def _normalised(name: str, x: Array, log: bool, out: Array, stream: Stream) -> Array:
    with Operation(name, x, stream) as op:
        x = op.input("x", x, min_rank=1)
        y = op.output("out", out, x.shape, x.dtype, may_be=[x])
        if x.size and op.on_gpu:
            _forward.launch(op, as_rows(x), as_rows(y), log)
        elif x.size:
            op.in_pieces(kernels.softmax_on_cpu, [as_rows(x), as_rows(y)], log)
        return op.result(y)


def _gradient(name: str, dy: Array, y: Array, log: bool, out: Array, stream: Stream) -> Array:
    with Operation(name, y, stream) as op:
        y = op.input("y", y, min_rank=1)
        dy = op.input("dy", dy, (y.dtype,), y.shape)
        dx = op.output("out", out, y.shape, y.dtype, may_be=[dy, y])
        if y.size and op.on_gpu:
            _backward.launch(op, as_rows(dy), as_rows(y), as_rows(dx), log)
        elif y.size:
            op.in_pieces(kernels.softmax_backward_on_cpu, [as_rows(dy), as_rows(y), as_rows(dx)], log)
        return op.result(dx)
