"""How blocks hand activations to one another without a grid barrier.

Every vector of a step has a mailbox of its own in device memory, whose words are EMPTY when the step begins. A word
holds two 16-bit values and is written once, so a reader just loads it until it is no longer EMPTY. That takes one trip
to L2, where a barrier and then a load would take three. EMPTY is a NaN that the GPU's arithmetic never produces.

The mailboxes of a layer are, in order: its input, the packed projections, attention's output, the MLP's input, and the
MLP's hidden units. Each is [sequences, width / 2] words.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.collectives import warp_sum
from workbench_kernels.lm.persistent.layout import (
    MAX_SEQUENCES,
    THREADS,
    WARPS,
    Block,
    Dims,
    attended_width,
    lane_index,
    qkv_width,
    sync_warps,
)
from workbench_kernels.params import Address, Array, Count, Index, Word

EMPTY = np.uint32(0xFFFFFFFF)
# A thread loads 8 values at a time, and holds up to this many such vectors.
VECTOR = 8
MAX_VECTORS = 16
_VECTORS_IN_FLIGHT = 8
# Some seconds. A block that waits longer has lost a partner, and a fault is better than a card that hangs.
_MAX_POLLS = 1 << 22

peek = ptx.instruction("ld.relaxed.gpu.global.u32 $0, [$1];", "u32", "u64", memory=True)
peek_vector = ptx.instruction("ld.relaxed.gpu.global.v4.u32 {$0, $1, $2, $3}, [$4];", "u32 " * 4, "u64", memory=True)
# An AND with EMPTY is a store. It reaches readers sooner than a plain store to part of a sector does.
post = ptx.instruction("red.relaxed.gpu.global.and.b32 [$0], $1;", "", "u64 u32", memory=True)
# A packet is four words with a single reader, which empties it again for the next step.
post_packet = ptx.instruction(
    "{ .reg .b64 low, high; mov.b64 low, {$1, $2}; mov.b64 high, {$3, $4};"
    " red.relaxed.gpu.global.and.b64 [$0], low; red.relaxed.gpu.global.and.b64 [$0+8], high; }",
    "",
    "u64 u32 u32 u32 u32",
    memory=True,
)
empty_packet = ptx.instruction("st.relaxed.gpu.global.v2.b64 [$0], {-1, -1};", "", "u64", memory=True)
_trap_unless_below = ptx.instruction("{ .reg .pred p; setp.ge.u32 p, $0, $1; @p trap; }", "", "u32 u32")


class Mailboxes(NamedTuple):
    """The addresses of one layer's."""

    x: Address
    qkv: Address
    attended: Address
    mlp_x: Address
    hidden: Address
    next_x: Address


def of_layer(dims: Dims, base: Address, layer: Index) -> Mailboxes:
    column_bytes = 2 * dims.sequences
    x = base + layer * column_bytes * (2 * dims.width + qkv_width(dims) + attended_width(dims) + dims.mlp_width)
    qkv = x + column_bytes * dims.width
    attended = qkv + column_bytes * qkv_width(dims)
    mlp_x = attended + column_bytes * attended_width(dims)
    hidden = mlp_x + column_bytes * dims.width
    return Mailboxes(x, qkv, attended, mlp_x, hidden, hidden + column_bytes * dims.mlp_width)


def is_incomplete(words: tuple[Word, ...]) -> bool:
    return max(max(words[0], words[1]), max(words[2], words[3])) == EMPTY


def keep_waiting(is_missing: bool, polls: Count) -> tuple[bool, Count]:
    """Whether any lane still misses a word, and the new count. Lanes that left a loop one by one could stay apart."""
    _trap_unless_below(polls, _MAX_POLLS)
    return cuda.any_sync(ptx.FULL_WARP, is_missing), np.uint32(polls + 1)


def vectors_per_thread(width: Count) -> int:
    return ceil_div(width, THREADS * VECTOR)


def _column(round_: Index) -> Index:
    return (round_ * THREADS + np.int64(np.uint32(cuda.threadIdx.x))) * VECTOR


def _collect(mailbox: Address, sequences: Count, width: Count, words: Array[np.uint32]) -> None:
    """Wait for this thread's vectors of some sequences. All its loads are in flight together."""
    polls, waiting = np.uint32(0), True
    while waiting:
        is_missing = False
        for sequence in ptx.unrolled(sequences):
            for round_ in ptx.unrolled(vectors_per_thread(width)):
                vector = np.uint32(0), np.uint32(0), np.uint32(0), np.uint32(0)
                if _column(round_) < width:
                    vector = peek_vector(mailbox + 2 * (sequence * width + _column(round_)))
                at = sequence * vectors_per_thread(width) + round_
                words[at, 0], words[at, 1], words[at, 2], words[at, 3] = vector
        for at in ptx.unrolled(sequences * vectors_per_thread(width)):
            is_missing |= is_incomplete(ptx.take(words, 4 * at, 4))
        waiting, polls = keep_waiting(is_missing, polls)


def receive(dims: Dims, block: Block, mailbox: Address, width: Count) -> None:
    """Copy a mailbox to the block's inputs."""
    words = cuda.local.array((MAX_VECTORS, 4), np.uint32)
    rounds = vectors_per_thread(width)
    count = min(dims.sequences, max(1, _VECTORS_IN_FLIGHT // rounds))
    for batch in ptx.rolled(ceil_div(dims.sequences, count)):
        # The last batch may overlap the one before it.
        first = min(batch * count, dims.sequences - count)
        _collect(mailbox + 2 * first * width, count, width, words)
        for sequence in ptx.unrolled(count):
            for round_ in ptx.unrolled(rounds):
                if _column(round_) < width:
                    at = (first + sequence) * dims.input_pitch + (_column(round_) >> 1)
                    ptx.store_words(block.inputs, at, ptx.take(words, 4 * (sequence * rounds + round_), 4))
    sync_warps()


def receive_normalised(
    dims: Dims, block: Block, mailbox: Address, weights: Array, gain: Index, eps: np.float32
) -> None:
    """Copy the RMSNorm of a mailbox to the block's inputs. The gains start at weights[gain]."""
    rounds = vectors_per_thread(dims.width)
    words, gains = cuda.local.array((MAX_VECTORS, 4), np.uint32), cuda.local.array((MAX_VECTORS, 4), np.uint32)
    for round_ in ptx.unrolled(rounds):
        vector = ptx.load_words(weights, gain + min(_column(round_), dims.width - VECTOR), 4)
        gains[round_, 0], gains[round_, 1], gains[round_, 2], gains[round_, 3] = vector
    _collect(mailbox, dims.sequences, dims.width, words)

    squares = cuda.local.array(MAX_SEQUENCES, np.float32)
    for sequence in ptx.unrolled(dims.sequences):
        total = np.float32(0)
        for round_ in ptx.unrolled(rounds):
            x = ptx.unpack(weights, ptx.take(words, 4 * (sequence * rounds + round_), 4))
            for i in ptx.unrolled(VECTOR):
                total += x[i] * x[i]
        squares[sequence] = warp_sum(total)
    if lane_index() == 0:
        for sequence in ptx.unrolled(dims.sequences):
            ptx.store_floats(block.small, sequence * WARPS + block.warp, (squares[sequence],))
    sync_warps()

    normalised = cuda.local.array(VECTOR, np.float32)
    for sequence in ptx.unrolled(dims.sequences):
        part = ptx.load_floats(block.small, sequence * WARPS, WARPS)
        total = ((part[0] + part[1]) + (part[2] + part[3])) + ((part[4] + part[5]) + (part[6] + part[7]))
        scale = ptx.reciprocal(math.sqrt(total * np.float32(1 / dims.width) + eps))
        for round_ in ptx.unrolled(rounds):
            x = ptx.unpack(weights, ptx.take(words, 4 * (sequence * rounds + round_), 4))
            factors = ptx.unpack(weights, ptx.take(gains, 4 * round_, 4))
            for i in ptx.unrolled(VECTOR):
                normalised[i] = x[i] * factors[i] * scale
            if _column(round_) < dims.width:
                vector = ptx.pack(weights, ptx.take(normalised, 0, VECTOR))
                ptx.store_words(block.inputs, sequence * dims.input_pitch + (_column(round_) >> 1), vector)
    sync_warps()
