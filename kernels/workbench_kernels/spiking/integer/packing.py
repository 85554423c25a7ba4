"""Sorting synapses into segments (see `tables`), by counting: a GPU thread, or a turn of a CPU loop, for each.

`count` leaves each segment's length in `starts`. A running sum turns those into ends, and `place` counts
them back down to starts. The order within a segment is arbitrary, which integer sums do not notice.
"""

from typing import NamedTuple

import numpy as np
from numba import cuda

from workbench_kernels import cpu, ptx
from workbench_kernels.collectives import WARP, warp_scan
from workbench_kernels.params import Atomic, In, Index, InOut, Out, Word64
from workbench_kernels.spiking.integer.tables import Layout, Offset, Word, segment_of


class Piece(NamedTuple):
    """Some of a projection's synapses, with signed weights."""

    sources: In[np.int32]
    targets: In[np.int32]
    weights: In[np.int32]
    delays: In[np.uint8]
    first_source: np.int32
    first_target: np.int32


def _locate(layout: Layout, piece: Piece, i: Index) -> tuple[Index, Word64]:
    """A synapse's segment and its word."""
    target, lag = np.uint32(piece.first_target + piece.targets[i]), np.uint32(piece.delays[i] - 1)
    tile, group = np.int64(target // np.uint32(layout.tile_size)), np.int64(lag // np.uint32(layout.window))
    cell = (lag - group * layout.window) * layout.tile_size + target - tile * layout.tile_size
    word = (np.int64(piece.weights[i]) << layout.cell_bits) | cell
    return segment_of(layout, piece.first_source + piece.sources[i], group, tile), word


def count(layout: Layout, piece: Piece, starts: Atomic[Offset], total_weight: Atomic[np.int64]) -> None:
    i = cuda.grid(1)
    if i < piece.sources.size:
        cuda.atomic.add(starts, _locate(layout, piece, i)[0], 1)
        cuda.atomic.add(total_weight, piece.first_target + piece.targets[i], abs(piece.weights[i]))


def running_sum(values: InOut[Offset], run: np.int64, carries: InOut[np.int64], store: np.bool_) -> None:
    """Each warp sums a `run` of values onto its carry. A first launch finds the runs' sums, and a second stores."""
    warp, lane = cuda.grid(1) >> 5, cuda.threadIdx.x & 31
    if warp >= carries.size:
        return
    carry = carries[warp]
    for i in range(warp * run + lane, (warp + 1) * run, WARP):
        total = warp_scan(np.int64(values[i]) if i < values.size else 0) + carry
        if store and i < values.size:
            values[i] = total
        carry = cuda.shfl_sync(ptx.FULL_WARP, total, WARP - 1)
    if lane == 0:
        carries[warp] = carry


def place(layout: Layout, piece: Piece, starts: Atomic[Offset], words: Out[Word]) -> None:
    i = cuda.grid(1)
    if i < piece.sources.size:
        segment, word = _locate(layout, piece, i)
        words[np.int64(cuda.atomic.sub(starts, segment, 1)) - 1] = word


@cpu.compiled(allocates=False, boundscheck=False)
def count_on_cpu(layout: Layout, piece: Piece, starts: np.ndarray, total_weight: np.ndarray) -> None:
    for i in range(piece.sources.size):
        starts[_locate(layout, piece, i)[0]] += np.uint32(1)
        total_weight[piece.first_target + piece.targets[i]] += abs(piece.weights[i])


@cpu.compiled(allocates=False, boundscheck=False)
def place_on_cpu(layout: Layout, piece: Piece, starts: np.ndarray, words: np.ndarray) -> None:
    for i in range(piece.sources.size):
        segment, word = _locate(layout, piece, i)
        starts[segment] -= np.uint32(1)
        words[starts[segment]] = word
