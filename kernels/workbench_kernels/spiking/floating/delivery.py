"""How a block takes the spikes of all tiles to the synapses onto its own. Shapes are in `tables`.

A step brings a block few synapses, so what costs is the chain of loads that leads to them. Each link is therefore
made for all spikes at once, with a queue in shared memory between one link and the next:

1. A thread for each visit and tile waits for the length of that tile's list, and queues its spikes.
2. A thread for each spike looks up its segment, and queues that in batches of up to 16 synapses.
3. Eight threads for each batch load its synapses, and add them to the ring.

When a queue is full, its writers keep the rest for another round, so no burst is too large.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.params import Address, Array, Count, Index, SharedAddress, Word, Word64
from workbench_kernels.spiking.floating import tables
from workbench_kernels.spiking.floating.plastic import NO_SUSPECT, Plastic, Targets, lag_of
from workbench_kernels.spiking.floating.tables import AGE, GRADED, GROUP, LAG, STATIC, Layout, State, Synapses

MAX_THREADS = 768
BATCH_ROOM = 1024
LANES, LOADS = 8, 2  # for the microcircuit on an H200, 8 by 4 is no faster
# The totals of the spikes and the batches that were queued, the two ends of the tile's log, and whether to stop.
SPIKES, BATCHES, FIRED, OLDEST, STOPS = range(5)
# About ten seconds. A kernel broken by an edit then fails, instead of holding the GPU for ever.
_MAX_POLLS = 1 << 25


def _load_plainly(address: Address) -> Word64:
    return cuda.atomic.add(ptx.at_address(address, 1, np.uint64), 0, 0)


def _store_plainly(address: Address, word: Word64) -> None:
    cuda.atomic.exch(ptx.at_address(address, 1, np.uint64), 0, word)


def _add_plainly(address: SharedAddress, amount: Count) -> None:
    cuda.atomic.add(ptx.at_shared_address(address, 1, np.int64), 0, amount)


load_fresh = ptx.instruction("ld.relaxed.gpu.global.u64 $0, [$1];", "u64", "u64", memory=True, plain=_load_plainly)
publish = ptx.instruction("st.relaxed.gpu.global.u64 [$0], $1;", "", "u64 u64", memory=True, plain=_store_plainly)
# Shared memory has no 64-bit addition, only a loop of compare-and-swap. The carry makes two 32-bit additions exact.
_add_in_shared = ptx.instruction(
    "{ .reg .u32 low, high, old; mov.b64 {low, high}, $1; atom.shared.add.u32 old, [$0], low;"
    " add.cc.u32 old, old, low; addc.u32 high, high, 0; red.shared.add.u32 [$0+4], high; }",
    "",
    "u32 s64",
    memory=True,
    plain=_add_plainly,
)


class Queues(NamedTuple):
    """Arrays in shared memory. The totals only ever grow, so nobody has to wait for them to be cleared."""

    totals: Array
    spikes: Array  # [MAX_THREADS, 2]: the visit above the tile; the position in that tile's log
    batches: Array  # [BATCH_ROOM, 2]: the first synapse; a note of the lag + 1, the count of spikes, and the length


class Tile(NamedTuple):
    """What a block owns in one trial."""

    trial: Index
    first: Index
    ring: Array
    values: Array  # row r of the cell `local` is at r * stride + local
    stride: Count
    in_shared: bool


def _await_list(address: Address, step: Index) -> Word64:
    for _ in ptx.rolled(_MAX_POLLS):
        word = load_fresh(address)
        if tables.is_list_of(word, step):
            return word
    ptx.trap()
    return np.uint64(0)


def await_spike(state: State, trial: Index, tile: Index, position: Index, step: Index) -> tuple[Index, Count]:
    """Memory that was never written has the stamp of step 0, but holds no spike."""
    address = ptx.address(state.history, tables.log_place(state, trial, tile, position))
    for _ in ptx.rolled(_MAX_POLLS):
        word = load_fresh(address)
        if np.uint32(word >> np.uint64(32)) == np.uint32(step) and np.uint32(word) != 0:
            return tables.read_entry(word)
    ptx.trap()
    return np.uint32(0), np.uint32(0)


def prefetch(plastic: Plastic, trial: Index, position: Index) -> None:
    ptx.prefetch(ptx.address(plastic.synapses[trial, np.uint32(position)], 0))


def report(layout: Layout, state: State, trial: Index, now: Index, suspect: Index) -> None:
    if suspect != NO_SUSPECT:
        cuda.atomic.min(state.failure, 0, tables.failure_code(layout, state, trial, now, suspect))


def add(tile: Tile, place: Index, quanta: Count) -> None:
    if tile.in_shared:
        _add_in_shared(ptx.shared_address(tile.ring, 0) + 8 * place, quanta)
    else:
        cuda.atomic.add(tile.ring, place, quanta)


def _reserve(totals: Array, which: Index, count: Count, before: Count) -> Index:
    return np.uint32(cuda.atomic.add(totals, which, np.uint32(count)) - before)


def _queue_spikes(
    layout: Layout,
    visits: Array,
    state: State,
    queues: Queues,
    trial: Index,
    time: tuple[Index, Index, Index],
    box: Index,
    taken: Count,
    before: Count,
    has_graded: bool,
) -> tuple[Index, Count]:
    """A box is the list of one visit and tile. Gives the box that this thread has reached, and its spikes so far."""
    step, now, slot = time
    slots, room = np.int32(state.lists.shape[1]), np.uint32(cuda.blockDim.x)
    while box < np.uint32(len(visits) * layout.tiles):
        visit = np.uint32(box // np.uint32(layout.tiles))
        sender, age = np.uint32(box - visit * np.uint32(layout.tiles)), visits[visit, AGE]
        if tables.is_due(layout, visits, visit, step):
            index = (trial * slots + np.int64(tables.earlier_slot(slot, age, slots))) * layout.tiles + np.int64(sender)
            word = _await_list(ptx.address(state.lists, index), now - age)
            start, length = tables.read_list(word)
            if np.uint32(word) & tables.IS_LAST:
                cuda.atomic.max(queues.totals, STOPS, 1)
            if length and not (has_graded and visits[visit, LAG] == GRADED):
                place = _reserve(queues.totals, SPIKES, length - taken, before)
                while taken < length and place < room:
                    queues.spikes[place, 0], queues.spikes[place, 1] = (visit << 16) | sender, start + taken
                    taken, place = np.uint32(taken + 1), np.uint32(place + 1)
                if taken < length:
                    break
        box, taken = np.uint32(box + room), np.uint32(0)
    return box, taken


def _find_segment(
    layout: Layout,
    synapses: Synapses,
    plastic: Plastic,
    state: State,
    queues: Queues,
    trial: Index,
    now: Index,
) -> tuple[Index, Index, Word]:
    """The start, the end and the note of the segment for this thread's spike."""
    thread, visits = np.uint32(cuda.threadIdx.x), synapses.visits
    visit, sender = np.uint32(queues.spikes[thread, 0] >> 16), np.uint32(queues.spikes[thread, 0] & 0xFFFF)
    age, group, lag = visits[visit, AGE], visits[visit, GROUP], visits[visit, LAG]
    first = np.int32(np.int32(sender) * layout.tile_size)
    local, count = await_spike(state, trial, sender, queues.spikes[thread, 1], now - age)
    groups = layout.static.groups if lag == STATIC else layout.plastic.groups
    starts = synapses.starts if lag == STATIC else plastic.starts
    segment = tables.segment_of(layout, groups, first + local, group, cuda.blockIdx.x)
    return starts[segment], starts[segment + np.uint64(1)], np.uint32(((lag + 1) << 20) | (np.int32(count) << 8))


def _queue_batches(queues: Queues, start: Index, end: Index, note: Word, before: Count) -> Index:
    """Gives the first synapse that found no room."""
    most = np.uint32(LANES * LOADS)
    if start < end:
        place = _reserve(queues.totals, BATCHES, np.uint32(end - start + most - 1) // most, before)
        while start < end and place < BATCH_ROOM:
            queues.batches[place, 0], queues.batches[place, 1] = start, note | min(most, np.uint32(end - start))
            start, place = np.uint32(start + most), np.uint32(place + 1)
    return start


def _add_static(synapses: Synapses, tile: Tile, row_start: Index, start: Index, length: Count, count: Count) -> None:
    lane, words = np.uint32(cuda.threadIdx.x & (LANES - 1)), cuda.local.array((LOADS, 2), np.uint32)
    # A lane past the end loads the last synapse again, so that all the loads are under way before the first addition.
    for load in ptx.unrolled(LOADS):
        position = np.uint32(start + min(np.uint32(lane + load * LANES), np.uint32(length - 1)))
        words[load, 0], words[load, 1] = ptx.load_words(synapses.words, 2 * np.int64(position), 2)
    for load in ptx.unrolled(LOADS):
        if np.uint32(lane + load * LANES) < length:
            place = tables.ring_place(words[load, 0], row_start, tile.ring.size)
            add(tile, place, np.int64(tables.as_float(words[load, 1])) * np.int64(count))


def specialise(on_pre: Callable[..., Any] | None, has_graded: bool) -> Callable[..., tuple[Count, Count]]:
    """`on_pre` is from `plastic.specialise`, or None if no synapse has a model."""
    has_plastic = on_pre is not None

    def add_plastic(
        layout: Layout,
        plastic: Plastic,
        state: State,
        tile: Tile,
        targets: Targets,
        row_start: Index,
        position: Index,
        note: Word,
    ) -> None:
        label = plastic.labels[position]
        # Where there is only one lag, the synapse need not wait for its label to be loaded.
        if on_pre is not None and (not layout.lag_bits or lag_of(layout, label) == np.int32(note >> 20) - 1):
            for number in ptx.rolled(np.int64((note >> 8) & 0xFFF)):
                place, quanta, suspect = on_pre(layout, plastic, targets, position, label, number)
                add(tile, np.uint32(row_start + place), quanta)
                report(layout, state, tile.trial, targets.now, suspect)

    def deliver(
        layout: Layout,
        synapses: Synapses,
        plastic: Plastic,
        state: State,
        queues: Queues,
        tile: Tile,
        time: tuple[Index, Index, Index],
        row_start: Index,
        learns: np.bool_,
        queued: tuple[Count, Count],
    ) -> tuple[Count, Count]:
        """For the whole block. `time` is the step in the chunk, in the run, and as a slot. `queued` are two totals."""
        thread, threads, now = np.uint32(cuda.threadIdx.x), np.uint32(cuda.blockDim.x), time[1]
        targets = Targets(tile.values, tile.stride, tile.trial, now, learns)
        spikes_before, batches_before = queued
        box, taken, more_spikes = thread, np.uint32(0), True
        while more_spikes:
            box, taken = _queue_spikes(
                layout, synapses.visits, state, queues, tile.trial, time, box, taken, spikes_before, has_graded
            )
            if has_graded and thread < np.uint32(len(synapses.visits) * layout.tiles):
                cuda.threadfence()  # so that the signals which were sent before those lists can be read
            more_spikes = cuda.syncthreads_or(np.int32(box < np.uint32(len(synapses.visits) * layout.tiles))) != 0
            spikes, spikes_before = np.uint32(queues.totals[SPIKES] - spikes_before), queues.totals[SPIKES]
            start, end, note, more_batches = np.uint32(0), np.uint32(0), np.uint32(0), True
            if thread < spikes:
                start, end, note = _find_segment(layout, synapses, plastic, state, queues, tile.trial, now)
            while more_batches:
                start = _queue_batches(queues, start, end, note, batches_before)
                more_batches = cuda.syncthreads_or(np.int32(start < end)) != 0
                batches = min(np.uint32(queues.totals[BATCHES] - batches_before), np.uint32(BATCH_ROOM))
                batch, batches_before = np.uint32(thread // LANES), queues.totals[BATCHES]
                while batch < batches:
                    first, about = queues.batches[batch, 0], queues.batches[batch, 1]
                    length, lane = np.uint32(about & 0xFF), np.uint32(thread & (LANES - 1))
                    if not has_plastic or about >> 20 == 0:
                        _add_static(synapses, tile, row_start, first, length, np.uint32(about >> 8))
                    else:
                        for load in ptx.unrolled(LOADS):
                            prefetch(plastic, tile.trial, first + min(lane + load * LANES, length - 1))
                        while lane < length:
                            add_plastic(
                                layout, plastic, state, tile, targets, row_start, np.uint32(first + lane), about
                            )
                            lane = np.uint32(lane + LANES)
                    batch = np.uint32(batch + threads // LANES)
                cuda.syncthreads()
        return spikes_before, batches_before

    return deliver
