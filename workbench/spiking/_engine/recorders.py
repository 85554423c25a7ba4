"""Getting a chunk's inputs to the compiled loop, and what it recorded back, on the CPU and on a GPU."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench._runtime import memory, pieces, streams
from workbench.launch import kernel
from workbench.spiking._engine.simulation import Outcome, Wanted
from workbench.spiking._engine.store import Store
from workbench_kernels.arithmetic import round_up
from workbench_kernels.collectives import WARP
from workbench_kernels.spiking import raster, turns
from workbench_kernels.spiking.record import Record

list_raster = kernel(raster.list_raster)

_LOG_SPIKES = 1 << 20
_RASTER_BYTES = 64 << 20
_LISTED_SPIKES = 1 << 23  # turned from bits into numbers at a time
_SMALL_BYTES, _BUFFER_BYTES, _ALIGNMENT = 1 << 16, 1 << 20, 16
_MOST_LAYOUTS = 64
_PAUSE_S = 1e-4

# Takes the counters of `turns`, the number of tasks and its own, and returns when `turns.take` tells it to.
Worker = Callable[[np.ndarray, int, int], int]


def cpu_threads() -> int:
    return pieces.thread_count()


class CpuRecorder:
    def __init__(self, neurons: int, cells: int, trials: int, dtype: type) -> None:
        self._neurons, self._trials, self._dtype = neurons, trials, dtype
        self._room = trials * cells
        self._log = np.zeros(1, np.int32)

    def blank(self, wanted: Wanted, steps: int) -> tuple[Record, np.ndarray]:
        """An empty record, and the list of spikes, whose last element is its length."""
        if wanted.spikes and self._log.size == 1:
            self._log = np.empty(_LOG_SPIKES + self._room + 1, np.int32)
        self._log[-1] = 0
        arrays: tuple[np.ndarray, ...] = (
            np.empty((0, 0, 0), np.uint32),
            np.zeros((steps if wanted.spikes else 0, self._trials), np.int32),
            np.zeros((self._trials if wanted.counts else 0, self._neurons), np.int32),
            wanted.probes,
            np.empty((steps, self._trials, wanted.probes.size), self._dtype),
        )
        return Record._make(arrays), self._log

    def run(self, worker: Worker, record: Any, steps: int, refill: int, tasks: int) -> Outcome:
        counters = turns.new(refill + steps, tasks)

        def work(thread: int) -> None:
            try:
                while worker(counters, tasks, thread) == turns.TIRED_OF_WAITING:
                    time.sleep(_PAUSE_S)
            except BaseException:
                turns.cancel(counters)
                raise

        pieces.in_threads(work, range(tasks))
        done = turns.steps_done(counters, tasks) - refill
        neurons = self._log[: self._log[-1]].copy()
        return Outcome(done, record.totals[:done], neurons, record.counts, record.traces[:done])


class GpuRecorder:
    """Small arrays travel together, in one copy each way, so that a closed loop pays for few calls to the driver."""

    def __init__(self, store: Store, neurons: int, trials: int, dtype: type, status: Any) -> None:
        self._store, self._neurons, self._trials, self._dtype, self._status = store, neurons, trials, dtype, status
        self._words = round_up(neurons, 32 * raster.LANE_WORDS) // 32
        self._on_gpu = store.zeros(_BUFFER_BYTES, np.uint8)
        with streams.using(store.device.index):
            self._on_host = memory.pinned_empty((_BUFFER_BYTES,), np.uint8)
            self._status_on_host = memory.pinned_empty((2,), np.int64)
        self._layouts: dict[Any, tuple[list[Any], int]] = {}

    def most_steps(self, wanted: Wanted, steps: int) -> int:
        return max(1, min(steps, _RASTER_BYTES // (4 * self._words * self._trials))) if wanted.spikes else steps

    def run(
        self, launch: Callable[[list[Any], Record], Any], given: Sequence[np.ndarray], wanted: Wanted, steps: int
    ) -> tuple[Outcome, np.ndarray]:
        """`launch` takes the given arrays on the GPU, and an empty record. The status comes back with the outcome."""
        rows = steps if wanted.spikes else 0, self._trials
        results = (
            ((*rows, self._words), np.uint32),
            (rows, np.int32),
            ((self._trials if wanted.counts else 0, self._neurons), np.int32),
            ((steps, self._trials, wanted.probes.size), self._dtype),
        )
        given = *given, wanted.probes
        with streams.using(self._store.device.index) as stream:
            places, used = self._places((*((each.shape, each.dtype) for each in given), *results))
            self._on_host[:used] = 0
            arrays = []
            for values, (on_host, on_gpu) in zip(given, places, strict=False):
                if on_host is not None:
                    on_host[...] = values
                arrays.append(self._store.upload(values) if on_host is None else on_gpu)
            places = places[len(given) :]
            bits, totals, counts, traces = outputs = [
                self._store.zeros(*result) if on_host is None else on_gpu
                for result, (on_host, on_gpu) in zip(results, places, strict=True)
            ]
            buffer, address = self._on_gpu.data, self._on_host.ctypes.data
            buffer.copy_from_host_async(address, used, stream)
            launch(arrays[:-1], Record(bits, totals, counts, arrays[-1], traces))
            buffer.copy_to_host_async(address, used, stream)
            self._status.data.copy_to_host_async(self._status_on_host.ctypes.data, self._status.nbytes, stream)
            try:
                stream.synchronize()
            except RuntimeError:
                memory.synchronize()  # raises the same fault, with the names of the kernels in flight
                raise
            totals, counts, traces = (
                self._store.read(array) if on_host is None else on_host.copy()
                for array, (on_host, _) in zip(outputs[1:], places[1:], strict=True)
            )
            neurons = self._spikes(bits, places[0][0], totals.ravel())
        return Outcome(steps, totals, neurons, counts, traces), self._status_on_host

    def _places(self, kinds: tuple[tuple[tuple[int, ...], Any], ...]) -> tuple[list[Any], int]:
        """Each array's two views of the buffers, or Nones if it is large; and how many bytes they take."""
        if kinds not in self._layouts:
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts.clear()
            places: list[Any] = []
            used = _ALIGNMENT
            for shape, dtype in kinds:
                size = math.prod(shape) * np.dtype(dtype).itemsize
                if size > _SMALL_BYTES:
                    places.append((None, None))
                    continue
                on_gpu = streams.cupy().ndarray(shape, dtype, self._on_gpu.data + used)
                places.append((self._on_host[used : used + size].view(dtype).reshape(shape), on_gpu))
                used += round_up(size, _ALIGNMENT)
            self._layouts[kinds] = places, used
        return self._layouts[kinds]

    def _spikes(self, bits: Any, bits_on_host: np.ndarray | None, lengths: np.ndarray) -> np.ndarray:
        if not lengths.any():
            return np.empty(0, np.int32)
        if bits_on_host is not None:
            flags = np.unpackbits(bits_on_host.view(np.uint8), bitorder="little").view(bool)
            return (flags.nonzero()[0] % (32 * self._words)).astype(np.int32)
        bits, ends = bits.reshape(-1, self._words), lengths.cumsum(dtype=np.int64)
        neurons = np.empty(ends[-1], np.int32)
        # A power of two, so that CuPy's pool finds the same block again.
        room = 1 << (max(min(neurons.size, _LISTED_SPIKES), int(lengths.max())) - 1).bit_length()
        listed, row, done = memory.empty(room, np.int32, self._store.device.index), 0, 0
        while done < neurons.size:
            stop = int(ends.searchsorted(done + room, side="right"))
            row_ends = self._store.upload(ends[row:stop] - done)
            list_raster.launch_async(bits[row:stop], row_ends, listed, over=WARP * (stop - row), block=2 * WARP)
            part = neurons[done : ends[stop - 1]]
            if part.size:
                memory.copy_into(part, listed[: part.size])
            row, done = stop, done + part.size
        return neurons
