"""A matrix product with Hopper's TMA and wgmma, about as fast as cuBLAS's. `gated_gemm` builds on it.

    c = a @ b        # a [M, K], b [K, N] and c [M, N], all float16 or all bfloat16; K and N are multiples of 8

One block stays on each multiprocessor, and goes through tiles of 128 x 256 sums. Its first thread is the *producer*: it
has the TMA copy slices of both operands into a ring of four slots in shared memory. Two warpgroups, the *consumers*,
own 64 rows each, and multiply one slot's slices while the next ones are on their way. The TMA reads zeros beyond an
array's edges, so only the stores need a guard.
"""

from collections.abc import Callable
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import hopper, ptx, rings
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.hopper import BOX_ROW_BYTES, WARPGROUP
from workbench_kernels.params import (
    Address,
    Aligned,
    Array,
    Count,
    In,
    Index,
    Out,
    Registers,
    Shared,
    SharedAddress,
    TensorMap,
)
from workbench_kernels.rings import SLOT_BARRIER_BYTES, Ring
from workbench_kernels.tensor.attention import quads

T = TypeVar("T")
Slices: TypeAlias = Annotated[Shared[np.uint8], Aligned(1024)]

ROWS, COLUMNS, DEPTH = 128, 256, 64  # of a tile, and of the slices that one step multiplies
A_BOX, B_BOX = (ROWS, DEPTH), (DEPTH, 64)  # what one copy moves; a slice of b is four boxes side by side
A_BYTES, B_BOX_BYTES = ROWS * BOX_ROW_BYTES, DEPTH * BOX_ROW_BYTES
SLOTS, SLOT_BYTES = 4, (ROWS + COLUMNS) * BOX_ROW_BYTES  # on an H200, three slots take 5% longer at 4,096³
THREADS, SHARED_BYTES = 3 * WARPGROUP, SLOTS * (SLOT_BYTES + SLOT_BARRIER_BYTES)
PART_COLUMNS = 32  # four neighbouring lanes store this much of a row at once
_STRIP = 16  # tiles go down this many before they go across, so that blocks find each other's operands in the L2 cache


def matmul(a: In[TensorMap[T]], b: In[TensorMap[T]], c: Out[T], depth: int, shared: Slices) -> None:
    """`depth` is K, and the maps have `swizzle=128`. It needs `arch="sm_90a", max_threads=THREADS, min_blocks=1`."""
    ring, (rows, columns) = make_ring(shared), c.shape
    if hopper.warp_uniform(cuda.threadIdx.x >> 7) == 0:  # the first warpgroup
        hopper.release_registers(40)  # the consumers need them for their sums
        if cuda.threadIdx.x == 0:
            produce(ring, a, b, (rows, columns, depth), COLUMNS, load_b)
        return
    hopper.claim_registers(232)
    sums, n = hopper.accumulator(COLUMNS), np.int32(0)
    for tile in range(cuda.blockIdx.x, tile_count(rows, columns, COLUMNS), cuda.gridDim.x):
        n = consume(ring, n, sums, (0, ceil_div(depth, DEPTH)), c, False)
        hopper.wgmma_wait(0)
        hopper.pin(sums)
        rings.release(ring, n - 1)
        own_rows, first_column = thread_place(tile, rows, columns, COLUMNS)
        for half in ptx.unrolled(2):
            for part in ptx.unrolled(COLUMNS // PART_COLUMNS):
                # Lanes trade sums until each has 16 bytes of a row. Storing them as they lie takes 10% longer.
                words = quads.gather_pack(sums, part, half, np.float32(1), c)
                row, column = own_rows[half], first_column + PART_COLUMNS * part
                if row < rows and column < columns:
                    ptx.store_words(c, row * columns + column, words)


def produce(
    ring: Ring, a: Address, b: Address, sizes: tuple[Count, ...], tile_width: Count, load_b: Callable[..., None]
) -> None:
    """Start the copies for every step of this block's tiles, each as soon as its slot is free."""
    (rows, columns, depth), n = sizes, np.int32(0)
    for tile in range(cuda.blockIdx.x, tile_count(rows, columns, tile_width), cuda.gridDim.x):
        row, column = tile_corner(tile, rows, columns, tile_width)
        for step in ptx.rolled(ceil_div(depth, DEPTH)):
            rings.await_room(ring, n)
            slot, full = rings.tile_of(ring, n), rings.full_barrier(ring, n)
            hopper.mbarrier_expect_bytes(full, SLOT_BYTES)
            hopper.load_box(slot, a, (row, step * DEPTH), full)
            load_b(slot + A_BYTES, b, step * DEPTH, column, columns, full)
            n = np.int32(n + 1)


def load_b(target: SharedAddress, b: Address, k: Index, column: Index, columns: Count, full: SharedAddress) -> None:
    for box in ptx.unrolled(COLUMNS // 64):
        hopper.load_box(target + box * B_BOX_BYTES, b, (k, column + 64 * box), full)


def consume(
    ring: Ring, n: Index, sums: Registers, steps: tuple[Index, Index], like: Array[Any], is_b_transposed: bool
) -> Index:
    """Start a range of a tile's steps, from the ring's items that begin at n. Returns the next item's number."""
    own_rows = (hopper.warp_uniform(cuda.threadIdx.x >> 7) - 1) * 64 * BOX_ROW_BYTES
    for done in ptx.rolled(steps[1] - steps[0]):
        step, slot = np.int32(steps[0] + done), rings.await_tile(ring, n)
        hopper.wgmma_fence()
        for i in ptx.unrolled(DEPTH // 16):  # 16 columns of a, which are 32 bytes, and 16 rows of b
            of_a, add = hopper.descriptor(slot + own_rows + 32 * i), (step > 0) | (i > 0)
            if is_b_transposed:  # it is stored as [N, K], which is what wgmma expects
                hopper.wgmma(sums, of_a, hopper.descriptor(slot + A_BYTES + 32 * i), like, add)
            else:
                of_b = hopper.descriptor(slot + A_BYTES + 16 * i * BOX_ROW_BYTES, B_BOX_BYTES)
                hopper.wgmma_transposed(sums, of_a, of_b, like, add)
        hopper.wgmma_commit()
        hopper.wgmma_wait(1)  # this step's products go on, and the step before has finished with its slot
        if step > 0:
            rings.release(ring, n - 1)
        n = np.int32(n + 1)
    return n


def make_ring(shared: Array[np.uint8]) -> Ring:
    slots, none = np.int64(ptx.shared_address(shared, 0)), np.int64(0)
    ring = Ring(slots, np.int64(SLOT_BYTES), none, none, slots + SLOTS * SLOT_BYTES, np.int64(SLOTS))
    if cuda.threadIdx.x == 0:
        rings.init(ring, 1, 2 * WARPGROUP // 32)
    cuda.syncthreads()
    return ring


def tile_count(rows: Count, width: Count, tile_width: Count) -> Count:
    return ceil_div(rows, ROWS) * ceil_div(width, tile_width)


def tile_corner(tile: Index, rows: Count, width: Count, tile_width: Count) -> tuple[Index, Index]:
    strip_tiles = np.uint32(_STRIP * ceil_div(width, tile_width))
    strip, in_strip = np.uint32(tile) // strip_tiles, np.uint32(tile) % strip_tiles
    tiles_below: Count = ceil_div(rows, ROWS) - _STRIP * np.int64(strip)
    height = np.uint32(min(_STRIP, tiles_below))
    return np.int32((strip * _STRIP + in_strip % height) * ROWS), np.int32(in_strip // height * tile_width)


def thread_place(tile: Index, rows: Count, width: Count, tile_width: Count) -> tuple[tuple[Index, Index], Index]:
    """A consumer's two rows, and the first of its eight columns in the tile's first part."""
    row, column = tile_corner(tile, rows, width, tile_width)
    return quads.thread_rows(row + 16 * (cuda.threadIdx.x >> 5) - 64), np.int32(column + 4 * quads.first_column())
