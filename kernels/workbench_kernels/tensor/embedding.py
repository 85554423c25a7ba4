"""Embedding: the rows of a table [V, D] that integer ids [N] name, and the table's gradient.

    y = table[ids]
    np.add.at(d_table, ids, dy)

The gradient of row v is the sum of dy over the positions whose id is v. To fix the order of that sum without atomics,
the positions are sorted as keys (id << 32 | position): each tile by counting, and then the tiles are merged by binary
searches. A common id makes a long run of keys, so the runs are cut at every CHUNK-th key and summed in two stages.
Except in the sorts, a thread takes `vector` columns of one row.
"""

from typing import TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.collectives import WARP, warp_sum
from workbench_kernels.params import Array, Const, Count, In, Index, InOut, Out, Registers, Word64
from workbench_kernels.tensor.cpu_math import cpu_loop

T = TypeVar("T")
Id = TypeVar("Id")

TILE, CHUNK = 512, 32
_POSITION = 0xFFFFFFFF
_BATCH = 8  # rows that a thread asks for before it adds the first


def _row_and_column(width: Count, vector: Count) -> tuple[Index, Index]:
    position = np.uint64((cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x) * vector)
    row = np.int64(position // np.uint64(width))
    return row, np.int64(position) - row * width


def gather(table: In[T], ids: In[Id], y: Out[T], flag: Out[np.int32], vector: Const[int]) -> None:
    """An id outside the table gives zeros, and sets `flag`."""
    count, width = y.shape
    row, column = _row_and_column(width, vector)
    if row >= count:
        return
    if 0 <= ids[row] < table.shape[0]:
        ptx.store_floats(y, row * width + column, ptx.load_floats(table, ids[row] * width + column, vector))
    else:
        flag[0] = 1
        for i in range(vector):
            ptx.store_floats(y, row * width + column + i, (np.float32(0),))


def _clamped(token: Index, vocabulary: Count) -> Index:
    """An id outside the table becomes `vocabulary`, which sorts last."""
    return np.uint32(min(np.uint64(np.int64(token)), np.uint64(vocabulary)))


def sort_tiles(ids: In[Id], vocabulary: int, tiles: Out[np.int64], flag: Out[np.int32]) -> None:
    """A warp places one id, by counting those of its tile that go before it. One outside the table sets `flag`."""
    lane, position = cuda.threadIdx.x, cuda.blockIdx.x * cuda.blockDim.y + cuda.threadIdx.y
    if position >= ids.size:
        return
    start, mine, before = position & -TILE, _clamped(ids[position], vocabulary), np.float32(0)
    for step in ptx.unrolled(TILE // WARP):
        other = np.uint32(start + step * WARP + lane)
        theirs = _clamped(ids[min(other, np.uint32(ids.size - 1))], vocabulary)
        goes_before = (theirs < mine) | ((theirs == mine) & (other < np.uint32(position)))
        before += np.float32(1) if goes_before & (other < np.uint32(ids.size)) else np.float32(0)
    rank = np.int32(warp_sum(before))
    if lane == 0:
        tiles[start + rank] = np.int64(mine) << 32 | position
        if mine == vocabulary:
            flag[0] = 1


def _first_at_least(keys: Array, low: Index, high: Index, key: Word64) -> Index:
    while low < high:
        middle = (low + high) >> 1
        if keys[np.uint32(middle)] < key:
            low = middle + 1
        else:
            high = middle
    return low


def merge_tiles(tiles: In[np.int64], keys: Out[np.int64]) -> None:
    """A block of 32 x 32 threads places 32 keys; each warp counts the smaller keys in some of the tiles."""
    smaller = cuda.shared.array((WARP, WARP), np.int32)
    lane, warp = cuda.threadIdx.x, cuda.threadIdx.y
    index = cuda.blockIdx.x * WARP + lane
    key, count = tiles[min(index, tiles.size - 1)], 0
    for start in range(warp * TILE, tiles.size, WARP * TILE):
        count += _first_at_least(tiles, start, min(start + TILE, tiles.size), key) - start
    smaller[warp, lane] = count
    cuda.syncthreads()
    if warp == 0 and index < tiles.size:
        for other in range(1, WARP):
            count += smaller[other, lane]
        keys[count] = key


def _add_rows(
    source: Array, keys: Array | None, start: Index, end: Index, column: Index, vector: Count, sums: Registers
) -> None:
    """Add rows `start` to `end` of `source` or, given `keys`, the rows that those keys name."""
    loaded = cuda.local.array((_BATCH, vector), np.float32)
    for first in range(start, end, _BATCH):
        for step in ptx.unrolled(_BATCH):
            row = min(first + step, end - 1)
            if keys is not None:
                row = keys[np.uint32(row)] & _POSITION
            values = ptx.load_floats(source, row * source.shape[1] + column, vector)
            for i in ptx.unrolled(vector):
                loaded[step, i] = values[i]
        for step in ptx.unrolled(_BATCH):
            for i in ptx.unrolled(vector):
                sums[i] += loaded[step, i] if first + step < end else np.float32(0)


def add_continuations(dy: In[T], keys: In[np.int64], parts: Out[np.float32], vector: Const[int]) -> None:
    """A row of `parts` for each chunk that starts in the middle of a run: the sum over its share of that run."""
    chunk, column = _row_and_column(dy.shape[1], vector)
    start = chunk * CHUNK
    if not 0 < start < keys.size or keys[start] >> 32 != keys[start - 1] >> 32:
        return
    end = _first_at_least(keys, start, min(start + CHUNK, keys.size), keys[start] | _POSITION)
    sums = cuda.local.array(vector, np.float32)
    for i in ptx.unrolled(vector):
        sums[i] = 0
    _add_rows(dy, keys, start, end, column, vector, sums)
    ptx.store_floats(parts, chunk * dy.shape[1] + column, ptx.take(sums, 0, vector))


def add_runs(
    dy: In[T], keys: In[np.int64], parts: In[np.float32], d_table: InOut[np.float32], vector: Const[int]
) -> None:
    """The threads of a run's first key add the rest of its chunk, and then the later chunks' parts, to `d_table`."""
    vocabulary, width = d_table.shape
    start, column = _row_and_column(width, vector)
    if start >= keys.size:
        return
    token = keys[start] >> 32
    if token == vocabulary or (start > 0 and keys[start - 1] >> 32 == token):
        return
    next_chunk, past_run = start // CHUNK + 1, keys[start] | _POSITION
    chunk_end = min(next_chunk * CHUNK, keys.size)
    # Most runs end within their chunk, and need only a short search.
    end = _first_at_least(keys, start + 1, chunk_end if keys[chunk_end - 1] > past_run else keys.size, past_run)
    before, sums = ptx.load_floats(d_table, token * width + column, vector), cuda.local.array(vector, np.float32)
    for i in ptx.unrolled(vector):
        sums[i] = 0
    _add_rows(dy, keys, start, min(end, chunk_end), column, vector, sums)
    _add_rows(parts, None, next_chunk, ceil_div(end, CHUNK), column, vector, sums)
    for i in ptx.unrolled(vector):
        sums[i] += before[i]
    ptx.store_floats(d_table, token * width + column, ptx.take(sums, 0, vector))


def flag_strays_on_cpu(ids: np.ndarray, vocabulary: int, flag: np.ndarray) -> None:
    if ids.size and not 0 <= ids.min() <= ids.max() < vocabulary:
        flag[0] = 1


def gather_on_cpu(table: np.ndarray, ids: np.ndarray, y: np.ndarray) -> None:
    if len(table):
        np.take(table, ids, axis=0, out=y, mode="clip")
    y[(ids < 0) | (ids >= len(table))] = 0


@cpu_loop
def add_runs_on_cpu(dy: np.ndarray, ids: np.ndarray, order: np.ndarray, d_table: np.ndarray) -> None:
    """`order` sorts the ids."""
    sums = np.zeros(dy.shape[1])
    for index in range(len(order)):
        token, dys = ids[order[index]], dy[order[index]]
        if not 0 <= token < len(d_table):
            continue
        for j in range(len(sums)):
            sums[j] += dys[j]
        if index + 1 == len(order) or ids[order[index + 1]] != token:
            for j in range(len(sums)):
                d_table[token, j] += sums[j]
                sums[j] = 0
