"""The activations SiLU and SwiGLU, and any activation as the gate of a packed projection."""

import math
from typing import Any

from workbench._checks import describe
from workbench.tensor._calls import profiled
from workbench.tensor._dtypes import Array, Stream
from workbench.tensor._elementwise.mapping import Columns
from workbench.tensor.formulas import Elementwise, elementwise
from workbench.tensor.operation import Operation, as_rows


def _sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x))


def _silu_derivative(x: float) -> float:
    """The derived one guards against 0 * inf with 8 more instructions, which a product's epilogue would not hide."""
    s = _sigmoid(x)
    return s * (1 + x * (1 - s))


@elementwise(derivative=_silu_derivative)
def silu(x: float) -> float:
    """x / (1 + exp(-x)), for an array of any shape. `out` may be x."""
    return x * _sigmoid(x)


@elementwise
def swiglu(x: float, u: float) -> float:
    """silu(x) * u, rounded once, for arrays of one shape and type. `out` may be x or u."""
    return silu(x) * u


def silu_backward(dy: Array, x: Array, *, out: Array = None, stream: Stream = None) -> Array:
    """The gradient of `silu`'s x, given the gradient `dy` of its result. `out` may be dy or x."""
    return silu.backward(dy, x, out=out, stream=stream)


def swiglu_backward(dy: Array, x: Array, u: Any, *, out: Array = None, stream: Stream = None) -> tuple[Array, Array]:
    """The gradients (dx, du) of `swiglu`, given that of its result. `out` is such a pair, and each may be an input."""
    dx, du = swiglu.backward(dy, x, u, out=out, stream=stream)
    return dx, du


@profiled
def packed_swiglu(gate_up: Array, *, activation: Elementwise = silu, out: Array = None, stream: Stream = None) -> Array:
    """activation(gate) * up, where `gate_up` [..., 2 D] holds both halves as one matrix product leaves them.

    `activation` is any `tensor.elementwise` of one array. The result is [..., D].

    >>> relu = tensor.elementwise(lambda x: max(x, 0))
    >>> tensor.to_numpy(tensor.packed_swiglu(tensor.array([2.0, -1.0, 3.0, 3.0]), activation=relu))
    array([6., 0.], dtype=float32)
    """
    with Operation("packed_swiglu", gate_up, stream) as op:
        gate_up, shape = _checked(op, gate_up, activation)
        y = op.output("out", out, shape, gate_up.dtype)
        if y.size:
            activation._current().gated.run_on_columns(op, _halves(gate_up), [Columns(as_rows(y), 0)], shape[-1])
        return op.result(y)


@profiled
def packed_swiglu_backward(
    dy: Array, gate_up: Array, *, activation: Elementwise = silu, out: Array = None, stream: Stream = None
) -> Array:
    """The gradient of `packed_swiglu`'s `gate_up` [..., 2 D], given `dy` [..., D]. `out` may be gate_up."""
    with Operation("packed_swiglu_backward", gate_up, stream) as op:
        gate_up, shape = _checked(op, gate_up, activation)
        mapping = activation._current().gated_backward
        dy = op.input("dy", dy, (gate_up.dtype,), shape)
        gradient = op.output("out", out, gate_up.shape, gate_up.dtype, may_be=[gate_up])
        if dy.size:
            mapping.run_on_columns(op, [Columns(as_rows(dy), 0), *_halves(gate_up)], _halves(gradient), shape[-1])
        return op.result(gradient)


def _checked(op: Operation, gate_up: Array, activation: Any) -> tuple[Array, tuple[int, ...]]:
    if not isinstance(activation, Elementwise) or activation.arrays != 1:
        raise TypeError(f"{op.name}: activation must be a tensor.elementwise of one array, got {describe(activation)}")
    gate_up = op.input("gate_up", gate_up, min_rank=1)
    if gate_up.shape[-1] % 2:
        raise ValueError(f"{op.name}: gate_up must have an even last axis, got shape {gate_up.shape}")
    return gate_up, (*gate_up.shape[:-1], gate_up.shape[-1] // 2)


def _halves(packed: Array) -> list[Columns]:
    rows = as_rows(packed)
    return [Columns(rows, 0), Columns(rows, rows.shape[1] // 2)]
