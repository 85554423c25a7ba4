"""Many steps of any network in one launch, with the rings in device memory. Shapes are in `tables`.

This is the kernel for networks too large or sparse for `tiled`, and the one with the guard. The grid is (blocks,
teams), and a team takes its trials in turn. Its threads share out the segments of all spikes, 2 ** `lane_bits` to
each, and add them atomically. After a barrier each block updates its own run of neurons, and a second barrier
publishes who fired.

`rings` and `magnitudes` are [B, tiles * window * tile_size], and `gates` [B]; all start as zeros. A sum in `rings` can
wrap only if the same cell of `magnitudes` trips the guard. Pass None for those where it is proved that none can.
"""

import numpy as np
from numba import cuda

from workbench_kernels import collectives, ptx
from workbench_kernels.params import Array, Atomic, Count, Index, Real
from workbench_kernels.spiking.integer import team
from workbench_kernels.spiking.integer.tables import (
    Chunk,
    Layout,
    Neurons,
    State,
    Synapses,
    ring_cell,
    segment_of,
)
from workbench_kernels.spiking.integer.team import MAX_SLOTS
from workbench_kernels.spiking.record import Record


def _deliver(
    rings: Array,
    magnitudes: Array | None,
    trial: Index,
    layout: Layout,
    synapses: Synapses,
    lane_bits: Count,
    row: Index,
    group: Index,
    spikes: Array,
    item: Index,
) -> Index:
    """`item` is this thread's first segment. Returns its first in the next list: short lists run side by side."""
    lanes, cells = 1 << lane_bits, layout.window * layout.tile_size
    while item < spikes.size * layout.tiles:
        spike = np.int64(np.uint64(item) // np.uint64(layout.tiles))
        tile = item - spike * layout.tiles
        segment = segment_of(layout, spikes[spike], group, tile)
        position = np.int64(synapses.starts[segment]) + (cuda.threadIdx.x & (lanes - 1))
        end = np.int64(synapses.starts[segment + np.uint64(1)])
        while position < end:
            word = synapses.words[np.uint64(position)]
            weight = np.int32(word >> layout.cell_bits)
            cell = np.uint64(tile * cells + ring_cell(word, layout.cell_bits, row * layout.tile_size, cells))
            cuda.atomic.add(rings, (trial, cell), weight)
            if magnitudes is not None:
                cuda.atomic.add(magnitudes, (trial, cell), np.float32(abs(weight)))
            position += lanes
        item += (cuda.gridDim.x * cuda.blockDim.x) >> lane_bits
    return item - spikes.size * layout.tiles


def _take(rings: Array | None, trial: Index, cell: Index) -> Real | None:
    if rings is None:
        return None
    value = rings[trial, cell]
    rings[trial, cell] = 0
    return value


def _barrier(gates: Array, trial: Index, passed: Count) -> Count:
    collectives.arrive(ptx.address(gates, trial))
    if cuda.threadIdx.x == 0:
        collectives.await_arrivals(ptx.address(gates, trial), (passed + 1) * cuda.gridDim.x)
    cuda.syncthreads()
    return passed + 1


def advance_scattered(
    layout: Layout,
    synapses: Synapses,
    neurons: Neurons,
    state: State,
    chunk: Chunk,
    record: Record,
    lane_bits: np.int32,
    rings: Atomic[np.int32],
    magnitudes: Atomic[np.float32] | None,
    gates: Atomic[np.uint64],
) -> None:
    lengths, scratch = cuda.shared.array(MAX_SLOTS, np.int32), cuda.shared.array(2, np.int32)
    trials, slots, size = state.history.shape
    share = (size + cuda.gridDim.x - 1) // cuda.gridDim.x
    first, end = np.int32(min(cuda.blockIdx.x * share, size)), np.int32(min((cuda.blockIdx.x + 1) * share, size))
    if cuda.threadIdx.x == 0:
        scratch[0] = 0
        state.clock[0] = chunk.first_step + chunk.steps

    trial = np.uint32(cuda.blockIdx.y)
    while trial < trials:
        tally = state.tally[trial]
        team.load_lengths(tally, lengths)
        slot, row, barriers = np.int32((chunk.first_step + 1 - layout.window + slots) % slots), np.int32(0), 0
        # As in `tiled`, the steps before 0 only fill the rings again.
        for step in range(1 - layout.window, chunk.steps):
            if step > 0:
                team.await_step(tally, team.earlier(slot, 1, slots), cuda.gridDim.x, lengths)
            item = np.int64(cuda.threadIdx.x >> lane_bits) * cuda.gridDim.x + cuda.blockIdx.x
            for group in range(layout.groups):
                age = np.int32(1 + group * layout.window)
                if step - age < -layout.longest_delay:
                    break
                if chunk.input_starts.size:
                    lines = team.input_spikes(chunk, layout, trials, trial, step - age)
                    item = _deliver(rings, magnitudes, trial, layout, synapses, lane_bits, row, group, lines, item)
                past = team.earlier(slot, age, slots)
                spikes = ptx.view(state.history[trial, past], 0, lengths[past], np.uint32)
                item = _deliver(rings, magnitudes, trial, layout, synapses, lane_bits, row, group, spikes, item)
            barriers = _barrier(gates, trial, barriers)

            base = np.int64(first)
            while base < end:
                stop = min(base + team.NEURONS_PER_THREAD * cuda.blockDim.x, end)
                fired, bit, i = np.uint32(0), np.uint32(1), np.uint32(base + cuda.threadIdx.x)
                while i < stop:
                    tile = np.int64(i // np.uint32(layout.tile_size))
                    cell = np.uint64((tile * (layout.window - 1) + row) * layout.tile_size + i)
                    arriving, magnitude = _take(rings, trial, cell), _take(magnitudes, trial, cell)
                    if step >= 0 and team.update(neurons, state, chunk, trial, step, i, arriving, magnitude):
                        fired = np.uint32(fired | bit)
                    bit, i = np.uint32(bit << 1), np.uint32(i + cuda.blockDim.x)
                if step >= 0:
                    total = team.list_spikes(fired, base, state.history[trial, slot], tally, slot, scratch)
                    team.record_spikes(record, trial, step, fired, base, total)
                base = np.int64(stop)

            if step >= 0:
                team.record_potentials(record, state, trial, step, first, end)
                team.finish_step(tally, slot, cuda.blockIdx.x == 0)
            else:
                barriers = _barrier(gates, trial, barriers)
            slot = np.int32(slot + 1 if slot + 1 < slots else 0)
            row = np.int32(row + 1 if row + 1 < layout.window else 0)
        trial = np.uint32(trial + cuda.gridDim.y)
