"""Drawing a token from each row of logits [rows, V], with temperature, top-k, top-p and min-p:

    weights = np.floor(2**40 * np.exp((logits - logits.max()) / temperature)) * is_kept
    token = np.searchsorted(np.cumsum(weights), random_fraction * weights.sum(), side="right")

Each cut keeps the tokens up to some rank (see `ranks`), which `cutoffs` finds. A block of BINS threads owns a row. It
reads the row once for its maximum, twice for each of top-k and top-p, and once to sum the kept weight in each warp's
part. Only the part that holds the drawn token is then read again.
"""

from typing import NamedTuple, TypeVar

import numpy as np
from numba import cuda
from numba.cuda import libdevice

from workbench_kernels import ptx
from workbench_kernels.params import Array, Atomic, Count, In, Index, Out, Word64
from workbench_kernels.tensor import ranks
from workbench_kernels.tensor.cutoffs import (
    BIN_BITS,
    BINS,
    FLOAT32_MAX,
    Softmax,
    broadcast,
    exclusive_scan,
    find_cutoff,
    from_lane,
    is_kept,
    weight_of,
)
from workbench_kernels.tensor.philox import philox
from workbench_kernels.tensor.ranks import CHUNK, Rank, Row, join_words

T = TypeVar("T")
Seed = TypeVar("Seed")
Counter = TypeVar("Counter")

_KEEP_ALL = np.uint64(0xFF7FFFFF_FFFFFFFF)  # the last rank of a finite logit

_high_product = ptx.instruction("mul.hi.u64 $0, $1, $2;", "u64", "u64 u64", plain=lambda a, b: libdevice.umul64hi(a, b))


class Chunks(NamedTuple):
    """The range of chunks that one thread reads."""

    first: Index
    stop: Index
    step: Count


def _kept_weight(logits: Array, row: Row, softmax: Softmax, cutoff: Rank, chunks: Chunks) -> Word64:
    values, total = cuda.local.array(CHUNK, np.float32), np.uint64(0)
    chunk = np.uint32(chunks.first)
    while chunk < np.uint32(min(chunks.stop, np.int64(row.chunks))):
        first = ranks.load_chunk(logits, row, chunk, values)
        if ranks.largest_of(values) >= ranks.logit_at(cutoff):
            for i in ptx.unrolled(CHUNK):
                weight = weight_of(values[i], softmax)
                total += weight if is_kept(values[i], first + i, cutoff) else np.uint64(0)
        chunk = np.uint32(chunk + chunks.step)
    return total


def _draw(logits: Array, row: Row, softmax: Softmax, cutoff: Rank, random_bits: Word64) -> Index:
    """The token, in the one thread that finds it; -1 in the others."""
    lane, warp, per_warp = cuda.threadIdx.x & 31, cuda.threadIdx.x >> 5, (np.int64(row.chunks) + 31) >> 5
    own = _kept_weight(logits, row, softmax, cutoff, Chunks(warp * per_warp + lane, (warp + 1) * per_warp, 32))
    before, total = exclusive_scan(own)
    drawn = _high_product(random_bits, total)
    start, sum_before = broadcast(before <= drawn < before + own, np.uint64(warp * per_warp), from_lane(before, 0))

    per_thread = (per_warp + BINS - 1) >> BIN_BITS
    chunk = np.int32(np.int64(start) + cuda.threadIdx.x * per_thread)
    own = _kept_weight(
        logits, row, softmax, cutoff, Chunks(chunk, min(chunk + per_thread, np.int64(start) + per_warp), 1)
    )
    before = sum_before + exclusive_scan(own)[0]
    token, values = np.int32(-1), cuda.local.array(CHUNK, np.float32)
    is_finder = before <= drawn < before + own
    while is_finder and before <= drawn:
        first = ranks.load_chunk(logits, row, chunk, values)
        for i in ptx.unrolled(CHUNK):
            if before <= drawn and is_kept(values[i], first + i, cutoff):
                token = np.int32(first + i)
                before += weight_of(values[i], softmax)
        chunk = np.int32(chunk + 1)
    return token


def sample(
    logits: In[T],
    seeds: In[Seed],
    out: Out[np.int32],
    live_counter: In[Counter] | None,
    counter: np.uint64,
    temperature: np.float32,
    top_k: int,
    top_p: np.float64,
    min_p_margin: np.float32,
    failed: Atomic[np.int32],
) -> None:
    """`live_counter`, if given, replaces `counter`. Min-p keeps the logits within `min_p_margin` of the largest.

    A `top_k` of V, a `top_p` of 1 and an infinite margin cut nothing.
    """
    row = ranks.locate_row(logits)
    best = ranks.best_rank(logits, row)
    softmax = Softmax(ranks.logit_at(best), temperature)
    is_valid = abs(softmax.largest) <= FLOAT32_MAX
    if not is_valid or temperature == np.float32(0):
        if cuda.threadIdx.x == 0:
            out[cuda.blockIdx.x] = np.int32(ranks.index_at(best)) if is_valid else np.int32(-1)
            if not is_valid:
                cuda.atomic.max(failed, 0, 1)
        return
    cutoff = _KEEP_ALL
    # Two calls with literal arguments would be compiled apart, each with shared arrays of its own.
    for cut in ptx.unrolled(2):
        by_weight = cut == 1
        if top_p < 1 if by_weight else top_k < logits.shape[1]:
            goal = top_p if by_weight else np.float64(top_k)
            cutoff = find_cutoff(logits, row, softmax, cutoff, by_weight, goal)
    cutoff = min(cutoff, ranks.rank_of(softmax.largest - min_p_margin, ranks.LAST_INDEX))
    if live_counter is not None:
        counter = np.uint64(live_counter[0])
    words = philox(seeds[cuda.blockIdx.x], counter, 0)
    token = _draw(logits, row, softmax, cutoff, join_words(words[1], words[0]))
    if token >= 0:
        out[cuda.blockIdx.x] = token
