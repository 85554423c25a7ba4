"""Sums, maxima and barriers over the threads of a warp, a block or a cluster of blocks.

Every thread of the group must make the call, and every thread gets the same bits. Values are float32.
"""

from collections.abc import Callable

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.params import Float32, Index

WARP = 32
MAX_CLUSTER = 8  # blocks

Pair = tuple[Float32, Float32]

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


# Within a warp


def warp_sum(value: Float32) -> Float32:
    """The sum of `value` over the 32 threads of a warp."""
    total = np.float32(value)
    for step in ptx.unrolled(5):
        total += ptx.shuffle_xor(total, 16 >> step)
    return total


def warp_max(value: Float32) -> Float32:
    """The largest `value` in a warp that is not NaN."""
    largest = np.float32(value)
    for step in ptx.unrolled(5):
        largest = ptx.maximum(largest, ptx.shuffle_xor(largest, 16 >> step))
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


def subwarp_sum(value: Float32, lanes: Index) -> Float32:
    """The sum over each run of `lanes` threads in a warp; `lanes` is a power of two, and need not be a constant."""
    return _butterfly(_add, value, lanes)


def subwarp_max(value: Float32, lanes: Index) -> Float32:
    """Like `subwarp_sum`, for the largest value that is not NaN."""
    return _butterfly(_larger, value, lanes)


# Within a block or a cluster


def _one_from_each_warp(value: Float32, neutral: Float32) -> Float32:
    partials = cuda.shared.array(WARP, np.float32)
    lane = cuda.threadIdx.x & 31
    if lane == 0:
        partials[cuda.threadIdx.x >> 5] = value
    cuda.syncthreads()
    mine = partials[lane] if lane < cuda.blockDim.x >> 5 else neutral
    # The next reduction uses the same array.
    cuda.syncthreads()
    return mine


def block_sum(value: Float32) -> Float32:
    """The sum of `value` over a one-dimensional block of whole warps."""
    return warp_sum(_one_from_each_warp(warp_sum(value), np.float32(0)))


def block_max(value: Float32) -> Float32:
    """The largest `value` that is not NaN in a one-dimensional block of whole warps."""
    return warp_max(_one_from_each_warp(warp_max(value), np.float32(-np.inf)))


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
