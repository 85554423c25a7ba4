"""A gated MLP's matrix products on Hopper, with the gate applied to the sums while they are still in registers.

    gate_up = a @ b.T;  hidden = f(gate) * up                       # forward: a [M, K], b [2 D, K], gate_up [M, 2 D]
    d = dc @ b;  d_gate_up = [d * up * f'(gate), d * f(gate)]       # backward: dc [M, K], b [K, D]

Arrays are float16 or bfloat16, D is a multiple of 32, and products are rounded to that type before the gate, as
separate kernels would round them. One block stays on each multiprocessor and goes through tiles of 128 x 256 sums. Its
first thread feeds a ring with slices of both operands, and two warpgroups own 64 rows each.
"""

from collections.abc import Callable
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import hopper, ptx, rings
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.hopper import BOX_ROW_BYTES, WARPGROUP
from workbench_kernels.params import Address, Aligned, Array, Count, In, Index, Out, Pack, Registers, Shared, TensorMap
from workbench_kernels.rings import SLOT_BARRIER_BYTES, Ring
from workbench_kernels.tensor.attention import quads

T = TypeVar("T")
Slices: TypeAlias = Annotated[Shared[np.uint8], Aligned(1024)]
Formula: TypeAlias = Callable[..., Any]  # from a tuple of elements, and one of numbers, to a tuple of results

ROWS, COLUMNS, DEPTH = 128, 256, 64
GATES = COLUMNS // 2  # a forward tile has this many gates, and then their ups
THREADS, PART_COLUMNS = 3 * WARPGROUP, 32
_SLOTS, _LEFT_BYTES, _SLOT_BYTES = 4, ROWS * BOX_ROW_BYTES, (ROWS + COLUMNS) * BOX_ROW_BYTES
SHARED_BYTES = _SLOTS * (_SLOT_BYTES + SLOT_BARRIER_BYTES)
_PARTS = COLUMNS // PART_COLUMNS
_HELD_WORDS = 8 * _PARTS
_STRIP = 16  # tiles go down this many before they go across, so that blocks find each other's operands in the L2 cache


def tile_count(rows: Count, width: Count, tile_width: Count) -> Count:
    return ceil_div(rows, ROWS) * ceil_div(width, tile_width)


def _corner(tile: Index, rows: Count, width: Count, tile_width: Count) -> tuple[Index, Index]:
    strip_tiles = np.uint32(_STRIP * ceil_div(width, tile_width))
    strip, in_strip = np.uint32(tile) // strip_tiles, np.uint32(tile) % strip_tiles
    tiles_below: Count = ceil_div(rows, ROWS) - _STRIP * np.int64(strip)
    height = np.uint32(min(_STRIP, tiles_below))
    return np.int32((strip * _STRIP + in_strip % height) * ROWS), np.int32(in_strip // height * tile_width)


def _make_ring(shared: Array[np.uint8]) -> Ring:
    slots, none = np.int64(ptx.shared_address(shared, 0)), np.int64(0)
    ring = Ring(slots, np.int64(_SLOT_BYTES), none, none, slots + _SLOTS * _SLOT_BYTES, np.int64(_SLOTS))
    if cuda.threadIdx.x == 0:
        rings.init(ring, 1, 2 * WARPGROUP // 32)
    cuda.syncthreads()
    return ring


def _produce(ring: Ring, left: Address, right: Address, rows: Count, width: Count, depth: Count, forward: bool) -> None:
    hopper.release_registers(24)
    if cuda.threadIdx.x != 0:
        return
    n, tile_width = np.int32(0), GATES if forward else COLUMNS
    for tile in range(cuda.blockIdx.x, tile_count(rows, width, tile_width), cuda.gridDim.x):
        row, column = _corner(tile, rows, width, tile_width)
        for k in range(0, depth, DEPTH):
            rings.await_room(ring, n)
            slot, full = rings.tile_of(ring, n), rings.full_barrier(ring, n)
            hopper.mbarrier_expect_bytes(full, _SLOT_BYTES)
            hopper.load_box(slot, left, (row, k), full)
            if forward:
                hopper.load_box(slot + _LEFT_BYTES, right, (column, k), full)
                hopper.load_box(slot + _LEFT_BYTES + GATES * BOX_ROW_BYTES, right, (width + column, k), full)
            else:
                for box in ptx.unrolled(COLUMNS // 64):
                    hopper.load_box(
                        slot + _LEFT_BYTES + box * DEPTH * BOX_ROW_BYTES, right, (k, column + 64 * box), full
                    )
            n = np.int32(n + 1)


def _multiply(ring: Ring, n: Index, sums: Registers, depth: Count, like: Array[Any], forward: bool) -> Index:
    """One tile's sums, from the ring's items that start at n. Returns the next item's number."""
    own_rows = (hopper.warp_uniform(cuda.threadIdx.x >> 7) - 1) * 64 * BOX_ROW_BYTES
    for step in ptx.rolled(ceil_div(depth, DEPTH)):
        slot = rings.await_tile(ring, n)
        hopper.wgmma_fence()
        for i in ptx.unrolled(DEPTH // 16):
            left, add = hopper.descriptor(slot + own_rows + 32 * i), (step > 0) | (i > 0)
            if forward:
                hopper.wgmma(sums, left, hopper.descriptor(slot + _LEFT_BYTES + 32 * i), like, add)
            else:
                right = hopper.descriptor(slot + _LEFT_BYTES + 16 * i * BOX_ROW_BYTES, DEPTH * BOX_ROW_BYTES)
                hopper.wgmma_transposed(sums, left, right, like, add)
        hopper.wgmma_commit()
        hopper.wgmma_wait(1)
        if step > 0:
            rings.release(ring, n - 1)
        n = np.int32(n + 1)
    hopper.wgmma_wait(0)
    hopper.pin(sums)
    rings.release(ring, n - 1)
    return n


def _thread_place(tile: Index, rows: Count, width: Count, tile_width: Count) -> tuple[tuple[Index, Index], Index]:
    """This thread's two rows, and the first of its eight columns in the tile's first part."""
    row, column = _corner(tile, rows, width, tile_width)
    return quads.thread_rows(row + 16 * (cuda.threadIdx.x >> 5) - 64), np.int32(column + 4 * quads.first_column())


def _pack_of(sums: Registers, part: Index, half: Index, like: Array[Any]) -> Pack:
    return quads.gather_pack(sums, part, half, np.float32(1), like)


def forward_kernel(formula: Formula) -> Callable[..., None]:
    def gemm_swiglu(
        a: In[TensorMap], b: In[TensorMap], gate_up: Out[T], hidden: Out[T], depth: int, shared: Slices
    ) -> None:
        ring, (rows, width) = _make_ring(shared), hidden.shape
        if hopper.warp_uniform(cuda.threadIdx.x >> 7) == 0:
            _produce(ring, a, b, rows, width, depth, True)
            return
        hopper.claim_registers(240)
        sums, results, n = hopper.accumulator(COLUMNS), cuda.local.array(8, np.float32), np.int32(0)
        for tile in range(cuda.blockIdx.x, tile_count(rows, width, GATES), cuda.gridDim.x):
            own_rows, first_column = _thread_place(tile, rows, width, GATES)
            n = _multiply(ring, n, sums, depth, hidden, True)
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


def backward_kernel(formula: Formula) -> Callable[..., None]:
    def swiglu_gemm_backward(
        dc: In[TensorMap], b: In[TensorMap], gate_up: In[T], d_gate_up: Out[T], depth: int, shared: Slices
    ) -> None:
        """`d_gate_up` may be `gate_up`, since a thread reads each pack before it writes it."""
        ring, rows, width = _make_ring(shared), gate_up.shape[0], gate_up.shape[1] >> 1
        if hopper.warp_uniform(cuda.threadIdx.x >> 7) == 0:
            _produce(ring, dc, b, rows, width, depth, False)
            return
        hopper.claim_registers(240)
        sums, held, n = hopper.accumulator(COLUMNS), cuda.local.array(_HELD_WORDS, np.uint32), np.int32(0)
        d_gates, d_ups = cuda.local.array(8, np.float32), cuda.local.array(8, np.float32)
        for tile in range(cuda.blockIdx.x, tile_count(rows, width, COLUMNS), cuda.gridDim.x):
            own_rows, first_column = _thread_place(tile, rows, width, COLUMNS)
            # The first row's gates and ups arrive during the product, and the second's while the first's are used.
            for part in ptx.unrolled(_PARTS):
                _hold(held, part, gate_up, own_rows[0], first_column + PART_COLUMNS * part)
            n = _multiply(ring, n, sums, depth, gate_up, False)
            for half in ptx.unrolled(2):
                for part in ptx.unrolled(_PARTS):
                    row, column = own_rows[half], first_column + PART_COLUMNS * part
                    d_hidden = ptx.unpack(gate_up, _pack_of(sums, part, half, gate_up))
                    both = ptx.unpack(gate_up, ptx.take(held, 8 * part, 8))
                    if half == 0:
                        _hold(held, part, gate_up, own_rows[1], column)
                    for i in ptx.unrolled(8):
                        d_gates[i], d_ups[i] = formula((d_hidden[i], both[i], both[8 + i]), ())
                    if row < rows and column < width:
                        ptx.store_floats(d_gate_up, 2 * row * width + column, ptx.take(d_gates, 0, 8))
                        ptx.store_floats(d_gate_up, (2 * row + 1) * width + column, ptx.take(d_ups, 0, 8))

    return swiglu_gemm_backward
