"""Sorting synapses into segments (see `tables`), by counting: a GPU thread, or a turn of a CPU loop, for each.

`count` leaves each segment's length in `starts`. A running sum turns those into ends, and `place` counts them back
down to starts. Plastic synapses are sorted by target in the same way. The order within a segment is arbitrary, which
integer sums do not notice.
"""

from typing import NamedTuple

import numpy as np
from numba import cuda

from workbench_kernels import cpu
from workbench_kernels.params import Atomic, In, Index, InOut, Out
from workbench_kernels.spiking.floating import stdp, tables
from workbench_kernels.spiking.floating.tables import STATIC, Layout


class Piece(NamedTuple):
    """Some of a projection's synapses."""

    sources: In[np.int32]
    targets: In[np.int32]
    weights: In[np.float32]
    delays: In[np.float32]  # whole numbers of steps
    places: In[np.int32]  # for each delay, its group * window + its lag within the group
    first_source: np.int32
    first_target: np.int32
    quantum: np.float32
    rule: np.int32  # or STATIC
    first_number: np.int64  # among all plastic synapses, in the order in which they were connected


class Packed(NamedTuple):
    """The static or the plastic synapses. The last three arrays serve only plastic ones."""

    starts: Atomic[np.uint32]
    words: InOut[np.uint32]  # [M, 2]; for plastic synapses, their label and their first weight
    incoming_starts: Atomic[np.uint32]
    incoming: InOut[np.uint32]
    positions: InOut[np.uint32]  # [M]: where each went


def _locate(layout: Layout, piece: Piece, i: Index) -> tuple[Index, Index, Index]:
    """A synapse's segment, its lag within its group of delays, and its target's place in its tile."""
    grouping = layout.static if piece.rule == STATIC else layout.plastic
    target, wait = np.uint32(piece.first_target + piece.targets[i]), np.uint32(piece.places[np.int32(piece.delays[i])])
    tile, group = np.int64(target // np.uint32(layout.tile_size)), np.int64(wait // np.uint32(grouping.window))
    segment = tables.segment_of(layout, grouping.groups, piece.first_source + piece.sources[i], group, tile)
    return segment, np.int64(wait) - group * grouping.window, np.int64(target) - tile * layout.tile_size


def _store(layout: Layout, piece: Piece, packed: Packed, i: Index, position: Index) -> None:
    _, lag, local = _locate(layout, piece, i)
    weight = piece.weights[i]
    if piece.rule == STATIC:
        packed.words[position, 0] = (2 * lag + (1 if weight < 0 else 0)) * layout.tile_size + local
        packed.words[position, 1] = stdp.as_word(weight / piece.quantum)
    else:
        packed.words[position, 0], packed.words[position, 1] = stdp.label(piece.rule, lag, local), stdp.as_word(weight)
        packed.positions[piece.first_number + i] = position


def _restart(words: In[np.uint32], synapses: Out[np.uint32], trial: Index, i: Index) -> None:
    synapse = synapses[trial, i]
    synapse[stdp.LABEL], synapse[stdp.WEIGHT], synapse[stdp.TRACE], synapse[stdp.CHANGED] = (
        words[i, 0],
        words[i, 1],
        0,
        0,
    )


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
        cuda.atomic.add(packed.starts, _locate(layout, piece, i)[0], 1)
        if piece.rule != STATIC:
            cuda.atomic.add(packed.incoming_starts, piece.first_target + piece.targets[i], 1)


def place(layout: Layout, piece: Piece, packed: Packed) -> None:
    i = cuda.grid(1)
    if i < piece.sources.size:
        position = np.int64(cuda.atomic.sub(packed.starts, _locate(layout, piece, i)[0], 1)) - 1
        _store(layout, piece, packed, i, position)
        if piece.rule != STATIC:
            target = piece.first_target + piece.targets[i]
            packed.incoming[np.int64(cuda.atomic.sub(packed.incoming_starts, target, 1)) - 1] = position


def restart_plastic(words: In[np.uint32], synapses: Out[np.uint32]) -> None:
    """Give every trial the first weights, and no traces."""
    i = cuda.grid(1)
    if i < synapses.shape[0] * len(words):
        _restart(words, synapses, i // len(words), i % len(words))


@cpu.compiled(allocates=False, boundscheck=False)
def count_on_cpu(layout: Layout, piece: Piece, packed: Packed) -> None:
    for i in range(piece.sources.size):
        packed.starts[_locate(layout, piece, i)[0]] += np.uint32(1)
        if piece.rule != STATIC:
            packed.incoming_starts[piece.first_target + piece.targets[i]] += np.uint32(1)


@cpu.compiled(allocates=False, boundscheck=False)
def place_on_cpu(layout: Layout, piece: Piece, packed: Packed) -> None:
    for i in range(piece.sources.size):
        segment, target = _locate(layout, piece, i)[0], piece.first_target + piece.targets[i]
        packed.starts[segment] -= np.uint32(1)
        _store(layout, piece, packed, i, packed.starts[segment])
        if piece.rule != STATIC:
            packed.incoming_starts[target] -= np.uint32(1)
            packed.incoming[packed.incoming_starts[target]] = packed.starts[segment]


def restart_plastic_on_cpu(words: np.ndarray, synapses: np.ndarray) -> None:
    synapses[...] = 0
    synapses[..., stdp.LABEL], synapses[..., stdp.WEIGHT] = words.T
