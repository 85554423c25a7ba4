"""Many steps of a network on the CPU. Shapes are in `tables`.

Within a step, each tile of each trial is one piece of work for a thread. Unlike a GPU's, the rings last from call to
call, so `refill` is needed only after they were cleared. Spikes go straight into the list `log`, and a call returns
early, with the number of steps it did, rather than risk overflowing it.
"""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numba import njit, prange

from workbench_kernels.spiking import neuron, tables
from workbench_kernels.spiking.tables import NO_FAILURE, ring_cell, segment_of

# With reference counting, each call would count some thirty arrays up and down, atomically.
_helper = njit(nogil=True, _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")


class Workspace(NamedTuple):
    rings: np.ndarray  # int32 [B, tiles, window * tile_size]
    magnitudes: np.ndarray  # float32, likewise; its last axis is empty when there is no guard
    fired: np.ndarray  # uint8 [B, tiles, tile_size rounded up to 8]
    listed: np.ndarray  # int64 [B, tiles]: each tile's spikes in this step
    inexact: np.ndarray  # int64 [B, tiles]: each tile's first neuron that met the guard, or -1


@_helper
def _deliver(
    ring: Any, magnitudes: Any, layout: Any, synapses: Any, row: int, group: int, tile: int, spikes: Any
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


@_helper
def _update(neurons: Any, first: int, potential: Any, pre_impact: Any, arriving: Any, fired: Any) -> None:
    threshold, negative_threshold, leak, reset_value, flags, _ = neurons
    for local in range(np.uint64(arriving.size)):
        i = np.uint64(first) + local
        begun = neuron.begin(potential[i], reset_value[i], flags[i])
        integrated = neuron.integrate(begun, arriving[local], leak[i], flags[i])
        after, fires = neuron.compare(integrated, threshold[i], negative_threshold[i], reset_value[i], flags[i])
        pre_impact[i], potential[i], fired[local] = begun, after, fires


@_helper
def _step_tile(
    layout: Any, synapses: Any, neurons: Any, state: Any, stretch: Any, work: Any, step: int, piece: int
) -> None:
    trials, slots, size = state.history.shape
    trial, tile = piece // layout.tiles, piece % layout.tiles
    now = stretch.first_step + step
    ring, magnitudes, row = work.rings[trial, tile], work.magnitudes[trial, tile], now % layout.window
    for group in range(layout.groups):
        sent = step - 1 - group * layout.window
        if sent < -layout.longest_delay:
            break
        past = (stretch.first_step + sent) % slots
        spikes = state.history[trial, past][: np.int64(state.tally[trial, past])]
        _deliver(ring, magnitudes, layout, synapses, row, group, tile, spikes)
        if stretch.input_starts.size:
            given = (sent + layout.longest_delay) * trials + trial
            lines = stretch.input_sources[stretch.input_starts[given] : stretch.input_starts[given + 1]]
            _deliver(ring, magnitudes, layout, synapses, row, group, tile, lines)

    first = tile * layout.tile_size
    cells = slice(row * layout.tile_size, row * layout.tile_size + min(layout.tile_size, size - first))
    arriving, magnitude, fired = ring[cells], magnitudes[cells], work.fired[trial, tile]
    if step >= 0:
        _update(neurons, first, state.potential[trial], state.pre_impact[trial], arriving, fired)
        for local in range(magnitude.size - 1, -1, -1):
            i = first + local
            begun = state.pre_impact[trial, i]
            integrated = neuron.integrate(begun, arriving[local], neurons.leak[i], neurons.flags[i])
            if neuron.is_inexact(begun, magnitude[local], integrated):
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


@_helper
def _finish_step(
    layout: Any, state: Any, stretch: Any, work: Any, record: Any, log: Any, logged: int, step: int
) -> int:
    """Join the tiles' lists and record them. Returns the new length of the log."""
    trials, slots, size = state.history.shape
    now = stretch.first_step + step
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
                log[logged + i] = spikes[i]
            logged += length
        if record.counts.size:
            for i in range(length):
                record.counts[trial, spikes[i]] += 1
        for probe in range(record.probes.size):
            record.traces[step, trial, probe] = state.potential[trial, record.probes[probe]]
    state.clock[0] = now + 1
    return logged


def _define_advance(revision: str, parallel: bool) -> Any:
    """Numba's cache notices edits only to this file, and to what a function closes over: hence `key`."""
    key = f"{revision} {parallel}"

    @njit(cache=True, nogil=True, parallel=parallel)
    def advance(
        layout: Any,
        synapses: Any,
        neurons: Any,
        state: Any,
        stretch: Any,
        record: Any,
        work: Any,
        log: Any,
        refill: int,
    ) -> int:
        logged, _ = np.int64(0), key
        for step in range(-refill, stretch.steps):
            for piece in prange(work.listed.size):
                _step_tile(layout, synapses, neurons, state, stretch, work, step, np.int64(piece))
            if step >= 0:
                logged = _finish_step(layout, state, stretch, work, record, log, logged, step)
                if state.failure[0] != NO_FAILURE or 0 < log.size < logged + state.potential.size:
                    return step + 1
        return stretch.steps

    return advance


_SHARED_CODE = hashlib.sha256(b"".join(Path(str(module.__file__)).read_bytes() for module in (neuron, tables)))
advance, advance_in_parallel = (_define_advance(_SHARED_CODE.hexdigest(), parallel) for parallel in (False, True))
