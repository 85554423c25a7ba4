"""Many steps of a network on the CPU. Shapes are in `tables`.

Within a step, each tile of each trial is one piece of work (see `turns`). Unlike a GPU's, the rings last from call to
call, so `refill` is needed only after they were cleared. Spikes go straight into the list `log`, and the steps stop
early rather than risk overflowing it.
"""

from typing import NamedTuple

import numpy as np

from workbench_kernels import cpu
from workbench_kernels.params import Array, Index
from workbench_kernels.spiking import turns
from workbench_kernels.spiking.integer.tables import Chunk, Layout, Neurons, State, Synapses, ring_cell, segment_of
from workbench_kernels.spiking.models import altai_lif
from workbench_kernels.spiking.record import NO_FAILURE, Record

ROUNDS_PER_STEP = 2  # one for the tiles, and one to join their lists


class Workspace(NamedTuple):
    rings: np.ndarray  # int32 [B, tiles, window * tile_size]
    magnitudes: np.ndarray  # float32, likewise; its last axis is empty when there is no guard
    fired: np.ndarray  # uint8 [B, tiles, tile_size rounded up to 8]
    listed: np.ndarray  # int64 [B, tiles]: each tile's spikes in this step
    inexact: np.ndarray  # int64 [B, tiles]: each tile's first neuron that met the guard, or -1


def _deliver(
    ring: Array,
    magnitudes: Array,
    layout: Layout,
    synapses: Synapses,
    row: Index,
    group: Index,
    tile: Index,
    spikes: np.ndarray,
) -> None:
    starts, words = synapses
    row_start, bits, cells = row * layout.tile_size, layout.cell_bits, ring.size
    for source in spikes:
        segment = segment_of(layout, source, group, tile)
        start, end = np.uint64(starts[segment]), np.uint64(starts[segment + np.uint64(1)])
        for i in range(start, end):
            ring[ring_cell(words[i], bits, row_start, cells)] += words[i] >> bits
        if magnitudes.size:
            for i in range(start, end):
                magnitudes[ring_cell(words[i], bits, row_start, cells)] += np.float32(abs(words[i] >> bits))


def _update(neurons: Neurons, first: Index, potential: Array, pre_impact: Array, arriving: Array, fired: Array) -> None:
    threshold, negative_threshold, leak, reset_value, flags, _ = neurons
    for local in range(np.uint64(arriving.size)):
        i = np.uint64(first) + local
        begun = altai_lif.begin(potential[i], reset_value[i], flags[i])
        integrated = altai_lif.integrate(begun, arriving[local], leak[i], flags[i])
        after, fires = altai_lif.compare(integrated, threshold[i], negative_threshold[i], reset_value[i], flags[i])
        pre_impact[i], potential[i], fired[local] = begun, after, fires


def _step_tile(
    layout: Layout,
    synapses: Synapses,
    neurons: Neurons,
    state: State,
    chunk: Chunk,
    work: Workspace,
    step: Index,
    piece: Index,
) -> None:
    trials, slots, size = state.history.shape
    trial, tile = piece // layout.tiles, piece % layout.tiles
    now = chunk.first_step + step
    ring, magnitudes, row = work.rings[trial, tile], work.magnitudes[trial, tile], now % layout.window
    for group in range(layout.groups):
        sent = step - 1 - group * layout.window
        if sent < -layout.longest_delay:
            break
        past = (chunk.first_step + sent) % slots
        spikes = state.history[trial, past][: np.int64(state.tally[trial, past])]
        _deliver(ring, magnitudes, layout, synapses, row, group, tile, spikes)
        if chunk.input_starts.size:
            given = (sent + layout.longest_delay) * trials + trial
            lines = chunk.input_sources[chunk.input_starts[given] : chunk.input_starts[given + 1]]
            _deliver(ring, magnitudes, layout, synapses, row, group, tile, lines)

    first = tile * layout.tile_size
    cells = slice(row * layout.tile_size, row * layout.tile_size + min(layout.tile_size, size - first))
    arriving, magnitude, fired = ring[cells], magnitudes[cells], work.fired[trial, tile]
    if step >= 0:
        _update(neurons, first, state.potential[trial], state.pre_impact[trial], arriving, fired)
        for local in range(magnitude.size - 1, -1, -1):
            i = first + local
            begun = state.pre_impact[trial, i]
            integrated = altai_lif.integrate(begun, arriving[local], neurons.leak[i], neurons.flags[i])
            if altai_lif.is_inexact(begun, magnitude[local], integrated):
                work.inexact[trial, tile] = i
        # Each tile lists its spikes in its own part of the slot. Most neurons are silent, so eight are tested at once.
        spikes, end, eights = state.history[trial, now % slots], first, fired.view(np.uint64)
        for eight in range(eights.size):
            if eights[eight]:
                for local in range(8 * eight, 8 * eight + 8):
                    if fired[local] and now >= neurons.silent_until[first + local]:
                        spikes[end] = first + local
                        end += 1
        work.listed[trial, tile] = end - first
    for local in range(arriving.size):
        arriving[local] = 0
    for local in range(magnitude.size):
        magnitude[local] = 0


def _finish_step(
    layout: Layout, state: State, chunk: Chunk, work: Workspace, record: Record, log: np.ndarray, step: Index
) -> bool:
    """Join the tiles' lists and record them. Says whether the steps must stop. The last of `log` is its length."""
    trials, slots, size = state.history.shape
    now = chunk.first_step + step
    slot = now % slots
    for trial in range(trials):
        spikes, length = state.history[trial, slot], 0
        for tile in range(layout.tiles):
            if work.inexact[trial, tile] >= 0:
                state.failure[0] = min(state.failure[0], (now * trials + trial) * size + work.inexact[trial, tile])
            for i in range(work.listed[trial, tile]):
                spikes[length] = spikes[tile * layout.tile_size + i]
                length += 1
        state.tally[trial, slot] = length
        if record.totals.size:
            record.totals[step, trial] = length
            for i in range(length):
                log[log[-1] + i] = spikes[i]
            log[-1] += length
        if record.counts.size:
            for i in range(length):
                record.counts[trial, spikes[i]] += 1
        for probe in range(record.probes.size):
            record.traces[step, trial, probe] = state.potential[trial, record.probes[probe]]
    state.clock[0] = now + 1
    return state.failure[0] != NO_FAILURE or (record.totals.size > 0 and log[-1] + state.potential.size >= log.size)


# With reference counting, each call of a helper would count some thirty arrays up and down, atomically.
@cpu.compiled(allocates=False, boundscheck=False)
def advance(
    layout: Layout,
    synapses: Synapses,
    neurons: Neurons,
    state: State,
    chunk: Chunk,
    record: Record,
    work: Workspace,
    log: np.ndarray,
    refill: int,
    counters: np.ndarray,
    tasks: int,
    thread: int,
) -> int:
    while True:
        turn = turns.take(counters, tasks, thread)
        if turn < 0:
            return turn
        current, task = divmod(turn, tasks)
        step = current // ROUNDS_PER_STEP - refill
        if current % ROUNDS_PER_STEP == 0:
            for piece in range(work.listed.size * task // tasks, work.listed.size * (task + 1) // tasks):
                _step_tile(layout, synapses, neurons, state, chunk, work, step, piece)
        elif task == 0 and step >= 0 and _finish_step(layout, state, chunk, work, record, log, step):
            turns.end_with(counters, current)
        turns.complete(counters, task)
