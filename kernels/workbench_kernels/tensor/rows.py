"""What a kernel needs to work on the rows of a contiguous [rows, D] array at the speed of memory.

    row = rows.locate(x, layout)
    rows.fetch(x, buffer, row)                      # start to copy this thread's share to shared memory
    rows.wait()
    for pack in rolled(row.packs):                  # as many passes as the formula needs
        xs = rows.read(x, buffer, row, pack, 0)     # a tuple of float32
    total = rows.total(row, mine)                   # over all the threads of the row
    ...
        rows.write(y, x, row, pack, results)

A *pack* is 16 aligned bytes, the most that a thread can move at once. The threads that share a row take its packs in
turn. They are part of a warp (a block then has `blockDim.y` rows), a whole block, or a cluster of blocks that take a
*segment* of the row each. A thread reads back only the packs that it fetched, so the buffer needs no barrier.

Memory is thus read once, with all of a row's loads in flight together, and the width is not compiled in.
`workbench.tensor.RowKernel` chooses the layout and launches the kernel.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import cuda

from workbench_kernels import collectives, ptx
from workbench_kernels.collectives import Pair, subwarp_max, subwarp_max_or_nan, subwarp_sum
from workbench_kernels.params import Array, Const, Float32, Index, Pack, Registers

_ZERO, _MINUS_INFINITY = np.float32(0), np.float32(-np.inf)


class Layout(NamedTuple):
    """How a launch shares out the rows."""

    log2_blocks: np.uint32  # of the blocks that share a row
    segment: np.uint32  # columns per block, in whole packs
    pitch: np.uint32  # elements of a buffer per row
    inverse_threads: np.uint64  # 2^32 / blockDim.x, rounded up: a division would slow narrow rows down by a tenth
    unaligned: Const[bool]  # whether rows may start or end within a pack
    buffered: Const[bool]  # False if a row is too wide for shared memory, so that each pass reads it again


class Row(NamedTuple):
    """A thread's view of its block's segment of a row. Offsets count elements from the segment's first pack."""

    number: Index
    packs: Index  # how many this thread has
    start: Index  # where offset 0 is in the array
    column: Index  # and its column, which is negative if the row starts within a pack
    begin: Index  # the segment lies at the offsets from `begin` up to `end`
    end: Index
    in_buffer: Index  # where offset 0 is in a buffer
    vector: Index  # elements per pack
    layout: Layout


def locate(array: Array, layout: Layout) -> Row:
    """This thread's row. Past the last row a thread has no packs, but it must still take part in reductions."""
    vector, width = ptx.vector_length(array), np.uint32(array.shape[1])
    group = np.int64(np.uint32(cuda.blockIdx.x) >> layout.log2_blocks)
    number = group * np.uint32(cuda.blockDim.y) + np.uint32(cuda.threadIdx.y)
    column = first_column(layout)
    start = number * width + column
    begin = np.uint32(start & (vector - 1) if layout.unaligned else 0)
    end = np.uint32(begin + min(layout.segment, np.uint32(width - column)) if number < array.shape[0] else 0)
    from_mine_on = np.uint32(np.uint32(end + vector - 1) // np.uint32(vector) - cuda.threadIdx.x)
    packs = np.uint32(np.uint32(from_mine_on + cuda.blockDim.x - 1) * layout.inverse_threads >> np.uint64(32))
    in_buffer = np.uint32(cuda.threadIdx.y * layout.pitch)
    return Row(number, packs, start - begin, np.int64(column) - begin, begin, end, in_buffer, np.uint32(vector), layout)


def first_column(layout: Layout) -> Index:
    """Of this block's segment."""
    return np.uint32((cuda.blockIdx.x & ((1 << layout.log2_blocks) - 1)) * layout.segment)


def further(array: Array, row: Row, count: Index, in_buffer: Index) -> Row:
    """The same columns, `count` rows on, for a kernel that loops over rows. The two must be whole packs apart."""
    number, start = row.number + count, row.start + count * array.shape[1]
    packs = row.packs if number < array.shape[0] else np.uint32(0)
    return Row(number, packs, start, row.column, row.begin, row.end, np.uint32(in_buffer), row.vector, row.layout)


def is_leader(row: Row) -> bool:
    """True in one of each row's threads."""
    return cuda.threadIdx.x == 0 and row.column <= 0 and row.packs > 0


def offset_of(row: Row, pack: Index) -> Index:
    """Where one of this thread's packs starts. Its first element is in column `row.column` plus this."""
    return np.uint32((pack * cuda.blockDim.x + cuda.threadIdx.x) * row.vector)


# Reading and writing


def fetch(array: Array, buffer: Array, row: Row) -> None:
    """Start to copy this thread's packs to shared memory. Fetch all the inputs, and then `wait`."""
    if row.layout.buffered:
        for pack in ptx.rolled(row.packs):
            fetch_pack(array, buffer, row, pack)


@ptx.inline
def fetch_pack(array: Array, buffer: Array, row: Row, pack: Index) -> None:
    offset = offset_of(row, pack)
    place = np.uint32(row.in_buffer + offset)
    # A pack brings some of the neighbouring rows along, which `read` masks. Only the array's end needs care.
    # The simulator cannot know that they are masked, and would report a race with a neighbour that works in place.
    is_cut_short = row.layout.unaligned and row.start + offset + row.vector > array.size
    if is_cut_short or (ptx.is_simulated() and not _is_whole(row, offset)):
        ptx.store_floats(buffer, place, _load_singly(array, row.start, array, row, offset, _ZERO))
    else:
        ptx.copy_async(buffer, place, array, row.start + offset)


def wait() -> None:
    """For everything that this thread has fetched."""
    ptx.await_copies()


def read(array: Array, buffer: Array, row: Row, pack: Index, padding: Float32) -> Pack:
    """A pack as a tuple of float32, with `padding` for elements outside the row: 0 for sums, -inf for maxima."""
    vector, offset = ptx.vector_length(array), offset_of(row, pack)
    if not row.layout.buffered:
        if _is_whole(row, offset):
            return ptx.load_floats(array, row.start + offset, vector)
        return _load_singly(array, row.start, array, row, offset, padding)
    values = ptx.load_floats(buffer, np.uint32(row.in_buffer + offset), vector)
    if _is_whole(row, offset):
        return values
    masked = cuda.local.array(vector, np.float32)
    for i in ptx.unrolled(vector):
        masked[i] = values[i] if _is_inside(row, offset + i) else np.float32(padding)
    return ptx.take(masked, 0, vector)


def read_columns(weight: Array, like: Array, row: Row, pack: Index) -> Pack:
    """The elements of a [D] array that go with a pack of the array `like`, and zeros outside the row."""
    vector, offset = ptx.vector_length(like), offset_of(row, pack)
    if not row.layout.unaligned:
        return ptx.load_floats(weight, row.column + offset, vector)
    if not _is_whole(row, offset):
        return _load_singly(weight, row.column, like, row, offset, _ZERO)
    # An unaligned row's packs do not line up with the weight's.
    columns, values = ptx.view(weight, row.column + offset, vector, weight.dtype), cuda.local.array(vector, np.float32)
    for i in ptx.unrolled(vector):
        values[i] = ptx.load_floats(columns, i, 1)[0]
    return ptx.take(values, 0, vector)


def read_number(numbers: Array, row: Row) -> Float32:
    """This row's element of a [rows] array."""
    return ptx.load_floats(numbers, min(row.number, numbers.size - 1), 1)[0]


def inside(row: Row, pack: Index, i: Index, value: Float32, padding: Float32) -> Float32:
    """`value`, which belongs to element `i` of a pack, or `padding` if that element lies outside the row."""
    return value if not row.layout.unaligned or _is_inside(row, offset_of(row, pack) + i) else padding


def write(array: Array, like: Array, row: Row, pack: Index, values: Registers) -> None:
    """Round and store the results for a pack of the array `like`."""
    vector, offset = ptx.vector_length(like), offset_of(row, pack)
    if _is_whole(row, offset):
        ptx.store_floats(array, row.start + offset, ptx.take(values, 0, vector))
    else:
        for i in ptx.unrolled(vector):
            if _is_inside(row, offset + i):
                ptx.store_floats(array, row.start + offset + i, (values[i],))


def _is_inside(row: Row, offset: Index) -> bool:
    return (np.uint32(offset) >= row.begin) & (np.uint32(offset) < row.end)


def _is_whole(row: Row, offset: Index) -> bool:
    return not row.layout.unaligned or (offset >= row.begin) & (np.uint32(offset + row.vector) <= row.end)


def _load_singly(array: Array, start: Index, like: Array, row: Row, offset: Index, padding: Float32) -> Pack:
    vector = ptx.vector_length(like)
    values = cuda.local.array(vector, np.float32)
    for i in ptx.unrolled(vector):
        values[i] = padding
        if _is_inside(row, offset + i):
            values[i] = ptx.load_floats(array, start + offset + i, 1)[0]
    return ptx.take(values, 0, vector)


# Reductions over the threads of a row. The whole block must call them.


def reduce(row: Row, in_warp: Callable[[Pair, Index], Pair], pair: Pair, neutral: Pair) -> Pair:
    """Any reduction of two values; see `collectives.reduce_pair`."""
    return collectives.reduce_pair(in_warp, pair, neutral, np.uint32(1 << row.layout.log2_blocks))


def _sum_first(pair: Pair, lanes: Index) -> Pair:
    return subwarp_sum(pair[0], lanes), _ZERO


def _sum_both(pair: Pair, lanes: Index) -> Pair:
    return subwarp_sum(pair[0], lanes), subwarp_sum(pair[1], lanes)


def _max_first(pair: Pair, lanes: Index) -> Pair:
    return subwarp_max(pair[0], lanes), _ZERO


def _max_or_nan_first(pair: Pair, lanes: Index) -> Pair:
    return subwarp_max_or_nan(pair[0], lanes), _ZERO


def _max_or_nan_both(pair: Pair, lanes: Index) -> Pair:
    return subwarp_max_or_nan(pair[0], lanes), subwarp_max_or_nan(pair[1], lanes)


def total(row: Row, value: Float32) -> Float32:
    return reduce(row, _sum_first, (np.float32(value), _ZERO), (_ZERO, _ZERO))[0]


def totals(row: Row, first: Float32, second: Float32) -> Pair:
    """Two sums for the barriers of one."""
    return reduce(row, _sum_both, (np.float32(first), np.float32(second)), (_ZERO, _ZERO))


def maximum(row: Row, value: Float32) -> Float32:
    """The largest value that is not NaN."""
    return reduce(row, _max_first, (np.float32(value), _ZERO), (_MINUS_INFINITY, _ZERO))[0]


def largest(row: Row, value: Float32) -> Float32:
    """The maximum as NumPy has it: NaN if any value is."""
    return reduce(row, _max_or_nan_first, (value, _ZERO), (_MINUS_INFINITY, _ZERO))[0]


def two_largest(row: Row, first: Float32, second: Float32) -> Pair:
    return reduce(row, _max_or_nan_both, (first, second), (_MINUS_INFINITY, _MINUS_INFINITY))
