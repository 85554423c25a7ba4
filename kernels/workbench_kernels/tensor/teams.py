"""Reductions over the team of threads that owns a row (see rows.py): by shuffles, then between warps, then blocks."""

from typing import Any

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.collectives import WARP
from workbench_kernels.tensor import rows

MAX_CLUSTER = 8

_meet_cluster = ptx.instruction(
    "{ barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned; }", memory=True, since=90
)
_sync_cluster = ptx.instruction(
    "{ barrier.cluster.arrive.release.aligned; barrier.cluster.wait.acquire.aligned; }", memory=True, since=90
)
_store_in_block = ptx.instruction(
    "{ .reg .b32 there; mapa.shared::cluster.u32 there, $0, $1; st.shared::cluster.v2.f32 [there], {$2, $3}; }",
    "",
    "u32 u32 f32 f32",
    memory=True,
    since=90,
)


def _butterfly(merge: Any, value: Any, lanes: Any) -> Any:
    if lanes >= WARP:
        for step in ptx.unrolled(5):
            value = merge(value, ptx.shuffle_xor(value, 1 << step))
        return value
    distance = np.uint32(1)
    while distance < lanes:
        value = merge(value, ptx.shuffle_xor(value, distance))
        distance = np.uint32(2 * distance)
    return value


def _add(a: Any, b: Any) -> Any:
    return a + b


def _larger(a: Any, b: Any) -> Any:
    return ptx.maximum(a, b)


def lane_sum(value: Any, lanes: Any) -> Any:
    """Over each run of `lanes` threads in a warp; `lanes` is a power of two."""
    return _butterfly(_add, value, lanes)


def lane_max(value: Any, lanes: Any) -> Any:
    return _butterfly(_larger, value, lanes)


def combine(team: Any, over_lanes: Any, pair: Any) -> Any:
    """Reduce a pair of float32 with `over_lanes(pair, lanes)`. The whole block calls this, and gets the same bits."""
    of_warps = cuda.shared.array((WARP, 2), np.float32, alignment=8)
    of_blocks = cuda.shared.array((MAX_CLUSTER, 2), np.float32, alignment=8)
    thread, warps, blocks = cuda.threadIdx.x, np.uint32(cuda.blockDim.x >> 5), np.uint32(1 << team.block_bits)
    pair = over_lanes(pair, np.uint32(cuda.blockDim.x))
    if warps > 1:
        # The first barrier of each level waits for the readers of an earlier call.
        cuda.syncthreads()
        if thread & (WARP - 1) == 0:
            ptx.store_floats(of_warps, 2 * (thread >> 5), pair)
        cuda.syncthreads()
        pair = over_lanes(ptx.load_floats(of_warps, 2 * (thread & (warps - 1)), 2), warps)
    if blocks > 1:
        # It also shows that the other blocks have started, without which their memory must not be written.
        _meet_cluster()
        if thread < blocks:
            _store_in_block(ptx.shared_address(of_blocks, 2 * rows.rank_in_cluster(team)), thread, pair[0], pair[1])
        _sync_cluster()
        pair = over_lanes(ptx.load_floats(of_blocks, 2 * (thread & (blocks - 1)), 2), blocks)
    return pair


def _sum_first(pair: Any, lanes: Any) -> Any:
    return lane_sum(pair[0], lanes), np.float32(0)


def _sum_both(pair: Any, lanes: Any) -> Any:
    return lane_sum(pair[0], lanes), lane_sum(pair[1], lanes)


def total(team: Any, value: Any) -> Any:
    return combine(team, _sum_first, (value, np.float32(0)))[0]


def totals(team: Any, first: Any, second: Any) -> Any:
    return combine(team, _sum_both, (first, second))
