"""The order of a row's tokens as one integer, for argmax and sampling, and the reading of a row on a GPU.

A token's rank is (key << 32 | index): the smaller, the better. Keys fall as logits rise; -0 and +0 share one, and NaN
has the smallest.
"""

from typing import Any

import numpy as np
from numba import cuda

from workbench_kernels import ptx

CHUNK = 8
_ZERO_KEY = 0x80000000
_MAGNITUDE = 0x7FFFFFFF

_smallest_in_warp = ptx.instruction("redux.sync.min.u32 $0, $1, 0xffffffff;", "u32", "u32", volatile=True)
_maximum_or_nan = ptx.instruction("max.NaN.f32 $0, $1, $2;", "f32", "f32 f32")


def key_of(logit: Any) -> Any:
    magnitude = ptx.float_bits(logit) & _MAGNITUDE
    key = _ZERO_KEY + magnitude if logit < np.float32(0) else _ZERO_KEY - magnitude
    return np.uint32(key if logit == logit else _ZERO_KEY - _MAGNITUDE)


def rank_of(key: Any, index: Any) -> Any:
    return np.uint64(key) << np.uint64(32) | np.uint64(np.uint32(index))


def logit_at(rank: Any) -> Any:
    key = np.int64(rank >> np.uint64(32))
    return ptx.float_from_bits(np.uint32(key if key > _ZERO_KEY else _ZERO_KEY - key))


def index_at(rank: Any) -> Any:
    return np.uint32(rank)


def locate_row(logits: Any) -> Any:
    """This block's row of a contiguous, 16-byte aligned [rows, V] array, as (start, lead, end, chunks).

    Chunks are aligned in memory, wherever the row starts: token i is element `lead` + i from `start`, up to `end`.
    """
    width = logits.shape[1]
    first = cuda.blockIdx.x * width
    lead = first & (CHUNK - 1)
    return first - lead, np.uint32(lead), np.uint32(lead + width), np.uint32((lead + width + CHUNK - 1) // CHUNK)


def load_chunk(logits: Any, row: Any, chunk: Any, values: Any) -> Any:
    """Fill `values`, with -inf outside the row. Returns the first one's index, which may be negative."""
    start, lead, end, _ = row
    place = np.uint32(chunk * CHUNK)
    if place >= lead and np.uint32(place + CHUNK) <= end:
        loaded = ptx.load_floats(logits, start + place, CHUNK)
        for i in ptx.unrolled(CHUNK):
            values[i] = loaded[i]
    else:
        for i in ptx.unrolled(CHUNK):
            inside = lead <= np.uint32(place + i) < end
            values[i] = ptx.load_floats(logits, start + place + i, 1)[0] if inside else np.float32(-np.inf)
    return np.int32(place - lead)


def largest_of(values: Any) -> Any:
    largest = values[0]
    for i in ptx.unrolled(CHUNK - 1):
        largest = _maximum_or_nan(largest, values[i + 1])
    return largest


def _best_in_warp(rank: Any) -> Any:
    key = np.uint32(rank >> np.uint64(32))
    best_key = _smallest_in_warp(key)
    return rank_of(best_key, _smallest_in_warp(index_at(rank) if key == best_key else np.uint32(0xFFFFFFFF)))


def best_rank(logits: Any, row: Any) -> Any:
    """The rank of the row's argmax, in every thread of the block. Call it once."""
    values = cuda.local.array(CHUNK, np.float32)
    # Token 0 stands until something beats -inf, so that padding never wins.
    best_key, best_index = key_of(np.float32(-np.inf)), np.int32(0)
    chunk = np.uint32(cuda.threadIdx.x)
    while chunk < row[3]:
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
    best, lane = _best_in_warp(rank_of(best_key, best_index)), cuda.threadIdx.x & 31
    if lane == 0:
        of_warps[cuda.threadIdx.x >> 5] = best
    cuda.syncthreads()
    return _best_in_warp(of_warps[lane] if lane < cuda.blockDim.x >> 5 else best)
