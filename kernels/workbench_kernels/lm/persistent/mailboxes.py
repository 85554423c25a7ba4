"""How blocks hand activations to one another without a grid barrier.

Every vector of a step has a mailbox of its own in device memory, whose words are EMPTY when the step begins. A word
holds two 16-bit values and is written once, so a reader just loads it until it is no longer EMPTY. That takes one trip
to L2, where a barrier and then a load would take three. EMPTY is a NaN that the GPU's arithmetic never produces.

The mailboxes of a layer are, in order: its input, the packed projections, attention's output, the MLP's input, and the
MLP's hidden units. Each is [width / 8, sequences, 8] values, so that ldmatrix meets no bank conflict in a plain copy.
"""

from typing import NamedTuple

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.lm.persistent.layout import (
    THREADS,
    Block,
    Dims,
    attended_width,
    qkv_width,
    quotient,
    store_words,
    sync_warps,
    thread_index,
)
from workbench_kernels.params import Address, Count, Index, SharedAddress, Word

EMPTY = np.uint32(0xFFFFFFFF)
VECTOR = 8
_ROUND_BYTES = 2 * VECTOR * THREADS
# With eight, a step of Qwen3 0.6B is 5% quicker at batch 16, but the 135M model's is 7% slower at batch 1 (H200).
_VECTORS_IN_FLIGHT = 4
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


def of_layer(dims: Dims, sequences: Count, base: Address, layer: Index) -> Mailboxes:
    column_bytes = 2 * sequences
    x = base + layer * column_bytes * (2 * dims.width + qkv_width(dims) + attended_width(dims) + dims.mlp_width)
    qkv = x + column_bytes * dims.width
    attended = qkv + column_bytes * qkv_width(dims)
    mlp_x = attended + column_bytes * attended_width(dims)
    hidden = mlp_x + column_bytes * dims.width
    return Mailboxes(x, qkv, attended, mlp_x, hidden, hidden + column_bytes * dims.mlp_width)


def place(block: Block, mailbox: Address, sequence: Index, column: Index) -> Address:
    return mailbox + np.uint32(2 * ((column & -VECTOR) * block.sequences + sequence * VECTOR + (column & (VECTOR - 1))))


def is_incomplete(words: tuple[Word, ...]) -> bool:
    return max(max(words[0], words[1]), max(words[2], words[3])) == EMPTY


def keep_waiting(is_missing: bool, polls: Count) -> tuple[bool, Count]:
    """Whether any lane still misses a word, and the new count. Lanes that left a loop one by one could stay apart."""
    _trap_unless_below(polls, _MAX_POLLS)
    return cuda.any_sync(ptx.FULL_WARP, is_missing), np.uint32(polls + 1)


def _collect(source: Address, target: SharedAddress, remaining_bytes: Count) -> None:
    """Wait for the thread's next few vectors, and store them. Only those that are still missing are loaded again."""
    words = cuda.local.array((_VECTORS_IN_FLIGHT, 4), np.uint32)
    is_missing = cuda.local.array(_VECTORS_IN_FLIGHT, np.bool_)
    for i in ptx.unrolled(_VECTORS_IN_FLIGHT):
        is_missing[i] = np.int32(_ROUND_BYTES * i) < remaining_bytes
        words[i, 0] = words[i, 1] = words[i, 2] = words[i, 3] = 0
    polls, waiting = np.uint32(0), True
    while waiting:
        for i in ptx.unrolled(_VECTORS_IN_FLIGHT):
            if is_missing[i]:
                words[i, 0], words[i, 1], words[i, 2], words[i, 3] = peek_vector(source + _ROUND_BYTES * i)
        misses_any = False
        for i in ptx.unrolled(_VECTORS_IN_FLIGHT):
            is_missing[i] = is_incomplete(ptx.take(words, 4 * i, 4))
            misses_any |= is_missing[i]
        waiting, polls = keep_waiting(misses_any, polls)
    for i in ptx.unrolled(_VECTORS_IN_FLIGHT):
        if np.int32(_ROUND_BYTES * i) < remaining_bytes:
            store_words(target, _ROUND_BYTES // 4 * i, ptx.take(words, 4 * i, 4))


def receive(block: Block, mailbox: Address, first_column: Index, columns: Count) -> None:
    """Copy some columns of a mailbox to the block's inputs."""
    source, stop = mailbox + np.uint32(2 * first_column * block.sequences), np.int32(2 * columns * block.sequences)
    for number in ptx.rolled(quotient(stop - 1, _ROUND_BYTES * _VECTORS_IN_FLIGHT) + 1):
        own = _ROUND_BYTES * _VECTORS_IN_FLIGHT * number + 2 * VECTOR * thread_index()
        _collect(source + own, np.uint32(block.inputs + own), np.int32(stop - own))
    sync_warps()
