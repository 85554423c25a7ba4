"""Many steps of a network of neuron models in one launch. Shapes are in `tables`, and `cpu` has the plain loop.

The grid is (tiles, teams), and a team takes its trials in turn. A block owns a tile, and a thread the cells that lie a
block's width apart. Where they fit, the tile's ring and values stay in shared memory for the whole launch.

There is no grid barrier. A block publishes the length of its list of spikes, and the others wait for that word only
when they need the list, which is after the shortest delay. Noise and learning fill the time that the word is under way.

A block whose log is nearly full flags its list as the last and stops. The others stop after the step in which they
read that flag, which is before they could need a later list. The next launch takes each tile on from its own step.
"""

from collections.abc import Callable

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.params import Array, Const, Count, Float32, Index, Shared
from workbench_kernels.spiking.floating import delivery, stdp, tables
from workbench_kernels.spiking.floating.delivery import BATCH_ROOM, FIRED, MAX_THREADS, STOPS, Queues, Tile
from workbench_kernels.spiking.floating.stdp import Plastic
from workbench_kernels.spiking.floating.tables import Chunk, Layout, Noise, State, Synapses
from workbench_kernels.spiking.record import Record

STATIC_SHARED_BYTES = 8 * (MAX_THREADS + BATCH_ROOM) + 64


def _copy_rows(
    target: Array, target_stride: Count, source: Array, source_stride: Count, rows: Count, size: Count
) -> None:
    for row in ptx.rolled(rows):
        i = np.uint32(cuda.threadIdx.x)
        while i < np.uint32(size):
            target[np.uint64(row * target_stride + i)] = source[np.uint64(row * source_stride + i)]
            i = np.uint32(i + cuda.blockDim.x)


def _add_outside_spikes(noise: Noise, chunk: Chunk, tile: Tile, row: Array, given: Index, now: Index) -> None:
    size, local = np.uint32(row.size >> 1), np.uint32(cuda.threadIdx.x)
    if chunk.input_starts.size:
        i, end = chunk.input_starts[np.uint64(given)] + cuda.threadIdx.x, chunk.input_starts[np.uint64(given + 1)]
        while i < end:
            line = np.uint32(chunk.input_lines[np.uint64(i)] - tile.first)
            if line < size:
                cuda.atomic.add(row, line, 1)
            i += cuda.blockDim.x
        cuda.syncthreads()
    while noise.keys.size and local < size:
        tables.add_noise(noise, row, size, local, np.uint32(tile.first + local), tile.trial, now)
        local = np.uint32(local + cuda.blockDim.x)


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


def _record_state(record: Record, chunk: Chunk, tile: Tile, size: Count, step: Index) -> None:
    probe = np.uint32(cuda.threadIdx.x)
    while probe < np.uint32(record.probes.size):
        local = np.uint32(record.probes[probe] - tile.first)
        if local < np.uint32(size):
            record.traces[step, tile.trial, probe] = tile.values[chunk.probe_rows[probe] * tile.stride + local]
        probe = np.uint32(probe + cuda.blockDim.x)


def _learn(
    plastic: Plastic, state: State, tile: Tile, start: Index, spikes: Count, now: Index, learns: np.bool_
) -> None:
    for spike in ptx.rolled(spikes):
        local, _ = delivery.await_spike(state, tile.trial, cuda.blockIdx.x, start + spike, now)
        cell = np.uint32(tile.first + local)
        stdp.target_spiked(plastic, tile.trial, cell, now, learns, cuda.threadIdx.x, cuda.blockDim.x)


def _is_crowded(state: State, trial: Index, slot: Index, end: Index, size: Count) -> bool:
    """Whether the spikes of this step and the next could overwrite some that another block has yet to read."""
    slots, room = state.lists.shape[1], state.history.shape[2]
    if room >= slots * size:
        return False
    oldest, _ = tables.read_list(state.lists[trial, slot + 1 if slot + 1 < slots else 0, cuda.blockIdx.x])
    return np.int64(np.uint32(end - oldest)) + 2 * size > room


def specialise(step_cell: Callable[..., tuple[int, bool]]) -> Callable[..., None]:
    """The kernel for the models that `step_cell` takes through a step."""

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
        (step, now, _), (trials, _, cells) = time, state.values.shape
        local, size = np.uint32(cuda.threadIdx.x), np.uint32(layout.tile_size)
        while local < size:
            cell, excitation, inhibition = np.uint32(tile.first + local), row[local], row[np.uint32(local + size)]
            row[local], row[np.uint32(local + size)] = 0, 0
            if step >= 0:
                current = _current(chunk, cell, tile.trial, step)
                count, is_finite = step_cell(
                    tile.values, local, tile.stride, excitation, inhibition, current, layout.dt
                )
                if count:
                    index = tables.log_place(state, tile.trial, cuda.blockIdx.x, cuda.atomic.add(totals, FIRED, 1))
                    delivery.publish(ptx.address(state.history, index), tables.spike_entry(now, local, count))
                    if tile.values[local] != np.float32(tables.LINE):
                        _record_spike(record, tile.trial, step, cell)
                if not is_finite:
                    cuda.atomic.min(state.failure, 0, (now * trials + np.int64(tile.trial)) * cells + np.int64(cell))
            local = np.uint32(local + cuda.blockDim.x)

    def advance_models(
        layout: Layout,
        synapses: Synapses,
        plastic: Plastic,
        noise: Noise,
        state: State,
        chunk: Chunk,
        record: Record,
        in_shared: Const[bool],
        shared_ring: Shared[np.int64],
        shared_values: Shared[np.float32],
    ) -> None:
        totals = cuda.shared.array(4, np.uint32)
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
                totals[FIRED], totals[STOPS] = log_end, 0
            cuda.syncthreads()

            step, stops = np.int64(done if done else -chunk.refill), np.uint32(0)
            slot = np.int32((chunk.first_step + step) % slots)
            row_start = np.int32((chunk.first_step + step) % layout.static.window * 2 * size)
            while step < chunk.steps and not stops:
                now, row = chunk.first_step + step, ptx.view(tile.ring, row_start, 2 * size, np.int64)
                time = step, now, slot
                if step >= 0:
                    _add_outside_spikes(noise, chunk, tile, row, step * trials + np.int64(trial), now)
                    if cuda.threadIdx.x == cuda.blockDim.x - 1 and _is_crowded(state, trial, slot, log_end, size):
                        cuda.atomic.max(totals, STOPS, 1)
                queued = delivery.deliver(
                    layout, synapses, plastic, state, queues, tile, time, row_start, chunk.learns, queued
                )
                stops = totals[STOPS]
                update(layout, state, chunk, record, tile, row, time, totals)
                cuda.syncthreads()
                if step >= 0:
                    start, fired, log_end = log_end, np.uint32(totals[FIRED] - log_end), totals[FIRED]
                    if cuda.threadIdx.x == 0:
                        index = (np.int64(trial) * slots + slot) * layout.tiles + cuda.blockIdx.x
                        word = tables.list_word(now, start, fired + stops * tables.IS_LAST)
                        delivery.publish(ptx.address(state.lists, index), word)
                    _record_state(record, chunk, tile, size, step)
                    if plastic.rules.size:
                        _learn(plastic, state, tile, start, fired, now, chunk.learns)
                step, slot = step + 1, np.int32(slot + 1 if slot + 1 < slots else 0)
                row_start = np.int32(row_start + 2 * size if row_start + 2 * size < ring.size else 0)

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
