"""Many steps of a network of neuron models in one launch. Shapes are in `tables`, and `cpu` has the plain loop.

The grid is (tiles, teams), and a team takes its trials in turn. A block owns a tile, and a thread the cells that lie a
block's width apart. Where they fit, the tile's ring and values stay in shared memory for the whole launch.

There is no grid barrier. A block publishes the length of its list of spikes, and the others wait for that word only
when they need the list, which is after the shortest delay. Poisson input and learning fill the time until it comes.

A block whose log is nearly full flags its list as the last and stops. The others stop after the step in which they
read that flag, which is before they could need a later list. The next launch takes each tile on from its own step.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.params import Address, Array, Const, Count, Float32, Index, Shared
from workbench_kernels.spiking.floating import delivery, tables
from workbench_kernels.spiking.floating.delivery import BATCH_ROOM, FIRED, MAX_THREADS, OLDEST, STOPS, Queues, Tile
from workbench_kernels.spiking.floating.graded import Graded, add_on_gpu, send
from workbench_kernels.spiking.floating.plastic import TARGET_SPIKED, Plastic, Targets
from workbench_kernels.spiking.floating.tables import Chunk, Layout, Poisson, State, Synapses
from workbench_kernels.spiking.record import Record

STATIC_SHARED_BYTES = 8 * (MAX_THREADS + BATCH_ROOM) + 64


def most_threads(in_shared: bool) -> int:
    """A tile in global memory has 64-bit addresses, for which a thread needs 96 registers and not 80."""
    return MAX_THREADS if in_shared else 640


def _copy_rows(
    target: Array, target_stride: Count, source: Array, source_stride: Count, rows: Count, size: Count
) -> None:
    for row in ptx.rolled(rows):
        i = np.uint32(cuda.threadIdx.x)
        while i < np.uint32(size):
            target[np.uint64(row * target_stride + i)] = source[np.uint64(row * source_stride + i)]
            i = np.uint32(i + cuda.blockDim.x)


def _add_outside_spikes(
    poisson: Poisson, chunk: Chunk, tile: Tile, row: Array, size: Count, given: Index, now: Index
) -> None:
    if chunk.input_starts.size:
        i, end = chunk.input_starts[np.uint64(given)] + cuda.threadIdx.x, chunk.input_starts[np.uint64(given + 1)]
        while i < end:
            line = np.uint32(chunk.input_lines[np.uint64(i)] - tile.first)
            if line < size:
                cuda.atomic.add(row, line, 1)
            i += cuda.blockDim.x
        cuda.syncthreads()
    tables.add_poisson(poisson, row, size, tile.first, tile.trial, now, cuda.threadIdx.x, cuda.blockDim.x)


def _current(chunk: Chunk, cell: Index, trial: Index, step: Index) -> Float32:
    if not chunk.current_columns.size:
        return np.float32(0)
    return chunk.currents[step, trial if chunk.currents.shape[1] > 1 else np.uint32(0), chunk.current_columns[cell]]


def _record_spike(record: Record, trial: Index, step: Index, cell: Index) -> None:
    if record.raster.size:
        cuda.atomic.or_(record.raster, (step, trial, cell >> 5), np.uint32(1 << (cell & 31)))
        cuda.atomic.add(record.totals, (step, trial), 1)
    if record.counts.size:
        cuda.atomic.add(record.counts, (trial, cell), 1)


def _record_state(record: Record, chunk: Chunk, plastic: Plastic, tile: Tile, size: Count, step: Index) -> None:
    """A synapse is read by the block that owns its target."""
    probe, traces = np.uint32(cuda.threadIdx.x), record.traces[np.uint32(step) // np.uint32(chunk.every), tile.trial]
    words = plastic.synapses.shape[1] * plastic.synapses.shape[2]
    synapses = ptx.view(plastic.synapses, np.int64(tile.trial) * words, words, np.float32)
    while probe < np.uint32(record.probes.size):
        local = np.uint32(record.probes[probe] - tile.first)
        if local < np.uint32(size):
            row = chunk.probe_rows[probe]
            traces[probe] = tile.values[row * tile.stride + local] if row >= 0 else synapses[~row]
        probe = np.uint32(probe + cuda.blockDim.x)


def _own_list(state: State, trial: Index, slot: Index) -> Address:
    """An index by axes would keep two more 64-bit values in registers through the whole loop."""
    _, slots, tiles = state.lists.shape
    return ptx.address(state.lists, (np.int64(trial) * slots + slot) * tiles + cuda.blockIdx.x)


def _check_room(state: State, totals: Array, trial: Index, slot: Index, end: Index, size: Count) -> None:
    """Make the coming step, in `slot`, the last if the one after it could overwrite spikes that are yet to be read.

    The oldest of those is looked up only once the log has reached the one that was last looked up.
    """
    slots, room = state.lists.shape[1], state.history.shape[2]
    if room < slots * size and np.int64(np.uint32(end - totals[OLDEST])) + 2 * size > room:
        totals[OLDEST], _ = tables.read_list(delivery.load_fresh(_own_list(state, trial, slot)))
        if np.int64(np.uint32(end - totals[OLDEST])) + 2 * size > room:
            cuda.atomic.max(totals, STOPS, 1)


def send_on(
    layout: Layout,
    values: Array,
    stride: Count,
    row: Array,
    size: Count,
    local: Index,
    current: Float32,
    trial: Index,
    now: Index,
) -> tuple[Count, bool]:
    """The step of an input line."""
    return np.int32(row[local]), True


def specialise(
    step_cell: Callable[..., tuple[int, bool]],
    inputs: int,
    on_pre: Callable[..., Any] | None,
    on_post: Callable[..., Any] | None,
    has_graded: bool,
) -> Callable[..., None]:
    """The kernel for some models, whose functions are from `generated.by_kind` and `plastic.specialise`."""
    deliver = delivery.specialise(on_pre, has_graded)

    def learn(
        layout: Layout, plastic: Plastic, state: State, first: Index, targets: Targets, start: Index, spikes: Count
    ) -> None:
        if on_post is not None:
            for spike in ptx.rolled(spikes):
                local, _ = delivery.await_spike(state, targets.trial, cuda.blockIdx.x, start + spike, targets.now)
                cell = np.uint32(first + local)
                place = np.uint32(plastic.incoming_starts[cell] + cuda.threadIdx.x)
                end = plastic.incoming_starts[np.uint32(cell + 1)]
                while place < end:
                    following = np.uint32(place + cuda.blockDim.x)
                    position, label = ptx.load_words(plastic.incoming, 2 * np.int64(place), 2)
                    ahead = plastic.incoming[following if following < end else place, 0]
                    delivery.prefetch(plastic, targets.trial, ahead)
                    _, _, suspect = on_post(layout, plastic, targets, position, label, TARGET_SPIKED)
                    delivery.report(layout, state, targets.trial, targets.now, suspect)
                    place = following

    def update(
        layout: Layout,
        state: State,
        chunk: Chunk,
        record: Record,
        tile: Tile,
        row: Array,
        time: tuple[Index, Index, Index],
        totals: Array,
    ) -> None:
        (step, now, _), local, size = time, np.uint32(cuda.threadIdx.x), np.uint32(layout.tile_size)
        while local < size:
            if step >= 0:
                cell, kind = np.uint32(tile.first + local), tile.values[local]
                current = _current(chunk, cell, tile.trial, step)
                count, is_finite = step_cell(
                    kind, (layout, tile.values, tile.stride, row, np.int64(size), local, current, tile.trial, now)
                )
                if count:
                    index = tables.log_place(state, tile.trial, cuda.blockIdx.x, cuda.atomic.add(totals, FIRED, 1))
                    delivery.publish(ptx.address(state.history, index), tables.spike_entry(now, local, count))
                    if kind != np.float32(tables.LINE):
                        _record_spike(record, tile.trial, step, cell)
                if not is_finite:
                    delivery.report(layout, state, tile.trial, now, cell)
            for each in ptx.unrolled(inputs):
                row[np.uint32(local + each * size)] = 0
            local = np.uint32(local + cuda.blockDim.x)

    def advance_models(
        layout: Layout,
        synapses: Synapses,
        plastic: Plastic,
        graded: Graded,
        poisson: Poisson,
        state: State,
        chunk: Chunk,
        record: Record,
        in_shared: Const[bool],
        shared_ring: Shared[np.int64],
        shared_values: Shared[np.float32],
        shared_signals: Shared[np.float32],
    ) -> None:
        totals = cuda.shared.array(5, np.uint32)
        spike_queue = cuda.shared.array((MAX_THREADS, 2), np.uint32)
        batch_queue = cuda.shared.array((BATCH_ROOM, 2), np.uint32)
        queues = Queues(totals, spike_queue, batch_queue)
        (trials, rows, cells), slots = state.values.shape, state.lists.shape[1]
        size, first = layout.tile_size, np.int32(cuda.blockIdx.x * layout.tile_size)
        if cuda.threadIdx.x == 0:
            totals[delivery.SPIKES], totals[delivery.BATCHES] = 0, 0
            state.clock[0] = chunk.first_step + chunk.steps
        queued = np.uint32(0), np.uint32(0)

        trial = np.uint32(cuda.blockIdx.y)
        while trial < trials:
            ring = state.rings[trial, np.uint32(cuda.blockIdx.x)]
            values = ptx.view(state.values, np.int64(trial) * rows * cells + first, rows * cells - first, np.float32)
            tile = Tile(trial, first, ring, values, np.int32(cells), in_shared)
            if in_shared:
                _copy_rows(shared_ring, 0, ring, 0, 1, ring.size)
                _copy_rows(shared_values, size, values, cells, rows, size)
                tile = Tile(trial, first, shared_ring, shared_values, size, in_shared)
            done = max(state.tile_clocks[trial, cuda.blockIdx.x] - chunk.first_step, 0)
            start, fired = tables.read_list(state.lists[trial, (chunk.first_step + done - 1) % slots, cuda.blockIdx.x])
            log_end = np.uint32(start + fired)
            if cuda.threadIdx.x == 0:
                totals[FIRED], totals[STOPS], totals[OLDEST] = log_end, 0, log_end - state.history.shape[2]
                _check_room(state, totals, trial, (chunk.first_step + done) % slots, log_end, size)
            cuda.syncthreads()

            step, stops = np.int32(done if done else -chunk.refill), np.uint32(0)
            slot = np.int32((chunk.first_step + step) % slots)
            row_start = np.int32((chunk.first_step + step) % layout.static.window * inputs * size)
            while step < chunk.steps and not stops:
                now, row = chunk.first_step + step, ptx.view(tile.ring, row_start, inputs * size, np.int64)
                time = step, now, slot
                if step >= 0:
                    _add_outside_spikes(
                        poisson, chunk, tile, row, np.uint32(size), step * trials + np.int64(trial), now
                    )
                queued = deliver(layout, synapses, plastic, state, queues, tile, time, row_start, chunk.learns, queued)
                stops = totals[STOPS] if step >= 0 else np.uint32(0)
                if has_graded and step >= 0:
                    add_on_gpu(graded, tile, row_start, shared_signals, now)
                update(layout, state, chunk, record, tile, row, time, totals)
                if has_graded and step >= 0:
                    thread, threads = cuda.threadIdx.x, cuda.blockDim.x
                    suspect = send(graded, tile.values, tile.stride, first, size, trial, now, thread, threads)
                    delivery.report(layout, state, trial, now, suspect)
                cuda.syncthreads()
                next_slot = np.int32(0 if np.int32(slot + 1) == np.int32(slots) else slot + 1)
                if step >= 0:
                    start, fired, log_end = log_end, np.uint32(totals[FIRED] - log_end), totals[FIRED]
                    if cuda.threadIdx.x == 0:
                        word = tables.list_word(now, start, fired + stops * tables.IS_LAST)
                        if has_graded:
                            cuda.threadfence()  # the signals must be there for whoever sees the list
                        delivery.publish(_own_list(state, trial, slot), word)
                    elif cuda.threadIdx.x == cuda.blockDim.x - 1:
                        _check_room(state, totals, trial, next_slot, log_end, size)
                    targets = Targets(tile.values, tile.stride, trial, now, chunk.learns)
                    learn(layout, plastic, state, first, targets, start, fired)
                    if tables.is_probed(chunk, step):
                        cuda.syncthreads()
                        _record_state(record, chunk, plastic, tile, size, step)
                step, slot = np.int32(step + 1), next_slot
                row_start = np.int32(row_start + row.size if row_start + row.size < ring.size else 0)

            if cuda.threadIdx.x == 0:
                state.tile_clocks[trial, cuda.blockIdx.x] = chunk.first_step + step
                if stops:
                    cuda.atomic.max(state.crowded, 0, 1)
            if in_shared:
                _copy_rows(ring, 0, shared_ring, 0, 1, ring.size)
                _copy_rows(values, cells, shared_values, size, rows, size)
            cuda.syncthreads()
            trial = np.uint32(trial + cuda.gridDim.y)

    return advance_models
