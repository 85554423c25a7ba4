"""A gated MLP's matrix products on Hopper, with the gate applied to the sums while they are still in registers.

    gate_up = a @ b.T;  hidden = f(gate) * up                       # forward: a [M, K], b [2 D, K], gate_up [M, 2 D]
    d = dc @ b;  d_gate_up = [d * up * f'(gate), d * f(gate)]       # backward: dc [M, K], b [K, D]

Arrays are float16 or bfloat16, D is a multiple of 32, and products are rounded to that type before the gate, as
separate kernels would round them. The work is shared out as `hopper_matmul` describes.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import hopper, ptx
from workbench_kernels.hopper import BOX_ROW_BYTES
from workbench_kernels.params import Address, Array, Count, In, Index, Out, Pack, Registers, SharedAddress, TensorMap
from workbench_kernels.tensor.attention import quads
from workbench_kernels.tensor.hopper_matmul import (
    COLUMNS,
    PART_COLUMNS,
    Slices,
    consume,
    load_b,
    make_ring,
    produce,
    thread_place,
    tile_count,
)

T = TypeVar("T")
Formula: TypeAlias = Callable[..., Any]  # from a tuple of elements, and one of numbers, to a tuple of results

GATES = COLUMNS // 2  # a forward tile has this many gates, and then their ups
_PARTS = COLUMNS // PART_COLUMNS
_HELD_WORDS = 8 * _PARTS


def _load_gates_and_ups(
    target: SharedAddress, b: Address, k: Index, column: Index, width: Count, full: SharedAddress
) -> None:
    hopper.load_box(target, b, (column, k), full)
    hopper.load_box(target + GATES * BOX_ROW_BYTES, b, (width + column, k), full)


def _pack_of(sums: Registers, part: Index, half: Index, like: Array[Any]) -> Pack:
    return quads.gather_pack(sums, part, half, np.float32(1), like)


def forward_kernel(formula: Formula) -> Callable[..., None]:
    def gemm_swiglu(
        a: In[TensorMap], b: In[TensorMap], gate_up: Out[T], hidden: Out[T], depth: int, shared: Slices
    ) -> None:
        ring, (rows, width) = make_ring(shared), hidden.shape
        if hopper.warp_uniform(cuda.threadIdx.x >> 7) == 0:
            hopper.release_registers(24)
            if cuda.threadIdx.x == 0:
                produce(ring, a, b, (rows, width, depth), GATES, _load_gates_and_ups)
            return
        hopper.claim_registers(240)
        sums, results, n = hopper.accumulator(COLUMNS), cuda.local.array(8, np.float32), np.int32(0)
        for tile in range(cuda.blockIdx.x, tile_count(rows, width, GATES), cuda.gridDim.x):
            own_rows, first_column = thread_place(tile, rows, width, GATES)
            n = consume(ring, n, sums, depth, hidden, True)
            for half in ptx.unrolled(2):
                for part in ptx.unrolled(_PARTS // 2):
                    row, column = own_rows[half], first_column + PART_COLUMNS * part
                    gate_words = _pack_of(sums, part, half, hidden)
                    up_words = _pack_of(sums, _PARTS // 2 + part, half, hidden)
                    gates, ups = ptx.unpack(hidden, gate_words), ptx.unpack(hidden, up_words)
                    for i in ptx.unrolled(8):
                        results[i] = formula((gates[i], ups[i]), ())[0]
                    if row < rows and column < width:
                        ptx.store_words(gate_up, 2 * row * width + column, gate_words)
                        ptx.store_words(gate_up, (2 * row + 1) * width + column, up_words)
                        ptx.store_floats(hidden, row * width + column, ptx.take(results, 0, 8))

    return gemm_swiglu


def _hold(held: Registers, part: Index, gate_up: Array[Any], row: Index, column: Index) -> None:
    """Load a pack of gates and one of ups. Past the array's edges, any will do."""
    rows, width = gate_up.shape[0], gate_up.shape[1] >> 1
    start = 2 * min(row, rows - 1) * width + min(column, width - 8)
    gates, ups = ptx.load_words(gate_up, start, 4), ptx.load_words(gate_up, start + width, 4)
    for i in ptx.unrolled(4):
        held[8 * part + i], held[8 * part + 4 + i] = gates[i], ups[i]


def backward_kernel(formula: Formula, forward_formula: Formula) -> Callable[..., None]:
    def swiglu_gemm_backward(
        dc: In[TensorMap],
        b: In[TensorMap],
        gate_up: In[T],
        d_gate_up: Out[T],
        hidden: Out[T] | None,
        depth: int,
        shared: Slices,
    ) -> None:
        """`d_gate_up` may be `gate_up`, since a thread reads each pack before it writes it.

        It can also make `hidden` again, for a caller that has not kept it.
        """
        ring, rows, width = make_ring(shared), gate_up.shape[0], gate_up.shape[1] >> 1
        if hopper.warp_uniform(cuda.threadIdx.x >> 7) == 0:
            hopper.release_registers(24)
            if cuda.threadIdx.x == 0:
                produce(ring, dc, b, (rows, width, depth), COLUMNS, load_b)
            return
        hopper.claim_registers(240)
        sums, held, n = hopper.accumulator(COLUMNS), cuda.local.array(_HELD_WORDS, np.uint32), np.int32(0)
        d_gates, d_ups = cuda.local.array(8, np.float32), cuda.local.array(8, np.float32)
        results = cuda.local.array(8, np.float32)
        for tile in range(cuda.blockIdx.x, tile_count(rows, width, COLUMNS), cuda.gridDim.x):
            own_rows, first_column = thread_place(tile, rows, width, COLUMNS)
            # The first row's gates and ups arrive during the product, and the second's while the first's are used.
            for part in ptx.unrolled(_PARTS):
                _hold(held, part, gate_up, own_rows[0], first_column + PART_COLUMNS * part)
            n = consume(ring, n, sums, depth, gate_up, False)
            for half in ptx.unrolled(2):
                for part in ptx.unrolled(_PARTS):
                    row, column = own_rows[half], first_column + PART_COLUMNS * part
                    d_hidden = ptx.unpack(gate_up, _pack_of(sums, part, half, gate_up))
                    both = ptx.unpack(gate_up, ptx.take(held, 8 * part, 8))
                    if half == 0:
                        _hold(held, part, gate_up, own_rows[1], column)
                    for i in ptx.unrolled(8):
                        d_gates[i], d_ups[i] = formula((d_hidden[i], both[i], both[8 + i]), ())
                        if hidden is not None:
                            results[i] = forward_formula((both[i], both[8 + i]), ())[0]
                    if row < rows and column < width:
                        ptx.store_floats(d_gate_up, 2 * row * width + column, ptx.take(d_gates, 0, 8))
                        ptx.store_floats(d_gate_up, (2 * row + 1) * width + column, ptx.take(d_ups, 0, 8))
                        if hidden is not None:
                            ptx.store_floats(hidden, row * width + column, ptx.take(results, 0, 8))

    return swiglu_gemm_backward
