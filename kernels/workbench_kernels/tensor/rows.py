"""How the row operations share out a contiguous, 16-byte aligned [rows, D] array on a GPU.

A team of threads owns a row: part of a warp (`blockDim.y` teams to a block), a block, or a cluster of blocks that take
a segment each. The row is cut into packs of 16 bytes, aligned in memory wherever the row starts, and the team's threads
take turns at them. Each thread copies its packs to a stash in shared memory, all in flight at once, and then makes as
many passes over them as it likes. So memory is read once, and the width is not compiled in.

A row too wide for the stash is not `held`: each pass then reads it from memory.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.params import Const

_start_copy = ptx.instruction("cp.async.cg.shared.global [$0], [$1], 16;", "", "u32 u64", memory=True)
await_stash = ptx.instruction("cp.async.wait_all;", memory=True)


class Team(NamedTuple):
    block_bits: np.uint32  # the cluster's size is 2 to this power
    segment: np.uint32  # columns a block, in whole packs
    pitch: np.uint32  # elements of a stash that one team has
    ragged: Const[bool]  # whether rows may start or end within a pack
    held: Const[bool]


class Row(NamedTuple):
    """A block's segment of a row. A `place` counts elements from the start of the segment's first pack."""

    number: Any
    start: Any  # where place 0 is in the array
    column: Any  # and its column, which may be negative
    lead: Any  # the segment is at places `lead` to `end`
    end: Any
    first: Any  # the place of this thread's first pack
    stride: Any
    slot: Any  # where place 0 is in a stash
    ragged: Any
    held: Any


def first_group(team: Any) -> Any:
    """A group is the `blockDim.y` rows that a block works on together."""
    return np.int64(np.uint32(cuda.blockIdx.x) >> team.block_bits)


def rank_in_cluster(team: Any) -> Any:
    return np.uint32(cuda.blockIdx.x & ((1 << team.block_bits) - 1))


def locate(array: Any, team: Any, group: Any) -> Any:
    """Past the last row a thread has no packs, but must still take part in its team's reduction."""
    vector, width = ptx.vector_length(array), np.uint32(array.shape[1])
    number = group * np.uint32(cuda.blockDim.y) + np.uint32(cuda.threadIdx.y)
    column = np.uint32(rank_in_cluster(team) * team.segment)
    start = number * width + column
    lead = np.uint32(start & (vector - 1) if team.ragged else 0)
    end = np.uint32(lead + min(team.segment, np.uint32(width - column)) if number < array.shape[0] else 0)
    first, stride = np.uint32(cuda.threadIdx.x * vector), np.uint32(cuda.blockDim.x * vector)
    slot = np.uint32(cuda.threadIdx.y * team.pitch)
    return Row(number, start - lead, np.int64(column) - lead, lead, end, first, stride, slot, team.ragged, team.held)


def is_leader(row: Any) -> Any:
    """True in one thread of each row's team."""
    return row.first == 0 and row.column <= 0 and row.end > 0


def after(row: Any, place: Any) -> Any:
    """The place of this thread's next pack. A pass goes from `row.first` for as long as that is under `row.end`."""
    return np.uint32(place + row.stride)


def slot_of(row: Any, place: Any) -> Any:
    return np.uint32(row.slot + place)


def _is_whole(array: Any, row: Any, place: Any) -> Any:
    return not row.ragged or (place >= row.lead) & (np.uint32(place + ptx.vector_length(array)) <= row.end)


def _load_singly(array: Any, start: Any, like: Any, row: Any, place: Any, fill: Any) -> Any:
    vector = ptx.vector_length(like)
    values = cuda.local.array(vector, np.float32)
    for i in ptx.unrolled(vector):
        values[i] = fill
        if (np.uint32(place + i) >= row.lead) & (np.uint32(place + i) < row.end):
            values[i] = ptx.load_floats(array, start + place + i, 1)[0]
    return ptx.take(values, 0, vector)


def fetch(array: Any, stash: Any, row: Any, fill: Any) -> None:
    """Start to copy this thread's packs, with `fill` for what lies outside the row. Follow with `await_stash`."""
    if not row.held:
        return
    place = row.first
    while place < row.end:
        if _is_whole(array, row, place):
            _start_copy(ptx.shared_address(stash, slot_of(row, place)), ptx.address(array, row.start + place))
        place = after(row, place)
    # A ragged end makes its thread wait for memory, so it comes after the copies have started.
    if row.ragged:
        place = row.first
        while place < row.end:
            if not _is_whole(array, row, place):
                ptx.store_floats(stash, slot_of(row, place), _load_singly(array, row.start, array, row, place, fill))
            place = after(row, place)


def read(array: Any, stash: Any, row: Any, place: Any, fill: Any) -> Any:
    """A pack of this thread's, as a tuple of float32."""
    if row.held:
        return ptx.load_floats(stash, slot_of(row, place), ptx.vector_length(array))
    if _is_whole(array, row, place):
        return ptx.load_floats(array, row.start + place, ptx.vector_length(array))
    return _load_singly(array, row.start, array, row, place, fill)


def read_columns(weight: Any, like: Any, row: Any, place: Any) -> Any:
    """The elements of a [D] array that go with a pack of the array `like`, and zeros outside the row."""
    vector = ptx.vector_length(like)
    if not row.ragged:
        return ptx.load_floats(weight, row.column + place, vector)
    if not _is_whole(like, row, place):
        return _load_singly(weight, row.column, like, row, place, np.float32(0))
    # A ragged row's packs do not line up with the weight's.
    columns, values = ptx.view(weight, row.column + place, vector, weight.dtype), cuda.local.array(vector, np.float32)
    for i in ptx.unrolled(vector):
        values[i] = ptx.load_floats(columns, i, 1)[0]
    return ptx.take(values, 0, vector)


def write(array: Any, like: Any, row: Any, place: Any, values: Any) -> None:
    """Round and store a register array of results for a pack of the array `like`."""
    vector = ptx.vector_length(like)
    if _is_whole(like, row, place):
        ptx.store_floats(array, row.start + place, ptx.take(values, 0, vector))
    else:
        for i in ptx.unrolled(vector):
            if (np.uint32(place + i) >= row.lead) & (np.uint32(place + i) < row.end):
                ptx.store_floats(array, row.start + place + i, (values[i],))
