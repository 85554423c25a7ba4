"""What both GPU kernels do with a *team*: the blocks that run one trial together.

The team's barrier is the step's tally. Blocks take places in the step's list of spikes from its low half, and count
their arrival in its high half, so the one load that sees the last arrival also brings the length of the list.

A thread updates up to 32 neurons, a block's width apart, and notes which fired in the bits of one word.
"""

import numpy as np
from numba import cuda

from workbench_kernels import collectives, ptx
from workbench_kernels.params import Array, Count, Float32, Index, Word
from workbench_kernels.spiking.integer.tables import Chunk, Layout, Neurons, State
from workbench_kernels.spiking.models import altai_lif
from workbench_kernels.spiking.record import Record

MAX_THREADS = 1024
NEURONS_PER_THREAD = 32
MAX_SLOTS = 64 + 2


def earlier(slot: Index, age: Count, slots: Count) -> Index:
    return np.uint32(slot - age if slot >= age else slot - age + slots)


def load_lengths(tally: Array, lengths: Array) -> None:
    cuda.syncthreads()
    slot = np.uint32(cuda.threadIdx.x)
    while slot < np.uint32(tally.size):
        lengths[slot], slot = np.int32(tally[slot]), np.uint32(slot + cuda.blockDim.x)
    cuda.syncthreads()


def await_step(tally: Array, slot: Index, blocks: Count, lengths: Array) -> None:
    if cuda.threadIdx.x == 0:
        lengths[slot] = collectives.await_arrivals(ptx.address(tally, slot), blocks)
    cuda.syncthreads()


def finish_step(tally: Array, slot: Index, is_leader: bool) -> None:
    # The next slot held a step that is now older than any delay, even to a block that is a step behind.
    if is_leader and cuda.threadIdx.x == 0:
        tally[slot + 1 if slot + 1 < tally.size else 0] = 0
    collectives.arrive(ptx.address(tally, slot))


@ptx.inline
def input_spikes(chunk: Chunk, layout: Layout, trials: Count, trial: Index, step: Index) -> Array:
    row = np.uint64((step + layout.longest_delay) * trials + trial)
    first = chunk.input_starts[row]
    return ptx.view(chunk.input_sources, first, chunk.input_starts[row + np.uint64(1)] - first, np.uint32)


def update(
    neurons: Neurons,
    state: State,
    chunk: Chunk,
    trial: Index,
    step: Index,
    i: Index,
    arriving: Count,
    magnitude: Float32 | None,
) -> bool:
    """Take neuron `i` through a step, and say whether it sends a spike. With no `magnitude` there is no guard."""
    flags, reset_value = neurons.flags[i], neurons.reset_value[i]
    begun = altai_lif.begin(state.potential[trial, i], reset_value, flags)
    integrated = altai_lif.integrate(begun, arriving, neurons.leak[i], flags)
    potential, fires = altai_lif.compare(
        integrated, neurons.threshold[i], neurons.negative_threshold[i], reset_value, flags
    )
    state.potential[trial, i] = potential
    if step == chunk.steps - 1:
        state.pre_impact[trial, i] = begun
    if magnitude is not None:  # noqa: SIM102 (Numba prunes only a test that stands alone)
        if altai_lif.is_inexact(begun, magnitude, integrated):
            trials, size = state.potential.shape
            cuda.atomic.min(state.failure, 0, ((chunk.first_step + step) * trials + trial) * size + i)
    if fires and flags & altai_lif.MUTED:
        return chunk.first_step + step >= neurons.silent_until[i]
    return fires


def _lowest_neuron(fired: Word, first: Index) -> Index:
    return np.uint32(first + cuda.threadIdx.x + (cuda.ffs(fired) - 1) * cuda.blockDim.x)


def list_spikes(fired: Word, first: Index, spikes: Array, tally: Array, slot: Index, scratch: Array) -> Count:
    """Add the block's spikes to the step's list, with one global atomic. Thread 0 gets their number.

    `scratch` is two shared words, of which the first is zero before and after.
    """
    place = cuda.atomic.add(scratch, 0, cuda.popc(fired)) if fired else np.int32(0)
    cuda.syncthreads()
    total = np.int32(0)
    if cuda.threadIdx.x == 0:
        total, scratch[0] = scratch[0], 0
        if total:
            scratch[1] = np.int32(cuda.atomic.add(tally, slot, np.uint64(total)))
    cuda.syncthreads()
    while fired:
        spikes[np.uint32(scratch[1] + place)] = _lowest_neuron(fired, first)
        place = np.int32(place + 1)
        fired = np.uint32(fired & (fired - 1))
    return total


def record_spikes(record: Record, trial: Index, step: Index, fired: Word, first: Index, total: Count) -> None:
    if total and record.totals.size:
        cuda.atomic.add(record.totals, (step, trial), total)
    while fired:
        i = _lowest_neuron(fired, first)
        if record.raster.size:
            cuda.atomic.or_(record.raster, (step, trial, i >> 5), np.uint32(1 << (i & 31)))
        if record.counts.size:
            cuda.atomic.add(record.counts, (trial, i), 1)
        fired = np.uint32(fired & (fired - 1))


def record_potentials(record: Record, state: State, trial: Index, step: Index, first: Index, end: Index) -> None:
    """For the probes among this block's neurons."""
    probe = np.uint32(cuda.threadIdx.x)
    while probe < np.uint32(record.probes.size):
        if first <= record.probes[probe] < end:
            record.traces[step, trial, probe] = state.potential[trial, np.uint32(record.probes[probe])]
        probe = np.uint32(probe + cuda.blockDim.x)
