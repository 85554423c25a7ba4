"""How the Hopper kernels get their work and their data. The arithmetic is in hopper_forward and hopper_backward.

One block stays on each multiprocessor, and goes through *jobs*: a job is one tile of one head's rows to own. The
block's first warp is the *producer*. It picks the jobs, and has the TMA fill two rings in shared memory: one
with each job's owned rows, one with the tiles that stream past them. The other warpgroups are *consumers*, which own
64 rows each. The producer runs ahead, so a job's first tiles are there when the job before it ends.

Tiles are counted back from the end of their sequence. So the diagonal always lines up with them, nothing past the end
is ever read, and the rows that a sequence lacks have negative numbers, for which the TMA gives zeros.
"""

from typing import Annotated, NamedTuple, TypeAlias

import numpy as np
from numba import cuda

from workbench_kernels import hopper, ptx, rings
from workbench_kernels.hopper import BOX_ROW_BYTES, WARPGROUP
from workbench_kernels.params import Address, Aligned, Array, Count, In, Index, Shared, SharedAddress, TensorMap
from workbench_kernels.rings import SLOT_BARRIER_BYTES, Ring
from workbench_kernels.tensor.attention import masks, variants
from workbench_kernels.tensor.attention.heads import Heads, quotient, row_start
from workbench_kernels.tensor.attention.masks import Band, Mask
from workbench_kernels.tensor.attention.variants import TileList, Variant

HeadsMap: TypeAlias = In[TensorMap]
Tiles: TypeAlias = Annotated[Shared[np.uint8], Aligned(1024)]

BOX_COLUMNS, CONSUMER_ROWS = 64, 64
NO_FLOATS = np.uint64(0), np.uint64(0)  # streamed keys bring none
_JOB_BYTES = 32
store_note = ptx.instruction("st.shared.v4.b32 [$0], {$1, $2, $3, $4};", "", "u32 s32 s32 s32 s32", memory=True)
load_note = ptx.instruction("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", "s32 " * 4, "u32", memory=True)
# (target, source, row): copies zeros, and reads nothing, when the row is negative.
_copy_float = ptx.instruction(
    "{ .reg .pred p; setp.lt.s32 p, $2, 0; cp.async.ca.shared.global [$0], [$1], 4, p; }", "", "u32 u64 s32", since=80
)


class Tiling(NamedTuple):
    width: int  # of a head, a multiple of 8
    step: int  # rows in a streamed tile
    consumers: int
    owned_slots: int
    streamed_slots: int
    owned_arrays: int = 1  # q alone; q and d_out; or k and v
    owns_keys: bool = False
    makes_dq: bool = False  # while it owns keys, which hopper_dq_sums.py explains


class Problem(NamedTuple):
    batch: np.int32
    heads: np.int32
    groups: np.int32
    queries: np.int32
    keys: np.int32
    section: np.int32  # how many heads are worked on at a time, so that what they stream stays in the L2 cache
    mask: Mask


class Job(NamedTuple):
    b: Index
    head: Index
    first_row: Index
    band: Band  # with a row for each owned row


def owned_rows(t: Tiling) -> Count:
    return CONSUMER_ROWS * t.consumers


def boxes(t: Tiling) -> Count:
    """Side by side in a tile. The TMA fills the last one up with zeros."""
    return (t.width + BOX_COLUMNS - 1) // BOX_COLUMNS


def owned_bytes(t: Tiling) -> Count:
    """Of one array."""
    return boxes(t) * BOX_ROW_BYTES * owned_rows(t)


def _streamed_note_bytes(t: Tiling) -> Count:
    """Streamed queries bring a float each."""
    return 4 * t.step if t.owns_keys else 0


def shared_bytes(t: Tiling) -> int:
    owned_slot = t.owned_arrays * owned_bytes(t) + _JOB_BYTES + SLOT_BARRIER_BYTES
    streamed_slot = boxes(t) * BOX_ROW_BYTES * t.step + _streamed_note_bytes(t) + SLOT_BARRIER_BYTES
    return int(t.owned_slots * owned_slot + t.streamed_slots * streamed_slot)


def make_rings(t: Tiling, shared: Array[np.uint8]) -> tuple[Ring, Ring]:
    """The rings of owned and of streamed tiles. The whole block calls this."""
    owned_tile, streamed_tile, note_bytes = (
        t.owned_arrays * owned_bytes(t),
        boxes(t) * BOX_ROW_BYTES * t.step,
        _streamed_note_bytes(t),
    )
    owned_tiles = np.int64(ptx.shared_address(shared, 0))
    streamed_tiles = owned_tiles + t.owned_slots * owned_tile
    jobs = streamed_tiles + t.streamed_slots * streamed_tile
    notes = jobs + t.owned_slots * _JOB_BYTES
    owned_barriers = notes + t.streamed_slots * note_bytes
    streamed_barriers = owned_barriers + SLOT_BARRIER_BYTES * t.owned_slots
    owned = Ring(owned_tiles, owned_tile, jobs, np.int64(_JOB_BYTES), owned_barriers, t.owned_slots)
    streamed = Ring(streamed_tiles, streamed_tile, notes, note_bytes, streamed_barriers, t.streamed_slots)
    if cuda.threadIdx.x == 0:
        rings.init(owned, 1, t.consumers * WARPGROUP)
        if t.owns_keys:  # every lane of the producer writes notes, and every lane of a consumer reads some
            rings.init(streamed, 1 + 32, t.consumers * WARPGROUP)
        else:
            rings.init(streamed, 1, t.consumers * WARPGROUP // 32)
    cuda.syncthreads()
    ptx.await_previous_kernel()
    ptx.release_next_kernel()
    return owned, streamed


def streamed_steps(t: Tiling, job: Job, variant: Variant) -> tuple[Index, Count, TileList]:
    """Where the job's first step starts, how many it has for each head, and its list. The steps go backwards."""
    start, stop = masks.columns_visited(variant.documents, job.band, job.b, job.first_row, owned_rows(t))
    tile_list = variants.list_for(variant.tile_lists, job.b, job.head, job.first_row, owned_rows(t))
    start, stop = variants.steps_between(tile_list, start, stop, t.step)
    if t.makes_dq and start < stop:  # all jobs cut the queries into the same tiles
        stop = np.int32(stop + np.uint32(job.band.columns - stop) % np.uint32(t.step))
    return np.int32(stop - t.step), np.int32(quotient(max(stop - start, 0) + t.step - 1, t.step)), tile_list


def next_step(t: Tiling, head: Index, column: Index, first_head: Index, heads: Count) -> tuple[Index, Index]:
    """Each of the `heads` that share a job's keys has its turn at a tile of queries, before the next tile."""
    if t.owns_keys and np.int32(head + 1) != np.int32(first_head + heads):
        return np.int32(head + 1), column
    return first_head, np.int32(column - t.step)


# The consumers' side


def consumer_number() -> Index:
    """From 0, or -1 in the producer's warpgroup."""
    return np.int32(hopper.warp_uniform(cuda.threadIdx.x >> 7) - 1)


def become_consumer(t: Tiling) -> None:
    """Take an equal share of the multiprocessor's 64 K registers, less the few that the producer keeps."""
    if t.consumers == 2:
        hopper.claim_registers(240)
    else:
        hopper.claim_registers(160)


def await_job(owned: Ring, n: Index) -> Job:
    """Wait for the block's job number n, and its owned rows. After the last one comes a job with a negative `b`."""
    rings.await_tile(owned, n)
    b, head, first_row, _ = load_note(rings.notes_of(owned, n))
    rows, columns, low, high = load_note(rings.notes_of(owned, n) + 16)
    same = hopper.warp_uniform
    return Job(same(b), same(head), same(first_row), Band(same(rows), same(columns), same(low), same(high)))


# The producer's side


def _job(t: Tiling, problem: Problem, lengths: Array[np.int32], number: Index, tiles: Count) -> Job:
    """Within a section, jobs go from the longest to the shortest. Tiles that a sequence lacks lie outside its band."""
    heads = problem.groups if t.owns_keys else problem.heads
    first_head = quotient(number, problem.section * tiles) * problem.section
    section, in_section = min(problem.section, problem.batch * heads - first_head), number - first_head * tiles
    rank = quotient(in_section, section)
    b = quotient(first_head + in_section - rank * section, heads)
    head = first_head + in_section - rank * section - b * heads
    band = masks.band_of(problem.mask, lengths, b, problem.queries, problem.keys)
    if t.owns_keys:  # the first keys are seen by the most queries
        band = masks.transposed(band)
        rank = quotient(band.rows + owned_rows(t) - 1, owned_rows(t)) - 1 - rank
    return Job(np.int32(b), np.int32(head), np.int32(band.rows - (rank + 1) * owned_rows(t)), band)


def _load_tile(
    t: Tiling, tile: SharedAddress, rows: Count, heads: Address, place: tuple[Index, Index, Index], full: SharedAddress
) -> None:
    b, head, row = place
    for box in ptx.unrolled(boxes(t)):
        hopper.load_box(tile + box * rows * BOX_ROW_BYTES, heads, (b, head, row, box * BOX_COLUMNS), full)


def _send_job(t: Tiling, owned: Ring, n: Index, job: Job, maps: tuple[Address, ...]) -> None:
    rings.await_room(owned, n)
    if cuda.threadIdx.x == 0:
        store_note(rings.notes_of(owned, n), job.b, job.head, job.first_row, 0)
        store_note(rings.notes_of(owned, n) + 16, job.band.rows, job.band.columns, job.band.low, job.band.high)
        hopper.mbarrier_expect_bytes(rings.full_barrier(owned, n), owned.tile_bytes)
        for i in ptx.unrolled(t.owned_arrays):
            tile = rings.tile_of(owned, n) + i * owned_bytes(t)
            _load_tile(t, tile, owned_rows(t), maps[i], (job.b, job.head, job.first_row), rings.full_barrier(owned, n))


def _send_tile(
    t: Tiling, streamed: Ring, n: Index, heads: Address, place: tuple[Index, Index, Index], floats: Address
) -> None:
    """`floats` is the address of a float for each of this head's rows, which only streamed queries have."""
    rings.await_room(streamed, n)
    if cuda.threadIdx.x == 0:
        hopper.mbarrier_expect_bytes(rings.full_barrier(streamed, n), streamed.tile_bytes)
        _load_tile(t, rings.tile_of(streamed, n), t.step, heads, place, rings.full_barrier(streamed, n))
    if t.owns_keys:
        for i in ptx.unrolled(t.step // 32):
            in_tile = cuda.threadIdx.x + 32 * i
            row = np.int32(place[2] + in_tile)
            _copy_float(rings.notes_of(streamed, n) + 4 * in_tile, np.int64(floats) + 4 * row, row)


def _finish_floats(t: Tiling, streamed: Ring, n: Index) -> None:
    """Each lane says that its floats for items n and n + 1 have landed."""
    if t.owns_keys:
        ptx.await_copies()
        hopper.mbarrier_arrive(rings.full_barrier(streamed, n))
        hopper.mbarrier_arrive(rings.full_barrier(streamed, n + 1))


def _prefetch_rows(t: Tiling, job: Job, heads: Heads, floats: Array[np.float32]) -> None:
    for i in ptx.rolled(owned_rows(t) // 32):
        row = max(job.first_row + 32 * i + cuda.threadIdx.x, 0)
        ptx.prefetch(ptx.address(floats, (job.b * heads.shape[1] + job.head) * heads.shape[2] + row))
        for box in ptx.unrolled(boxes(t)):
            ptx.prefetch(ptx.address(heads, row_start(heads, job.b, job.head, row) + box * BOX_COLUMNS))


def _next_number(t: Tiling, number: Index, taken_jobs: Array[np.int32]) -> Index:
    """The block's next job. Which block does a job has no effect on its result."""
    if taken_jobs.size:
        if cuda.threadIdx.x == 0:
            number = np.int32((0 if t.makes_dq else cuda.gridDim.x) + cuda.atomic.add(taken_jobs, 0, np.int32(1)))
        return hopper.warp_uniform(number)
    # With no counter, each round deals the jobs in the opposite order to the last. That evens out a single section.
    return np.int32(2 * (quotient(number, cuda.gridDim.x) + 1) * cuda.gridDim.x - 1 - number)


def produce(
    t: Tiling,
    problem: Problem,
    lengths: Array[np.int32],
    variant: Variant,
    taken_jobs: Array[np.int32],
    both_rings: tuple[Ring, Ring],
    owned_maps: tuple[Address, ...],
    streamed_maps: tuple[Address, Address],
    floats: tuple[Address, Address],
    also_read: tuple[Heads, Array[np.float32]] | None,
) -> None:
    """The producer's whole life. The two streamed arrays take turns in their ring, each with its `floats`.

    `also_read` has the arrays whose owned rows the consumers load for themselves. Those are brought into the L2 cache.
    """
    if t.consumers == 2:
        hopper.release_registers(24)
    else:
        hopper.release_registers(32)
    if hopper.warp_uniform(cuda.threadIdx.x >> 5) != 0:
        return
    owned, streamed = both_rings
    group_size = np.int32(quotient(problem.heads, problem.groups))
    tiles = quotient((problem.keys if t.owns_keys else problem.queries) + owned_rows(t) - 1, owned_rows(t))
    total = np.int32(problem.batch * (problem.groups if t.owns_keys else problem.heads) * tiles)
    number, sent_jobs, n = np.int32(cuda.blockIdx.x), np.int32(0), np.int32(0)
    if t.makes_dq:  # jobs then wait for each other, so none may be kept for a block that has not started
        number = _next_number(t, number, taken_jobs)
    while number < total:
        job = _job(t, problem, lengths, number, tiles)
        if -owned_rows(t) < job.first_row < job.band.rows:
            _send_job(t, owned, sent_jobs, job, owned_maps)
            sent_jobs = np.int32(sent_jobs + 1)
            if also_read is not None:
                _prefetch_rows(t, job, also_read[0], also_read[1])
            column, steps, tile_list = streamed_steps(t, job, variant)
            heads = np.int32(group_size if t.owns_keys else 1)
            first_head = np.int32(job.head * group_size if t.owns_keys else quotient(job.head, group_size))
            head, last_n = first_head, np.int32(n + 2 * steps * heads)
            while n != last_n:
                offset = np.uint64(4 * (job.b * problem.heads + head) * problem.queries)
                place = job.b, head, variants.tile_at(tile_list, column, t.step)[0]
                _send_tile(t, streamed, n, streamed_maps[0], place, floats[0] + offset)
                _send_tile(t, streamed, n + 1, streamed_maps[1], place, floats[1] + offset)
                _finish_floats(t, streamed, n)
                head, column = next_step(t, head, column, first_head, heads)
                n = np.int32(n + 2)
        number = _next_number(t, number, taken_jobs)
    rings.await_room(owned, sent_jobs)
    if cuda.threadIdx.x == 0:
        store_note(rings.notes_of(owned, sent_jobs), -1, 0, 0, 0)
        hopper.mbarrier_arrive(rings.full_barrier(owned, sent_jobs))
