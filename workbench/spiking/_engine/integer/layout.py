"""Choosing the tiles and delay groups (see the kernels' `integer.tables`) that suit a network and a device."""

from typing import NamedTuple

import numpy as np

from workbench.device import Device
from workbench.spiking._engine.integer.circuit import IntegerCircuit
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.spiking.integer.tables import Layout
from workbench_kernels.spiking.integer.team import MAX_THREADS, NEURONS_PER_THREAD

# A step with less work than this, counted in neurons, is over before CPU threads could share it.
_PARALLEL_WORK = 100_000
_CPU_RING_CELLS = 1 << 18  # 1 MiB, a core's L2 cache
_GPU_RING_CELLS = 1 << 21  # 8 MiB, well inside a GPU's L2 cache
_STATIC_SHARED_BYTES = 1024
_SMALLEST_TILE = 128  # on an H100, 10,000 neurons step 0.5 µs sooner in 78 tiles than in 19
# The index of segments may be this long whatever the network; past that it must stay under 2 bytes a synapse.
_FREE_SEGMENTS = 1 << 24
_SEGMENTS_PER_SYNAPSE = 0.45


class Tiling(NamedTuple):
    layout: Layout
    word: type
    offset: type
    # On a GPU: whether a tile's ring fits in a block's shared memory. On the CPU: whether threads share a step.
    is_tiled: bool

    @property
    def ring_cells(self) -> int:
        return int(self.layout.window) * int(self.layout.tile_size)

    def segments(self, circuit: IntegerCircuit) -> int:
        return circuit.sources * int(self.layout.groups) * int(self.layout.tiles)


def choose(circuit: IntegerCircuit, trials: int, device: Device) -> Tiling:
    if not device.is_gpu:
        work = trials * (circuit.neurons + circuit.synapses // 100)
        is_shared = work >= _PARALLEL_WORK and device.processors > 1
        tiles = min(ceil_div(device.processors, trials), work * 4 // _PARALLEL_WORK) if is_shared else 1
        return cut(circuit, tiles, _CPU_RING_CELLS, is_tiled=is_shared)
    cells = min((device.max_shared_bytes - _STATIC_SHARED_BYTES) // 4, _cells_in_a_word(circuit))
    fewest = ceil_div(circuit.neurons, min(cells, MAX_THREADS * NEURONS_PER_THREAD))
    most_segments = max(_FREE_SEGMENTS, int(_SEGMENTS_PER_SYNAPSE * circuit.synapses))
    most = min(device.processors // trials, circuit.neurons // _SMALLEST_TILE, most_segments // circuit.sources)
    if fewest <= device.processors:
        tiling = cut(circuit, max(fewest, most), cells, is_tiled=True)
        if tiling.segments(circuit) <= most_segments and tiling.offset is np.uint32:
            return tiling
    return cut(circuit, 1, _GPU_RING_CELLS // trials, is_tiled=False)


def cut(circuit: IntegerCircuit, tiles: int, ring_cells: int, *, is_tiled: bool) -> Tiling:
    """About `tiles` tiles, with as few delay groups as keep a ring within `ring_cells`."""
    tile_size = ceil_div(circuit.neurons, tiles)
    widest = max(1, min(ring_cells, _cells_in_a_word(circuit)) // tile_size)
    groups = ceil_div(circuit.longest_delay, widest)
    window = ceil_div(circuit.longest_delay, groups)
    cells = window * tile_size
    fields = (
        ceil_div(circuit.neurons, tile_size),
        tile_size,
        groups,
        window,
        circuit.longest_delay,
        (cells - 1).bit_length(),
    )
    word = np.int32 if cells <= _cells_in_a_word(circuit) else np.int64
    # The margin is for threads that look past the end of the last segment.
    offset = np.uint32 if circuit.synapses < 2**32 - 2**12 else np.uint64
    return Tiling(Layout._make(map(np.int32, fields)), word, offset, is_tiled)


def _cells_in_a_word(circuit: IntegerCircuit) -> int:
    """How many cells 32 bits can tell apart, beside a signed weight."""
    return 1 << (31 - circuit.largest_weight.bit_length())
