"""QK-norm and RoPE for the new position's queries and key, and the cache's update.

    q, k = rope(rmsnorm(q)), rope(rmsnorm(k))
    keys[position], values[position] = k, v

A warp takes a whole head, and a lane four of its columns. The cached keys wait only for the queries, which a warp each
prepares. Meanwhile a warp of its own deals with the new key and value.
"""

import numpy as np
from numba import cuda

from workbench_kernels import hopper, ptx
from workbench_kernels.collectives import WARP, warp_sum
from workbench_kernels.lm.persistent import attention, mailboxes
from workbench_kernels.lm.persistent.attention import NEW_VALUE, PARTS, PARTS_BARRIER, Share, group_heads
from workbench_kernels.lm.persistent.layout import (
    ABSENT,
    KEY_NORM,
    MAX_HEADS_PER_GROUP,
    QUERY_NORM,
    WARPS,
    Block,
    Dims,
    entry,
    lane_index,
    load_word,
    store_floats,
    store_words,
    sync_warps,
)
from workbench_kernels.params import Address, Array, Float32, Index, Word

# A lane's share of a head: two neighbouring columns, and the two that RoPE pairs with them.
Columns = tuple[Float32, ...]
_QUERIES_BARRIER = PARTS_BARRIER + 1


def _own_column(dims: Dims) -> Index:
    """Spare lanes repeat the last one's work."""
    return min(2 * lane_index(), dims.head_width // 2 - 2)


def _load_head(dims: Dims, array: Array, start: Index) -> Columns:
    at = start + _own_column(dims)
    return ptx.load_floats(array, at, 2) + ptx.load_floats(array, at + dims.head_width // 2, 2)


def _load_gains(dims: Dims, weights: Array, start: Index) -> Columns:
    if start == ABSENT:
        return np.float32(1), np.float32(1), np.float32(1), np.float32(1)
    return _load_head(dims, weights, start)


def _dot(dims: Dims, x: Columns, y: Columns) -> Float32:
    own = x[0] * y[0] + x[1] * y[1] + x[2] * y[2] + x[3] * y[3]
    return warp_sum(own if 4 * lane_index() < dims.head_width else np.float32(0))


def _normalise(dims: Dims, x: Columns, gains: Columns, eps: Float32) -> Columns:
    scale = ptx.reciprocal_root(_dot(dims, x, x) * np.float32(1 / dims.head_width) + eps)
    return x[0] * scale * gains[0], x[1] * scale * gains[1], x[2] * scale * gains[2], x[3] * scale * gains[3]


def _rotate(x: Columns, angles: Columns) -> Columns:
    cos0, cos1, sin0, sin1 = angles
    return x[0] * cos0 - x[2] * sin0, x[1] * cos1 - x[3] * sin1, x[2] * cos0 + x[0] * sin0, x[3] * cos1 + x[1] * sin1


def _head_address(dims: Dims, block: Block, share: Share, mailbox: Address, number: Index) -> Address:
    """Of the lane's first word in one of the task's heads. Its queries come first, then its key and its value."""
    group, beyond = share.group, number - group_heads(dims)
    head = group * group_heads(dims) + number if beyond < 0 else dims.heads + beyond * dims.groups + group
    return mailboxes.place(block, mailbox, share.sequence, head * dims.head_width + _own_column(dims))


def _peek_head(dims: Dims, block: Block, address: Address) -> tuple[Word, Word]:
    return mailboxes.peek(address), mailboxes.peek(address + dims.head_width * block.sequences)


def prepare_queries(
    dims: Dims, block: Block, share: Share, layer: Index, mailbox: Address, weights: Array, rotations: Array
) -> None:
    head, gain = block.warp, entry(block, layer, QUERY_NORM)
    if head < group_heads(dims):
        gains, address = _load_gains(dims, weights, gain), _head_address(dims, block, share, mailbox, head)
        angles = _load_head(dims, rotations, share.position * dims.head_width)
        words, polls, waiting = (mailboxes.EMPTY, mailboxes.EMPTY), np.uint32(0), True
        while waiting:
            words = _peek_head(dims, block, address)
            waiting, polls = mailboxes.keep_waiting(max(words[0], words[1]) == mailboxes.EMPTY, polls)
        query = ptx.unpack(weights, words)
        if gain != ABSENT:
            query = _normalise(dims, query, gains, block.eps)
        words = ptx.pack(weights, _rotate(query, angles))
        at = attention.query_word(dims, head) + (_own_column(dims) >> 1)
        store_words(block.inputs, at, (words[0],))
        store_words(block.inputs, at + dims.head_width // 4, (words[1],))
        hopper.barrier_arrive(_QUERIES_BARRIER, (group_heads(dims) + 1) * WARP)
    sync_warps()


def take_key_and_value(
    dims: Dims,
    block: Block,
    share: Share,
    layer: Index,
    mailbox: Address,
    weights: Array,
    rotations: Array,
    keys: Array,
    values: Array,
) -> None:
    """Leave the new key's part of each head's softmax in block.small. Only the first split counts it and caches it."""
    heads, gain = group_heads(dims), entry(block, layer, KEY_NORM)
    gains, polls, waiting = _load_gains(dims, weights, gain), np.uint32(0), True
    key_at, value_at = (
        _head_address(dims, block, share, mailbox, heads),
        _head_address(dims, block, share, mailbox, heads + 1),
    )
    angles = _load_head(dims, rotations, share.position * dims.head_width)
    key_words = value_words = mailboxes.EMPTY, mailboxes.EMPTY
    while waiting:
        key_words, value_words = _peek_head(dims, block, key_at), _peek_head(dims, block, value_at)
        waiting, polls = mailboxes.keep_waiting(mailboxes.is_incomplete(key_words + value_words), polls)
    key = ptx.unpack(weights, key_words)
    if gain != ABSENT:
        key = _normalise(dims, key, gains, block.eps)
    key = _rotate(key, angles)

    hopper.barrier_sync(_QUERIES_BARRIER, (heads + 1) * WARP)
    scores = cuda.local.array(MAX_HEADS_PER_GROUP, np.float32)
    for head in ptx.unrolled(heads):
        at = attention.query_word(dims, head) + (_own_column(dims) >> 1)
        words = load_word(block.inputs, at), load_word(block.inputs, at + dims.head_width // 4)
        scores[head] = _dot(dims, ptx.unpack(weights, words), key) * attention.score_scale(dims)
    for head in ptx.unrolled(heads):
        score = scores[head] if share.split == 0 else np.float32(-np.inf)
        store_floats(block.small, attention.statistics_index(WARPS, head), (score, np.float32(1)))
    columns = _own_column(dims), _own_column(dims) + dims.head_width // 2
    for half in ptx.unrolled(2):
        store_floats(block.small, NEW_VALUE + columns[half], ptx.unpack(weights, (value_words[half],)))
    hopper.barrier_arrive(PARTS_BARRIER, PARTS * WARP)

    if share.split == 0:
        start, key_words = (
            attention.cache_index(dims, block, share, keys, layer, share.position),
            ptx.pack(weights, key),
        )
        for half in ptx.unrolled(2):
            ptx.store_words(keys, start + columns[half], (key_words[half],))
            ptx.store_words(values, start + columns[half], (value_words[half],))
