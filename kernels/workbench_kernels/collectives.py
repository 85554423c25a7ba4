"""Sums, maxima, scans and barriers over the threads of a warp, a block, a cluster of blocks or the whole grid.

Every thread of the group must make the call. Sums and maxima give every thread the same bits. Over a warp or a block,
the arithmetic is int64 for integers, float64 for float64, and float32 for other floats.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.compiling.compat import intrinsic, types
from workbench_kernels.params import Address, Count, Float32, Index, Word64

WARP = 32
MAX_CLUSTER = 8  # blocks
ARRIVAL = 1 << 32  # what a block adds to a barrier's counter, whose low half is left to the caller
# About half a minute. A kernel broken by an edit then fails, instead of holding the GPU for ever.
_MAX_POLLS = 1 << 26

Pair = tuple[Float32, Float32]
Number = Any  # an integer or a float of any width

_cluster_arrival = ptx.instruction(
    "{ barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned; }", memory=True, since=90, plain=ptx.never
)
cluster_barrier = ptx.instruction(
    "{ barrier.cluster.arrive.release.aligned; barrier.cluster.wait.acquire.aligned; }",
    memory=True,
    since=90,
    plain=ptx.never,
)
_store_pair_in_block = ptx.instruction(
    "{ .reg .b32 there; mapa.shared::cluster.u32 there, $0, $1; st.shared::cluster.v2.f32 [there], {$2, $3}; }",
    "",
    "u32 u32 f32 f32",
    memory=True,
    since=90,
    plain=ptx.never,
)
_load_acquire = ptx.instruction(
    "ld.acquire.gpu.global.u64 $0, [$1];", "u64", "u64", memory=True, plain=lambda address: _read_counter(address)
)
_add_release = ptx.instruction(
    "red.release.gpu.global.add.u64 [$0], $1;",
    "",
    "u64 u64",
    memory=True,
    plain=lambda address, amount: _add_to_counter(address, amount),
)


# Within a warp


@intrinsic
def _widened(typing_context: Any, value: Any) -> Any:
    """The number in the type that it is reduced in."""
    if isinstance(value, types.Integer | types.Boolean):
        wide = types.int64
    elif isinstance(value, types.Number) and not isinstance(value, types.Complex):
        wide = types.float64 if value == types.float64 else types.float32
    else:
        return None
    return wide(value), lambda context, builder, signature, values: context.cast(builder, values[0], value, wide)


def warp_sum(value: Number) -> Number:
    """The sum of `value` over the 32 threads of a warp."""
    total = _widened(value)
    for step in ptx.unrolled(5):
        total += cuda.shfl_xor_sync(ptx.FULL_WARP, total, 16 >> step)
    return total


def warp_max(value: Number) -> Number:
    """The largest `value` in a warp that is not NaN."""
    largest = _widened(value)
    for step in ptx.unrolled(5):
        largest = max(largest, cuda.shfl_xor_sync(ptx.FULL_WARP, largest, 16 >> step))
    return largest


def sum_over_lanes(value: Float32, nearest: Index, stop: Index) -> Float32:
    """The sum over the lanes whose numbers differ only in the bits from `nearest` up to, but without, `stop`.

    Both should be constants.
    """
    for step in ptx.unrolled(5):
        if nearest <= 1 << step < stop:
            value += ptx.shuffle_xor(value, 1 << step)
    return value


def _butterfly(merge: Callable[[Float32, Float32], Float32], value: Float32, lanes: Index) -> Float32:
    if lanes >= WARP:
        for step in ptx.unrolled(5):
            value = merge(value, ptx.shuffle_xor(value, 1 << step))
        return value
    distance = np.uint32(1)
    while distance < lanes:
        value = merge(value, ptx.shuffle_xor(value, distance))
        distance = np.uint32(2 * distance)
    return value


def _add(a: Float32, b: Float32) -> Float32:
    return a + b


def _larger(a: Float32, b: Float32) -> Float32:
    return ptx.maximum(a, b)


def _larger_or_nan(a: Float32, b: Float32) -> Float32:
    return ptx.maximum_or_nan(a, b)


def subwarp_sum(value: Float32, lanes: Index) -> Float32:
    """The sum over each run of `lanes` threads in a warp; `lanes` is a power of two, and need not be a constant."""
    return _butterfly(_add, value, lanes)


def subwarp_max(value: Float32, lanes: Index) -> Float32:
    """Like `subwarp_sum`, for the largest value that is not NaN."""
    return _butterfly(_larger, value, lanes)


def subwarp_max_or_nan(value: Float32, lanes: Index) -> Float32:
    return _butterfly(_larger_or_nan, value, lanes)


def warp_scan(value: Number) -> Number:
    """The sum of `value` over this thread and those before it in its warp.

    >>> @launch.kernel
    ... def example(y: launch.Out[np.int64]):
    ...     y[cuda.threadIdx.x] = warp_scan(2)
    >>> y = np.zeros(32, np.int64)
    >>> example.launch(y, grid=1, block=32)
    >>> y[:3].tolist()
    [2, 4, 6]
    """
    total = _widened(value)
    for step in ptx.unrolled(5):
        earlier = cuda.shfl_up_sync(ptx.FULL_WARP, total, 1 << step)
        if cuda.threadIdx.x & (WARP - 1) >= 1 << step:
            total += earlier
    return total


# Within a block or a cluster


def _one_from_each_warp(value: Number, neutral: Number) -> Number:
    partials = cuda.shared.array(WARP, type(value))
    lane = cuda.threadIdx.x & 31
    if lane == 0:
        partials[cuda.threadIdx.x >> 5] = value
    cuda.syncthreads()
    mine = partials[lane] if lane < cuda.blockDim.x >> 5 else neutral
    # The next reduction uses the same array.
    cuda.syncthreads()
    return mine


def block_sum(value: Number) -> Number:
    """The sum of `value` over a one-dimensional block of whole warps."""
    in_warp = warp_sum(value)
    return warp_sum(_one_from_each_warp(in_warp, type(in_warp)(0)))


def block_max(value: Number) -> Number:
    """The largest `value` that is not NaN in a one-dimensional block of whole warps."""
    in_warp = warp_max(value)
    return warp_max(_one_from_each_warp(in_warp, in_warp))


def _from_lane_before(value: Number) -> Number:
    """0 in the first lane. Subtracting a thread's own float from its sum would lose the smaller ones before it."""
    earlier = cuda.shfl_up_sync(ptx.FULL_WARP, value, 1)
    return earlier if cuda.threadIdx.x & (WARP - 1) else type(value)(0)


def block_scan(value: Number) -> tuple[Number, Number]:
    """The sums of `value` over the threads before this one, and over all, in a 1-D block of whole warps.

    >>> @launch.kernel
    ... def example(y: launch.Out[np.int64]):
    ...     y[cuda.threadIdx.x] = block_scan(2)[0]
    >>> y = np.zeros(64, np.int64)
    >>> example.launch(y, grid=1, block=64)
    >>> int(y[40])
    80
    """
    lane, warp = cuda.threadIdx.x & (WARP - 1), cuda.threadIdx.x >> 5
    in_warp = warp_scan(value)
    of_warps = cuda.shared.array(WARP, type(in_warp))
    if lane == WARP - 1:
        of_warps[warp] = in_warp
    cuda.syncthreads()
    own = of_warps[lane] if lane < cuda.blockDim.x >> 5 else type(in_warp)(0)
    # The next scan uses the same array.
    cuda.syncthreads()
    through = warp_scan(own)
    before_warp = cuda.shfl_sync(ptx.FULL_WARP, _from_lane_before(through), warp)
    return before_warp + _from_lane_before(in_warp), cuda.shfl_sync(ptx.FULL_WARP, through, WARP - 1)


def reduce_pair(in_warp: Callable[[Pair, Index], Pair], pair: Pair, neutral: Pair, blocks: Index) -> Pair:
    """Reduce two values at once over the `blockDim.x` threads of each of a cluster's `blocks` blocks.

    `in_warp(pair, lanes)` reduces over runs of `lanes` threads, and `neutral` changes nothing in it. `blockDim.x` is a
    power of two up to a warp, and then each `threadIdx.y` has its own result, or it is a whole number of warps.
    """
    of_warps = cuda.shared.array((WARP, 2), np.float32, alignment=8)
    of_blocks = cuda.shared.array((MAX_CLUSTER, 2), np.float32, alignment=8)
    thread, warps = cuda.threadIdx.x, np.uint32(cuda.blockDim.x >> 5)
    lane = thread & (WARP - 1)
    pair = in_warp(pair, np.uint32(cuda.blockDim.x))
    if warps > 1:
        # The first barrier of each level waits for the readers of an earlier call.
        cuda.syncthreads()
        if lane == 0:
            ptx.store_floats(of_warps, 2 * (thread >> 5), pair)
        cuda.syncthreads()
        pair = in_warp(ptx.load_floats(of_warps, 2 * lane, 2) if lane < warps else neutral, np.uint32(WARP))
    if blocks > 1:
        # It also shows that the other blocks have started, without which their memory must not be written.
        _cluster_arrival()
        if thread < blocks:
            mine = ptx.shared_address(of_blocks, 2 * (cuda.blockIdx.x & (blocks - 1)))
            _store_pair_in_block(mine, thread, pair[0], pair[1])
        cluster_barrier()
        pair = in_warp(ptx.load_floats(of_blocks, 2 * (thread & (blocks - 1)), 2), np.uint32(blocks))
    return pair


# Across a grid whose blocks all run at once, as `cooperative=True` ensures. `counter` is the address of a uint64 that
# starts at zero and only ever grows.


def arrive(counter: Address) -> None:
    """Publish all that this block has written, and count it in."""
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        _add_release(counter, ARRIVAL)


def await_arrivals(counter: Address, arrivals: Count) -> Count:
    """For one thread, after which its block must synchronise. Returns the counter's low half."""
    for _ in ptx.rolled(_MAX_POLLS):
        word = np.int64(_load_acquire(counter))
        if word >> 32 >= arrivals:
            return np.int32(word)
    ptx.trap()
    return np.int32(0)


def grid_barrier(counter: Address, passed: Count) -> Count:
    """Wait for every block of a 1-D grid. `passed` counts this counter's barriers, and is returned plus 1."""
    arrive(counter)
    if cuda.threadIdx.x == 0:
        await_arrivals(counter, (passed + 1) * cuda.gridDim.x)
    cuda.syncthreads()
    return passed + 1


def _read_counter(address: Address) -> Word64:
    return ptx.at_address(address, 1, np.uint64)[0]


def _add_to_counter(address: Address, amount: Word64) -> None:
    cuda.atomic.add(ptx.at_address(address, 1, np.uint64), 0, amount)
