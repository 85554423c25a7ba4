"""A ring of slots in shared memory, which one warp fills by TMA's bulk copies while the others empty it.

A slot has 16 rows of up to 1,024 elements. Each slot has two mbarriers: `full` completes when its bytes have arrived,
and `empty` when every computing warp has read them. Both sides go through the same sequence of slots, so each only
keeps its own place.
"""

import numpy as np
from numba import cuda

from workbench_kernels import hopper, ptx
from workbench_kernels.lm.persistent.layout import LAP_PARITY, NEXT_SLOT, TILE_ROWS, WARPS, Block, lane_index
from workbench_kernels.params import Address, Count, Index, SharedAddress

ROW_ELEMENTS = 1024
# The 16 spare bytes put the eight rows that ldmatrix reads on different banks.
ROW_BYTES = 2 * ROW_ELEMENTS + 16
_FULL = TILE_ROWS * ROW_BYTES
_EMPTY = _FULL + 8
SLOT_BYTES = _FULL + 128

# Like hopper.mbarrier_wait, but with an end: a fault is better than a card that hangs.
_await_phase = ptx.instruction(
    "{ .reg .pred p; .reg .u32 n; mov.u32 n, 0; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1;"
    " @p bra DONE; add.u32 n, n, 1; setp.lt.u32 p, n, 2000000; @p bra AGAIN; trap; DONE: }",
    "",
    "u32 u32",
    memory=True,
)
# Everything that passes through the ring is read once, so it should not push the mailboxes out of L2.
_copy = ptx.instruction(
    "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
    " cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [$0], [$1], $2, [$3], policy; }",
    "",
    "u32 u64 u32 u32",
    memory=True,
)


def prepare(block: Block) -> None:
    """A barrier of the whole block must follow."""
    block.counters[NEXT_SLOT], block.counters[LAP_PARITY] = block.ring[0], 0
    slot = block.ring[0] + cuda.threadIdx.x * SLOT_BYTES
    if slot < block.ring[1]:
        hopper.mbarrier_init(slot + _FULL, 1)
        hopper.mbarrier_init(slot + _EMPTY, WARPS)
        hopper.fence_async_proxy()


def _next_slot(block: Block) -> tuple[SharedAddress, Index]:
    """Its shared address, and the parity of the lap."""
    slot, parity = block.counters[NEXT_SLOT], block.counters[LAP_PARITY]
    following = np.uint32(slot + SLOT_BYTES)
    ends_lap = following == block.ring[1]
    block.counters[NEXT_SLOT], block.counters[LAP_PARITY] = block.ring[0] if ends_lap else following, parity ^ ends_lap
    return slot, parity


def fill(block: Block, source: Address, elements: Count, total_elements: Count) -> None:
    """Each lane of the producer warp copies `elements`, which may be none, from the address `source` to its own row."""
    slot, parity = _next_slot(block)
    _await_phase(slot + _EMPTY, parity ^ 1)
    if lane_index() == 0:
        hopper.mbarrier_expect_bytes(slot + _FULL, 2 * total_elements)
    cuda.syncwarp()
    if elements > 0:
        _copy(slot + lane_index() * ROW_BYTES, source, 2 * elements, slot + _FULL)


def take(block: Block) -> SharedAddress:
    """Wait until the next slot is full, and return its shared address."""
    slot, parity = _next_slot(block)
    _await_phase(slot + _FULL, parity)
    return slot


def release(slot: SharedAddress) -> None:
    cuda.syncwarp()
    if lane_index() == 0:
        hopper.mbarrier_arrive(slot + _EMPTY)
