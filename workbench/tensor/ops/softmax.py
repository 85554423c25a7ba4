"""Softmax and log-softmax over the last axis."""

from typing import Any

from workbench.tensor._operation import Operation, as_rows
from workbench.tensor.rows import RowKernel
from workbench_kernels.tensor import softmax as kernels

_forward = RowKernel(kernels.softmax)
_backward = RowKernel(kernels.softmax_backward)


def softmax(x: Any, *, out: Any = None, stream: Any = None) -> Any:
    """exp(x) / sum(exp(x)) over the last axis. An entry of -inf gives exactly 0. `out` may be x."""
    return _normalised("softmax", x, False, out, stream)


def log_softmax(x: Any, *, out: Any = None, stream: Any = None) -> Any:
    """x - log(sum(exp(x))) over the last axis. `out` may be x."""
    return _normalised("log_softmax", x, True, out, stream)


def softmax_backward(dy: Any, y: Any, *, out: Any = None, stream: Any = None) -> Any:
    """The gradient of `softmax`'s input, from its output y. `out` may be dy or y."""
    return _gradient("softmax_backward", dy, y, False, out, stream)


def log_softmax_backward(dy: Any, y: Any, *, out: Any = None, stream: Any = None) -> Any:
    """The gradient of `log_softmax`'s input, from its output y. `out` may be dy or y."""
    return _gradient("log_softmax_backward", dy, y, True, out, stream)


def _normalised(name: str, x: Any, log: bool, out: Any, stream: Any) -> Any:
    with Operation(name, x, stream) as op:
        x = op.input("x", x, min_rank=1)
        y = op.output("out", out, x.shape, x.dtype, may_be=[x])
        if x.size and op.on_gpu:
            _forward.launch(op, as_rows(x), as_rows(y), log)
        elif x.size:
            op.in_pieces(kernels.softmax_on_cpu, [as_rows(x), as_rows(y)], log)
        return op.result(y)


def _gradient(name: str, dy: Any, y: Any, log: bool, out: Any, stream: Any) -> Any:
    with Operation(name, y, stream) as op:
        y = op.input("y", y, min_rank=1)
        dy = op.input("dy", dy, (y.dtype,), y.shape)
        dx = op.output("out", out, y.shape, y.dtype, may_be=[dy, y])
        if y.size and op.on_gpu:
            _backward.launch(op, as_rows(dy), as_rows(y), as_rows(dx), log)
        elif y.size:
            op.in_pieces(kernels.softmax_backward_on_cpu, [as_rows(dy), as_rows(y), as_rows(dx)], log)
        return op.result(dx)
