"""Many steps of a network of neuron models on the CPU. Shapes are in `tables`.

A step is a round of `turns`, in which the tiles of all trials are shared out as tasks. The first task also copies the
spikes of the step before into the list `log`, and a last round does only that. The steps stop early rather than risk
overflowing the log or the history.
"""

from typing import NamedTuple

import numpy as np

from workbench_kernels import cpu
from workbench_kernels.cpu_memory import prefetch
from workbench_kernels.params import Array, Count, Index
from workbench_kernels.spiking import turns
from workbench_kernels.spiking.floating import cpu_models, tables
from workbench_kernels.spiking.floating.graded import Graded, add_on_cpu, send
from workbench_kernels.spiking.floating.plastic import NO_SUSPECT, Plastic, Targets
from workbench_kernels.spiking.floating.tables import AGE, GROUP, LAG, Chunk, Layout, Poisson, State, Synapses
from workbench_kernels.spiking.record import Record

_FETCHED_SYNAPSES = 256  # of a segment, after which the CPU fetches the rest by itself
_SYNAPSES_AHEAD = 512
_new_queue = cpu_models.on_stack(np.int64, 4 * 128)


class Models(NamedTuple):
    """The addresses of functions from `cpu_models`, and where they apply."""

    steps: np.ndarray  # for each kind of neuron
    on_pre: int
    on_post: int
    stretches: np.ndarray  # rows of [first cell, end, kind], for neighbouring neurons of one kind
    varies: np.ndarray  # [stretches, rows]: whether a stretch's neurons differ in a row of the values


def _spike_list(lists: Array, trial: Index, step: Index, tile: Index) -> tuple[Index, Index]:
    """The positions in its log at which a tile's spikes of a step start and end."""
    start, length = tables.read_list(lists[trial, step % lists.shape[1], tile])
    return np.int64(start), np.int64(start) + np.int64(length)


def _wrapped(state: State, position: Index) -> Index:
    return np.uint64(position & (state.history.shape[2] - 1))


def _ask_for(synapses: Synapses, plastic: Plastic, trial: Index, first: Index, last: Index, lag: Index) -> None:
    for i in range(first, min(last, first + _FETCHED_SYNAPSES), 8 if lag == tables.STATIC else 4):
        if lag == tables.STATIC:
            prefetch(synapses.words, 2 * i)
        else:
            prefetch(plastic.labels, i)
            prefetch(plastic.synapses[trial, i], 0)


def _add_segments(
    on_pre: int, layout: Layout, synapses: Synapses, plastic: Plastic, cells: Targets, ring: Array, queue: Array
) -> Index:
    """The segments are scattered, so each is asked for some time before it is needed."""
    row_start = cells.now % layout.static.window * layout.inputs * layout.tile_size
    suspect, asked, ahead = NO_SUSPECT, 0, 0
    for segment in range(len(queue)):
        while asked < len(queue) and ahead < _SYNAPSES_AHEAD:
            first, last, lag, _ = queue[asked]
            _ask_for(synapses, plastic, cells.trial, first, last, lag)
            asked, ahead = asked + 1, ahead + last - first
        first, last, lag, count = queue[segment]
        ahead -= last - first
        if lag == tables.STATIC:
            for i in range(np.uint64(first), np.uint64(last)):
                place = tables.ring_place(synapses.words[i, 0], row_start, ring.size)
                ring[place] += np.int64(tables.as_float(synapses.words[i, 1])) * count
        else:
            arguments = layout, plastic, cells, ring[row_start:], first, last, lag, count
            suspect = max(suspect, cpu_models.call(on_pre, arguments))
    return suspect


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
    """Gives a suspect, as do the other parts of a tile's step.

    The segments are queued first, so that the other tiles' lists have been read before their owners write again.
    """
    trial, visits = cells.trial, synapses.visits
    ring = state.rings[trial, tile, : layout.static.window * layout.inputs * layout.tile_size]
    queue, queued, suspect = _new_queue().reshape(-1, 4), 0, NO_SUSPECT
    for visit in range(len(visits)):
        sent, lag = cells.now - visits[visit, AGE], np.int64(visits[visit, LAG])
        if lag == tables.GRADED or not tables.is_due(layout, visits, visit, step):
            continue
        groups = layout.static.groups if lag == tables.STATIC else layout.plastic.groups
        starts = synapses.starts if lag == tables.STATIC else plastic.starts
        for sender in range(layout.tiles):
            start, end = _spike_list(state.lists, trial, sent, sender)
            for position in range(start, end):
                local, count = tables.read_entry(state.history[trial, sender, _wrapped(state, position)])
                source = sender * layout.tile_size + local
                segment = tables.cpu_segment_of(layout, groups, source, visits[visit, GROUP], tile)
                first, last = np.int64(starts[segment]), np.int64(starts[segment + np.uint64(1)])
                queue[queued, 0], queue[queued, 1], queue[queued, 2], queue[queued, 3] = first, last, lag, count
                queued += int(first < last)
                if queued == len(queue):
                    suspect = max(suspect, _add_segments(on_pre, layout, synapses, plastic, cells, ring, queue))
                    queued = 0
    return max(suspect, _add_segments(on_pre, layout, synapses, plastic, cells, ring, queue[:queued]))


def _add_inputs(row: Array, chunk: Chunk, given: Index, first: Index, size: Count) -> None:
    if chunk.input_starts.size:
        for line in chunk.input_lines[chunk.input_starts[given] : chunk.input_starts[given + 1]]:
            if first <= line < first + size:
                row[line - first] += 1


def _update(
    models: Models, layout: Layout, chunk: Chunk, cells: Targets, row: Array, log: Array, end: Index, first: Index
) -> tuple[Index, Index]:
    """Steps the cells of a tile, which empties `row`, and adds their spikes to its `log`. Gives that one's new end."""
    size, suspect, currents = np.int64(layout.tile_size), NO_SUSPECT, chunk.currents
    first_line: Index = 0
    given = currents[min(cells.now - chunk.first_step, len(currents) - 1), min(cells.trial, currents.shape[1] - 1)]
    for i in range(len(models.stretches)):
        bounds = max(models.stretches[i, 0] - first, 0), min(models.stretches[i, 1] - first, size)
        if bounds[0] < bounds[1]:
            stretch = cpu_models.Stretch(*bounds, models.varies[i], chunk.current_columns[first:], given)
            end, local = cpu_models.call(models.steps[models.stretches[i, 2]], (layout, cells, row, stretch, log, end))
            suspect, first_line = _first(suspect, NO_SUSPECT if local == NO_SUSPECT else first + local), bounds[1]
    for line in range(np.uint64(first_line), np.uint64(size)):
        if row[line]:
            log[end & (log.size - 1)] = tables.spike_entry(cells.now, line, row[line])
            row[line], end = 0, end + 1
    return end, suspect


def _cell_at(log: Array, position: Index, first: Index) -> Index:
    return first + np.int64(tables.read_entry(log[position & (log.size - 1)])[0])


def _learn(
    on_post: int, layout: Layout, plastic: Plastic, cells: Targets, row: Array, log: Array, spikes: slice, first: Index
) -> Index:
    """Two neurons ahead of the one that learns, its list is asked for, and one ahead the first synapses in that."""
    suspect, starts = NO_SUSPECT, plastic.incoming_starts
    for position in range(spikes.start - 2, spikes.stop):
        for ahead in range(2, -1, -1):
            if not spikes.start <= position + ahead < spikes.stop:
                continue
            cell = _cell_at(log, position + ahead, first)
            start, end = np.int64(starts[cell]), np.int64(starts[cell + 1])
            if ahead == 2:
                for i in range(start, min(end, start + _FETCHED_SYNAPSES), 8):
                    prefetch(plastic.incoming, 2 * i)
            elif ahead == 1:
                for i in range(start, min(end, start + cpu_models.AHEAD)):
                    prefetch(plastic.synapses[cells.trial, plastic.incoming[np.uint64(i), 0]], 0)
            elif start < end:
                suspect = _first(suspect, cpu_models.call(on_post, (layout, plastic, cells, row, start, end, 0, 1)))
    return suspect


def _read_probes(
    plastic: Plastic, chunk: Chunk, record: Record, cells: Targets, step: Index, first: Index, size: Count
) -> None:
    """A synapse is read with the tile of its target."""
    words = plastic.synapses[cells.trial]
    for probe in range(record.probes.size):
        local, row = record.probes[probe] - first, chunk.probe_rows[probe]
        if 0 <= local < size:
            value = cells.values[row * cells.stride + local] if row >= 0 else words.reshape(words.size)[~row]
            record.traces[step // chunk.every, cells.trial, probe] = value


def _list_spikes(layout: Layout, state: State, record: Record, log: np.ndarray, step: Index, now: Index) -> bool:
    """Says whether the log could overflow in two more steps. Its last element is its length."""
    trials, _, cells = state.values.shape
    length = log[-1]
    for trial in range(trials):
        before = length
        for tile in range(layout.tiles):
            start, end = _spike_list(state.lists, trial, now, tile)
            for position in range(start, end):
                log[length] = _cell_at(state.history[trial, tile], position, tile * layout.tile_size)
                length += log[length] < record.counts.shape[1]  # the input lines come after the neurons
        record.totals[step, trial] = length - before
    log[-1] = length
    return length + 2 * trials * cells >= log.size


def _first(suspect: Index, other: Index) -> Index:
    """As unsigned numbers, which makes NO_SUSPECT the last."""
    return np.int64(min(np.uint64(suspect), np.uint64(other)))


def _step_tile(
    models: Models,
    layout: Layout,
    synapses: Synapses,
    plastic: Plastic,
    graded: Graded,
    poisson: Poisson,
    state: State,
    chunk: Chunk,
    record: Record,
    step: Index,
    piece: Index,
) -> bool:
    """Says whether the steps must stop."""
    (trials, _, stride), size, now = state.values.shape, np.int64(layout.tile_size), chunk.first_step + step
    trial, tile = divmod(piece, layout.tiles)
    first, log = tile * size, state.history[trial, tile]
    row = state.rings[trial, tile, now % layout.static.window * layout.inputs * size :][: layout.inputs * size]
    cells = Targets(state.values[trial].reshape(-1)[first:], stride, trial, now, chunk.learns)
    _, start = _spike_list(state.lists, trial, now - 1, tile)
    oldest = _spike_list(state.lists, trial, now - layout.longest_delay, tile)[1]
    suspect = _deliver(models.on_pre, layout, synapses, plastic, state, cells, step, tile)
    if step < 0:
        row[:] = 0
        return False
    if graded.senders.size:
        add_on_cpu(graded, row, trial, tile, now)
    _add_inputs(row, chunk, step * trials + trial, first, size)
    tables.add_poisson(poisson, row, size, first, trial, now, 0, 1)
    end, unfinite = _update(models, layout, chunk, cells, row, log, start, first)
    state.lists[trial, now % state.lists.shape[1], tile] = tables.list_word(now, start, end - start)
    suspect = _first(suspect, unfinite)
    if plastic.incoming.size:
        suspect = _first(suspect, _learn(models.on_post, layout, plastic, cells, row, log, slice(start, end), first))
    if graded.senders.size:
        suspect = _first(suspect, send(graded, cells.values, stride, first, size, trial, now, 0, 1))
    for position in range(start, end if record.counts.size else start):
        cell = _cell_at(log, position, first)
        if cell < record.counts.shape[1]:
            record.counts[trial, cell] += 1
    if tables.is_probed(chunk, step):
        _read_probes(plastic, chunk, record, cells, step, first, size)
    if suspect != NO_SUSPECT:
        turns.lower(state.failure, 0, tables.failure_code(layout, state, trial, now, suspect))
    is_crowded = np.int64(np.uint32(end - oldest)) + size > log.size
    if is_crowded:
        state.crowded[0] = 1
    return is_crowded or suspect != NO_SUSPECT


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
    counters: np.ndarray,
    tasks: int,
    thread: int,
) -> int:
    pieces = len(state.values) * layout.tiles
    while True:
        turn = turns.take(counters, tasks, thread)
        if turn < 0:
            return turn
        current, task = divmod(turn, tasks)
        step, stops = current - chunk.refill, False
        if task == 0 and step > 0:
            state.clock[0] = chunk.first_step + step
            stops = record.totals.size > 0 and _list_spikes(layout, state, record, log, step - 1, state.clock[0] - 1)
        if not turns.is_last(counters, current):
            for piece in range(pieces * task // tasks, pieces * (task + 1) // tasks):
                stops |= _step_tile(
                    models, layout, synapses, plastic, graded, poisson, state, chunk, record, step, piece
                )
        if stops:
            turns.end_with(counters, current + 1)
        turns.complete(counters, task)


@cpu.compiled(allocates=False, boundscheck=False)
def draw_line_counts(poisson: Poisson, first_cell: int, trial: Index, first_step: int, counts: np.ndarray) -> None:
    """The spikes [steps, lines] of a Poisson input, as either device draws them while it runs."""
    settings = poisson.settings[tables.settings_of(poisson, trial), 0]
    for step in range(counts.shape[0]):
        number = tables.draw_number(trial, first_step + step)
        for line in range(counts.shape[1]):
            cell = np.uint32(first_cell + line)
            counts[step, line] = tables.poisson_count(settings, poisson.keys[0, cell], cell, number)
