"""Drawing a token from each row of logits [rows, V], with temperature, top-k and top-p, and without sorting.

A token's weight is the integer floor(2^40 exp((x - max x) / T)), so sums are exact in any order. Top-k and top-p each
keep the tokens up to some rank (see `ranks`), and finding that rank is one problem: where does a running sum, of ones
or of weights, reach a target? A block of BINS threads takes a row, and reads it

1. for its maximum;
2. for each cut, twice: into a histogram of the distance below the maximum, and then to gather the few tokens of the
   bin where the target falls, among which finer histograms of the rank settle the matter;
3. for the kept weight in each 32nd of the row, of which only the one that holds the drawn token is read again.
"""

from typing import Any, TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.params import Atomic, In, Out
from workbench_kernels.tensor import ranks, softmax
from workbench_kernels.tensor.philox import philox
from workbench_kernels.tensor.ranks import CHUNK

T = TypeVar("T")
Seed = TypeVar("Seed")
Counter = TypeVar("Counter")

UNIT_WEIGHT = 2.0**40
BIN_BITS = 10
BINS = 1 << BIN_BITS
BINS_A_NAT = 36  # the bins then end at 28.4 nats, and weights are 0 from 27.8 on
_MAX_GATHERED = 2048
_KEEP_ALL = np.uint64(0xFF7FFFFF_FFFFFFFF)  # the last rank of a finite logit
_FLOAT32_MAX = np.finfo(np.float32).max

_shuffle = ptx.instruction("shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;", "u32", "u32 u32", volatile=True)
_high_product = ptx.instruction("mul.hi.u64 $0, $1, $2;", "u64", "u64 u64")
_leading_zeros = ptx.instruction("clz.b64 $0, $1;", "u32", "u64")
_divide = ptx.instruction("div.full.f32 $0, $1, $2;", "f32", "f32 f32")


def _weight(logit: Any, largest: Any, temperature: Any) -> Any:
    return np.uint64(softmax.exp(_divide(logit - largest, temperature)) * np.float32(UNIT_WEIGHT))


def _is_kept(logit: Any, index: Any, last: Any) -> Any:
    """Whether the token's rank is at most `last`, without working out its key."""
    edge = ranks.logit_at(last)
    return (logit > edge) | ((logit == edge) & (np.uint32(index) <= ranks.index_at(last)))


def _from_lane(value: Any, lane: Any) -> Any:
    return ranks.rank_of(_shuffle(np.uint32(value >> np.uint64(32)), lane), _shuffle(np.uint32(value), lane))


def _running_sum_in_warp(value: Any) -> Any:
    lane = cuda.threadIdx.x & 31
    for step in ptx.unrolled(5):
        earlier = _from_lane(value, lane - (1 << step))
        value += earlier if lane >= 1 << step else np.uint64(0)
    return value


def _running_sum(value: Any) -> Any:
    """The sum of the uint64 values of the threads before this one, and of all the block's."""
    of_warps = cuda.shared.array(32, np.uint64)
    lane, warp = cuda.threadIdx.x & 31, cuda.threadIdx.x >> 5
    in_warp = _running_sum_in_warp(value)
    if lane == 31:
        of_warps[warp] = in_warp
    cuda.syncthreads()
    own = of_warps[lane]
    through = _running_sum_in_warp(own)
    return _from_lane(through - own, warp) + in_warp - value, _from_lane(through, 31)


def _announce(is_chosen: Any, first: Any, second: Any) -> Any:
    """Two uint64 values of the one chosen thread, in every thread. It ends each use of `_running_sum`."""
    message = cuda.shared.array(2, np.uint64)
    if is_chosen:
        message[0], message[1] = first, second
    cuda.syncthreads()
    return message[0], message[1]


# A histogram is uint32 [3, BINS]: each bin's sum, low word and high word, and how many tokens it has.


def _clear(histogram: Any) -> None:
    for part in ptx.unrolled(3):
        histogram[part, np.uint32(cuda.threadIdx.x)] = 0
    cuda.syncthreads()


def _add(histogram: Any, place: Any, amount: Any) -> None:
    """Shared memory has no 64-bit atomic sum but a loop of retries, so the carry is made here."""
    low = np.uint32(amount)
    carry = np.uint32(cuda.atomic.add(histogram, (0, place), low) + low) < low
    high = np.uint32((amount >> np.uint64(32)) + np.uint64(carry))
    if high:
        cuda.atomic.add(histogram, (1, place), high)


def _sums_of_bins(histogram: Any) -> Any:
    """This thread's bin's sum, that of the bins before it, and that of all."""
    cuda.syncthreads()
    own = ranks.rank_of(histogram[1, np.uint32(cuda.threadIdx.x)], histogram[0, np.uint32(cuda.threadIdx.x)])
    before, total = _running_sum(own)
    return own, before, total


def _crossing(histogram: Any, own: Any, before: Any, target: Any) -> Any:
    """The bin in which the running sum reaches the target, its number of tokens, and the sum before it."""
    thread = np.uint32(cuda.threadIdx.x)
    is_chosen = np.float64(before) < target <= np.float64(before + own)
    both, before = _announce(is_chosen, ranks.rank_of(histogram[2, thread], thread), before)
    return np.uint32(both), np.uint32(both >> np.uint64(32)), before


def _place(logit: Any, largest: Any, temperature: Any) -> Any:
    """The token's bin, with a fraction. It may be past the last."""
    return (largest - logit) * min(_divide(np.float32(BINS_A_NAT), temperature), _FLOAT32_MAX)


def _gather(logits: Any, row: Any, largest: Any, temperature: Any, wanted_bin: Any, gathered: Any) -> Any:
    """Put a bin's ranks in `gathered`, while they fit. Returns their number, and the range that they cover."""
    values, found = cuda.local.array(CHUNK, np.float32), cuda.shared.array(3, np.uint32)
    if cuda.threadIdx.x == 0:
        found[0], found[1], found[2] = 0, 0xFFFFFFFF, 0
    cuda.syncthreads()
    chunk = np.uint32(cuda.threadIdx.x)
    while chunk < row[3]:
        first = ranks.load_chunk(logits, row, chunk, values)
        for i in ptx.unrolled(CHUNK):
            place = _place(values[i], largest, temperature)
            if (place >= np.float32(wanted_bin)) & (place < np.float32(wanted_bin) + np.float32(1)):
                key, slot = ranks.key_of(values[i]), cuda.atomic.add(found, 0, np.uint32(1))
                cuda.atomic.min(found, 1, key)
                cuda.atomic.max(found, 2, key)
                if slot < _MAX_GATHERED:
                    gathered[slot] = ranks.rank_of(key, first + i)
        chunk = np.uint32(chunk + BINS)
    cuda.syncthreads()
    return found[0], ranks.rank_of(found[1], 0), ranks.rank_of(found[2], logits.shape[1])


def _last_kept(logits: Any, row: Any, largest: Any, temperature: Any, last: Any, by_weight: Any, goal: Any) -> Any:
    """Among the ranks up to `last`, the one at which the count, or the share of the weight, reaches `goal`."""
    histogram, gathered = cuda.shared.array((3, BINS), np.uint32), cuda.shared.array(_MAX_GATHERED, np.uint64)
    values = cuda.local.array(CHUNK, np.float32)
    _clear(histogram)
    # Going backwards, this starts on what the pass before has left in the cache, and the next pass does too.
    chunk = np.int32(row[3] - 1 - cuda.threadIdx.x)
    while chunk >= 0:
        first = ranks.load_chunk(logits, row, chunk, values)
        for i in ptx.unrolled(CHUNK):
            place = _place(values[i], largest, temperature)
            if (place < np.float32(BINS)) & _is_kept(values[i], first + i, last):
                if by_weight:
                    _add(histogram, np.uint32(place), _weight(values[i], largest, temperature))
                else:
                    cuda.atomic.add(histogram, (0, np.uint32(place)), np.uint32(1))
        chunk = np.int32(chunk - BINS)
    own, before, total = _sums_of_bins(histogram)
    target = max(goal * np.float64(total), 1.0) if by_weight else goal
    if np.float64(total) < target:
        cuda.syncthreads()
        return last
    last_bin, _, passed = _crossing(histogram, own, before, target)

    count, low, high = _gather(logits, row, largest, temperature, last_bin, gathered)
    # A bin too full to gather (a very high temperature, or thousands of ties) is read from the row each time.
    fits, remaining = count <= _MAX_GATHERED, count
    while remaining > 1:
        excess_bits: Any = max(64 - BIN_BITS - np.int64(_leading_zeros(high - low)), 0)
        shift = np.uint64(excess_bits)
        _clear(histogram)
        item = np.uint32(cuda.threadIdx.x)
        while item < (count if fits else logits.shape[1]):
            if fits:
                rank = gathered[item]
            else:
                rank = ranks.rank_of(ranks.key_of(ptx.load_floats(logits, row[0] + row[1] + item, 1)[0]), item)
            if low <= rank <= high:
                amount = _weight(ranks.logit_at(rank), largest, temperature) if by_weight else np.uint64(1)
                _add(histogram, np.uint32((rank - low) >> shift), amount)
                cuda.atomic.add(histogram, (2, np.uint32((rank - low) >> shift)), np.uint32(1))
            item = np.uint32(item + BINS)
        own, before, _total = _sums_of_bins(histogram)
        last_bin, remaining, passed = _crossing(histogram, own, passed + before, target)
        low += np.uint64(last_bin) << shift
        high = min(high, low + (np.uint64(1) << shift) - np.uint64(1))
    return min(high, last)


def _kept_weight(logits: Any, row: Any, largest: Any, temperature: Any, last: Any, chunks: Any) -> Any:
    """The sum over this thread's `chunks`, which are (first, stop, step)."""
    values, total = cuda.local.array(CHUNK, np.float32), np.uint64(0)
    chunk = np.uint32(chunks[0])
    while chunk < np.uint32(min(chunks[1], np.int64(row[3]))):
        first = ranks.load_chunk(logits, row, chunk, values)
        if ranks.largest_of(values) >= ranks.logit_at(last):
            for i in ptx.unrolled(CHUNK):
                weight = _weight(values[i], largest, temperature)
                total += weight if _is_kept(values[i], first + i, last) else np.uint64(0)
        chunk = np.uint32(chunk + chunks[2])
    return total


def _draw(logits: Any, row: Any, largest: Any, temperature: Any, last: Any, random_bits: Any) -> Any:
    """The token, in the one thread that finds it; -1 in the others."""
    lane, warp, span = cuda.threadIdx.x & 31, cuda.threadIdx.x >> 5, (np.int64(row[3]) + 31) >> 5
    own = _kept_weight(logits, row, largest, temperature, last, (warp * span + lane, (warp + 1) * span, 32))
    before, total = _running_sum(own)
    drawn = _high_product(random_bits, total)
    start, passed = _announce(before <= drawn < before + own, np.uint64(warp * span), _from_lane(before, 0))

    run = (span + BINS - 1) >> BIN_BITS
    chunk = np.int32(np.int64(start) + cuda.threadIdx.x * run)
    own = _kept_weight(logits, row, largest, temperature, last, (chunk, min(chunk + run, np.int64(start) + span), 1))
    before = passed + _running_sum(own)[0]
    token, values = np.int32(-1), cuda.local.array(CHUNK, np.float32)
    is_finder = before <= drawn < before + own
    while is_finder and before <= drawn:
        first = ranks.load_chunk(logits, row, chunk, values)
        for i in ptx.unrolled(CHUNK):
            if before <= drawn and _is_kept(values[i], first + i, last):
                token = np.int32(first + i)
                before += _weight(values[i], largest, temperature)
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
    failed: Atomic[np.int32],
) -> None:
    """`live_counter`, if given, replaces `counter`. A `top_k` of V, and a `top_p` of 1, cut nothing."""
    row = ranks.locate_row(logits)
    best = ranks.best_rank(logits, row)
    largest = ranks.logit_at(best)
    is_valid = abs(largest) <= _FLOAT32_MAX
    if not is_valid or temperature == np.float32(0):
        if cuda.threadIdx.x == 0:
            out[cuda.blockIdx.x] = np.int32(ranks.index_at(best)) if is_valid else np.int32(-1)
            if not is_valid:
                cuda.atomic.max(failed, 0, 1)
        return
    last = _KEEP_ALL
    # Two calls with literal arguments would be compiled apart, each with shared arrays of its own.
    for cut in ptx.unrolled(2):
        by_weight = cut == 1
        if top_p < 1 if by_weight else top_k < logits.shape[1]:
            goal = top_p if by_weight else np.float64(top_k)
            last = _last_kept(logits, row, largest, temperature, last, by_weight, goal)
    if live_counter is not None:
        counter = np.uint64(live_counter[0])
    words = philox(seeds[cuda.blockIdx.x], counter, 0)
    token = _draw(logits, row, largest, temperature, last, ranks.rank_of(words[1], words[0]))
    if token >= 0:
        out[cuda.blockIdx.x] = token
