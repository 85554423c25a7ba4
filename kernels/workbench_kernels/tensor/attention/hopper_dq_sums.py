"""How the kernel that owns keys makes dq too, which saves two of the backward pass's seven products.

At each step a block has ds for its own 128 keys and one tile of queries, so `ds @ k` is its *share* of that tile's dq.
The consumers put their halves of ds together in shared memory, and each multiplies out half of the share. A spare
warp, an *adder*, then has the TMA add the share to float32 sums in global memory.

The shares of a tile are added in the order of their keys, so the bits are the same every time: each tile has a count
of the shares that it holds, and an adder waits until that reaches its own turn. That cannot deadlock, however few of
the blocks are running. Jobs are taken from a counter, the first keys first, so a block waits only for a job that
another block has already taken, and the earliest unfinished job waits for nothing.

`find_deltas` runs before that kernel, and `round_sums` after it. Both take 64 queries in a block.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from workbench_kernels import hopper, ptx, rings
from workbench_kernels.hopper import BOX_ROW_BYTES, WARPGROUP
from workbench_kernels.params import Array, Atomic, Const, Count, In, Index, Out, Registers, SharedAddress
from workbench_kernels.rings import SLOT_BARRIER_BYTES, Ring
from workbench_kernels.tensor.attention import hopper_pipeline as pipeline
from workbench_kernels.tensor.attention import hopper_tiles as tiles
from workbench_kernels.tensor.attention import masks, quads
from workbench_kernels.tensor.attention.heads import Heads, HeadsIn, HeadsOut, T, block_place, quotient
from workbench_kernels.tensor.attention.hopper_pipeline import BOX_COLUMNS, CONSUMER_ROWS, Job, Problem, Tiling
from workbench_kernels.tensor.attention.masks import Lengths, Mask

# A share is two squares, one from each consumer: 128 queries with heads up to 64 wide, or 64 queries with wider ones.
# A square lies in memory as it does in registers: four sums from each thread, and then their next four.
SQUARE = CONSUMER_ROWS * BOX_COLUMNS
_SHARE_BYTES, _NOTE_BYTES, _KEYS = 4 * 2 * SQUARE, 16, 2 * CONSUMER_ROWS
_SLOTS = 2  # each has its own adder, as adding a share takes longer than making one


def _instruction(text: str, takes: str) -> Any:
    return ptx.instruction(text, "", takes, memory=True, since=90)


_store_matrices = _instruction("stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};", "u32 " * 5)
_store_sums = _instruction("st.shared.v4.f32 [$0], {$1, $2, $3, $4};", "u32 f32 f32 f32 f32")
_start_copy = _instruction("cp.async.bulk.global.shared::cta.bulk_group [$0], [$1], $2;", "u64 u32 u32")
_start_adding = _instruction(
    "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [$0], [$1], $2;", "u64 u32 u32"
)
_await_reading = _instruction("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;", "")
_fence_global_proxy = _instruction("fence.proxy.async.global;", "")
_publish = _instruction("st.release.gpu.global.s32 [$0], $1;", "u64 s32")
_observe = ptx.instruction("ld.acquire.gpu.global.s32 $0, [$1];", "s32", "u64", memory=True)


class Sums(NamedTuple):
    """In global memory, with the tiles counted back from the end. Both are None if another kernel makes dq."""

    shares: Out[np.float32] | None = None  # [B, H, tiles of queries, 2 * SQUARE]
    counts: Atomic[np.int32] | None = None  # [B, H, tiles of queries]


def tile_bytes(t: Tiling) -> Count:
    """In shared memory the tiles of the two rings below come first, then the pipeline, and then their notes."""
    return _SLOTS * (_SHARE_BYTES + 2 * _KEYS * t.step) if t.makes_dq else 0


def shared_bytes(t: Tiling) -> int:
    return int(tile_bytes(t) + _SLOTS * (_NOTE_BYTES + 2 * SLOT_BARRIER_BYTES)) if t.makes_dq else 0


def make_rings(t: Tiling, shared: Array[np.uint8]) -> tuple[Ring, Ring]:
    """Those of ds and of shares. The whole block calls this, before the pipeline's `make_rings`."""
    start, slots = np.int64(ptx.shared_address(shared, 0)), np.int64(_SLOTS)
    notes = start + tile_bytes(t) + pipeline.shared_bytes(t)
    barriers = notes + _SLOTS * _NOTE_BYTES
    shares = Ring(start, np.int64(_SHARE_BYTES), notes, np.int64(_NOTE_BYTES), barriers, slots)
    barriers += _SLOTS * SLOT_BARRIER_BYTES
    ds_tiles = Ring(start + _SLOTS * _SHARE_BYTES, 2 * _KEYS * t.step, notes, np.int64(0), barriers, slots)
    if cuda.threadIdx.x == 0:
        rings.init(shares, 2 * WARPGROUP, 1)
        rings.init(ds_tiles, 2 * WARPGROUP, 1)
    return ds_tiles, shares


# The consumers' side. A block's step number n has item n in both rings.


def put_ds(t: Tiling, ds_tiles: Ring, n: Index, weights: Registers) -> None:
    """The slot is free, since both consumers have put step n - 1's ds, and so have finished with step n - 2's."""
    lane = cuda.threadIdx.x & 31
    row = 16 * (cuda.threadIdx.x >> 5) - CONSUMER_ROWS + (lane & 15)
    swizzled = np.uint32(row * BOX_ROW_BYTES + 16 * (lane >> 4 ^ lane & 7))
    for i in ptx.unrolled(t.step // 16):
        box = rings.tile_of(ds_tiles, n) + (i >> 2) * _KEYS * BOX_ROW_BYTES
        first, second, third, fourth = ptx.take(weights, 4 * i, 4)
        _store_matrices(box + (swizzled ^ np.uint32(32 * (i & 3))), first, second, third, fourth)
    hopper.fence_async_proxy()
    hopper.mbarrier_arrive(rings.full_barrier(ds_tiles, n))


def start_square(
    t: Tiling, square: Registers, ds_tiles: Ring, n: Index, k: SharedAddress, which: Index, like: Heads
) -> None:
    """Start square = ds.T @ k, as one group. Of the two, the one that is two boxes wide gives box number `which`."""
    ds, box = rings.await_tile(ds_tiles, n), which * _KEYS * BOX_ROW_BYTES
    left = hopper.descriptor(ds + (box if t.step > BOX_COLUMNS else 0))
    right = hopper.descriptor(k + (box if t.width > BOX_COLUMNS else 0))
    hopper.wgmma_fence()
    for i in ptx.unrolled(_KEYS // 16):
        rows = np.uint64(16 * i * BOX_ROW_BYTES >> 4)
        hopper.wgmma_both_transposed(square, left + rows, right + rows, like, i > 0)
    hopper.wgmma_commit()


def put_square(shares: Ring, n: Index, square: Registers, job: Job, head: Index, query: Index) -> None:
    hopper.pin(square)
    rings.await_room(shares, n)
    consumer, thread = (cuda.threadIdx.x >> 7) - 1, cuda.threadIdx.x & WARPGROUP - 1
    start = rings.tile_of(shares, n) + 4 * SQUARE * consumer + 16 * thread
    for i in ptx.unrolled(square.size // 4):
        first, second, third, fourth = ptx.take(square, 4 * i, 4)
        _store_sums(start + 16 * WARPGROUP * i, first, second, third, fourth)
    _hand_over(shares, n, job.b, head, query, job.first_row)


def dismiss_adders(shares: Ring, n: Index) -> None:
    for slot in ptx.unrolled(_SLOTS):
        rings.await_room(shares, n + slot)
        _hand_over(shares, n + slot, -1, 0, 0, 0)


def _hand_over(shares: Ring, n: Index, b: Index, head: Index, query: Index, key: Index) -> None:
    if cuda.threadIdx.x == WARPGROUP:
        pipeline.store_note(rings.notes_of(shares, n), b, head, query, key)
    hopper.mbarrier_arrive(rings.full_barrier(shares, n))


# The adders' side


def add_shares(t: Tiling, shares: Ring, sums: Sums, problem: Problem, lengths: Lengths) -> None:
    """The producer's warpgroup calls this, and one thread of each of two spare warps stays."""
    n, tile_count = np.int32((cuda.threadIdx.x >> 5) - 1), quotient(problem.queries + t.step - 1, t.step)
    while n >= 0 and cuda.threadIdx.x & 31 == 0 and cuda.threadIdx.x <= 32 * _SLOTS:
        share = rings.await_tile(shares, n)
        b, head, query, key = pipeline.load_note(rings.notes_of(shares, n))
        if b < 0:
            return
        band = masks.band_of(problem.mask, lengths, b, problem.queries, problem.keys)
        first_key = max(max(query, 0) + band.low, 0)
        turn = np.int32(quotient(max(key - first_key + _KEYS - 1, 0), _KEYS))
        tile = (b * problem.heads + head) * tile_count + quotient(band.rows - query, t.step) - 1
        count, target = ptx.address(sums.counts, tile), ptx.address(sums.shares, tile * 2 * SQUARE)
        hopper.fence_async_proxy()
        while turn and _observe(count) != turn:
            pass
        _fence_global_proxy()
        if turn:
            _start_adding(target, share, _SHARE_BYTES)
        else:
            _start_copy(target, share, _SHARE_BYTES)
        _await_reading()
        rings.release_as_thread(shares, n)
        hopper.await_stores()
        _fence_global_proxy()
        _publish(count, turn + 1)
        n = np.int32(n + _SLOTS)


# The kernels before and after


def find_deltas(
    d_out: HeadsIn[T], out: HeadsIn[T], deltas: Out[np.float32], counters: Out[np.int32], width: Const[int]
) -> None:
    """A quad for each query. Also clears `counters`, which has no more elements than there are threads."""
    ptx.await_previous_kernel()
    ptx.release_next_kernel()
    b, head, tile = block_place(out)
    query = CONSUMER_ROWS * tile + (cuda.threadIdx.x >> 2)
    delta = quads.row_dot(width, d_out, out, b, head, min(query, out.shape[2] - 1))
    if query < out.shape[2] and quads.first_column() == 0:
        deltas[b, head, query] = delta
    if cuda.grid(1) < counters.size:
        counters[cuda.grid(1)] = 0


def round_sums(
    shares: In[np.float32],
    dq: HeadsOut[T],
    rope_table: In[np.float32],
    lengths: In[np.int32],
    mask: Mask,
    keys: int,
    scale: np.float32,
    width: Const[int],
) -> None:
    """A warpgroup takes 64 queries' sums back into registers, and stores them as `query_gradient` would."""
    ptx.await_previous_kernel()
    ptx.release_next_kernel()
    b, head, from_end = block_place(dq)
    band = masks.band_of(mask, lengths, b, dq.shape[2], keys)
    square = 2 * from_end if width > BOX_COLUMNS else from_end ^ 1
    start = (2 * (b * dq.shape[1] + head) * shares.shape[2] + square) * SQUARE + 4 * cuda.threadIdx.x
    sums = hopper.accumulator(width)
    for i in ptx.unrolled(width // 8):
        four = ptx.load_floats(shares, start + 4 * WARPGROUP * i, 4)
        for e in ptx.unrolled(4):
            sums[4 * i + e] = four[e]
    rows = quads.thread_rows(band.rows - CONSUMER_ROWS * (from_end + 1) + 16 * (cuda.threadIdx.x >> 5))
    tiles.store_gradient(sums, scale, dq, (b, head, rows), rope_table, masks.position_of(band, 0))
