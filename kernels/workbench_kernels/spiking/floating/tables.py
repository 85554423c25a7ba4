"""The data of a simulation of neuron models, which is the same on the CPU and a GPU. B is the number of trials.

All populations, and after them the input lines, are numbered as one row of U *cells*, which is cut into *tiles*. An
input line is a cell that sends on as many spikes as it is given. Only the owner of a tile, a block or a CPU thread,
touches its cells and the synapses onto them. All that owners tell each other is who fired, through the history.

A tile sums what is about to arrive in a *ring* [window, inputs, tile_size]: a row for each coming step, with the
neurons' inputs apart. The sums are 64-bit integers, so their order does not matter. The delays in use are covered by
*groups* of `window` in a row, and the synapses of one source, group and tile are a *segment*. A static segment is
added to the ring when its spike is as old as the group's shortest delay, so the ring need not span every delay. A
plastic synapse (see `plastic`) acts on arrival, so its segment is gone through at each delay. See also `graded`.

The history is a circular log for each tile, and `lists` says where each recent step's spikes lie in it. A loop stops
before a log can overflow, and goes on once the host has made the logs longer.
"""

from typing import NamedTuple

import numpy as np

from workbench_kernels.params import Array, Atomic, Count, Float32, In, Index, InOut, Out, Word, Word64
from workbench_kernels.spiking import random

MAX_TILE_SIZE = 1 << 16

# The rows of `State.values`. A cell's kind is the number of its model, and its quantum is what 1 in the ring weighs.
# A float64, or the key of a noise, takes two rows.
KIND, QUANTUM, FIRST_FIELD = 0, 1, 2
LINE, UNUSED = -1, -2

# The columns of `Synapses.visits`. The lag is a plastic delay's place in its group, or STATIC, or GRADED
# for a visit that only waits until the other tiles have sent their signals.
AGE, GROUP, LAG = 0, 1, 2
STATIC, GRADED = -1, -2

# The rows of `Poisson.settings`. A count is the sum of PARTS counts, each with this MEAN and these chances.
PARTS, MEAN, CHANCE_OF_NONE, CHANCE_OF_SOME, WEIGHT, INPUT = range(6)
_STEP_BITS = 40

# A word of `State.lists` holds, from the top: where the list starts, the low bits of its step, a flag, and its length.
IS_LAST = 1 << 17  # the tile stops after this step
_STAMP_SHIFT = 18


class Grouping(NamedTuple):
    window: np.int32
    groups: np.int32


class Layout(NamedTuple):
    tiles: np.int32
    tile_size: np.int32
    inputs: np.int32
    longest_delay: np.int32  # of a spike
    lag_bits: np.int32  # in the label of a plastic synapse
    static: Grouping
    plastic: Grouping
    # What can fail: each cell; each plastic projection, by its state and by its limit; and each variable that is sent.
    suspects: np.int64
    dt: np.float32
    exact_dt: np.float64


class Synapses(NamedTuple):
    visits: In[np.int32]  # [V, 3]: in each step, the spikes of this age are taken to the segments of this group
    starts: In[np.uint32]  # [U * groups * tiles + 1]: where each static segment begins
    words: In[np.uint32]  # [M, 2]: the place in the ring, from the current row; the float32 weight, in quanta


class Poisson(NamedTuple):
    """Poisson counts that are added to the ring in every step. A cell has up to S sources of them."""

    keys: In[np.uint64]  # [S, U]
    settings: In[np.float32]  # [B or 1, S, 6, U]


class State(NamedTuple):
    values: InOut[np.float32]  # [B, rows, U]: each cell's state variables, and the constants that its step reads
    rings: InOut[np.int64]  # [B, tiles, window * inputs * tile_size], and on the CPU perhaps a gap
    history: InOut[np.uint64]  # [B, tiles, room]: the room is a power of two, at which positions wrap round
    lists: InOut[np.uint64]  # [B, slots, tiles]: a step's is in slot step % slots
    crowded: Atomic[np.int32]  # [1]: set when the loop stopped for lack of room in the history
    tile_clocks: InOut[np.int64]  # [B, tiles]: on a GPU, each tile's next step; they differ only after such a stop
    clock: Out[np.int64]  # [1]: the steps done, written here so that an interrupt cannot part it from the rest
    failure: Atomic[np.int64]  # [1]: the least (step * B + trial) * suspects + suspect that failed


class Chunk(NamedTuple):
    """The steps of one call, and what they are given."""

    first_step: np.int64
    steps: np.int32
    refill: np.int32  # so many steps before the first only deliver, which fills empty rings from the history
    learns: np.bool_
    every: np.int32  # the probes are read in one of so many steps, and go to row step // every
    first_probed: np.int32
    input_starts: In[np.int64]  # [steps * B + 1], by step and then trial; empty if no line is given a spike
    input_lines: In[np.uint32]
    current_columns: In[np.int32]  # [U], or empty: each cell's column of `currents`
    currents: In[np.float32]  # [steps, B or 1, columns]
    probe_rows: In[
        np.int64
    ]  # the row of `values` that each probe reads, or ~i for word i of a trial's plastic synapses


def as_float(word: Word) -> Float32:
    return np.uint32(word).view(np.float32)


def as_word(value: Float32) -> Word:
    return np.float32(value).view(np.uint32)


def joined(low: Float32, high: Float32) -> Word64:
    return (np.uint64(as_word(high)) << np.uint64(32)) | np.uint64(as_word(low))


def as_double(low: Float32, high: Float32) -> np.float64:
    return np.uint64(joined(low, high)).view(np.float64)


def as_halves(value: float) -> tuple[Float32, Float32]:
    word = np.float64(value).view(np.uint64)
    return as_float(word), as_float(word >> np.uint64(32))


def failure_code(layout: Layout, state: State, trial: Index, step: Index, suspect: Index) -> Index:
    return (step * state.values.shape[0] + np.int64(trial)) * layout.suspects + np.int64(suspect)


def is_probed(chunk: Chunk, step: Index) -> bool | np.bool_:
    return chunk.probe_rows.size > 0 and np.uint32(step) % np.uint32(chunk.every) == np.uint32(chunk.first_probed)


def segment_of(layout: Layout, groups: Count, source: Index, group: Index, tile: Index) -> Index:
    return np.uint64((np.int64(source) * groups + np.int64(group)) * layout.tiles + np.int64(tile))


def cpu_segment_of(layout: Layout, groups: Count, source: Index, group: Index, tile: Index) -> Index:
    """A tile's segments lie together, since a core that fetched ahead into another's would take its cache lines."""
    return np.uint64((np.int64(tile) * layout.tiles * layout.tile_size + np.int64(source)) * groups + np.int64(group))


def ring_place(offset: Index, row_start: Index, size: Count) -> Index:
    place = np.uint32(offset + row_start)
    # Unless the place is past the ring's end, the difference wraps round to a huge number.
    return min(place, np.uint32(place - np.uint32(size)))


def earlier_slot(slot: Index, age: Count, slots: Count) -> Index:
    return np.uint32(slot - age if slot >= age else slot - age + slots)


def is_due(layout: Layout, visits: Array, visit: Index, step: Index) -> bool:
    """While the rings are refilled, only static synapses deliver, and only spikes that can still be in flight."""
    return step >= 0 or (visits[visit, LAG] == STATIC and step - visits[visit, AGE] >= -layout.longest_delay)


def list_word(step: Index, start: Index, length: Count) -> Word64:
    """Its step tells a reader on a GPU that it has arrived, so no fence is needed. So does that of a spike's entry."""
    stamp = np.uint32(np.uint32(step) << np.uint32(_STAMP_SHIFT))
    return (np.uint64(np.uint32(start)) << np.uint64(32)) | np.uint64(stamp) | np.uint64(length)


def is_list_of(word: Word64, step: Index) -> np.bool_:
    return np.uint32(np.uint32(word) ^ np.uint32(step << _STAMP_SHIFT)) < np.uint32(1 << _STAMP_SHIFT)


def read_list(word: Word64) -> tuple[Index, Count]:
    """Where the list starts in its tile's log, and its length."""
    return np.uint32(word >> np.uint64(32)), np.uint32(np.uint32(word) & np.uint32(IS_LAST - 1))


def log_place(state: State, trial: Index, tile: Index, position: Index) -> Index:
    """As an index into the flattened history."""
    _, tiles, room = state.history.shape
    return (np.int64(trial) * tiles + np.int64(tile)) * room + np.int64(np.uint32(position) & np.uint32(room - 1))


def spike_entry(step: Index, local: Index, count: Count) -> Word64:
    return (np.uint64(np.uint32(step)) << np.uint64(32)) | np.uint64((np.int64(count) << 16) | np.int64(local))


def read_entry(entry: Word64) -> tuple[Index, Count]:
    """The cell's place in its tile, and how many spikes it sent."""
    return np.uint32(np.uint32(entry) & 0xFFFF), np.uint32(np.uint32(entry) >> 16)


def draw_number(trial: Index, step: Index) -> Index:
    """The position in a cell's or a synapse's random stream."""
    return (np.int64(trial) << _STEP_BITS) + step


def poisson_count(settings: Array, key: Word64, cell: Index, number: Index) -> Count:
    """`settings` are one source's. The first part is always drawn, so that a GPU waits for all its loads at once."""
    parts, mean = settings[PARTS, cell], settings[MEAN, cell]
    none, some = settings[CHANCE_OF_NONE, cell], settings[CHANCE_OF_SOME, cell]
    word, count = random.bits(key, number), np.int32(0)
    while True:
        count = np.int32(count + random.poisson(word, mean, none, some))
        parts -= np.float32(1)
        if parts <= 0:
            return count
        word = random.bits(word, 1)


def add_poisson(
    poisson: Poisson, row: Array, size: Count, first: Index, trial: Index, step: Index, thread: Index, threads: Count
) -> None:
    """For this thread's cells of a tile."""
    source, number = np.uint32(0), draw_number(trial, step)
    while source < np.uint32(len(poisson.keys)):
        settings, keys = poisson.settings[settings_of(poisson, trial), source], poisson.keys[source]
        local = np.uint32(thread)
        while local < np.uint32(size):
            cell = np.uint32(first + local)
            weight, own_input = settings[WEIGHT, cell], settings[INPUT, cell]
            count = poisson_count(settings, keys[cell], cell, number)
            row[np.uint32(np.int32(own_input) * size + local)] += count * np.int64(weight)
            local = np.uint32(local + threads)
        source = np.uint32(source + 1)


def settings_of(poisson: Poisson, trial: Index) -> Index:
    return min(np.uint32(trial), np.uint32(len(poisson.settings) - 1))
