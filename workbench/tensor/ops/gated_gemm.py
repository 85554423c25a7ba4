"""A gated MLP's activation together with the matrix product beside it. Large calls on Hopper are one kernel."""

import math
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from workbench.launch import Kernel, kernel, tensor_map
from workbench.tensor._calls import repeatable
from workbench.tensor._dtypes import BF16, F16, Array, Stream
from workbench.tensor._elementwise.mapping import Mapping
from workbench.tensor.formulas import Elementwise
from workbench.tensor.operation import Operation, as_rows
from workbench.tensor.ops.gemm import backward_to_weights, gemm, gemm_backward
from workbench.tensor.ops.swiglu import packed_swiglu, packed_swiglu_backward, silu
from workbench_kernels.tensor import gated_gemm as kernels
from workbench_kernels.tensor.gated_gemm import GATES
from workbench_kernels.tensor.hopper_matmul import (
    A_BOX,
    B_BOX,
    COLUMNS,
    DEPTH,
    PART_COLUMNS,
    SHARED_BYTES,
    THREADS,
    tile_count,
)

# Smaller products would take long to repay the compiling. In deeper ones the gate is a small share of the time.
LEAST_ROWS, LEAST_PRODUCTS, MOST_DEPTH = 4096, 2**33, 4096
_compiled: WeakKeyDictionary[Mapping, Kernel] = WeakKeyDictionary()


@repeatable
def gemm_swiglu(
    a: Array,
    b: Array,
    *,
    bias: Array = None,
    activation: Elementwise = silu,
    widen: bool = False,
    out: tuple[Array, Array] | None = None,
    stream: Stream = None,
) -> tuple[Array, Array]:
    """The pair gate_up = gemm(a, b, bias=bias) and hidden = packed_swiglu(gate_up, activation=activation).

    Args:
        a: [..., K].
        b: [2 D, K], of a's type: the gate's weights and then the up projection's.
        bias: [2 D], or None.
        activation: Any `tensor.elementwise` of one array.
        widen: As for `gemm`.
        out: Arrays of a's type for gate_up [..., 2 D] and hidden [..., D].
        stream: The stream to queue the work on.
    """
    with Operation("gemm_swiglu", a, stream) as op:
        gate_up, hidden = op.outputs(out, "gate_up", "hidden")
        if (
            bias is None
            and _fuses(op, a, b, activation)
            and b.shape[1] == a.shape[-1]
            and len(b) % (2 * PART_COLUMNS) == 0
        ):
            chosen, width = _kernel(kernels.forward_kernel, activation._current().gated), len(b) // 2
            if _pays(op, chosen, a, width):
                a, b = op.input("a", a), op.input("b", b, (a.dtype,))
                gate_up = op.output("gate_up", gate_up, (*a.shape[:-1], 2 * width), a.dtype)
                hidden = op.output("hidden", hidden, (*a.shape[:-1], width), a.dtype)
                _launch(op, chosen, a, tensor_map(b, (GATES, DEPTH), swizzle=128), GATES, gate_up, hidden)
                return op.result(gate_up), op.result(hidden)
    gate_up = gemm(a, b, bias=bias, widen=widen, out=gate_up, stream=stream)
    return gate_up, packed_swiglu(gate_up, activation=activation, out=hidden, stream=stream)


@repeatable
def swiglu_gemm_backward(
    dc: Array,
    gate_up: Array,
    hidden: Array | None,
    b: Array,
    *,
    d_bias: Array = None,
    accumulate: bool = False,
    activation: Elementwise = silu,
    out: tuple[Array, Array] | None = None,
    workspace: Array = None,
    stream: Stream = None,
) -> tuple[Array, Array]:
    """The gradients (d_gate_up, db) of c = gemm(hidden, b), where hidden = packed_swiglu(gate_up).

    Args:
        dc: The gradient of c, [..., N].
        gate_up, hidden: [..., 2 D] and [..., D], as `gemm_swiglu` made them with this `activation`. If `hidden`
            is None it is computed again, so that it need not be kept.
        b: [N, D].
        d_bias, accumulate: As for `gemm_backward`.
        out: A pair of arrays, or None for one to allocate. The first may be `gate_up`.
        workspace: Scratch memory like `hidden`, which spares an allocation.
        stream: The stream to queue the work on.
    """
    with Operation("swiglu_gemm_backward", dc, stream) as op:
        d_gate_up, db = op.outputs(out, "d_gate_up", "db")
        if _fuses(op, dc, b, activation) and len(b) == dc.shape[-1] and b.shape[1] % PART_COLUMNS == 0:
            formula, width = activation._current(), b.shape[1]
            chosen = _kernel(kernels.backward_kernel, formula.gated_backward, formula.gated)
            if _pays(op, chosen, dc, width):
                dc, b = op.input("dc", dc), op.input("b", b, (dc.dtype,))
                shape, remade = (*dc.shape[:-1], width), None
                if hidden is None:
                    hidden = remade = op.output("workspace", workspace, shape, dc.dtype)
                else:
                    hidden = op.input("hidden", hidden, (dc.dtype,), shape)
                gate_up = op.input("gate_up", gate_up, (dc.dtype,), (*dc.shape[:-1], 2 * width))
                d_gate_up = op.output("d_gate_up", d_gate_up, gate_up.shape, dc.dtype, may_be=[gate_up])
                arguments = dc, tensor_map(b, B_BOX, swizzle=128), COLUMNS, gate_up, d_gate_up, remade
                if remade is not None:
                    _launch(op, chosen, *arguments)
                db = backward_to_weights(op, as_rows(dc), as_rows(hidden), db, d_bias, accumulate, tf32=False)
                if remade is None:  # last if it can be, so that the next operation finds its result in the cache
                    _launch(op, chosen, *arguments)
                return op.result(d_gate_up), op.result(db)
    if hidden is None:
        hidden = packed_swiglu(gate_up, activation=activation, stream=stream)
    d_hidden, db = gemm_backward(
        dc, hidden, b, d_bias=d_bias, accumulate=accumulate, out=(workspace, db), stream=stream
    )
    return packed_swiglu_backward(d_hidden, gate_up, activation=activation, out=d_gate_up, stream=stream), db


def _fuses(op: Operation, left: Any, right: Any, activation: Any) -> bool:
    """Whether the kernels take such arguments. Anything else, wrong ones too, is left to the separate operations."""
    return bool(
        op.device.capability == 90
        and isinstance(activation, Elementwise)
        and activation.arrays == 1
        and getattr(left, "dtype", None) in (F16, BF16)
        and left.ndim >= 2
        and getattr(right, "ndim", 0) == 2
        and left.shape[-1] % 8 == 0
    )


def _pays(op: Operation, chosen: Kernel, left: Array, width: int) -> bool:
    rows, depth = math.prod(left.shape[:-1]), left.shape[-1]
    is_large = rows >= LEAST_ROWS and rows * depth * width >= LEAST_PRODUCTS
    return bool(is_large and depth <= MOST_DEPTH and chosen.runs_on(op.device))


def _kernel(make: Callable[..., Callable[..., None]], mapping: Mapping, *others: Mapping) -> Kernel:
    if mapping not in _compiled:
        # As in `Mapping`, these come from the slow paths that sin, cos and ** keep for huge arguments.
        lints = {"double-precision": "allow", "local-memory": "allow", "register-spills": "allow"}
        function = make(*(each._formula(True) for each in (mapping, *others)))
        _compiled[mapping] = kernel(
            function, arch="sm_90a", max_threads=THREADS, min_blocks=1, lints=lints, boundscheck=False
        )
    return _compiled[mapping]


def _launch(op: Operation, chosen: Kernel, left: Array, right: Any, tile_width: int, *arrays: Array) -> None:
    """The first of `arrays` is gate_up."""
    left, rows = as_rows(left), [None if each is None else as_rows(each) for each in arrays]
    blocks = min(tile_count(len(left), arrays[0].shape[-1] // 2, tile_width), op.device.processors)
    arguments = tensor_map(left, A_BOX, swizzle=128), right, *rows, left.shape[1], SHARED_BYTES
    chosen.launch_async(*arguments, grid=blocks, block=THREADS, allow_aliasing=True)
