"""The activations SiLU and SwiGLU."""

from typing import Any

from workbench.launch import kernel
from workbench.tensor import _flat
from workbench.tensor._operation import Operation, as_rows
from workbench.tensor.ops.elementwise import queue_elementwise, queue_packs, rows_of_packs
from workbench_kernels.tensor import swiglu as kernels

_forward = kernel(kernels.swiglu, max_threads=_flat.THREADS)
_backward = kernel(kernels.swiglu_backward, max_threads=_flat.THREADS)


def silu(x: Any, *, out: Any = None, stream: Any = None) -> Any:
    """x / (1 + exp(-x)). `out` may be x."""
    with Operation("silu", x, stream) as op:
        x = op.input("x", x)
        y = op.output("out", out, x.shape, x.dtype, may_be=[x])
        if op.on_gpu:
            queue_elementwise(_forward, [x], [y])
        else:
            op.in_pieces(kernels.swiglu_on_cpu, _flat.flattened(x, None, y))
        return op.result(y)


def silu_backward(dy: Any, x: Any, *, out: Any = None, stream: Any = None) -> Any:
    """The gradient of `silu`'s x. `out` may be dy or x."""
    with Operation("silu_backward", x, stream) as op:
        x = op.input("x", x)
        dy = op.input("dy", dy, (x.dtype,), x.shape)
        dx = op.output("out", out, x.shape, x.dtype, may_be=[dy, x])
        if op.on_gpu:
            queue_elementwise(_backward, [dy, x], [dx])
        else:
            op.in_pieces(kernels.swiglu_backward_on_cpu, _flat.flattened(dy, x, None, dx, None))
        return op.result(dx)


def swiglu(x: Any, u: Any, *, out: Any = None, stream: Any = None) -> Any:
    """silu(x) * u, rounded once. `out` may be x or u."""
    with Operation("swiglu", x, stream) as op:
        x = op.input("x", x, usable=rows_of_packs)
        u = op.input("u", u, (x.dtype,), x.shape, usable=rows_of_packs)
        y = op.output("out", out, x.shape, x.dtype, may_be=[x, u])
        if op.on_gpu:
            queue_elementwise(_forward, [x, u], [y])
        else:
            op.in_pieces(kernels.swiglu_on_cpu, _flat.flattened(x, u, y))
        return op.result(y)


def swiglu_backward(dy: Any, x: Any, u: Any, *, out: Any = None, stream: Any = None) -> tuple[Any, Any]:
    """The gradients (dx, du). `out` is such a pair, and each may be one of the inputs."""
    with Operation("swiglu_backward", x, stream) as op:
        x = op.input("x", x, usable=rows_of_packs)
        u = op.input("u", u, (x.dtype,), x.shape, usable=rows_of_packs)
        dy = op.input("dy", dy, (x.dtype,), x.shape)
        dx, du = op.outputs(out, "dx", "du")
        dx = op.output("dx", dx, x.shape, x.dtype, may_be=[dy, x, u])
        du = op.output("du", du, x.shape, x.dtype, may_be=[dy, x, u])
        if op.on_gpu:
            queue_elementwise(_backward, [dy, x, u], [dx, du])
        else:
            op.in_pieces(kernels.swiglu_backward_on_cpu, _flat.flattened(dy, x, u, dx, du))
        return op.result(dx), op.result(du)


def packed_swiglu(gate_up: Any, *, out: Any = None, stream: Any = None) -> Any:
    """`swiglu` of the two halves of [..., 2 D], as one matrix product leaves them."""
    with Operation("packed_swiglu", gate_up, stream) as op:
        gate_up, shape = _checked_packed(op, gate_up)
        y = op.output("out", out, shape, gate_up.dtype)
        if y.size and op.on_gpu:
            queue_packs(_forward, _halves(gate_up), [as_rows(y)], _flat.vector_of_rows(y))
        elif y.size:
            op.in_pieces(kernels.packed_swiglu_on_cpu, [as_rows(gate_up), as_rows(y)])
        return op.result(y)


def packed_swiglu_backward(dy: Any, gate_up: Any, *, out: Any = None, stream: Any = None) -> Any:
    """The gradient of `packed_swiglu`'s input, which `out` may be."""
    with Operation("packed_swiglu_backward", gate_up, stream) as op:
        gate_up, shape = _checked_packed(op, gate_up)
        dy = op.input("dy", dy, (gate_up.dtype,), shape)
        gradient = op.output("out", out, gate_up.shape, gate_up.dtype, may_be=[gate_up])
        if dy.size and op.on_gpu:
            queue_packs(_backward, [as_rows(dy), *_halves(gate_up)], _halves(gradient), _flat.vector_of_rows(dy))
        elif dy.size:
            op.in_pieces(kernels.packed_swiglu_backward_on_cpu, [as_rows(dy), as_rows(gate_up), as_rows(gradient)])
        return op.result(gradient)


def _checked_packed(op: Operation, gate_up: Any) -> tuple[Any, tuple[int, ...]]:
    gate_up = op.input("gate_up", gate_up, min_rank=1)
    if gate_up.shape[-1] % 2:
        raise ValueError(f"{op.name}: gate_up must have an even last axis, got shape {gate_up.shape}")
    return gate_up, (*gate_up.shape[:-1], gate_up.shape[-1] // 2)


def _halves(packed: Any) -> list[Any]:
    rows, width = as_rows(packed), packed.shape[-1] // 2
    return [rows[:, :width], rows[:, width:]]
