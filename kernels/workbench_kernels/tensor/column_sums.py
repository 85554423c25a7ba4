"""What a row kernel needs to sum something over all the rows, such as the gradient of a [D] weight.

All the blocks run at once, and a thread owns the same columns in many rows. It keeps its part of each sum in registers,
as a [packs, vector] array, and fetches the next row while it works on this one, so each buffer has room for two rows.
A second kernel adds the blocks' parts up. Floating-point atomics would give other bits at each run.
"""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.collectives import WARP, Pair, block_sum, warp_sum
from workbench_kernels.params import Array, Float32, In, Index, Out, Registers
from workbench_kernels.tensor import rows

T = TypeVar("T")
W = TypeVar("W")

_ZERO = np.float32(0)
_PADDED_WARP = WARP + 1  # so that a column of a tile lies in 32 different banks
_PARTS_IN_FLIGHT = 5  # for each warp, so that a part from each multiprocessor takes one round
_TERMS_IN_FLIGHT = 16


def following(array: Array, row: rows.Row, layout: rows.Layout, parts: Array) -> rows.Row:
    """The next row that this thread works on, in the other half of the buffers."""
    both_places = np.uint32((2 * cuda.threadIdx.y + cuda.blockDim.y) * layout.pitch)
    return rows.further(array, row, parts.shape[0] * cuda.blockDim.y, both_places - row.in_buffer)


def fetch(array: Array, buffer: Array, row: rows.Row, packs: Index) -> None:
    """`rows.fetch` with its loop unrolled, for a thread that has at most `packs` packs."""
    for pack in ptx.unrolled(packs):
        if pack < row.packs:
            rows.fetch_pack(array, buffer, row, pack)


def clear(sums: Registers, packs: Index, vector: Index) -> None:
    for pack in ptx.unrolled(packs):
        for i in ptx.unrolled(vector):
            sums[pack, i] = _ZERO


def hold(weight: Array, like: Array, row: rows.Row, packs: Index, held: Registers) -> None:
    """Load this thread's columns of a [D] array."""
    for pack in ptx.unrolled(packs):
        if pack < row.packs:
            loaded = rows.read_columns(weight, like, row, pack)
            for i in ptx.unrolled(len(loaded)):
                held[pack, i] = loaded[i]


def hold_row(array: Array, buffer: Array, row: rows.Row, packs: Index, busy: Index, held: Registers) -> None:
    """Load this thread's `busy` packs of a fetched row, so that the passes need not each unpack them."""
    for pack in ptx.unrolled(packs):
        if pack < busy:
            loaded = rows.read(array, buffer, row, pack, _ZERO)
            for i in ptx.unrolled(len(loaded)):
                held[pack, i] = loaded[i]


def _reduction(merge: Callable[[Float32, Float32], Float32], neutral: Float32) -> Callable[..., Pair]:
    """Like `rows.totals` within one block, with half the shuffles and one barrier: few warps are here to hide them.

    The even lanes take the first value and the odd lanes the second. `turn` must be 0 and 1 in turns, so that a warp
    that runs ahead does not overwrite what another has yet to read. A row has from 2 threads to 16 warps.
    """

    def reduce(first: Float32, second: Float32, turn: Index) -> Pair:
        of_warps = cuda.shared.array((2, WARP), np.float32)
        threads, thread = np.uint32(cuda.blockDim.x), np.uint32(cuda.threadIdx.x)
        is_odd, lane = thread & 1 == 1, np.uint32(thread & (WARP - 1))
        mine = merge(second if is_odd else first, ptx.shuffle_xor(first if is_odd else second, 1))
        for step in ptx.unrolled(4):
            merged = merge(mine, ptx.shuffle_xor(mine, 2 << step))
            mine = merged if threads > 2 << step else mine
        if threads > WARP:
            if lane < 2:
                of_warps[turn, np.uint32(2 * (thread >> 5) + lane)] = mine
            cuda.syncthreads()
            mine = of_warps[turn, lane] if lane < threads >> 4 else neutral
            for step in ptx.unrolled(4):
                mine = merge(mine, ptx.shuffle_xor(mine, 2 << step))
        other = ptx.shuffle_xor(mine, 1)
        return (other, mine) if is_odd else (mine, other)

    return reduce


totals = _reduction(lambda a, b: a + b, _ZERO)
maxima = _reduction(lambda a, b: ptx.maximum_or_nan(a, b), np.float32(-np.inf))


def write_part(parts: Array, buffer: Array, row: rows.Row, layout: rows.Layout, packs: Index, sums: Registers) -> None:
    """Add up the block's `sums` into its row of `parts`. The whole block calls it, once it is done with `buffer`."""
    vector = ptx.vector_length(buffer)
    # Two rows of the narrowest type make room for one of float32.
    shared = ptx.view(buffer, 0, cuda.blockDim.y * layout.pitch, np.float32)
    cuda.syncthreads()
    for pack in ptx.unrolled(packs):
        if rows.offset_of(row, pack) < layout.pitch:
            place = cuda.threadIdx.y * layout.pitch + rows.offset_of(row, pack)
            ptx.store_floats(shared, place, ptx.take(sums, pack * vector, vector))
    cuda.syncthreads()
    if layout.unaligned:
        _add_block_rows(shared, vector, layout, parts, 1)
    else:
        _add_block_rows(shared, vector, layout, parts, 4)


@ptx.inline
def _add_block_rows(shared: Array, vector: Index, layout: rows.Layout, parts: Array, columns: Index) -> None:
    """Add up the sums that a block's `blockDim.y` rows of threads have left in shared memory.

    No memory traffic hides this, so a thread takes several `columns` at once where they are aligned.
    """
    part, width = np.int64(np.uint32(cuda.blockIdx.x) >> layout.log2_blocks), parts.shape[1]
    start, totals = rows.first_column(layout), cuda.local.array(columns, np.float32)
    offset = np.uint32(columns * (cuda.threadIdx.y * cuda.blockDim.x + cuda.threadIdx.x))
    while offset < min(np.uint32(width - start), layout.segment):
        for i in ptx.unrolled(columns):
            totals[i] = _ZERO
        for y in range(cuda.blockDim.y):
            begin = (part * cuda.blockDim.y + y) * width & (vector - 1) if layout.unaligned else 0
            values = ptx.load_floats(shared, np.uint32(y * layout.pitch + begin + offset), columns)
            for i in ptx.unrolled(columns):
                totals[i] += values[i]
        ptx.store_floats(parts, part * width + np.int64(start + offset), ptx.take(totals, 0, columns))
        offset = np.uint32(offset + columns * cuda.blockDim.x * cuda.blockDim.y)


def add_parts(parts: In[T], out: Out[W]) -> None:
    """out = parts.sum(0), for parts [rows, D]. A block of 32 x 32 threads takes 32 columns."""
    tile = cuda.shared.array((WARP, _PADDED_WARP), np.float32)
    loaded = cuda.local.array(_PARTS_IN_FLIGHT, np.float32)
    lane, warp, start = cuda.threadIdx.x, cuda.threadIdx.y, cuda.blockIdx.x * WARP
    count, column = parts.shape[0], min(start + lane, out.size - 1)
    total = _ZERO
    ptx.await_previous_kernel()
    for first in range(warp, count, WARP * _PARTS_IN_FLIGHT):
        # Past the end a thread reads the last row again, because a branch would make each load wait for the last.
        for i in ptx.unrolled(_PARTS_IN_FLIGHT):
            loaded[i] = ptx.load_floats(parts, min(first + i * WARP, count - 1) * out.size + column, 1)[0]
        for i in ptx.unrolled(_PARTS_IN_FLIGHT):
            total += loaded[i] if first + i * WARP < count else _ZERO
    tile[warp, lane] = total
    cuda.syncthreads()
    total = warp_sum(tile[lane, warp])
    if lane == 0 and start + warp < out.size:
        ptx.store_floats(out, start + warp, (total,))


def add_all(terms: In[np.float32], out: Out[W]) -> None:
    """out[0] = terms.sum(), by one block."""
    total, loaded = _ZERO, cuda.local.array(_TERMS_IN_FLIGHT, np.float32)
    for first in range(cuda.threadIdx.x, terms.size, cuda.blockDim.x * _TERMS_IN_FLIGHT):
        for i in ptx.unrolled(_TERMS_IN_FLIGHT):
            loaded[i] = terms[min(first + i * cuda.blockDim.x, terms.size - 1)]
        for i in ptx.unrolled(_TERMS_IN_FLIGHT):
            total += loaded[i] if first + i * cuda.blockDim.x < terms.size else _ZERO
    total = block_sum(total)
    if cuda.threadIdx.x == 0:
        ptx.store_floats(out, 0, (total,))
