"""Many steps of a network of neuron models on the CPU. Shapes are in `tables`.

Within a step, the tiles of all trials are shared out as tasks (see `turns`). Spikes go straight into the list `log`,
and the steps stop early rather than risk overflowing it or the history.
"""

from typing import NamedTuple

import numpy as np

from workbench_kernels import cpu
from workbench_kernels.params import Array, Count, Index
from workbench_kernels.spiking import turns
from workbench_kernels.spiking.floating import cpu_models, tables
from workbench_kernels.spiking.floating.graded import Graded, add_on_cpu, send
from workbench_kernels.spiking.floating.plastic import NO_SUSPECT, Plastic, Targets
from workbench_kernels.spiking.floating.tables import AGE, GROUP, LAG, Chunk, Layout, Poisson, State, Synapses
from workbench_kernels.spiking.record import NO_FAILURE, Record

_FETCHED_SYNAPSES = 256
_BLOCK = 64  # cells that are searched for a spike at once, by SIMD


class Models(NamedTuple):
    """The addresses of functions from `cpu_models`, and where they apply."""

    steps: np.ndarray  # for each kind of neuron
    on_pre: int
    on_post: int
    stretches: np.ndarray  # rows of [first cell, end, kind], for neighbouring neurons of one kind
    currents: np.ndarray  # [B, U]: what is added to I_e in this step


def _spike_list(lists: Array, trial: Index, step: Index, tile: Index) -> tuple[Index, Index]:
    """The positions in its log at which a tile's spikes of a step start and end."""
    start, length = tables.read_list(lists[trial, step % lists.shape[1], tile])
    return np.int64(start), np.int64(start) + np.int64(length)


def _wrapped(state: State, position: Index) -> Index:
    return np.uint64(position & (state.history.shape[2] - 1))


def _ask_for(synapses: Synapses, plastic: Plastic, trial: Index, lag: Index, first: Index, last: Index) -> None:
    """The start of a segment. The CPU then fetches the rest by itself."""
    for i in range(first, min(last, first + _FETCHED_SYNAPSES), 8 if lag == tables.STATIC else 4):
        if lag == tables.STATIC:
            cpu_models.prefetch(synapses.words, 2 * i)
        else:
            cpu_models.prefetch(plastic.labels, i)
            cpu_models.prefetch(plastic.synapses[trial, i], 0)


def _deliver(
    on_pre: int,
    layout: Layout,
    synapses: Synapses,
    plastic: Plastic,
    state: State,
    cells: Targets,
    step: Index,
    tile: Index,
) -> Index:
    """Gives a suspect, as do the other parts of a tile's step."""
    trial, now, size, visits = cells.trial, cells.now, layout.tile_size, synapses.visits
    ring, row_start = state.rings[trial, tile], now % layout.static.window * layout.inputs * size
    suspect = NO_SUSPECT
    for visit in range(len(visits)):
        sent, lag = now - visits[visit, AGE], np.int64(visits[visit, LAG])
        if lag == tables.GRADED or not tables.is_due(layout, visits, visit, step):
            continue
        groups = layout.static.groups if lag == tables.STATIC else layout.plastic.groups
        starts = synapses.starts if lag == tables.STATIC else plastic.starts
        # The segments are scattered, so a first pass only asks for them.
        for turn in range(2 * layout.tiles):
            sender = turn % layout.tiles
            start, end = _spike_list(state.lists, trial, sent, sender)
            for position in range(start, end):
                source, count = tables.read_entry(state.history[trial, sender, _wrapped(state, position)])
                segment = tables.segment_of(layout, groups, sender * size + source, visits[visit, GROUP], tile)
                first, last = np.int64(starts[segment]), np.int64(starts[segment + np.uint64(1)])
                if turn < layout.tiles:
                    _ask_for(synapses, plastic, trial, lag, first, last)
                elif lag == tables.STATIC:
                    for i in range(np.uint64(first), np.uint64(last)):
                        place = tables.ring_place(synapses.words[i, 0], row_start, ring.size)
                        ring[place] += np.int64(tables.as_float(synapses.words[i, 1])) * np.int64(count)
                elif first < last:
                    arguments = layout, plastic, cells, ring[row_start:], first, last, lag, np.int64(count)
                    suspect = max(suspect, cpu_models.call(on_pre, arguments))
    return suspect


def _add_inputs(row: Array, chunk: Chunk, given: Index, first: Index, size: Count) -> None:
    if chunk.input_starts.size:
        for line in chunk.input_lines[chunk.input_starts[given] : chunk.input_starts[given + 1]]:
            if first <= line < first + size:
                row[line - first] += 1


def _record_step(
    layout: Layout,
    plastic: Plastic,
    state: State,
    chunk: Chunk,
    record: Record,
    log: np.ndarray,
    failures: np.ndarray,
    step: Index,
) -> bool:
    """Says whether the steps must stop. The last element of `log` is its length."""
    trials, _, cells = state.values.shape
    now, neurons = chunk.first_step + step, 0
    for trial in range(trials):
        for tile in range(layout.tiles):
            if failures[trial, tile] != NO_SUSPECT:
                code = tables.failure_code(layout, state, trial, now, failures[trial, tile])
                state.failure[0] = min(state.failure[0], code)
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
        for probe in range(record.probes.size if tables.is_probed(chunk, step) else 0):
            row, words = chunk.probe_rows[probe], plastic.synapses[trial]
            value = state.values[trial, row, record.probes[probe]] if row >= 0 else words.reshape(words.size)[~row]
            record.traces[step // chunk.every, trial, probe] = value
    log[-1] += neurons
    state.clock[0] = now + 1
    is_full = record.totals.size > 0 and log[-1] + trials * cells >= log.size
    return is_full or state.crowded[0] != 0 or state.failure[0] != NO_FAILURE


def _update(
    models: Models,
    layout: Layout,
    poisson: Poisson,
    chunk: Chunk,
    cells: Targets,
    row: Array,
    step: Index,
    first: Index,
) -> None:
    """Leaves each cell's spikes in `row`, where an input line already has them."""
    size, trial, currents = np.int64(layout.tile_size), cells.trial, models.currents[cells.trial, first:]
    _add_inputs(row, chunk, step * len(models.currents) + trial, first, size)
    tables.add_poisson(poisson, row, size, first, trial, cells.now, 0, 1)
    for local in range(size if chunk.current_columns.size else 0):
        given = chunk.currents[step, min(trial, chunk.currents.shape[1] - 1)]
        currents[local] = given[chunk.current_columns[first + local]]
    for i in range(len(models.stretches)):
        start, end = max(models.stretches[i, 0] - first, 0), min(models.stretches[i, 1] - first, size)
        if start < end:
            cpu_models.call(models.steps[models.stretches[i, 2]], (layout, cells, row, currents, start, end))


def _send(
    on_post: int, layout: Layout, plastic: Plastic, state: State, cells: Targets, row: Array, tile: Index
) -> Index:
    trial, now, size = cells.trial, cells.now, np.int64(layout.tile_size)
    _, start = _spike_list(state.lists, trial, now - 1, tile)
    listed, suspect = 0, NO_SUSPECT
    for block in range(0, size, _BLOCK):
        end: Index = min(block + _BLOCK, size)
        for local in range(block, end if _any(row[block:end]) else block):
            cell = tile * size + local
            if row[local] == cpu_models.NOT_FINITE:
                suspect = _first(suspect, cell)
            elif row[local]:
                state.history[trial, tile, _wrapped(state, start + listed)] = tables.spike_entry(now, local, row[local])
                listed += 1
                cpu_models.prefetch(plastic.incoming_starts, cell)
    for turn in range(2 * listed if plastic.incoming.size else 0):  # as in `_deliver`, the first pass only asks
        local, _ = tables.read_entry(state.history[trial, tile, _wrapped(state, start + turn % listed)])
        cell = tile * size + local
        first, last = np.int64(plastic.incoming_starts[cell]), np.int64(plastic.incoming_starts[cell + 1])
        if turn < listed:
            for i in range(first, min(last, first + _FETCHED_SYNAPSES), 8):
                cpu_models.prefetch(plastic.incoming, 2 * i)
        elif first < last:
            suspect = _first(suspect, cpu_models.call(on_post, (layout, plastic, cells, row, first, last, 0, 1)))
    state.lists[trial, now % state.lists.shape[1], tile] = tables.list_word(now, start, listed)
    return suspect


def _any(values: Array) -> bool:
    found = 0
    for i in range(values.size):
        found |= values[i]
    return found != 0


def _first(suspect: Index, other: Index) -> Index:
    """As unsigned numbers, which makes NO_SUSPECT the last."""
    return np.int64(min(np.uint64(suspect), np.uint64(other)))


@cpu.compiled(allocates=False, boundscheck=False)
def advance(
    models: Models,
    layout: Layout,
    synapses: Synapses,
    plastic: Plastic,
    graded: Graded,
    poisson: Poisson,
    state: State,
    chunk: Chunk,
    record: Record,
    log: np.ndarray,
    failures: np.ndarray,
    counters: np.ndarray,
    tasks: int,
    thread: int,
) -> int:
    """`failures` is [B, tiles]."""
    while True:
        turn = turns.take(counters, tasks, thread)
        if turn < 0:
            return turn
        step, task, size = turn // tasks - chunk.refill, turn % tasks, np.int64(layout.tile_size)
        for piece in range(failures.size * task // tasks, failures.size * (task + 1) // tasks):
            trial, tile, now = piece // layout.tiles, piece % layout.tiles, chunk.first_step + step
            row = state.rings[trial, tile, now % layout.static.window * layout.inputs * size :][: layout.inputs * size]
            values, stride = state.values[trial].reshape(-1)[tile * size :], state.values.shape[2]
            cells = Targets(values, stride, trial, now, chunk.learns)
            suspect = _deliver(models.on_pre, layout, synapses, plastic, state, cells, step, tile)
            if step >= 0:
                if graded.senders.size:
                    add_on_cpu(graded, row, trial, tile, now)
                _update(models, layout, poisson, chunk, cells, row, step, tile * size)
                suspect = _first(suspect, _send(models.on_post, layout, plastic, state, cells, row, tile))
                if graded.senders.size:
                    suspect = _first(suspect, send(graded, values, stride, tile * size, size, trial, now, 0, 1))
                failures[trial, tile] = suspect
            for place in range(row.size):
                row[place] = 0
        if turns.completes_step(counters, tasks):
            stops = step >= 0 and _record_step(layout, plastic, state, chunk, record, log, failures, step)
            turns.open_next_step(counters, stops)


@cpu.compiled(allocates=False, boundscheck=False)
def draw_line_counts(poisson: Poisson, first_cell: int, trial: Index, first_step: int, counts: np.ndarray) -> None:
    """The spikes [steps, lines] of a Poisson input, as either device draws them while it runs."""
    settings = poisson.settings[tables.settings_of(poisson, trial), 0]
    for step in range(counts.shape[0]):
        number = tables.draw_number(trial, first_step + step)
        for line in range(counts.shape[1]):
            cell = np.uint32(first_cell + line)
            counts[step, line] = tables.poisson_count(settings, poisson.keys[0, cell], cell, number)
