"""Many steps of a network in one launch, with each tile's ring in one block's shared memory. Shapes are in `tables`.

The grid is (tiles, teams), and a team takes its trials in turn. Every block reads every spike, and adds only the
segment that aims at its own tile. So no addition leaves the multiprocessor, and a step needs one barrier: for the
list of who fired. Delay groups after the first use older lists, and are delivered while that barrier completes.

2 ** `lane_bits` threads share a segment, each loading four synapses at a time. There is no guard here: the caller has
proved that it cannot trip, and so also that int32 holds every sum.
"""

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.params import Array, Count, Index, Pack, Shared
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

QUAD = 4

# Under an `if`, the compiler would work out the ring's address and size again for each addition.
_add_if_below = ptx.instruction(
    "{ .reg .pred p; setp.lt.u32 p, $2, $3; @p red.shared.add.s32 [$0], $1; }", "", "u32 s32 u32 u32", memory=True
)
_shift = ptx.instruction("shr.s32 $0, $1, $2;", "s32", "s32 u32")


def _add_quad(
    ring: Array, layout: Layout, row_start: Index, quad: Pack, position: Index, start: Index, end: Index
) -> None:
    """Loads are aligned, so a quad may begin before the segment and end after it."""
    cells = layout.window * layout.tile_size
    for i in ptx.unrolled(QUAD):
        word = np.int32(quad[i])
        address = ptx.shared_address(ring, 0) + 4 * ring_cell(word, layout.cell_bits, row_start, cells)
        _add_if_below(address, _shift(word, layout.cell_bits), position + i - start, end - start)


def _deliver(
    ring: Array, layout: Layout, synapses: Synapses, lane_bits: Count, row_start: Index, group: Index, spikes: Array
) -> None:
    spike, stride = np.uint32(cuda.threadIdx.x >> lane_bits), np.uint32(cuda.blockDim.x >> lane_bits)
    lane, reach = cuda.threadIdx.x & ((1 << lane_bits) - 1), np.uint32(QUAD << lane_bits)
    while spike < np.uint32(spikes.size):
        segment = segment_of(layout, spikes[spike], group, cuda.blockIdx.x)
        start, end = synapses.starts[segment], synapses.starts[segment + np.uint64(1)]
        position = np.uint32((start & -QUAD) + QUAD * lane)
        # The whole warp takes the first quad together, even lanes that have none. Leaving it to the loop below took
        # 251 µs a step against 117, at a billion synapses on an H100.
        quad = ptx.load_words(synapses.words, position if position < end else np.uint32(0), QUAD)
        _add_quad(ring, layout, row_start, quad, position, start, end)
        position = np.uint32(position + reach)
        while position < end:
            _add_quad(ring, layout, row_start, ptx.load_words(synapses.words, position, QUAD), position, start, end)
            position = np.uint32(position + reach)
        spike = np.uint32(spike + stride)


def advance_tiled(
    layout: Layout,
    synapses: Synapses,
    neurons: Neurons,
    state: State,
    chunk: Chunk,
    record: Record,
    lane_bits: np.int32,
    ring: Shared[np.int32],
) -> None:
    lengths, scratch = cuda.shared.array(MAX_SLOTS, np.int32), cuda.shared.array(2, np.int32)
    trials, slots, size = state.history.shape
    first = np.int32(cuda.blockIdx.x * layout.tile_size)
    end = np.int32(min(first + layout.tile_size, size))
    if cuda.threadIdx.x == 0:
        scratch[0] = 0
        state.clock[0] = chunk.first_step + chunk.steps

    trial = np.uint32(cuda.blockIdx.y)
    while trial < trials:
        tally = state.tally[trial]
        cell = np.uint32(cuda.threadIdx.x)
        while cell < np.uint32(ring.size):
            ring[cell], cell = 0, np.uint32(cell + cuda.blockDim.x)
        team.load_lengths(tally, lengths)
        slot, row_start = np.int32((chunk.first_step + 1 - layout.window + slots) % slots), np.int32(0)
        # The ring does not outlive a launch. The steps before 0 only deliver, and so fill it again from the history.
        for step in range(1 - layout.window, chunk.steps):
            for group in range(layout.groups - 1, -1, -1):
                age = np.int32(1 + group * layout.window)
                if step - age < -layout.longest_delay:
                    continue
                if chunk.input_starts.size:
                    lines = team.input_spikes(chunk, layout, trials, trial, step - age)
                    _deliver(ring, layout, synapses, lane_bits, row_start, group, lines)
                past = team.earlier(slot, age, slots)
                if group == 0 and step > 0:
                    team.await_step(tally, past, layout.tiles, lengths)
                spikes = ptx.view(state.history[trial, past], 0, lengths[past], np.uint32)
                _deliver(ring, layout, synapses, lane_bits, row_start, group, spikes)
            cuda.syncthreads()

            fired, bit, i = np.uint32(0), np.uint32(1), np.uint32(first + cuda.threadIdx.x)
            while i < np.uint32(end):
                own_cell = np.uint32(row_start + i - first)
                if step >= 0 and team.update(neurons, state, chunk, trial, step, i, ring[own_cell], None):
                    fired = np.uint32(fired | bit)
                ring[own_cell] = 0
                bit, i = np.uint32(bit << 1), np.uint32(i + cuda.blockDim.x)

            if step >= 0:
                total = team.list_spikes(fired, first, state.history[trial, slot], tally, slot, scratch)
                team.finish_step(tally, slot, cuda.blockIdx.x == 0)
                team.record_potentials(record, state, trial, step, first, end)
                team.record_spikes(record, trial, step, fired, first, total)
            else:
                cuda.syncthreads()
            slot = np.int32(slot + 1 if slot + 1 < slots else 0)
            row_start = np.int32(row_start + layout.tile_size if row_start + layout.tile_size < ring.size else 0)
        trial = np.uint32(trial + cuda.gridDim.y)
