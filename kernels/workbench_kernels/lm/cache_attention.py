"""Attention of one new position against the key/value cache.

queries and out are float32 [B, H, d]; keys and values are [B, G, capacity, d] in the model's type; d is a multiple of
8, up to 256. The grid is (B, H), so a block owns one head of one sequence. A team of neighbouring lanes, 8 columns
each, takes every so-manyth key and keeps a running softmax of its own. The teams merge them once, at the end.
"""

import math
from typing import TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.collectives import WARP, block_max, sum_over_lanes
from workbench_kernels.lm.projections import LINE_BYTES, LOG2_E, VECTOR, prefetch
from workbench_kernels.params import Const, In, Out

F = TypeVar("F")

THREADS = 512
WARPS = THREADS // WARP
MAX_HEAD_WIDTH = WARP * VECTOR
# A team loads this many keys and values before it uses the first.
KEYS_IN_FLIGHT = 4


def attend_to_cache(
    queries: In[np.float32],
    keys: In[F],
    values: In[F],
    positions: In[np.int32],
    out: Out[np.float32],
    head_width: Const[int],
    team: Const[int],
) -> None:
    """`team` is the least power of two that is at least d/8."""
    sequence, head, thread = cuda.blockIdx.x, cuda.blockIdx.y, np.int64(cuda.threadIdx.x)
    heads, groups, capacity = queries.shape[1], keys.shape[1], keys.shape[2]
    group = np.int64(np.uint32(head * groups) // np.uint32(heads))
    cache_start = (sequence * groups + group) * capacity * head_width
    head_start = (sequence * heads + head) * head_width

    # The weights have pushed the cache out of L2 since the last step.
    ptx.release_next_kernel()
    ahead = thread * (LINE_BYTES // ptx.item_bytes(keys))
    if ahead < capacity * head_width:
        prefetch(ptx.address(keys, cache_start + ahead))
        prefetch(ptx.address(values, cache_start + ahead))
    ptx.await_previous_kernel()

    teams, own_team = THREADS // team, np.int64(np.uint32(thread) // np.uint32(team))
    has_columns = (thread & (team - 1)) * VECTOR < head_width
    column = (thread & (team - 1)) * VECTOR if has_columns else 0
    query = ptx.load_floats(queries, head_start + column, VECTOR)
    scale = np.float32(LOG2_E / math.sqrt(head_width)) if has_columns else np.float32(0)
    last = np.int64(positions[sequence])

    # Finite, so that a team that never meets a key computes no inf - inf.
    largest, total = np.float32(-3e38), np.float32(0)
    mixed = cuda.local.array(VECTOR, np.float32)
    scores = cuda.local.array(KEYS_IN_FLIGHT, np.float32)
    for i in ptx.unrolled(VECTOR):
        mixed[i] = 0
    first = 0
    while first <= last:
        earlier = largest
        for k in ptx.unrolled(KEYS_IN_FLIGHT):
            position = first + k * teams + own_team
            key = ptx.load_floats(keys, cache_start + min(position, last) * head_width + column, VECTOR)
            score = np.float32(0)
            for i in ptx.unrolled(VECTOR):
                score += query[i] * key[i]
            score = sum_over_lanes(score * scale, 1, team)
            scores[k] = score if position <= last else np.float32(-np.inf)
            largest = ptx.maximum(largest, scores[k])
        fade = ptx.exp2(earlier - largest)
        total *= fade
        for i in ptx.unrolled(VECTOR):
            mixed[i] *= fade
        for k in ptx.unrolled(KEYS_IN_FLIGHT):
            position = min(first + k * teams + own_team, last)
            value = ptx.load_floats(values, cache_start + position * head_width + column, VECTOR)
            weight = ptx.exp2(scores[k] - largest)
            total += weight
            for i in ptx.unrolled(VECTOR):
                mixed[i] += weight * value[i]
        first += KEYS_IN_FLIGHT * teams

    warp_mixed = cuda.shared.array((WARPS, head_width), np.float32)
    warp_total = cuda.shared.array(WARPS, np.float32)
    fade = ptx.exp2(largest - block_max(largest))
    warp, in_first_team = thread >> 5, thread & 31 < team
    for i in ptx.unrolled(VECTOR):
        merged = sum_over_lanes(mixed[i] * fade, team, WARP)
        if in_first_team and has_columns:
            warp_mixed[warp, column + i] = merged
    total = sum_over_lanes(total * fade, team, WARP)
    if thread & 31 == 0:
        warp_total[warp] = total
    cuda.syncthreads()
    if thread < head_width:
        merged = total = np.float32(0)
        for each in ptx.unrolled(WARPS):
            merged += warp_mixed[each, thread]
            total += warp_total[each]
        ptx.store_floats(out, head_start + thread, (merged * ptx.reciprocal(total),))
