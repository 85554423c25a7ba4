"""Packing an integer network's synapses, and calling its compiled loops, on the CPU or a GPU."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from workbench.launch import Kernel, kernel
from workbench.spiking._engine.integer.circuit import IntegerCircuit
from workbench.spiking._engine.integer.layout import Tiling
from workbench.spiking._engine.recorders import CpuRecorder, GpuRecorder, cpu_threads
from workbench.spiking._engine.simulation import Outcome, Wanted
from workbench.spiking._engine.store import Store
from workbench_kernels.arithmetic import round_up
from workbench_kernels.collectives import WARP
from workbench_kernels.spiking.integer import cpu, packing, scattered, tiled
from workbench_kernels.spiking.integer.packing import Piece
from workbench_kernels.spiking.integer.tables import Chunk, Layout, Neurons, State, Synapses
from workbench_kernels.spiking.integer.team import MAX_THREADS
from workbench_kernels.spiking.record import Record

# With 1,024 threads each has 64 registers, and the guarded kernel spills.
_SCATTERED_THREADS = 768

advance_tiled = kernel(tiled.advance_tiled, max_threads=MAX_THREADS, min_blocks=1, cooperative=True, boundscheck=False)
advance_scattered = kernel(
    scattered.advance_scattered, max_threads=_SCATTERED_THREADS, min_blocks=1, cooperative=True, boundscheck=False
)
count_synapses = kernel(packing.count, boundscheck=False)
place_synapses = kernel(packing.place, boundscheck=False)

_PADDING_WORDS = 4  # wide loads may reach this far past the last synapse
_FEWEST_THREADS = 256
_USUAL_RATE = 0.02  # spikes per step from each source; a wrong guess costs only time


class Tables(NamedTuple):
    layout: Layout
    synapses: Synapses
    neurons: Neurons
    state: State


def pack(circuit: IntegerCircuit, tiling: Tiling, store: Store) -> tuple[Synapses, np.ndarray]:
    """With each neuron's sum of |weight|, from neurons and from input lines."""

    def apply(on_gpu: Kernel, on_cpu: Any, output: Callable[[Piece], Any]) -> None:
        for piece in circuit.pieces(store):
            if store.gpu is None:
                on_cpu(tiling.layout, piece, starts, output(piece))
            else:
                on_gpu.launch_async(tiling.layout, piece, starts, output(piece), over=piece.sources.size)

    starts = store.zeros(tiling.segments(circuit) + 1, tiling.offset)
    words = store.zeros(circuit.synapses + _PADDING_WORDS, tiling.word)
    totals = store.zeros((2, circuit.neurons), np.int64)
    apply(count_synapses, packing.count_on_cpu, lambda piece: totals[int(piece.first_source >= circuit.neurons)])
    store.accumulate(starts)
    apply(place_synapses, packing.place_on_cpu, lambda _: words)
    store.finish_building(circuit.synapses)
    return Synapses(starts, words), store.read(totals)


class CpuLoop:
    def __init__(self, circuit: IntegerCircuit, tiling: Tiling, tables: Tables, status: np.ndarray) -> None:
        self._tiling, self._tables, self._status, self._trials = tiling, tables, status, len(tables.state.potential)
        self._recorder = CpuRecorder(circuit.neurons, circuit.neurons, self._trials, np.int32, status)
        # Rings that hold what the history implies, or None if they must be filled again.
        self._work: cpu.Workspace | None = None

    def forget_rings(self) -> None:
        self._work = None

    def most_steps(self, wanted: Wanted, steps: int) -> int:
        return steps

    def advance(self, chunk: Chunk, wanted: Wanted, *, guarded: bool) -> tuple[Outcome, np.ndarray]:
        work, self._work, refill = self._work, None, 0
        if work is None or bool(work.magnitudes.size) != guarded:
            work, refill = self._workspace(guarded), int(self._tiling.layout.window) - 1
        record, log = self._recorder.blank(wanted, int(chunk.steps))
        worker = functools.partial(cpu.advance.dispatcher, *self._tables, chunk, record, work, log, refill)
        tasks = min(cpu_threads(), work.listed.size) if self._tiling.is_tiled else 1
        outcome = self._recorder.run(worker, record, cpu.ROUNDS_PER_STEP * (refill + int(chunk.steps)), tasks)
        self._work = work
        return outcome, self._status

    def _workspace(self, guarded: bool) -> cpu.Workspace:
        pieces, cells = (self._trials, int(self._tiling.layout.tiles)), self._tiling.ring_cells
        return cpu.Workspace(
            rings=np.zeros((*pieces, cells), np.int32),
            magnitudes=np.zeros((*pieces, cells if guarded else 0), np.float32),
            fired=np.zeros((*pieces, round_up(int(self._tiling.layout.tile_size), 8)), np.uint8),
            listed=np.zeros(pieces, np.int64),
            inexact=np.full(pieces, -1, np.int64),
        )


class GpuLoop:
    """One launch for each chunk of steps."""

    def __init__(self, circuit: IntegerCircuit, tiling: Tiling, tables: Tables, status: Any, store: Store) -> None:
        self._circuit, self._tiling, self._tables, self._store = circuit, tiling, tables, store
        self._trials, self._processors = len(tables.state.potential), store.device.processors
        self._recorder = GpuRecorder(store, circuit.neurons, self._trials, np.int32, status)
        self.most_steps = self._recorder.most_steps
        self._teams: dict[tuple[Kernel, bool], int] = {}
        self._tiled_lane_bits = self._lane_bits(tiled.QUAD)
        self._tiled_threads = self._threads(int(tiling.layout.tile_size), self._tiled_lane_bits)

    def forget_rings(self) -> None:
        """None outlives a launch."""

    def advance(self, chunk: Chunk, wanted: Wanted, *, guarded: bool) -> tuple[Outcome, np.ndarray]:
        def launch(inputs: list[Any], record: Record) -> None:
            tables = *self._tables, Chunk(chunk.first_step, chunk.steps, *inputs), record
            if self._tiling.is_tiled and not guarded:
                arguments = *tables, self._tiled_lane_bits, self._tiling.ring_cells
                self._launch(advance_tiled, arguments, False, int(self._tiling.layout.tiles), self._tiled_threads)
            else:
                self._launch_scattered(tables, guarded)

        return self._recorder.run(launch, int(chunk.steps), chunk[2:], wanted)  # type: ignore[arg-type]

    def _launch_scattered(self, tables: tuple[Any, ...], guarded: bool) -> None:
        zeros, shape = self._store.zeros, (self._trials, int(self._tiling.layout.tiles) * self._tiling.ring_cells)
        rings, magnitudes = zeros(shape, np.int32), zeros(shape, np.float32) if guarded else None
        arguments = *tables, self._lane_bits(1), rings, magnitudes, zeros(self._trials, np.uint64)
        work = self._circuit.neurons + self._circuit.synapses // 100
        blocks = max(1, min(self._processors // self._trials, work // _SCATTERED_THREADS))
        threads = min(_SCATTERED_THREADS, self._threads(work // blocks, 0))
        self._launch(advance_scattered, arguments, guarded, blocks, threads)

    def _launch(self, advance: Kernel, arguments: tuple[Any, ...], guarded: bool, blocks: int, threads: int) -> None:
        if (advance, guarded) not in self._teams:
            room = advance.resident_blocks(*arguments, block=threads)
            self._teams[advance, guarded] = max(1, min(self._trials, room // blocks))
        advance.launch_async(*arguments, grid=(blocks, self._teams[advance, guarded]), block=threads)

    def _threads(self, neurons: int, lane_bits: int) -> int:
        """A block's threads: one per neuron and, unless trials are waiting for room, enough for a step's spikes."""
        if self._trials <= self._processors:
            neurons = max(neurons, _FEWEST_THREADS, int(self._circuit.sources * _USUAL_RATE) << lane_bits)
        return min(MAX_THREADS, round_up(neurons, 2 * WARP))

    def _lane_bits(self, synapses_per_lane: int) -> int:
        """About as many lanes as take an average segment in one go; at least two, as it may straddle their loads."""
        layout = self._tiling.layout
        lanes = self._circuit.mean_fan_out / (int(layout.groups) * int(layout.tiles) * synapses_per_lane)
        return min(int(lanes) + 2, WARP).bit_length() - 1
