"""Graded synapses, which add their weight times a variable of their source in every step. See also `tables`.

The variables that are sent form a row of S *signals*, and the rows of the recent steps are kept. Every synapse acts in
every step, so the synapses are sorted by target, and each input of a neuron has them in *bundles* of eight, filled up
with weights of zero. The words of Q bundles are [4, Q, 4], so that neighbouring threads load neighbouring 16 bytes.
A synapse is two words: its signal's place, counted from the row of the longest delay, and its weight in quanta.
"""

from typing import NamedTuple

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.params import Array, Count, In, Index, InOut
from workbench_kernels.spiking.floating import delivery, tables
from workbench_kernels.spiking.floating.delivery import Tile
from workbench_kernels.spiking.floating.plastic import NO_SUSPECT

BUNDLE, PLANES = 8, 4
# The columns of `Graded.senders`, which has a row for each variable of a population that is sent.
FIRST_CELL, CELLS, FIRST_SIGNAL, ROW, IS_DOUBLE, LIMIT, SUSPECT = range(7)
_STAGING_LOADS = 8


class Graded(NamedTuple):
    longest_delay: np.int32
    senders: In[np.uint32]  # [G, 7]; the limit is a float32
    sent: InOut[np.float32]  # [B, slots, S]: a step's signals are in slot step % slots
    starts: In[np.uint32]  # [tiles + 1]: each tile's first bundle
    places: In[np.uint32]  # [Q]: each bundle's place in a row of the ring
    words: In[np.uint32]


def send(
    graded: Graded,
    values: Array,
    stride: Count,
    first: Index,
    size: Count,
    trial: Index,
    now: Index,
    thread: Index,
    threads: Count,
) -> Index:
    """Keep the signals of this thread's cells of a tile. Gives the suspect if one is beyond its limit."""
    sent, suspect = graded.sent[trial, now % graded.sent.shape[1]], np.int64(NO_SUSPECT)
    for number in range(len(graded.senders)):
        sender = graded.senders[number]
        start, limit = np.int64(sender[FIRST_CELL]) - first, tables.as_float(sender[LIMIT])
        for local in range(np.int64(thread), min(start + np.int64(sender[CELLS]), np.int64(size)), np.int64(threads)):
            if local >= start:
                word = np.int64(sender[ROW]) * stride + local
                value = values[np.uint64(word)]
                if sender[IS_DOUBLE]:
                    value = np.float32(tables.as_double(value, values[np.uint64(word + stride)]))
                if not abs(value) <= limit:
                    value, suspect = np.float32(0), np.int64(sender[SUSPECT])
                sent[np.uint64(np.int64(sender[FIRST_SIGNAL]) + local - start)] = value
    return suspect


def _oldest_row(graded: Graded, now: Index) -> Index:
    _, slots, signals = graded.sent.shape
    return np.uint32((now - graded.longest_delay) % slots * signals)


def add_on_cpu(graded: Graded, row: Array, trial: Index, tile: Index, now: Index) -> None:
    sent, oldest, words = graded.sent[trial].reshape(-1), _oldest_row(graded, now), graded.words
    for bundle in range(np.uint64(graded.starts[tile]), np.uint64(graded.starts[tile + 1])):
        total = np.int64(0)
        for plane in range(PLANES):
            for pair in range(0, 4, 2):
                signal = sent[tables.ring_place(words[plane, bundle, pair], oldest, sent.size)]
                total += np.int64(tables.as_float(words[plane, bundle, pair + 1]) * signal)
        row[graded.places[bundle]] += total


def _add_bundles(graded: Graded, tile: Tile, row_start: Index, signals: Array, oldest: Index, now: Index) -> None:
    """A warp takes a stretch of the tile's bundles, so a thread mostly stays with one input, and sums it by itself."""
    first, end = graded.starts[cuda.blockIdx.x], graded.starts[cuda.blockIdx.x + 1]
    turns = np.uint32(np.uint32(end - first + cuda.blockDim.x - 1) // np.uint32(cuda.blockDim.x))
    bundle, stride = np.uint32(first + (cuda.threadIdx.x & ~31) * turns + (cuda.threadIdx.x & 31)), 32
    # Every other step goes backwards, and so starts with the synapses that are still in the L2 cache.
    if now & 1:
        bundle, stride = np.uint32(bundle + 32 * (np.int64(turns) - 1)), -32
    words, total, summed = cuda.local.array((PLANES, 4), np.uint32), np.int64(0), np.uint32(0)
    for _ in ptx.rolled(np.int64(turns)):
        if bundle < end:
            place = graded.places[bundle]
            for plane in ptx.unrolled(PLANES):
                loaded = ptx.load_words(graded.words, 4 * (plane * len(graded.places) + np.int64(bundle)), 4)
                words[plane, 0], words[plane, 1], words[plane, 2], words[plane, 3] = loaded
            part = np.int64(0)
            for i in ptx.unrolled(BUNDLE):
                signal = signals[tables.ring_place(words[i >> 1, 2 * (i & 1)], oldest, signals.size)]
                part += np.int64(tables.as_float(words[i >> 1, 2 * (i & 1) + 1]) * signal)
            if place != summed and total:
                delivery.add(tile, np.uint32(row_start + summed), total)
                total = np.int64(0)
            total, summed = total + part, place
        bundle = np.uint32(bundle + stride)
    if total:
        delivery.add(tile, np.uint32(row_start + summed), total)


def add_on_gpu(graded: Graded, tile: Tile, row_start: Index, staged: Array, now: Index) -> None:
    """For the whole block. `staged` is shared memory for the rows of all delays, or empty where that does not pay."""
    size = graded.sent.shape[1] * graded.sent.shape[2]
    sent, oldest = ptx.view(graded.sent, np.int64(tile.trial) * size, size, np.float32), _oldest_row(graded, now)
    if not staged.size:
        _add_bundles(graded, tile, row_start, sent, oldest, now)
    elif graded.starts[cuda.blockIdx.x] < graded.starts[cuda.blockIdx.x + 1]:
        first, last, threads = np.uint32(cuda.threadIdx.x), np.uint32(staged.size - 1), np.uint32(cuda.blockDim.x)
        loaded = cuda.local.array(_STAGING_LOADS, np.float32)
        while first <= last:
            for i in ptx.unrolled(_STAGING_LOADS):
                loaded[i] = sent[tables.ring_place(min(np.uint32(first + i * threads), last), oldest, size)]
            for i in ptx.unrolled(_STAGING_LOADS):
                if np.uint32(first + i * threads) <= last:
                    staged[np.uint32(first + i * threads)] = loaded[i]
            first = np.uint32(first + _STAGING_LOADS * threads)
        cuda.syncthreads()
        _add_bundles(graded, tile, row_start, staged, 0, now)
    cuda.syncthreads()
