"""Choosing the tiles and the groups of delays (see the kernels' `floating.tables`) that suit a network and a device."""

import bisect
import math
from typing import NamedTuple

import numpy as np

from workbench.device import Device
from workbench.spiking._engine.circuit import Circuit
from workbench.spiking._engine.recorders import cpu_threads
from workbench.spiking._values import MAX_DELAY
from workbench_kernels.arithmetic import ceil_div, round_up
from workbench_kernels.collectives import WARP
from workbench_kernels.cpu_memory import CACHE_LINE
from workbench_kernels.spiking.floating import gpu, tables
from workbench_kernels.spiking.floating.graded import BUNDLE
from workbench_kernels.spiking.floating.plastic import MAX_PROJECTIONS, MAX_WINDOW
from workbench_kernels.spiking.floating.tables import Grouping, Layout

_CELLS_PER_CPU_THREAD = 1000  # with fewer, waiting for each other costs threads more than sharing saves
# A core fetches ahead past the end of its ring. Without a gap it takes the next ring's start from that one's core.
_RING_GAP = 4096
_SMALLEST_TILE = 128
_FEWEST_THREADS = 128
# An H200 holds three such blocks, which take 3,000 trials of 400 or 772 neurons in 0.6 or 0.7 of one block's time.
_SMALL_BLOCK_BYTES, _RESERVED_BYTES = 64 << 10, 1 << 10  # CUDA keeps the latter for each block
_MOST_SMALL_TILES, _MOST_SMALL_LISTS = 20, 64  # beyond these, reading each tile's spikes can cost more than is gained
_GRADED_PER_CPU_CELL, _GRADED_PER_GPU_CELL = 8, 64  # so many graded synapses take about as long as a cell
# An index of segments may be this long whatever the network; past that it may have an entry for each synapse.
_FREE_SEGMENTS = 1 << 24
# The rings may be this large whatever the network; past that they may be as large as the synapses.
_FREE_RING_BYTES = 32 << 20
_MOST_GROUPS = 16  # each is a visit to every tile's list in every step


class Delays(NamedTuple):
    """Of the static, the plastic or the graded synapses."""

    used: list[int]  # ascending
    synapses: int

    @property
    def span(self) -> int:
        return self.used[-1] - self.used[0] + 1 if self.used else 0


class Needs(NamedTuple):
    """What the layout must hold, beside the circuit's cells."""

    rows: int  # of the table of values
    inputs: int
    static: Delays
    plastic: Delays
    graded: Delays
    plastic_projections: int
    senders: int
    signals: int


class Tiling(NamedTuple):
    layout: Layout
    workers: int  # a block's threads, or the CPU threads that share a step
    in_shared: bool
    visits: np.ndarray
    # For each delay, its group * window + its lag within the group.
    static_places: np.ndarray
    plastic_places: np.ndarray
    staged: int = 0  # the signals that a block keeps in shared memory
    ring_gap: int = 0  # unused places after each ring, on the CPU

    @property
    def cells(self) -> int:
        return int(self.layout.tiles) * int(self.layout.tile_size)

    @property
    def ring_size(self) -> int:
        return int(self.layout.inputs) * int(self.layout.static.window) * int(self.layout.tile_size)

    @property
    def least_age(self) -> int:
        """At which spikes are read. A block can be ahead of another by so many steps."""
        return int(self.visits[:, tables.AGE].min(initial=self.layout.longest_delay))

    @property
    def slots(self) -> int:
        return int(self.layout.longest_delay) + self.least_age + 1

    def segments(self, grouping: Grouping) -> int:
        return self.cells * int(grouping.groups) * int(self.layout.tiles)


def choose(circuit: Circuit, needs: Needs, trials: int, device: Device) -> Tiling:
    cells, fewest = circuit.sources, ceil_div(circuit.sources, tables.MAX_TILE_SIZE)
    if not device.is_gpu:
        work = trials * (cells + needs.graded.synapses // _GRADED_PER_CPU_CELL)
        threads = max(1, min(cpu_threads(), device.processors, work // _CELLS_PER_CPU_THREAD))
        tiles = round_up(fewest, ceil_div(threads, trials))
        multiple = CACHE_LINE // 4 if cells >= _CELLS_PER_CPU_THREAD else 1
        on_cpu = cut(circuit, needs, tiles, _widest_window(cells, needs, tiles, trials), multiple=multiple)
        tiles = int(on_cpu.layout.tiles)
        return on_cpu._replace(workers=min(threads, tiles * trials), ring_gap=_RING_GAP if tiles > 1 else 0)
    if fewest > device.processors:
        most = device.processors * tables.MAX_TILE_SIZE
        raise ValueError(f"{device} runs at most {most:,} neurons and input lines in one network, got {cells:,}")
    work = max(cells, needs.graded.synapses // _GRADED_PER_GPU_CELL)
    wanted = max(fewest, min(device.processors // trials, work // _SMALLEST_TILE))
    tiling = _in_shared_memory(circuit, needs, range(wanted, device.processors + 1), device.max_shared_bytes)
    if tiling is None:
        tiling = cut(circuit, needs, wanted, _widest_window(cells, needs, wanted, trials))
    elif trials * int(tiling.layout.tiles) > device.processors:
        # A block mostly waits for its loads. While trials wait for room, several small blocks do more than a large one.
        blocks = max(1, device.max_shared_bytes // _SMALL_BLOCK_BYTES)
        choices = range(wanted, min(device.processors, _MOST_SMALL_TILES) + 1)
        small = _in_shared_memory(circuit, needs, choices, device.max_shared_bytes // blocks - _RESERVED_BYTES)
        usual = int(tiling.layout.tiles)
        if small and small.layout.tiles <= max(usual, _MOST_SMALL_LISTS // max(len(small.visits), 1)):
            return _for_blocks(small, needs, trials, device, blocks)
    return _for_blocks(tiling, needs, trials, device, 1)


def _in_shared_memory(circuit: Circuit, needs: Needs, choices: range, block_bytes: int) -> Tiling | None:
    """With the fewest tiles that fit, since more of them leave room for fewer trials at once."""
    for tiles in choices:
        room = (block_bytes - gpu.STATIC_SHARED_BYTES) // ceil_div(circuit.sources, tiles) - 4 * needs.rows
        if (window := room // (8 * needs.inputs)) >= 1:
            tiling = cut(circuit, needs, tiles, window)
            groups, segments = tiling.layout.static.groups, tiling.segments(tiling.layout.static)
            if groups <= 1 or (groups <= _MOST_GROUPS and segments <= max(_FREE_SEGMENTS, needs.static.synapses)):
                return tiling._replace(in_shared=True)
    return None


def _widest_window(cells: int, needs: Needs, tiles: int, trials: int) -> int:
    """One group is fastest. Where its rings would be too large, they get as much memory as the index of segments."""
    cell_bytes = 8 * needs.inputs * trials
    affordable = max(_FREE_RING_BYTES, 8 * needs.static.synapses) // (cell_bytes * cells)
    return max(1, affordable, math.isqrt(4 * tiles * needs.static.span // cell_bytes))


def cut(circuit: Circuit, needs: Needs, tiles: int, window: int, plastic_window: int = 0, multiple: int = 1) -> Tiling:
    """About `tiles` tiles, with as few groups of static delays as keep a ring within `window` steps."""
    static, plastic = needs.static, needs.plastic
    tile_size = round_up(ceil_div(circuit.sources, tiles), multiple)
    tiles = ceil_div(circuit.sources, tile_size)
    affordable = max(1, max(_FREE_SEGMENTS, 2 * plastic.synapses) // (tiles * tiles * tile_size))
    widest = min(MAX_WINDOW, MAX_PROJECTIONS >> max(needs.plastic_projections - 1, 0).bit_length())
    static_grouping, static_places = _grouped(static.used, window)
    plastic_grouping, plastic_places = _grouped(
        plastic.used, plastic_window or min(ceil_div(plastic.span, affordable), widest)
    )
    visits = []
    for delay in static.used:
        group, lag = divmod(static_places[delay], static_grouping.window)
        if lag == 0:
            visits.append((delay, group, tables.STATIC))
    for delay in plastic.used:
        group, lag = divmod(plastic_places[delay], plastic_grouping.window)
        visits.append((delay, group, lag))
    longest = max([1, *static.used, *plastic.used])
    if needs.graded.used and not any(age <= needs.graded.used[0] for age, _, _ in visits):
        visits.append((min(needs.graded.used[0], longest), 0, tables.GRADED))
    numbers = map(np.int32, (tiles, tile_size, needs.inputs, longest, int(plastic_grouping.window - 1).bit_length()))
    suspects, dt_ms = np.int64(tiles * tile_size + 2 * needs.plastic_projections + needs.senders), circuit.network.dt_ms
    layout = Layout._make([*numbers, static_grouping, plastic_grouping, suspects, np.float32(dt_ms), np.float64(dt_ms)])
    return Tiling(layout, 1, False, np.array(visits, np.int32).reshape(-1, 3), static_places, plastic_places)


def _grouped(delays: list[int], widest: int) -> tuple[Grouping, np.ndarray]:
    """As few groups as `widest` allows, with the narrowest window that needs no more; and each delay's place."""
    windows = range(1, max(1, min(widest, MAX_DELAY)) + 1)
    fewest = len(_group_starts(delays, windows[-1]))
    window = windows[bisect.bisect_left(windows, True, key=lambda each: len(_group_starts(delays, each)) == fewest)]
    places = np.zeros(MAX_DELAY + window, np.int32)
    for group, start in enumerate(_group_starts(delays, window)):
        places[start : start + window] = group * window + np.arange(window)
    return Grouping(np.int32(window), np.int32(fewest)), places


def _group_starts(delays: list[int], window: int) -> list[int]:
    starts: list[int] = []
    for delay in delays:
        if not starts or delay >= starts[-1] + window:
            starts.append(delay)
    return starts


def _for_blocks(tiling: Tiling, needs: Needs, trials: int, device: Device, blocks: int) -> Tiling:
    """A thread for each cell and, unless trials are waiting for room, enough for a step's lists and synapses.

    So many `blocks` must fit on a multiprocessor.
    """
    tiles, size = int(tiling.layout.tiles), int(tiling.layout.tile_size)
    threads, graded = size, needs.graded.synapses // tiles
    if trials * tiles <= device.processors:
        threads = max(threads, _FEWEST_THREADS, 4 * tiles * len(tiling.visits), graded // BUNDLE)
    # Signals are worth copying to shared memory if a tile has a synapse for every few of them.
    signals, used = needs.signals * needs.graded.span, (8 * tiling.ring_size + 4 * needs.rows * size) * tiling.in_shared
    room = device.max_shared_bytes // blocks - _RESERVED_BYTES - gpu.STATIC_SHARED_BYTES - used
    is_staged, most = signals <= 4 * graded and 4 * signals <= room, gpu.most_threads(tiling.in_shared) // blocks
    return tiling._replace(workers=min(most, round_up(threads, 2 * WARP)), staged=signals * is_staged)
