"""Finding where top-k or top-p cuts a row of logits, without sorting it. In NumPy, with sorting:

    order = np.argsort(-logits, kind="stable")
    amounts = weights[order] if by_weight else np.ones(V)
    cutoff = order[np.searchsorted(np.cumsum(amounts), target)]

A block of BINS threads owns the row, and a thread owns one bin of a histogram. The first pass over the row fills a
histogram of each logit's distance below the largest. The second gathers the few tokens of the bin in which the
cumulative sum reaches the target. Among those, finer histograms of the rank single out one token, as in a radix select.
"""

from typing import NamedTuple

import numpy as np
from numba import cuda
from numba.cuda import libdevice

from workbench_kernels import ptx
from workbench_kernels.params import Array, Count, Float32, Index, Word64
from workbench_kernels.tensor import gpu_math, ranks
from workbench_kernels.tensor.ranks import CHUNK, Rank, Row, high_word, join_words

# The likeliest token's weight. Weights are integers, so that their sums are exact in any order.
UNIT_WEIGHT = 2.0**40
BIN_BITS = 10
BINS = 1 << BIN_BITS
# After the division by the temperature. The bins then reach 28.4 below the largest logit, and weights are 0 from 27.8.
BINS_PER_LOGIT = 36
FLOAT32_MAX = np.finfo(np.float32).max
_MAX_GATHERED = 2048

_shuffle = ptx.instruction(
    "shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;",
    "u32",
    "u32 u32",
    volatile=True,
    plain=lambda value, lane: cuda.shfl_sync(ptx.FULL_WARP, np.int32(value), lane & 31),
)


def _plain_add_from_earlier_lane(value: Word64, distance: Count) -> Word64:
    lane = np.int64(cuda.threadIdx.x & 31)
    earlier = from_lane(value, lane - distance)
    return value + earlier if lane >= distance else value


# The shuffle itself says whether there is such a lane, which saves the registers that comparisons would hold.
_add_from_earlier_lane = ptx.instruction(
    """{ .reg .b32 low, high; .reg .b64 earlier; .reg .pred exists; mov.b64 {low, high}, $1;
    shfl.sync.up.b32 low|exists, low, $2, 0, 0xffffffff; shfl.sync.up.b32 high, high, $2, 0, 0xffffffff;
    mov.b64 earlier, {low, high}; selp.b64 earlier, earlier, 0, exists; add.u64 $0, $1, earlier; }""",
    "u64",
    "u64 u32",
    volatile=True,
    plain=_plain_add_from_earlier_lane,
)
_leading_zeros = ptx.instruction("clz.b64 $0, $1;", "u32", "u64", plain=lambda value: libdevice.clzll(np.int64(value)))
_divide = ptx.instruction("div.full.f32 $0, $1, $2;", "f32", "f32 f32", plain=lambda a, b: a / b)


class Softmax(NamedTuple):
    """What turns a row's logits into weights."""

    largest: Float32
    temperature: Float32


def weight_of(logit: Float32, softmax: Softmax) -> Word64:
    return np.uint64(gpu_math.exp(_divide(logit - softmax.largest, softmax.temperature)) * np.float32(UNIT_WEIGHT))


def is_kept(logit: Float32, index: Index, cutoff: Rank) -> bool:
    """Whether the token's rank is at most `cutoff`, without working out its key."""
    edge = ranks.logit_at(cutoff)
    return (logit > edge) | ((logit == edge) & (np.uint32(index) <= ranks.index_at(cutoff)))


def from_lane(value: Word64, lane: Index) -> Word64:
    return join_words(_shuffle(high_word(value), lane), _shuffle(np.uint32(value), lane))


def _inclusive_scan_in_warp(value: Word64) -> Word64:
    for step in ptx.unrolled(5):
        value = _add_from_earlier_lane(value, 1 << step)
    return value


def exclusive_scan(value: Word64) -> tuple[Word64, Word64]:
    """The sum of the uint64 values of the threads before this one, and of all the block's."""
    of_warps = cuda.shared.array(32, np.uint64)
    lane, warp = cuda.threadIdx.x & 31, cuda.threadIdx.x >> 5
    in_warp = _inclusive_scan_in_warp(value)
    if lane == 31:
        of_warps[warp] = in_warp
    cuda.syncthreads()
    own = of_warps[lane]
    through = _inclusive_scan_in_warp(own)
    return from_lane(through - own, warp) + in_warp - value, from_lane(through, 31)


def broadcast(is_chosen: bool | np.bool_, first: Word64, second: Word64) -> tuple[Word64, Word64]:
    """Two uint64 values of the one chosen thread, in every thread. It ends each use of `exclusive_scan`."""
    message = cuda.shared.array(2, np.uint64)
    if is_chosen:
        message[0], message[1] = first, second
    cuda.syncthreads()
    return message[0], message[1]


# A histogram is uint32 [3, BINS]: each bin's sum, low word and high word, and how many tokens it has.


def _clear(histogram: Array) -> None:
    for part in ptx.unrolled(3):
        histogram[part, np.uint32(cuda.threadIdx.x)] = 0
    cuda.syncthreads()


def _add(histogram: Array, bin_: Index, amount: Word64) -> None:
    """Shared memory has no 64-bit atomic sum but a loop of retries, so the carry is made here."""
    low = np.uint32(amount)
    carry = np.uint32(cuda.atomic.add(histogram, (0, bin_), low) + low) < low
    high = np.uint32((amount >> np.uint64(32)) + np.uint64(carry))
    if high:
        cuda.atomic.add(histogram, (1, bin_), high)


def _sums_of_bins(histogram: Array) -> tuple[Word64, Word64, Word64]:
    """This thread's bin's sum, that of the bins before it, and that of all."""
    cuda.syncthreads()
    own = join_words(histogram[1, np.uint32(cuda.threadIdx.x)], histogram[0, np.uint32(cuda.threadIdx.x)])
    before, total = exclusive_scan(own)
    return own, before, total


def _crossing_bin(histogram: Array, own: Word64, before: Word64, target: float) -> tuple[Index, Count, Word64]:
    """The bin in which the running sum reaches the target, its number of tokens, and the sum before it."""
    thread = np.uint32(cuda.threadIdx.x)
    is_chosen = np.float64(before) < target <= np.float64(before + own)
    both, before = broadcast(is_chosen, join_words(histogram[2, thread], thread), before)
    return np.uint32(both), high_word(both), before


def _bin_of(logit: Float32, softmax: Softmax) -> Float32:
    """The token's bin, with a fraction. It may be past the last."""
    return (softmax.largest - logit) * min(_divide(np.float32(BINS_PER_LOGIT), softmax.temperature), FLOAT32_MAX)


def _gather(logits: Array, row: Row, softmax: Softmax, wanted_bin: Index, gathered: Array) -> tuple[Count, Rank, Rank]:
    """Put a bin's ranks in `gathered`, while they fit. Returns their number, and the range that they cover."""
    values, found = cuda.local.array(CHUNK, np.float32), cuda.shared.array(3, np.uint32)
    if cuda.threadIdx.x == 0:
        found[0], found[1], found[2] = 0, 0xFFFFFFFF, 0
    cuda.syncthreads()
    chunk = np.uint32(cuda.threadIdx.x)
    while chunk < row.chunks:
        first = ranks.load_chunk(logits, row, chunk, values)
        for i in ptx.unrolled(CHUNK):
            bin_ = _bin_of(values[i], softmax)
            if (bin_ >= np.float32(wanted_bin)) & (bin_ < np.float32(wanted_bin) + np.float32(1)):
                key, slot = ranks.key_of(values[i]), cuda.atomic.add(found, 0, np.uint32(1))
                cuda.atomic.min(found, 1, key)
                cuda.atomic.max(found, 2, key)
                if slot < _MAX_GATHERED:
                    gathered[slot] = join_words(key, first + i)
        chunk = np.uint32(chunk + BINS)
    cuda.syncthreads()
    return found[0], join_words(found[1], 0), join_words(found[2], logits.shape[1])


def find_cutoff(logits: Array, row: Row, softmax: Softmax, cutoff: Rank, by_weight: bool, goal: np.float64) -> Rank:
    """Among the ranks up to `cutoff`, the one at which the count, or the share of the weight, reaches `goal`."""
    histogram, gathered = cuda.shared.array((3, BINS), np.uint32), cuda.shared.array(_MAX_GATHERED, np.uint64)
    values = cuda.local.array(CHUNK, np.float32)
    _clear(histogram)
    # Going backwards, this starts on what the pass before has left in the cache, and the next pass does too.
    chunk = np.int32(row.chunks - 1 - cuda.threadIdx.x)
    while chunk >= 0:
        first = ranks.load_chunk(logits, row, chunk, values)
        for i in ptx.unrolled(CHUNK):
            bin_ = _bin_of(values[i], softmax)
            if (bin_ < np.float32(BINS)) & is_kept(values[i], first + i, cutoff):
                if by_weight:
                    _add(histogram, np.uint32(bin_), weight_of(values[i], softmax))
                else:
                    cuda.atomic.add(histogram, (0, np.uint32(bin_)), np.uint32(1))
        chunk = np.int32(chunk - BINS)
    own, before, total = _sums_of_bins(histogram)
    target = max(goal * np.float64(total), 1.0) if by_weight else goal
    if np.float64(total) < target:
        cuda.syncthreads()
        return cutoff
    last_bin, _, sum_before = _crossing_bin(histogram, own, before, target)

    count, low, high = _gather(logits, row, softmax, last_bin, gathered)
    # A bin too full to gather (a very high temperature, or thousands of ties) is read from the row each time.
    fits, remaining = count <= _MAX_GATHERED, count
    while remaining > 1:
        excess_bits: Count = max(64 - BIN_BITS - np.int64(_leading_zeros(high - low)), 0)
        shift = np.uint64(excess_bits)
        _clear(histogram)
        item = np.uint32(cuda.threadIdx.x)
        while item < np.uint32(count if fits else logits.shape[1]):
            if fits:
                rank = gathered[item]
            else:
                rank = ranks.rank_of(ptx.load_floats(logits, row.start + row.lead + item, 1)[0], item)
            if low <= rank <= high:
                amount = weight_of(ranks.logit_at(rank), softmax) if by_weight else np.uint64(1)
                _add(histogram, np.uint32((rank - low) >> shift), amount)
                cuda.atomic.add(histogram, (2, np.uint32((rank - low) >> shift)), np.uint32(1))
            item = np.uint32(item + BINS)
        own, before, _total = _sums_of_bins(histogram)
        last_bin, remaining, sum_before = _crossing_bin(histogram, own, sum_before + before, target)
        low += np.uint64(last_bin) << shift
        high = min(high, low + (np.uint64(1) << shift) - np.uint64(1))
    return min(high, cutoff)
