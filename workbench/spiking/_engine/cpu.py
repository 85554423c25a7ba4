"""Running a network on the CPU."""

import contextlib
from typing import Any

import numpy as np

from workbench._threads import parallel_lock
from workbench.spiking._engine.base import Engine, Outcome, Wanted
from workbench_kernels.spiking import cpu, packing
from workbench_kernels.spiking.packing import Piece
from workbench_kernels.spiking.tables import Record, Stretch

_LOG_SPIKES = 1 << 20


class CpuEngine(Engine):
    # Rings that hold what the history implies, or None if they must be filled again.
    _work: cpu.Workspace | None = None

    def zeros(self, shape: int | tuple[int, ...], dtype: Any) -> Any:
        return np.zeros(shape, dtype)

    def write(self, array: Any, values: np.ndarray) -> None:
        array[...] = values

    def download(self, array: Any) -> np.ndarray:
        return array

    def restart(self, step: int, recent_spikes: np.ndarray) -> None:
        self._work = None
        super().restart(step, recent_spikes)

    def advance(self, stretch: Stretch, wanted: Wanted, *, guarded: bool) -> Outcome:
        layout, steps = self.plan.layout, int(stretch.steps)
        work, self._work, refill = self._work, None, 0
        if work is None or bool(work.magnitudes.size) != guarded:
            work, refill = self._workspace(guarded), int(layout.window) - 1
        totals = np.zeros((steps * wanted.spikes, self.trials), np.int32)
        traces = np.empty((steps, self.trials, wanted.probes.size), np.int32)
        record = Record._make([np.empty((0, 0, 0), np.uint32), totals, wanted.counts, wanted.probes, traces])
        log = np.empty((_LOG_SPIKES + self.state.potential.size) * wanted.spikes, np.int32)
        advance = cpu.advance_in_parallel if self.plan.is_tiled else cpu.advance
        with parallel_lock if self.plan.is_tiled else contextlib.nullcontext():
            done = advance(layout, self.synapses, self.neurons, self.state, stretch, record, work, log, refill)
        self._work = work
        return Outcome(done, totals[:done], log[: totals.sum()].copy(), traces[:done])

    def _workspace(self, guarded: bool) -> cpu.Workspace:
        pieces, cells = (self.trials, int(self.plan.layout.tiles)), self.plan.ring_cells
        return cpu.Workspace(
            rings=np.zeros((*pieces, cells), np.int32),
            magnitudes=np.zeros((*pieces, cells * guarded), np.float32),
            fired=np.zeros((*pieces, -(-int(self.plan.layout.tile_size) // 8) * 8), np.uint8),
            listed=np.zeros(pieces, np.int64),
            inexact=np.full(pieces, -1, np.int64),
        )

    def _count(self, piece: Piece, starts: Any, total_weight: Any) -> None:
        packing.count_on_cpu(self.plan.layout, piece, starts, total_weight)

    def _accumulate(self, starts: Any) -> None:
        np.cumsum(starts, dtype=starts.dtype, out=starts)

    def _place(self, piece: Piece, starts: Any, words: Any) -> None:
        packing.place_on_cpu(self.plan.layout, piece, starts, words)
