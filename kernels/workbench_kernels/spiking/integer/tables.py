"""The data of a simulation, which is the same on the CPU and a GPU.

All populations are numbered as one row of N neurons. A *source* is a neuron or, from N on, an input line. B is the
number of trials, and D the longest delay.

The neurons are cut into *tiles*, and the delays 1..D into *groups* of `window` in a row. A tile sums what is about to
arrive in a *ring* of `window` x `tile_size` cells, a row for each coming step. The synapses of one source, group and
tile lie together as a *segment*, which is added to the ring when its spike is as old as the group's shortest delay.
So the ring need not span every delay and can stay in fast memory: until then, a spike waits in the history.
"""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from workbench_kernels.params import Atomic, Count, In, Index, InOut, Out, Word64

Offset = TypeVar("Offset", np.uint32, np.uint64)
Word = TypeVar("Word", np.int32, np.int64)


class Layout(NamedTuple):
    tiles: np.int32
    tile_size: np.int32
    groups: np.int32
    window: np.int32
    longest_delay: np.int32
    cell_bits: np.int32


class Synapses(NamedTuple, Generic[Offset, Word]):
    starts: In[Offset]  # [sources * groups * tiles + 1]: where each segment begins in `words`
    words: In[Word]  # the signed weight, above `cell_bits` that give the cell, counted from the ring's current row


class Neurons(NamedTuple):
    threshold: In[np.uint16]  # all are [N]
    negative_threshold: In[np.uint16]
    leak: In[np.int16]
    reset_value: In[np.uint16]
    flags: In[np.uint8]
    silent_until: In[np.int64]  # the first step at which a MUTED neuron's spike gets out


class State(NamedTuple):
    potential: InOut[np.int32]  # [B, N]
    pre_impact: Out[np.int32]  # [B, N]
    history: InOut[np.uint32]  # [B, D + 2, N]: who fired at step t is listed in slot t % (D + 2)
    tally: Atomic[np.uint64]  # [B, D + 2]: the low half is the length of each list
    clock: Out[np.int64]  # [1]: the steps done, written here so that an interrupt cannot part it from the rest
    failure: Atomic[np.int64]  # [1]: the least (step * B + trial) * N + neuron that met the guard


class Chunk(NamedTuple):
    """The steps of one call, and the input spikes from D steps before the first."""

    first_step: np.int64
    steps: np.int32
    input_starts: In[np.int64]  # [(D + steps) * B + 1], by step and then trial; empty if there are no input spikes
    input_sources: In[np.uint32]


def segment_of(layout: Layout, source: Index, group: Index, tile: Index) -> Index:
    return np.uint64((np.int64(source) * layout.groups + np.int64(group)) * layout.tiles + np.int64(tile))


def ring_cell(word: Word64, cell_bits: Count, row_start: Index, cells: Count) -> Index:
    """The cell that a synapse adds to, when the current step's row begins at `row_start`."""
    cell = np.uint32(np.uint32(word & ((1 << cell_bits) - 1)) + np.uint32(row_start))
    # Unless the cell is past the ring's end, the difference wraps round to a huge number.
    return min(cell, np.uint32(cell - np.uint32(cells)))
