"""RoPE, the cache's update and attention, for one new position p of each sequence:

    keys[p], values[p] = rope(k), v
    out = softmax(rope(q) @ keys[: p + 1].T / sqrt(d)) @ values[: p + 1]

qkv is [B, (H + 2 G) d] and out is [B, H d], in any float type. keys and values are [B, G, capacity, D], where D is d
padded with zeros to a multiple of 8, up to 256. A block owns a few query heads that share their keys, and one split of
those keys. Within it, D / 8 neighbouring lanes read a key together, and keep an online softmax of their own for each
head. If the context is long enough to be split, the block that finishes last merges the splits' results.
"""

import math
from typing import NamedTuple, TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.collectives import WARP, sum_over_lanes, warp_sum
from workbench_kernels.lm.projections import LINE_BYTES, LOG2_E, VECTOR
from workbench_kernels.params import Array, Atomic, Const, Count, Float32, In, Index, InOut, Out, Shared

F = TypeVar("F")
X = TypeVar("X")

MAX_THREADS = 256
MAX_HEAD_WIDTH = WARP * VECTOR
MAX_BLOCK_HEADS = 4
# A lane loads this many keys and values, and this many parts of a merge, before it uses the first.
_KEYS_IN_FLIGHT, _PARTS_IN_FLIGHT = 4, 8
_MAX_PAIRS_PER_LANE = MAX_HEAD_WIDTH // 2 // WARP
# Finite, so that lanes that never meet a key compute no inf - inf.
_NO_SCORE = np.float32(-3e38)


class Layout(NamedTuple):
    heads: int
    groups: int
    head_width: int
    padded_width: int
    key_lanes: int  # the least power of two that is at least D / 8
    block_heads: int
    warps: int
    least_split_keys: int


class Task(NamedTuple):
    """What a block attends with: query heads first_head to last_head, which all belong to one group."""

    sequence: Index
    group: Index
    first_head: Index
    last_head: Index


def blocks_per_group(layout: Layout) -> int:
    return ceil_div(layout.heads // layout.groups, layout.block_heads)


def _own_task(layout: Layout) -> Task:
    number, chunk = divmod(np.uint32(cuda.blockIdx.x), np.uint32(blocks_per_group(layout)))
    sequence, group = divmod(number, np.uint32(layout.groups))
    per_group = layout.heads // layout.groups
    first = group * per_group + chunk * layout.block_heads
    return Task(
        np.int64(sequence), np.int64(group), first, min(first + layout.block_heads, (group + 1) * per_group) - 1
    )


def _rotate_head(
    layout: Layout, qkv: Array, start: Index, gains: Array | None, eps: Float32, angles: Array, out: Array, at: Index
) -> None:
    """A warp applies QK-norm, if there are gains, and RoPE to the head at qkv[start], and stores it at out[at]."""
    half, lane = layout.head_width // 2, np.int64(cuda.threadIdx.x & 31)
    pairs, squares = cuda.local.array((_MAX_PAIRS_PER_LANE, 4), np.float32), np.float32(0)
    for i in ptx.unrolled(ceil_div(half, WARP)):
        column = min(i * WARP + lane, half - 1)
        for side in ptx.unrolled(2):
            x = ptx.load_floats(qkv, start + side * half + column, 1)[0]
            if gains is not None:
                squares += x * x if i * WARP + lane < half else np.float32(0)
                x *= ptx.load_floats(gains, side * half + column, 1)[0]
            pairs[i, side], pairs[i, 2 + side] = x, ptx.load_floats(angles, side * half + column, 1)[0]
    scale = np.float32(1)
    if gains is not None:
        scale = ptx.reciprocal(math.sqrt(warp_sum(squares) * np.float32(1 / layout.head_width) + eps))
    for i in ptx.unrolled(ceil_div(half, WARP)):
        low, high, cos, sin = ptx.take(pairs, 4 * i, 4)
        if i * WARP + lane < half:
            ptx.store_floats(out, at + i * WARP + lane, ((low * cos - high * sin) * scale,))
            ptx.store_floats(out, at + half + i * WARP + lane, ((high * cos + low * sin) * scale,))


def _attend(
    layout: Layout, queries: Array, keys: Array, values: Array, start: Index, count: Index, parts: Array
) -> None:
    """Over `count` keys from element `start`. Leaves parts[warp, head] = (D weighted values, row_max, row_sum)."""
    thread, width, lanes = np.uint32(cuda.threadIdx.x), layout.padded_width, layout.key_lanes
    keys_at_once, own_key = layout.warps * WARP // lanes, np.int64(thread // np.uint32(lanes))
    has_columns = (thread & (lanes - 1)) * VECTOR < width
    column = (thread & (lanes - 1)) * VECTOR if has_columns else 0
    query = cuda.local.array((MAX_BLOCK_HEADS, VECTOR), np.float32)
    acc = cuda.local.array((MAX_BLOCK_HEADS, VECTOR), np.float32)
    row_max, row_sum = cuda.local.array(MAX_BLOCK_HEADS, np.float32), cuda.local.array(MAX_BLOCK_HEADS, np.float32)
    scores = cuda.local.array((MAX_BLOCK_HEADS, _KEYS_IN_FLIGHT), np.float32)
    places = cuda.local.array(_KEYS_IN_FLIGHT, np.int32)
    scale = np.float32(LOG2_E / math.sqrt(layout.head_width))
    for head in ptx.unrolled(layout.block_heads):
        row_max[head], row_sum[head] = _NO_SCORE, 0
        loaded = ptx.load_floats(queries, head * width + column, VECTOR)
        for i in ptx.unrolled(VECTOR):
            query[head, i] = loaded[i] * scale if has_columns and column + i < layout.head_width else np.float32(0)
            acc[head, i] = 0

    first = 0
    while first < count:
        for k in ptx.unrolled(_KEYS_IN_FLIGHT):
            # Lanes past the end read the last key and drop it: a branch would make each load wait for the one before.
            number = np.int32(first + k * keys_at_once + own_key)
            places[k] = min(number, np.int32(count - 1))
            key = ptx.load_floats(keys, start + places[k] * width + column, VECTOR)
            ptx.prefetch(ptx.address(values, start + places[k] * width + column))
            for head in ptx.unrolled(layout.block_heads):
                score = np.float32(0)
                for i in ptx.unrolled(VECTOR):
                    score += query[head, i] * key[i]
                scores[head, k] = score if number < np.int32(count) else np.float32(-np.inf)
        for head in ptx.unrolled(layout.block_heads):
            old_max = row_max[head]
            for k in ptx.unrolled(_KEYS_IN_FLIGHT):
                scores[head, k] = sum_over_lanes(scores[head, k], 1, lanes)
                row_max[head] = ptx.maximum(row_max[head], scores[head, k])
            rescale = ptx.exp2(old_max - row_max[head])
            row_sum[head] *= rescale
            for i in ptx.unrolled(VECTOR):
                acc[head, i] *= rescale
        for k in ptx.unrolled(_KEYS_IN_FLIGHT):
            value = ptx.load_floats(values, start + places[k] * width + column, VECTOR)
            for head in ptx.unrolled(layout.block_heads):
                weight = ptx.exp2(scores[head, k] - row_max[head])
                row_sum[head] += weight
                for i in ptx.unrolled(VECTOR):
                    acc[head, i] += weight * value[i]
        first += _KEYS_IN_FLIGHT * keys_at_once

    for head in ptx.unrolled(layout.block_heads):
        warp_max = row_max[head]
        for step in ptx.unrolled(5):
            if 1 << step >= lanes:
                warp_max = ptx.maximum(warp_max, ptx.shuffle_xor(warp_max, 1 << step))
        rescale = ptx.exp2(row_max[head] - warp_max)
        for i in ptx.unrolled(VECTOR):
            acc[head, i] = sum_over_lanes(acc[head, i] * rescale, lanes, WARP)
        statistics = warp_max, sum_over_lanes(row_sum[head] * rescale, lanes, WARP)
        part = ((thread >> 5) * layout.block_heads + head) * part_width(layout)
        if thread & 31 < lanes and has_columns:
            ptx.store_floats(parts, part + column, ptx.take(acc, head * VECTOR, VECTOR))
        if thread & 31 == 0:
            ptx.store_floats(parts, part + width, statistics)


def part_width(layout: Layout) -> int:
    return layout.padded_width + 4


def _merged(
    layout: Layout, parts: Array, first: Index, count: Index, head: Index, column: Index
) -> tuple[Float32, ...]:
    """Two neighbouring weighted values, row_max and row_sum, over parts[first : first + count]."""
    low = high = row_sum = np.float32(0)
    row_max = _NO_SCORE
    for start in range(0, count, _PARTS_IN_FLIGHT):
        for i in ptx.unrolled(_PARTS_IN_FLIGHT):
            part = ((first + min(start + i, count - 1)) * layout.block_heads + head) * part_width(layout)
            part_max, part_sum = ptx.load_floats(parts, part + layout.padded_width, 2)
            pair, old_max = ptx.load_floats(parts, part + column, 2), row_max
            row_max = ptx.maximum(old_max, part_max)
            rescale = ptx.exp2(old_max - row_max)
            weight = ptx.exp2(part_max - row_max) if start + i < count else np.float32(0)
            low, high = low * rescale + pair[0] * weight, high * rescale + pair[1] * weight
            row_sum = row_sum * rescale + part_sum * weight
    return low, high, row_max, row_sum


def _own_outputs(layout: Layout, task: Task) -> range:
    """Pairs of columns, numbered through the block's heads."""
    pairs = (task.last_head + 1 - task.first_head) * (layout.head_width // 2)
    return range(np.int64(cuda.threadIdx.x), pairs, layout.warps * WARP)


def _head_and_column(layout: Layout, pair: Index) -> tuple[Index, Index]:
    head, column = divmod(np.uint32(2 * pair), np.uint32(layout.head_width))
    return np.int64(head), np.int64(column)


def _finish(layout: Layout, task: Task, parts: Array, first: Index, count: Index, out: Array) -> None:
    start = (task.sequence * layout.heads + task.first_head) * layout.head_width
    for pair in _own_outputs(layout, task):
        head, column = _head_and_column(layout, pair)
        low, high, _, row_sum = _merged(layout, parts, first, count, head, column)
        ptx.store_floats(out, start + 2 * pair, (low * ptx.reciprocal(row_sum), high * ptx.reciprocal(row_sum)))


def extend_and_attend(
    layout: Const[Layout],
    qkv: In[X],
    query_gains: In[F] | None,
    key_gains: In[F] | None,
    eps: np.float32,
    rotations: In[np.float32],
    positions: In[np.int32],
    window: np.int32,
    keys: InOut[F],
    values: InOut[F],
    out: Out[X],
    split_parts: InOut[np.float32],
    arrivals: Atomic[np.int32],
    queries: Shared[np.float32],
    warp_parts: Shared[np.float32],
) -> None:
    """The grid is (tasks, most splits). A query sees the last `window` keys, its own included.

    split_parts is [tasks, most splits, block_heads, part_width]. arrivals is [tasks], and is zero between launches.
    """
    ptx.release_next_kernel()
    task, thread, width = _own_task(layout), np.int64(cuda.threadIdx.x), layout.padded_width
    position = np.int64(positions[task.sequence])
    visible: Count = min(position + 1, np.int64(window))
    length: Count = max(layout.least_split_keys, np.int64(np.uint32(visible - 1) // np.uint32(cuda.gridDim.y)) + 1)
    splits = np.int64(np.uint32(visible - 1) // np.uint32(length)) + 1
    if cuda.blockIdx.y >= splits:
        return
    # Splits are counted back from the new key, so the first one holds it.
    stop = position + 1 - cuda.blockIdx.y * length
    count: Count = min(length, visible - cuda.blockIdx.y * length)
    cache = (task.sequence * layout.groups + task.group) * keys.shape[2] * width
    start = cache + (stop - count) * width
    # The weights have pushed the cache out of L2 since the last step.
    ahead = thread * (LINE_BYTES // ptx.item_bytes(keys))
    if ahead < count * width:
        ptx.prefetch(ptx.address(keys, start + ahead))
        ptx.prefetch(ptx.address(values, start + ahead))
    ptx.await_previous_kernel()

    row, d = task.sequence * qkv.shape[1], layout.head_width
    angles = ptx.view(rotations, position * d, d, np.float32)
    for job in range(thread >> 5, layout.block_heads + (2 if cuda.blockIdx.y == 0 else 0), layout.warps):
        key = row + (layout.heads + task.group) * d
        if job < layout.block_heads:
            query = row + min(task.first_head + job, task.last_head) * d
            _rotate_head(layout, qkv, query, query_gains, eps, angles, queries, job * width)
        elif job == layout.block_heads:
            _rotate_head(layout, qkv, key, key_gains, eps, angles, keys, cache + position * width)
        else:
            for column in range(2 * (thread & 31), d, 2 * WARP):
                value = ptx.load_floats(qkv, key + layout.groups * d + column, 2)
                ptx.store_floats(values, cache + position * width + column, value)
    cuda.syncthreads()
    _attend(layout, queries, keys, values, start, count, warp_parts)
    cuda.syncthreads()
    if splits == 1:
        _finish(layout, task, warp_parts, 0, layout.warps, out)
        return

    first_part = cuda.blockIdx.x * cuda.gridDim.y
    for pair in _own_outputs(layout, task):
        head, column = _head_and_column(layout, pair)
        low, high, row_max, row_sum = _merged(layout, warp_parts, 0, layout.warps, head, column)
        part = ((first_part + cuda.blockIdx.y) * layout.block_heads + head) * part_width(layout)
        ptx.store_floats(split_parts, part + column, (low, high))
        if column == 0:
            ptx.store_floats(split_parts, part + width, (row_max, row_sum))
    cuda.threadfence()
    cuda.syncthreads()
    is_last = False
    if thread == 0:
        is_last = cuda.atomic.add(arrivals, cuda.blockIdx.x, 1) == splits - 1
    if cuda.syncthreads_or(np.int32(is_last)):
        cuda.threadfence()
        _finish(layout, task, split_parts, first_part, splits, out)
        arrivals[cuda.blockIdx.x] = 0


def store_prompts(
    layout: Const[Layout],
    qkv: In[F],
    sequences: In[np.int32],
    keys: InOut[F],
    values: InOut[F],
    words: Const[int],
) -> None:
    """Copy the keys and values in qkv [prompts, T, (H + 2 G) d] to those sequences' caches, `words` for each thread."""
    elements, length = 4 * words // ptx.item_bytes(qkv), qkv.shape[1]
    rest, piece = divmod(np.uint32(cuda.grid(1)), np.uint32(layout.head_width // elements))
    token, group = divmod(rest, np.uint32(layout.groups))
    prompt, position = divmod(token, np.uint32(length))
    if np.int64(prompt) < len(sequences):
        source = token * qkv.shape[2] + (layout.heads + group) * layout.head_width + piece * elements
        row = (sequences[prompt] * layout.groups + group) * keys.shape[2] + position
        target = row * layout.padded_width + piece * elements
        ptx.store_words(keys, target, ptx.load_words(qkv, source, words))
        ptx.store_words(values, target, ptx.load_words(qkv, source + layout.groups * layout.head_width, words))
