"""A ring of slots in shared memory, which one warp fills by TMA's bulk copies while the others empty it.

A slot has 16 rows of up to 1,024 elements. Each slot has two mbarriers: `full` completes when its bytes have arrived,
and `empty` when every computing warp has read them. Both sides go through the same sequence of slots, so each only
counts how many it has used.
"""

import numpy as np
from numba import cuda

from workbench_kernels import hopper, ptx
from workbench_kernels.lm.persistent.layout import TILE_ROWS, WARPS, Block, Dims, lane_index, quotient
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


def prepare(dims: Dims, block: Block) -> None:
    """A barrier of the whole block must follow."""
    if cuda.threadIdx.x < dims.slots:
        slot = block.ring + cuda.threadIdx.x * SLOT_BYTES
        hopper.mbarrier_init(slot + _FULL, 1)
        hopper.mbarrier_init(slot + _EMPTY, WARPS)
        hopper.fence_async_proxy()


def _next_slot(dims: Dims, block: Block) -> tuple[SharedAddress, Index]:
    """Its shared address, and the parity of the lap."""
    used = block.slots_used[0]
    block.slots_used[0] = used + 1
    lap = quotient(used, dims.slots)
    return np.uint32(block.ring + (used - lap * dims.slots) * SLOT_BYTES), lap & 1


def fill(dims: Dims, block: Block, source: Address, elements: Count, total_elements: Count) -> None:
    """Each lane of the producer warp copies `elements`, which may be none, from the address `source` to its own row."""
    slot, parity = _next_slot(dims, block)
    _await_phase(slot + _EMPTY, parity ^ 1)
    if lane_index() == 0:
        hopper.mbarrier_expect_bytes(slot + _FULL, 2 * total_elements)
    cuda.syncwarp()
    if elements > 0:
        _copy(slot + lane_index() * ROW_BYTES, source, 2 * elements, slot + _FULL)


def take(dims: Dims, block: Block) -> SharedAddress:
    """Wait until the next slot is full, and return its shared address."""
    slot, parity = _next_slot(dims, block)
    _await_phase(slot + _FULL, parity)
    return slot


def release(slot: SharedAddress) -> None:
    cuda.syncwarp()
    if lane_index() == 0:
        hopper.mbarrier_arrive(slot + _EMPTY)
