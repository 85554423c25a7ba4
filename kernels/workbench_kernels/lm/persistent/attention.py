"""softmax(q @ keys.T / sqrt(d)) @ values, for the new position of each sequence.

A task is one key/value head of one sequence, with the query heads that share it. One block does it, or several if the
context is long: each then takes a split of the cached keys, and they merge their results through packets in device
memory. If there are more tasks than blocks, a block does several in turn.

Cached keys and values come through the ring, a slot of each at a time, with consecutive keys along a slot's rows.
Softmax does not care about their order, so the 16 keys of an mma are one from each row, which avoids bank conflicts.
Each warp keeps an online softmax of its own. The new key never passes through the cache: it is a ninth part beside the
eight warps', which `new_position` prepares.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import cuda

from workbench_kernels import hopper, ptx
from workbench_kernels.collectives import WARP, sum_over_lanes
from workbench_kernels.lm.persistent import mailboxes, ring
from workbench_kernels.lm.persistent.layout import (
    ABSENT,
    MAX_HEAD_WIDTH,
    MAX_HEADS_PER_GROUP,
    THREADS,
    TILE_ROWS,
    WARPS,
    WINDOW,
    Block,
    Dims,
    Sums,
    entry,
    lane_index,
    load_pair,
    load_word,
    mma,
    quotient,
    store_floats,
    sync_warps,
    thread_index,
)
from workbench_kernels.lm.projections import LOG2_E
from workbench_kernels.params import Address, Array, Count, Float32, Index, Registers

PARTS = WARPS + 1
PARTS_BARRIER = 2
# block.small holds each part's row_max and row_sum, and then the new value.
NEW_VALUE = 2 * PARTS * MAX_HEADS_PER_GROUP
SMALL_FLOATS = NEW_VALUE + MAX_HEAD_WIDTH
_MAX_TILES = 2
_MAX_SQUARES = MAX_HEAD_WIDTH // 16
CACHED_WORDS = 2, _MAX_SQUARES, 4
_LEAST_SPLIT_KEYS = 128
# Finite, so that a part that never meets a key computes no inf - inf.
_NO_SCORE = np.float32(-3e38)


class Share(NamedTuple):
    """A block's work on one task in one layer. It has none if split >= splits."""

    task: Index
    sequence: Index
    group: Index
    position: Index
    split: Index
    splits: Count
    first_key: Index
    stop_key: Index


def turns(dims: Dims, block: Block) -> Count:
    """How many shares the block has in each layer."""
    shares = block.sequences * dims.groups * block.most_splits
    return quotient(shares + dims.blocks - 1 - cuda.blockIdx.x, dims.blocks)


def share_of(dims: Dims, block: Block, layer: Index, turn: Index) -> Share:
    number, tasks = turn * dims.blocks + cuda.blockIdx.x, block.sequences * dims.groups
    split = quotient(number, tasks)
    task = np.int64(np.uint32(number - split * tasks))
    sequence = quotient(task, dims.groups)
    group, position = task - sequence * dims.groups, np.int64(load_word(block.positions, sequence))
    window = entry(block, layer, WINDOW)
    keys = position if window == ABSENT else min(position, window - 1)
    splits, length = 1, keys
    if keys > dims.unsplit_keys:
        splits = min(block.most_splits, quotient(keys + _LEAST_SPLIT_KEYS - 1, _LEAST_SPLIT_KEYS))
        length = quotient(keys + splits - 1, splits)
    first = position - keys + split * length
    return Share(task, sequence, group, position, split, splits, first, min(position, first + length))


def _keys_per_row(dims: Dims) -> int:
    """Each warp gets two tiles of narrow keys, or one of wide keys."""
    return _MAX_TILES * WARPS if dims.head_width <= MAX_HEAD_WIDTH // _MAX_TILES else WARPS


def group_heads(dims: Dims) -> int:
    return dims.heads // dims.groups


def cache_index(dims: Dims, block: Block, share: Share, cache: Array, layer: Index, position: Index) -> Index:
    return ((layer * block.sequences * dims.groups + share.task) * cache.shape[3] + position) * dims.head_width


def query_word(dims: Dims, head: Index) -> int:
    """block.inputs holds the warps' weighted values as float32 [WARPS, heads, d], and then the queries."""
    return WARPS * group_heads(dims) * dims.head_width + head * (dims.head_width // 2 + 4)


def feed(dims: Dims, block: Block, share: Share, layer: Index, keys: Array, values: Array) -> None:
    per_row, own_keys = _keys_per_row(dims), max(0, share.stop_key - share.first_key)
    slots = quotient(own_keys + TILE_ROWS * per_row - 1, TILE_ROWS * per_row) if share.split < share.splits else 0
    for slot in ptx.rolled(2 * slots):
        first = share.first_key + (slot >> 1) * TILE_ROWS * per_row
        count = min(TILE_ROWS * per_row, share.stop_key - first)
        start = cache_index(dims, block, share, keys, layer, first + lane_index() * per_row)
        own = min(per_row, count - lane_index() * per_row) * dims.head_width
        source = ptx.address(values, start) if slot & 1 else ptx.address(keys, start)
        ring.fill(block, source, own, count * dims.head_width)


def score_scale(dims: Dims) -> Float32:
    return np.float32(LOG2_E / math.sqrt(dims.head_width))


def statistics_index(part: Index, head: Index) -> Index:
    return 2 * (part * MAX_HEADS_PER_GROUP + head)


def _is_cached(dims: Dims, block: Block, tile: Index, i: Index, remaining: Count) -> np.bool_:
    """Whether there is a key for the i-th of this lane's four scores in a tile."""
    row = 2 * (lane_index() & 3) + (i & 1) + 8 * (i >> 1)
    return np.int32(row * _keys_per_row(dims) + block.warp + tile * WARPS) < np.int32(remaining)


def load_cached(dims: Dims, block: Block, remaining: Count, cached: Registers) -> None:
    """Move the warp's next keys and values, if any remain, from the ring to `cached`, whose shape is CACHED_WORDS."""
    lane, squares = lane_index(), dims.head_width // 16
    key_offset = ((lane & 7) + 8 * (lane >> 4)) * ring.ROW_BYTES + 2 * (lane & 8)
    value_offset = (lane & 15) * ring.ROW_BYTES + 16 * (lane >> 4)
    if remaining > 0:
        for is_value in ptx.unrolled(2):
            slot = ring.take(block)
            for tile in ptx.unrolled(_keys_per_row(dims) // WARPS):
                start = slot + 2 * dims.head_width * (block.warp + tile * WARPS)
                for k in ptx.unrolled(squares):
                    if is_value:
                        words = ptx.load_transposed(start + value_offset + 32 * k)
                    else:
                        words = ptx.load_matrices(start + key_offset + 32 * k)
                    for i in ptx.unrolled(4):
                        # Where a slot has no value it holds old bytes, and even a weight of zero would not hide a NaN.
                        mask = 0xFFFF if _is_cached(dims, block, tile, 2 * (i & 1), remaining) else 0
                        mask |= 0xFFFF0000 if _is_cached(dims, block, tile, 2 * (i & 1) + 1, remaining) else 0
                        cached[is_value, tile * squares + k, i] = words[i] & mask if is_value else words[i]
            ring.release(slot)
    else:
        # Left as they are, these registers would be reserved from one layer to the next.
        for i in ptx.unrolled(cached.size):
            cached[i // (4 * _MAX_SQUARES), i // 4 % _MAX_SQUARES, i % 4] = 0


def attend_to_cache(dims: Dims, block: Block, share: Share, cached: Registers, like: Array) -> None:
    """`cached` holds the first keys. Leaves each warp's part in shared memory. Four lanes own a head, as in mma."""
    lane, warp, width, per_row = lane_index(), block.warp, dims.head_width, _keys_per_row(dims)
    head, squares, tiles = min(lane >> 2, group_heads(dims) - 1), width // 16, per_row // WARPS
    queries, acc = cuda.local.array((_MAX_SQUARES, 2), np.uint32), cuda.local.array((_MAX_SQUARES, 4), np.float32)
    scores = cuda.local.array((_MAX_TILES, 4), np.float32)
    zero, none = np.float32(0), np.uint32(0)
    for k in ptx.unrolled(squares):
        for half in ptx.unrolled(2):
            word = query_word(dims, head) + 8 * k + 4 * half + (lane & 3)
            queries[k, half] = load_word(block.inputs, word)
            acc[k, 2 * half] = acc[k, 2 * half + 1] = zero
    row_max, row_sum, remaining = _NO_SCORE, zero, share.stop_key - share.first_key
    while remaining > 0:
        old_max = row_max
        for tile in ptx.unrolled(tiles):
            upper = lower = zero, zero, zero, zero
            for k in ptx.unrolled(squares):
                query, key = (queries[k, 0], none, queries[k, 1], none), ptx.take(cached, 4 * (tile * squares + k), 4)
                upper, lower = mma(dims, query, key[0], key[1], upper), mma(dims, query, key[2], key[3], lower)
            products = upper[0], upper[1], lower[0], lower[1]
            for i in ptx.unrolled(4):
                score = products[i] * score_scale(dims)
                scores[tile, i] = score if _is_cached(dims, block, tile, i, remaining) else np.float32(-np.inf)
                row_max = ptx.maximum(row_max, scores[tile, i])
        row_max = ptx.maximum(row_max, ptx.shuffle_xor(row_max, 1))
        row_max = ptx.maximum(row_max, ptx.shuffle_xor(row_max, 2))
        rescale = ptx.exp2(old_max - row_max)
        row_sum *= rescale
        for k in ptx.unrolled(squares):
            for i in ptx.unrolled(4):
                acc[k, i] *= rescale

        for tile in ptx.unrolled(tiles):
            for i in ptx.unrolled(4):
                scores[tile, i] = ptx.exp2(scores[tile, i] - row_max)
                row_sum += scores[tile, i]
            packed = ptx.pack(like, ptx.take(scores, 4 * tile, 4))
            for k in ptx.unrolled(squares):
                # The weights' upper eight rows serve the first eight columns, and their lower rows the others.
                value, sums = ptx.take(cached, 4 * (_MAX_SQUARES + tile * squares + k), 4), ptx.take(acc, 4 * k, 4)
                sums = mma(dims, (packed[0], none, packed[1], none), value[0], value[1], sums)
                sums = mma(dims, (none, packed[0], none, packed[1]), value[2], value[3], sums)
                acc[k, 0], acc[k, 1], acc[k, 2], acc[k, 3] = sums
        remaining -= TILE_ROWS * per_row
        load_cached(dims, block, remaining, cached)

    row_sum = sum_over_lanes(row_sum, 1, 4)
    if lane >> 2 < group_heads(dims):
        part = (warp * group_heads(dims) + head) * width
        for k in ptx.unrolled(2 * squares):
            store_floats(block.inputs, part + 8 * k + 2 * (lane & 3), ptx.take(acc, 2 * k, 2))
        store_floats(block.small, statistics_index(warp, head), (row_max, row_sum))
    hopper.barrier_sync(PARTS_BARRIER, PARTS * WARP)


def output_pairs(dims: Dims) -> int:
    """How many pairs of outputs a task has."""
    return group_heads(dims) * dims.head_width // 2


def _packet(
    dims: Dims, block: Block, share: Share, packets: Array[np.uint32], layer: Index, pair: Index, split: Index
) -> Address:
    """The address of a split's row_max, row_sum and two weighted values."""
    task = layer * block.sequences * dims.groups + share.task
    return ptx.address(packets, 4 * ((task * output_pairs(dims) + pair) * block.most_splits + split))


def _post_output(
    dims: Dims, block: Block, share: Share, mailbox: Address, like: Array, pair: Index, merged: Sums
) -> None:
    scale = ptx.reciprocal(merged[1])
    word = ptx.pack(like, (merged[2] * scale, merged[3] * scale))[0]
    column = 2 * (share.group * output_pairs(dims) + pair)
    mailboxes.post(mailboxes.place(block, mailbox, share.sequence, column), word)


def merge_warps(
    dims: Dims, block: Block, share: Share, layer: Index, packets: Array[np.uint32], mailbox: Address, like: Array
) -> None:
    """A thread merges the parts of two outputs, and posts them, or their packet if there are other splits."""
    pair = thread_index()
    while pair < output_pairs(dims):
        head, row_max = quotient(pair, dims.head_width // 2), _NO_SCORE
        for part in ptx.unrolled(PARTS):
            row_max = ptx.maximum(row_max, load_pair(block.small, statistics_index(part, head))[0])
        row_sum = first = second = np.float32(0)
        for part in ptx.unrolled(PARTS):
            part_max, part_sum = load_pair(block.small, statistics_index(part, head))
            rescale = ptx.exp2(part_max - row_max)
            if part < WARPS:
                value = load_pair(block.inputs, 2 * (part * output_pairs(dims) + pair))
            else:
                value = load_pair(block.small, NEW_VALUE + 2 * pair - head * dims.head_width)
            row_sum, first, second = (
                row_sum + rescale * part_sum,
                first + rescale * value[0],
                second + rescale * value[1],
            )
        if share.splits == 1:
            _post_output(dims, block, share, mailbox, like, pair, (row_max, row_sum, first, second))
        else:
            at, bits = _packet(dims, block, share, packets, layer, pair, share.split), ptx.float_bits
            mailboxes.post_packet(at, bits(row_max), bits(row_sum), bits(first), bits(second))
        pair += THREADS
    # The next phase overwrites block.inputs.
    sync_warps()


def merge_splits(
    dims: Dims, block: Block, share: Share, layer: Index, packets: Array[np.uint32], mailbox: Address, like: Array
) -> None:
    """The task's blocks share its pairs of outputs. Neighbouring lanes read a pair's packets, and leave them EMPTY."""
    floats = ptx.at_shared_address(block.small, 0, np.float32)  # only for its type
    lane_bits = 32 - np.int64(cuda.clz(np.int32(share.splits - 1)))
    lanes, split = 1 << lane_bits, lane_index() & ((1 << lane_bits) - 1)
    first_pair = (block.warp * share.splits + share.split) * WARP >> lane_bits
    while first_pair < output_pairs(dims):
        pair = first_pair + (lane_index() >> lane_bits)
        is_reader = pair < output_pairs(dims) and split < share.splits
        at = _packet(dims, block, share, packets, layer, pair, split)
        words, polls = ptx.pack(floats, (_NO_SCORE, np.float32(0), np.float32(0), np.float32(0))), np.uint32(0)
        waiting = True
        while waiting:
            if is_reader:
                words = mailboxes.peek_vector(at)
            waiting, polls = mailboxes.keep_waiting(mailboxes.is_incomplete(words), polls)
        if is_reader:
            mailboxes.empty_packet(at)
        own = ptx.unpack(floats, words)
        row_max = own[0]
        for step in ptx.unrolled(5):
            row_max = ptx.maximum(row_max, ptx.shuffle_xor(row_max, (1 << step) & (lanes - 1)))
        rescale = ptx.exp2(own[0] - row_max)
        row_sum, first, second = own[1] * rescale, own[2] * rescale, own[3] * rescale
        for step in ptx.unrolled(5):
            if 1 << step < lanes:
                row_sum += ptx.shuffle_xor(row_sum, 1 << step)
                first += ptx.shuffle_xor(first, 1 << step)
                second += ptx.shuffle_xor(second, 1 << step)
        if pair < output_pairs(dims) and split == 0:
            _post_output(dims, block, share, mailbox, like, pair, (row_max, row_sum, first, second))
        first_pair += THREADS * share.splits >> lane_bits
