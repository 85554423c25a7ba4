"""The order of a row's tokens as one integer, for argmax and sampling, and the reading of a row on a GPU.

    order = np.argsort(-logits, kind="stable")       # the same order as that of the ranks

A token's rank is (key << 32 | index), and the smallest rank is the likeliest token. Keys fall as logits rise; -0 and +0
share one, and NaN has the smallest. A block owns a row, and a thread reads a chunk of eight logits at a time.
"""

from typing import NamedTuple

import numpy as np
from numba import cuda
from numba.cuda import libdevice

from workbench_kernels import ptx
from workbench_kernels.params import Array, Count, Float32, Index, Registers, Word, Word64

CHUNK = 8
LAST_INDEX = np.uint32(0xFFFFFFFF)
_ZERO_KEY = 0x80000000
_MAGNITUDE = 0x7FFFFFFF

Rank = Word64


def _smallest_by_shuffles(value: Word) -> Word:
    for step in ptx.unrolled(5):
        value = min(value, np.uint32(cuda.shfl_xor_sync(ptx.FULL_WARP, np.int32(value), 1 << step)))
    return value


_smallest_in_warp = ptx.instruction(
    "redux.sync.min.u32 $0, $1, 0xffffffff;", "u32", "u32", volatile=True, since=80, plain=_smallest_by_shuffles
)
_maximum_or_nan = ptx.instruction(
    "max.NaN.f32 $0, $1, $2;",
    "f32",
    "f32 f32",
    since=80,
    plain=lambda a, b: libdevice.fmaxf(a, b) if (a == a) & (b == b) else np.float32(np.nan),
)


class Row(NamedTuple):
    """Chunks are aligned in memory, wherever the row starts, so token i is element `start + lead + i` of the array."""

    start: Index
    lead: Count
    end: Count  # lead + V
    chunks: Count


def join_words(high: Word, low: Word) -> Word64:
    return np.uint64(high) << np.uint64(32) | np.uint64(np.uint32(low))


def high_word(value: Word64) -> Word:
    return np.uint32(value >> np.uint64(32))


def key_of(logit: Float32) -> Word:
    magnitude = ptx.float_bits(logit) & _MAGNITUDE
    key = _ZERO_KEY + magnitude if logit < np.float32(0) else _ZERO_KEY - magnitude
    return np.uint32(key if logit == logit else _ZERO_KEY - _MAGNITUDE)


def rank_of(logit: Float32, index: Index) -> Rank:
    return join_words(key_of(logit), index)


def logit_at(rank: Rank) -> Float32:
    key = np.int64(high_word(rank))
    return ptx.float_from_bits(np.uint32(key if key > _ZERO_KEY else _ZERO_KEY - key))


def index_at(rank: Rank) -> Index:
    return np.uint32(rank)


def locate_row(logits: Array) -> Row:
    """This block's row of a contiguous, 16-byte aligned [rows, V] array."""
    width = logits.shape[1]
    first = cuda.blockIdx.x * width
    lead = first & (CHUNK - 1)
    return Row(first - lead, np.uint32(lead), np.uint32(lead + width), np.uint32((lead + width + CHUNK - 1) // CHUNK))


def load_chunk(logits: Array, row: Row, chunk: Index, values: Registers) -> Index:
    """Fill `values`, with -inf outside the row. Returns the first one's index, which may be negative."""
    offset = np.uint32(chunk * CHUNK)
    if offset >= row.lead and np.uint32(offset + CHUNK) <= row.end:
        loaded = ptx.load_floats(logits, row.start + offset, CHUNK)
        for i in ptx.unrolled(CHUNK):
            values[i] = loaded[i]
    else:
        for i in ptx.unrolled(CHUNK):
            inside = row.lead <= np.uint32(offset + i) < row.end
            values[i] = ptx.load_floats(logits, row.start + offset + i, 1)[0] if inside else np.float32(-np.inf)
    return np.int32(offset - row.lead)


def largest_of(values: Registers) -> Float32:
    largest = values[0]
    for i in ptx.unrolled(CHUNK - 1):
        largest = _maximum_or_nan(largest, values[i + 1])
    return largest


def _best_in_warp(rank: Rank) -> Rank:
    best_key = _smallest_in_warp(high_word(rank))
    return join_words(best_key, _smallest_in_warp(index_at(rank) if high_word(rank) == best_key else LAST_INDEX))


def best_rank(logits: Array, row: Row) -> Rank:
    """The rank of the row's argmax, in every thread of the block. Call it once."""
    values = cuda.local.array(CHUNK, np.float32)
    # Token 0 stands until something beats -inf, so that padding never wins.
    best_key, best_index = key_of(np.float32(-np.inf)), np.int32(0)
    chunk = np.uint32(cuda.threadIdx.x)
    while chunk < row.chunks:
        first = load_chunk(logits, row, chunk, values)
        largest = largest_of(values)
        key = key_of(largest)
        if key < best_key:
            best_key = key
            for i in ptx.unrolled(CHUNK):
                value = values[CHUNK - 1 - i]
                if value == largest or value != value:
                    best_index = np.int32(first + CHUNK - 1 - i)
        chunk = np.uint32(chunk + cuda.blockDim.x)
    of_warps = cuda.shared.array(32, np.uint64)
    best, lane = _best_in_warp(join_words(best_key, best_index)), cuda.threadIdx.x & 31
    if lane == 0:
        of_warps[cuda.threadIdx.x >> 5] = best
    cuda.syncthreads()
    return _best_in_warp(of_warps[lane] if lane < cuda.blockDim.x >> 5 else best)
