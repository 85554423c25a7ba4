"""Running a network on a GPU, with one launch for each stretch of steps."""

from typing import Any

import numpy as np

from workbench._runtime import memory, streams
from workbench.launch import Kernel, kernel
from workbench.spiking import _transfer
from workbench.spiking._engine.base import Engine, Outcome, Wanted
from workbench_kernels.collectives import WARP
from workbench_kernels.spiking import packing, raster, scattered, tiled
from workbench_kernels.spiking.packing import Piece
from workbench_kernels.spiking.tables import Record, Stretch
from workbench_kernels.spiking.team import MAX_THREADS

# With 1,024 threads each has 64 registers, and the guarded kernel spills.
_SCATTERED_THREADS = 768

advance_tiled = kernel(tiled.advance_tiled, max_threads=MAX_THREADS, min_blocks=1, cooperative=True)
advance_scattered = kernel(scattered.advance_scattered, max_threads=_SCATTERED_THREADS, min_blocks=1, cooperative=True)
list_raster = kernel(raster.list_raster)
count_synapses = kernel(packing.count)
running_sum = kernel(packing.running_sum)
place_synapses = kernel(packing.place)

_RASTER_BYTES = 64 << 20
_LISTED_SPIKES = 1 << 23  # turned from bits into numbers at a time
_FEWEST_THREADS = 256
_USUAL_RATE = 0.02  # spikes a step from each source; a wrong guess costs only time
_SUMMING_WARPS = 8192
_LARGE_SYNAPSES = 1 << 26  # from here on, the buffers used in building are worth giving back to the driver


class GpuEngine(Engine):
    _teams: dict[tuple[Kernel, bool], int]

    def zeros(self, shape: int | tuple[int, ...], dtype: Any) -> Any:
        array = memory.empty(shape, dtype, self.device.index)
        if array.size:
            with streams.using(self.device.index) as stream:
                array.data.memset_async(0, array.nbytes, stream)
        return array

    def write(self, array: Any, values: np.ndarray) -> None:
        _transfer.to_device(array, values)

    def download(self, array: Any) -> np.ndarray:
        return _transfer.to_host(array)

    def advance(self, stretch: Stretch, wanted: Wanted, *, guarded: bool) -> Outcome:
        words = -(-self.circuit.neurons // (32 * raster.LANE_WORDS)) * raster.LANE_WORDS
        steps = int(stretch.steps)
        if wanted.spikes:
            steps = max(1, min(steps, _RASTER_BYTES // (4 * words * self.trials)))
        rows = steps * wanted.spikes, self.trials
        bits, totals = self.zeros((*rows, words), np.uint32), self.zeros(rows, np.int32)
        traces = self.zeros((steps, self.trials, wanted.probes.size), np.int32)
        inputs = self.upload(np.asarray(stretch.input_starts)), self.upload(np.asarray(stretch.input_sources))
        tables = (
            self.plan.layout,
            self.synapses,
            self.neurons,
            self.state,
            Stretch(stretch.first_step, np.int32(steps), *inputs),
            Record(bits, totals, wanted.counts, wanted.probes, traces),
        )
        if self.plan.is_tiled and not guarded:
            self._launch_tiled(tables)
        else:
            self._launch_scattered(tables, guarded)
        lengths = self.download(totals)
        neurons = (
            self._list_spikes(bits.reshape(-1, words), lengths.ravel()) if lengths.any() else np.empty(0, np.int32)
        )
        return Outcome(steps, lengths, neurons, self.download(traces))

    def _launch_tiled(self, tables: tuple[Any, ...]) -> None:
        layout, lane_bits = self.plan.layout, self._lane_bits(tiled.QUAD)
        threads = self._threads(int(layout.tile_size), lane_bits)
        self._launch(advance_tiled, (*tables, lane_bits, self.plan.ring_cells), False, int(layout.tiles), threads)

    def _launch_scattered(self, tables: tuple[Any, ...], guarded: bool) -> None:
        shape = self.trials, int(self.plan.layout.tiles) * self.plan.ring_cells
        rings, magnitudes = self.zeros(shape, np.int32), self.zeros(shape, np.float32) if guarded else None
        arguments = *tables, self._lane_bits(1), rings, magnitudes, self.zeros(self.trials, np.uint64)
        work = self.circuit.neurons + self.circuit.synapses // 100
        blocks = max(1, min(self.device.processors // self.trials, work // _SCATTERED_THREADS))
        self._launch(
            advance_scattered, arguments, guarded, blocks, min(_SCATTERED_THREADS, self._threads(work // blocks, 0))
        )

    def _launch(self, advance: Kernel, arguments: tuple[Any, ...], guarded: bool, blocks: int, threads: int) -> None:
        if (advance, guarded) not in self._teams:
            room = advance.resident_blocks(*arguments, block=threads)
            self._teams[advance, guarded] = max(1, min(self.trials, room // blocks))
        advance.launch(*arguments, grid=(blocks, self._teams[advance, guarded]), block=threads)

    def _threads(self, neurons: int, lane_bits: int) -> int:
        """A block's threads: one a neuron and, unless trials are waiting for room, enough for a step's spikes."""
        if self.trials <= self.device.processors:
            neurons = max(neurons, _FEWEST_THREADS, int(self.circuit.sources * _USUAL_RATE) << lane_bits)
        return min(MAX_THREADS, -(-neurons // (2 * WARP)) * 2 * WARP)

    def _lane_bits(self, synapses_a_lane: int) -> int:
        """About as many lanes as take an average segment in one go; at least two, as it may straddle their loads."""
        layout = self.plan.layout
        lanes = self.circuit.mean_fan_out / (int(layout.groups) * int(layout.tiles) * synapses_a_lane)
        return min(int(lanes) + 2, WARP).bit_length() - 1

    def _list_spikes(self, bits: Any, lengths: np.ndarray) -> np.ndarray:
        ends = lengths.cumsum(dtype=np.int64)
        neurons = np.empty(ends[-1], np.int32)
        # A power of two, so that CuPy's pool finds the same block again.
        room = 1 << (max(min(neurons.size, _LISTED_SPIKES), int(lengths.max())) - 1).bit_length()
        listed, row, done = memory.empty(room, np.int32, self.device.index), 0, 0
        while done < neurons.size:
            stop = int(ends.searchsorted(done + room, side="right"))
            list_raster.launch(
                bits[row:stop], self.upload(ends[row:stop] - done), listed, over=WARP * (stop - row), block=2 * WARP
            )
            part = neurons[done : ends[stop - 1]]
            _transfer.to_host(listed[: part.size], part)
            row, done = stop, done + part.size
        return neurons

    def _pack(self) -> None:
        self._teams = {}
        super()._pack()
        if self.circuit.synapses >= _LARGE_SYNAPSES:
            memory.release_cached(self.device.index)

    def _on_device(self, piece: Piece) -> Piece:
        return Piece._make([*(self.upload(np.asarray(column)) for column in piece[:4]), *piece[4:]])

    def _count(self, piece: Piece, starts: Any, total_weight: Any) -> None:
        count_synapses.launch_async(
            self.plan.layout, self._on_device(piece), starts, total_weight, over=piece.sources.size
        )

    def _accumulate(self, starts: Any) -> None:
        run = -(-starts.size // (_SUMMING_WARPS * WARP)) * WARP
        carries = self.zeros(-(-starts.size // run), np.int64)
        running_sum.launch(starts, run, carries, False, over=WARP * carries.size, block=2 * WARP)
        sums = self.download(carries)
        self.write(carries, sums.cumsum() - sums)
        running_sum.launch(starts, run, carries, True, over=WARP * carries.size, block=2 * WARP)

    def _place(self, piece: Piece, starts: Any, words: Any) -> None:
        place_synapses.launch_async(self.plan.layout, self._on_device(piece), starts, words, over=piece.sources.size)
