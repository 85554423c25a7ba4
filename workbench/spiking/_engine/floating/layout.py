"""Choosing the tiles and the groups of delays (see the kernels' `floating.tables`) that suit a network and a device."""

from typing import NamedTuple

import numpy as np

from workbench.device import Device
from workbench.spiking._engine.circuit import Circuit
from workbench.spiking._engine.recorders import cpu_threads
from workbench_kernels.arithmetic import ceil_div, round_up
from workbench_kernels.collectives import WARP
from workbench_kernels.spiking.floating import gpu, stdp, tables
from workbench_kernels.spiking.floating.tables import Grouping, Layout

_CELLS_PER_CPU_THREAD = 1000  # with fewer, waiting for each other costs threads more than sharing saves
_SMALLEST_TILE = 128
_FEWEST_THREADS = 128
_RING_BYTES_PER_CELL = 16
# An index of segments may be this long whatever the network; past that it may have an entry for each synapse.
_FREE_SEGMENTS = 1 << 24
_MOST_GROUPS = 16  # each is a visit to every tile's list in every step


class Delays(NamedTuple):
    """Of the static or the plastic synapses."""

    shortest: int = 1
    longest: int = 0
    synapses: int = 0

    @property
    def span(self) -> int:
        return self.longest - self.shortest + 1


class Tiling(NamedTuple):
    layout: Layout
    workers: int  # a block's threads, or the CPU threads that share a step
    in_shared: bool
    visits: np.ndarray

    @property
    def cells(self) -> int:
        return int(self.layout.tiles) * int(self.layout.tile_size)

    @property
    def ring_size(self) -> int:
        return 2 * int(self.layout.static.window) * int(self.layout.tile_size)

    @property
    def slots(self) -> int:
        """A block can be ahead of another by the least age at which spikes are read."""
        longest = int(self.layout.longest_delay)
        return longest + int(self.visits[:, tables.AGE].min(initial=longest)) + 1

    def segments(self, grouping: Grouping) -> int:
        return self.cells * int(grouping.groups) * int(self.layout.tiles)


def choose(circuit: Circuit, rows: int, static: Delays, plastic: Delays, trials: int, device: Device) -> Tiling:
    cells, fewest = circuit.sources, ceil_div(circuit.sources, tables.MAX_TILE_SIZE)
    if not device.is_gpu:
        threads = max(1, min(cpu_threads(), device.processors, trials * cells // _CELLS_PER_CPU_THREAD))
        tiles = round_up(fewest, ceil_div(threads, trials))
        return cut(circuit, tiles, static.span, static, plastic)._replace(workers=min(threads, tiles * trials))
    if fewest > device.processors:
        most = device.processors * tables.MAX_TILE_SIZE
        raise ValueError(f"{device} runs at most {most:,} neurons and input lines in one network, got {cells:,}")
    wanted = max(fewest, min(device.processors // trials, cells // _SMALLEST_TILE))
    # More tiles make room in shared memory, at the price of running fewer trials at once.
    for tiles in range(wanted, device.processors + 1):
        room = (device.max_shared_bytes - gpu.STATIC_SHARED_BYTES) // ceil_div(cells, tiles) - 4 * rows
        if (window := room // _RING_BYTES_PER_CELL) >= 1:
            tiling = cut(circuit, tiles, window, static, plastic)
            groups, segments = tiling.layout.static.groups, tiling.segments(tiling.layout.static)
            if groups <= 1 or (groups <= _MOST_GROUPS and segments <= max(_FREE_SEGMENTS, static.synapses)):
                return _with_threads(tiling._replace(in_shared=True), trials, device)
    return _with_threads(cut(circuit, wanted, static.span, static, plastic), trials, device)


def cut(circuit: Circuit, tiles: int, window: int, static: Delays, plastic: Delays, plastic_window: int = 0) -> Tiling:
    """About `tiles` tiles, with as few groups of static delays as keep a ring within `window` steps."""
    tile_size = ceil_div(circuit.sources, tiles)
    tiles = ceil_div(circuit.sources, tile_size)
    affordable = max(1, max(_FREE_SEGMENTS, 2 * plastic.synapses) // (tiles * tiles * tile_size))
    plastic_window = plastic_window or min(ceil_div(plastic.span, affordable), stdp.MAX_WINDOW)
    groupings = _grouping(static, window), _grouping(plastic, plastic_window)
    visits = [
        (static.shortest + group * int(groupings[0].window), group, tables.STATIC)
        for group in range(groupings[0].groups)
    ]
    visits += [(plastic.shortest + wait, *divmod(wait, int(groupings[1].window))) for wait in range(plastic.span)]
    numbers = map(np.int32, (tiles, tile_size, max(1, static.longest, plastic.longest)))
    layout = Layout._make([*numbers, *groupings, np.float32(circuit.network.dt_ms)])
    return Tiling(layout, 1, False, np.array(visits, np.int32).reshape(-1, 3))


def _grouping(delays: Delays, widest: int) -> Grouping:
    groups = ceil_div(delays.span, max(1, widest))
    return Grouping._make(map(np.int32, (delays.shortest, ceil_div(delays.span, groups) if groups else 1, groups)))


def _with_threads(tiling: Tiling, trials: int, device: Device) -> Tiling:
    """A thread for each cell and, unless trials are waiting for room, enough for a step's lists and synapses."""
    tiles, threads = int(tiling.layout.tiles), int(tiling.layout.tile_size)
    if trials * tiles <= device.processors:
        threads = max(threads, _FEWEST_THREADS, 4 * tiles * len(tiling.visits))
    return tiling._replace(workers=min(gpu.MAX_THREADS, round_up(threads, 2 * WARP)))
