"""Many steps of a network of neuron models on the CPU. Shapes are in `tables`.

Within a step, the tiles of all trials are shared out as tasks (see `turns`). Spikes go straight into the list `log`,
and the steps stop early rather than risk overflowing it or the history.
"""

import numpy as np

from workbench_kernels import cpu
from workbench_kernels.params import Array, Count, Index
from workbench_kernels.spiking import turns
from workbench_kernels.spiking.floating import cpu_models, stdp, tables
from workbench_kernels.spiking.floating.stdp import Plastic
from workbench_kernels.spiking.floating.tables import AGE, GROUP, LAG, Chunk, Layout, Noise, State, Synapses
from workbench_kernels.spiking.record import NO_FAILURE, Record


def _spike_list(lists: Array, trial: Index, step: Index, tile: Index) -> tuple[Index, Index]:
    """The positions in its log at which a tile's spikes of a step start and end."""
    start, length = tables.read_list(lists[trial, step % lists.shape[1], tile])
    return np.int64(start), np.int64(start) + np.int64(length)


def _wrapped(state: State, position: Index) -> Index:
    return np.uint64(position & (state.history.shape[2] - 1))


def _deliver(
    layout: Layout,
    synapses: Synapses,
    plastic: Plastic,
    state: State,
    chunk: Chunk,
    step: Index,
    trial: Index,
    tile: Index,
) -> None:
    now, size, visits = chunk.first_step + step, layout.tile_size, synapses.visits
    ring, row_start = state.rings[trial, tile], now % layout.static.window * 2 * size
    for visit in range(len(visits)):
        if not tables.is_due(layout, visits, visit, step):
            continue
        sent, lag = now - visits[visit, AGE], visits[visit, LAG]
        groups = layout.static.groups if lag == tables.STATIC else layout.plastic.groups
        starts = synapses.starts if lag == tables.STATIC else plastic.starts
        for sender in range(layout.tiles):
            start, end = _spike_list(state.lists, trial, sent, sender)
            for position in range(start, end):
                source, count = tables.read_entry(state.history[trial, sender, _wrapped(state, position)])
                segment = tables.segment_of(layout, groups, sender * size + source, visits[visit, GROUP], tile)
                for i in range(np.uint64(starts[segment]), np.uint64(starts[segment + np.uint64(1)])):
                    if lag == tables.STATIC:
                        place = tables.ring_place(synapses.words[i, 0], row_start, ring.size)
                        ring[place] += np.int64(stdp.as_float(synapses.words[i, 1])) * np.int64(count)
                    elif lag == stdp.lag_of(plastic.synapses[trial, i, stdp.LABEL]):
                        for _ in range(np.int64(count)):
                            local, weight = stdp.arrive(plastic, trial, i, tile * size, now, chunk.learns)
                            quanta = np.int64(weight / state.values[trial, tables.QUANTUM, tile * size + local])
                            ring[row_start + local + (size if weight < 0 else 0)] += quanta


def _add_inputs(row: Array, chunk: Chunk, given: Index, first: Index, size: Count) -> None:
    if chunk.input_starts.size:
        for line in chunk.input_lines[chunk.input_starts[given] : chunk.input_starts[given + 1]]:
            if first <= line < first + size:
                row[line - first] += 1


def _record_step(
    layout: Layout, state: State, chunk: Chunk, record: Record, log: np.ndarray, failures: np.ndarray, step: Index
) -> bool:
    """Says whether the steps must stop. The last element of `log` is its length."""
    trials, _, cells = state.values.shape
    now, neurons = chunk.first_step + step, 0
    for trial in range(trials):
        for tile in range(layout.tiles):
            if failures[trial, tile] >= 0:
                state.failure[0] = min(state.failure[0], (now * trials + trial) * cells + failures[trial, tile])
            start, end = _spike_list(state.lists, trial, now, tile)
            oldest, _ = _spike_list(state.lists, trial, now + 1 - layout.longest_delay, tile)
            if np.int64(np.uint32(end - oldest)) + layout.tile_size > state.history.shape[2]:
                state.crowded[0] = 1
            for position in range(start, end):
                local, _ = tables.read_entry(state.history[trial, tile, _wrapped(state, position)])
                cell = tile * layout.tile_size + local
                if state.values[trial, tables.KIND, cell] == tables.LINE:
                    continue
                if record.totals.size:
                    record.totals[step, trial] += 1
                    log[log[-1] + neurons] = cell
                    neurons += 1
                if record.counts.size:
                    record.counts[trial, cell] += 1
        for probe in range(record.probes.size):
            record.traces[step, trial, probe] = state.values[trial, chunk.probe_rows[probe], record.probes[probe]]
    log[-1] += neurons
    state.clock[0] = now + 1
    is_full = record.totals.size > 0 and log[-1] + trials * cells >= log.size
    return is_full or state.crowded[0] != 0 or state.failure[0] != NO_FAILURE


def _update(
    models: int,
    layout: Layout,
    noise: Noise,
    state: State,
    chunk: Chunk,
    row: Array,
    step: Index,
    trial: Index,
    first: Index,
) -> int:
    """Leaves each cell's spikes in `row`, and gives the first cell whose state is not finite, or -1."""
    (trials, _, cells), size = state.values.shape, layout.tile_size
    _add_inputs(row, chunk, step * trials + trial, first, size)
    for local in range(np.uint64(size if noise.keys.size else 0)):
        tables.add_noise(noise, row, size, local, np.uint32(first + local), np.uint32(trial), chunk.first_step + step)
    _, current_trials, columns = chunk.currents.shape
    first_current = (step * current_trials + min(trial, current_trials - 1)) * columns
    values, currents = state.values[trial].reshape(-1), chunk.currents.reshape(chunk.currents.size)
    return cpu_models.call(
        models, (values, cells, first, row, chunk.current_columns, currents, first_current, layout.dt)
    )


def _send(
    layout: Layout, plastic: Plastic, state: State, chunk: Chunk, row: Array, now: Index, trial: Index, tile: Index
) -> None:
    _, start = _spike_list(state.lists, trial, now - 1, tile)
    first, listed = tile * layout.tile_size, 0
    for local in range(np.uint64(layout.tile_size)):
        if row[local]:
            state.history[trial, tile, _wrapped(state, start + listed)] = tables.spike_entry(now, local, row[local])
            listed += 1
            if plastic.rules.size:
                stdp.target_spiked(plastic, trial, np.uint32(first + local), now, chunk.learns, 0, 1)
    state.lists[trial, now % state.lists.shape[1], tile] = tables.list_word(now, start, listed)


@cpu.compiled(allocates=False, boundscheck=False)
def advance(
    models: int,
    layout: Layout,
    synapses: Synapses,
    plastic: Plastic,
    noise: Noise,
    state: State,
    chunk: Chunk,
    record: Record,
    log: np.ndarray,
    failures: np.ndarray,
    counters: np.ndarray,
    tasks: int,
    thread: int,
) -> int:
    """`models` is the address of a function from `cpu_models`. `failures` is [B, tiles]."""
    while True:
        turn = turns.take(counters, tasks, thread)
        if turn < 0:
            return turn
        step, task, size = turn // tasks - chunk.refill, turn % tasks, layout.tile_size
        for piece in range(failures.size * task // tasks, failures.size * (task + 1) // tasks):
            trial, tile, now = piece // layout.tiles, piece % layout.tiles, chunk.first_step + step
            row = state.rings[trial, tile, now % layout.static.window * 2 * size :][: 2 * size]
            _deliver(layout, synapses, plastic, state, chunk, step, trial, tile)
            if step >= 0:
                failures[trial, tile] = _update(models, layout, noise, state, chunk, row, step, trial, tile * size)
                _send(layout, plastic, state, chunk, row, now, trial, tile)
            for place in range(row.size):
                row[place] = 0
        if turns.completes_step(counters, tasks):
            stops = step >= 0 and _record_step(layout, state, chunk, record, log, failures, step)
            turns.open_next_step(counters, stops)


@cpu.compiled(allocates=False, boundscheck=False)
def draw_line_counts(noise: Noise, first_cell: int, trial: Index, first_step: int, counts: np.ndarray) -> None:
    """The spikes [steps, lines] of a Poisson input, as either device draws them while it runs."""
    for step in range(counts.shape[0]):
        for line in range(counts.shape[1]):
            counts[step, line] = tables.noise_count(noise, 0, np.uint32(first_cell + line), trial, first_step + step)
