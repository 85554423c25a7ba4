"""Sorting synapses into segments (see `tables`), by counting: a GPU thread, or a turn of a CPU loop, for each.

`count` leaves each segment's length in `starts`. A running sum turns those into ends, and `place` counts them back
down to starts. Graded synapses, and those with `on_post`, are sorted by target in the same way.
The order within a segment is arbitrary, which integer sums do not notice.
"""

from typing import NamedTuple

import numpy as np
from numba import cuda

from workbench_kernels import cpu
from workbench_kernels.params import Atomic, In, Index, InOut, Out, Word
from workbench_kernels.spiking.floating import graded, plastic, tables
from workbench_kernels.spiking.floating.tables import GRADED, STATIC, Layout


class Piece(NamedTuple):
    """Some of a projection's synapses."""

    sources: In[np.int32]
    targets: In[np.int32]
    weights: In[np.float32]
    delays: In[np.float32]  # whole numbers of steps
    places: In[np.int32]  # for each delay, its group * window + its lag, or where its row of signals starts
    first_source: np.int32  # a cell, or a signal
    first_target: np.int32
    quantum: np.float32
    positive_input: np.int32
    negative_input: np.int32
    projection: np.int32  # its number among the plastic ones, or STATIC, or GRADED
    has_on_post: np.bool_
    first_number: np.int64  # among all plastic synapses, in the order in which they were connected


class Packed(NamedTuple):
    """The static, the plastic or the graded synapses. The last three arrays serve only plastic ones."""

    starts: Atomic[np.uint32]
    words: InOut[np.uint32]  # [1, M, 2] if static, the labels as [1, M, 1] if plastic, or as in `graded`
    incoming_starts: Atomic[np.uint32]
    incoming: InOut[np.uint32]
    positions: InOut[np.uint32]  # [M]: where each went


def _locate(layout: Layout, piece: Piece, i: Index, on_cpu: bool) -> tuple[Index, Index, Index]:
    """A synapse's segment, its lag within its group of delays, and its target's place in its tile."""
    grouping = layout.static if piece.projection == STATIC else layout.plastic
    target, wait = np.uint32(piece.first_target + piece.targets[i]), np.uint32(piece.places[np.int32(piece.delays[i])])
    if piece.projection == GRADED:
        return np.uint64(np.int64(target) * layout.inputs + piece.positive_input), np.int64(wait), 0
    tile, group = np.int64(target // np.uint32(layout.tile_size)), np.int64(wait // np.uint32(grouping.window))
    key = layout, grouping.groups, piece.first_source + piece.sources[i], group, tile
    segment = tables.cpu_segment_of(*key) if on_cpu else tables.segment_of(*key)
    return segment, np.int64(wait) - group * grouping.window, np.int64(target) - tile * layout.tile_size


def _store(layout: Layout, piece: Piece, packed: Packed, i: Index, position: Index) -> None:
    _, lag, local = _locate(layout, piece, i, False)
    if piece.projection == STATIC:
        own_input = piece.negative_input if piece.weights[i] < 0 else piece.positive_input
        packed.words[0, position, 0] = (lag * layout.inputs + own_input) * layout.tile_size + local
        packed.words[0, position, 1] = _in_quanta(piece, i)
    elif piece.projection == GRADED:
        pair = packed.words[position % graded.BUNDLE >> 1, position // graded.BUNDLE, 2 * (position & 1) :]
        pair[0], pair[1] = lag + piece.first_source + piece.sources[i], _in_quanta(piece, i)
    else:
        packed.words[0, position, 0] = plastic.label(layout, piece.projection, lag, local)
        packed.positions[piece.first_number + i] = position


def _in_quanta(piece: Piece, i: Index) -> Word:
    return tables.as_word(piece.weights[i] / piece.quantum)


def widen_range(values: In[np.float32], extremes: Atomic[np.int32]) -> None:
    """`extremes` are the least and the greatest value so far."""
    i = cuda.grid(1)
    if i < values.size:
        if np.int32(values[i]) < extremes[0]:
            cuda.atomic.min(extremes, 0, np.int32(values[i]))
        if np.int32(values[i]) > extremes[1]:
            cuda.atomic.max(extremes, 1, np.int32(values[i]))


def count(layout: Layout, piece: Piece, packed: Packed) -> None:
    i = cuda.grid(1)
    if i < piece.sources.size:
        cuda.atomic.add(packed.starts, _locate(layout, piece, i, False)[0], 1)
        if piece.has_on_post:
            cuda.atomic.add(packed.incoming_starts, piece.first_target + piece.targets[i], 1)


def place(layout: Layout, piece: Piece, packed: Packed) -> None:
    i = cuda.grid(1)
    if i < piece.sources.size:
        position = np.int64(cuda.atomic.sub(packed.starts, _locate(layout, piece, i, False)[0], 1)) - 1
        _store(layout, piece, packed, i, position)
        if piece.has_on_post:
            target = piece.first_target + piece.targets[i]
            entry = packed.incoming[np.int64(cuda.atomic.sub(packed.incoming_starts, target, 1)) - 1]
            entry[0], entry[1] = position, packed.words[0, position, 0]


def write_column(table: InOut[np.uint32], positions: In[np.uint32], column: np.int64, words: In[np.uint32]) -> None:
    """`table[:, positions, column:][..., :width] = words`, which are [B or 1, positions or 1, width]."""
    i, (trials, count, width) = cuda.grid(1), words.shape
    if i < len(table) * positions.size:
        trial, synapse = divmod(i, positions.size)
        for word in range(width):
            table[trial, positions[synapse], column + word] = words[
                min(trial, trials - 1), min(synapse, count - 1), word
            ]


def read_column(table: In[np.uint32], positions: In[np.uint32], column: np.int64, words: Out[np.uint32]) -> None:
    i = cuda.grid(1)
    if i < len(table) * positions.size:
        trial, synapse = divmod(i, positions.size)
        for word in range(words.shape[2]):
            words[trial, synapse, word] = table[trial, positions[synapse], column + word]


@cpu.compiled(allocates=False, boundscheck=False)
def count_on_cpu(layout: Layout, piece: Piece, packed: Packed) -> None:
    for i in range(piece.sources.size):
        packed.starts[_locate(layout, piece, i, True)[0]] += np.uint32(1)
        if piece.has_on_post:
            packed.incoming_starts[piece.first_target + piece.targets[i]] += np.uint32(1)


@cpu.compiled(allocates=False, boundscheck=False)
def place_on_cpu(layout: Layout, piece: Piece, packed: Packed) -> None:
    for i in range(piece.sources.size):
        segment, target = _locate(layout, piece, i, True)[0], piece.first_target + piece.targets[i]
        packed.starts[segment] -= np.uint32(1)
        _store(layout, piece, packed, i, np.int64(packed.starts[segment]))
        if piece.has_on_post:
            packed.incoming_starts[target] -= np.uint32(1)
            entry, position = packed.incoming[packed.incoming_starts[target]], packed.starts[segment]
            entry[0], entry[1] = position, packed.words[0, position, 0]
