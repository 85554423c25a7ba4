"""Getting a chunk's inputs to the compiled loop, and what it recorded back, on the CPU and on a GPU."""

import math
import os
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench._runtime import memory, order, pieces, streams
from workbench.launch import kernel
from workbench.spiking._engine.simulation import Outcome, Wanted
from workbench.spiking._engine.store import Store
from workbench_kernels.arithmetic import ceil_div, round_up
from workbench_kernels.collectives import WARP
from workbench_kernels.spiking import turns
from workbench_kernels.spiking.record import LANE_WORDS, Record, list_raster

list_spikes = kernel(list_raster, boundscheck=False)

_LOG_SPIKES = 1 << 20
_RASTER_BYTES = 64 << 20
_LISTED_SPIKES = 1 << 23  # turned from bits into numbers at a time
# The buffer has room for a chunk's nine other arrays and its counts, if each is small.
_SMALL_BYTES, _SMALL_COUNTS_BYTES, _BUFFER_BYTES, _ALIGNMENT = 64 << 10, 400 << 10, 1 << 20, 16
_FEW_SPIKES = 1024  # input spikes get this much room at least, so that a closed loop's launches are all alike
_MOST_STAGES = 64
_NO_SPIKES = np.empty(0, np.int32)
# A thread that slept would often wake on the core of the one that it waits for. On Windows, a sleep of 0 is a yield.
_give_way = getattr(os, "sched_yield", lambda: time.sleep(0))

# Takes the counters of `turns`, the number of tasks and its own, and returns when `turns.take` tells it to.
Worker = Callable[[np.ndarray, int, int], int]


def cpu_threads() -> int:
    return pieces.thread_count()


class CpuRecorder:
    def __init__(self, neurons: int, cells: int, trials: int, dtype: type, status: np.ndarray) -> None:
        self._neurons, self._trials, self._dtype, self._status = neurons, trials, dtype, status
        self._room = 2 * trials * cells  # a loop may take two more steps once the log is full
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
            np.empty((ceil_div(steps, wanted.every), self._trials, wanted.probes.size), self._dtype),
        )
        return Record._make(arrays), self._log

    def run(self, worker: Worker, record: Any, rounds: int, tasks: int) -> Outcome:
        counters, first_step = turns.new(rounds, tasks), int(self._status[0])

        def work(thread: int) -> None:
            try:
                while worker(counters, tasks, thread) == turns.TIRED_OF_WAITING:
                    _give_way()
            except BaseException:
                turns.cancel(counters)
                raise

        pieces.in_threads(work, range(tasks))
        done = int(self._status[0]) - first_step
        neurons = self._log[: self._log[-1]].copy()
        totals, traces = (each if done >= len(each) else each[:done].copy() for each in (record.totals, record.traces))
        return Outcome(done, totals, neurons, record.counts, traces)


class _Place(NamedTuple):
    """An array's two views of the recorder's buffers, which are None if it is too large for them."""

    shape: tuple[int, ...]
    dtype: Any
    on_host: Any
    on_gpu: Any


class _Stage(NamedTuple):
    """Where the arrays of one kind of chunk lie."""

    given: list[_Place]
    results: list[_Place]
    used_bytes: int


class GpuRecorder:
    """Small arrays travel together, in one copy each way, so that a closed loop pays for few calls to the driver."""

    def __init__(self, store: Store, neurons: int, trials: int, dtype: type, status: Any) -> None:
        self._store, self._neurons, self._trials, self._dtype, self._status = store, neurons, trials, dtype, status
        self._gpu = store.device.index
        self._words = round_up(neurons, 32 * LANE_WORDS) // 32
        self._on_gpu = store.zeros(_BUFFER_BYTES, np.uint8)
        with streams.using(self._gpu):
            self._on_host = memory.pinned_empty((_BUFFER_BYTES,), np.uint8)
            self._status_on_host = memory.pinned_empty((2,), np.int64)
        self._host_address, self._status_address = self._on_host.ctypes.data, self._status_on_host.ctypes.data
        self._stages: dict[Hashable, _Stage] = {}

    def most_steps(self, wanted: Wanted, steps: int) -> int:
        return max(1, min(steps, _RASTER_BYTES // (4 * self._words * self._trials))) if wanted.spikes else steps

    def run(
        self,
        launch: Callable[[list[Any], Record], Any],
        steps: int,
        given: Sequence[np.ndarray],
        wanted: Wanted,
    ) -> tuple[Outcome, np.ndarray]:
        """The status comes back with the outcome.

        `launch` takes the given arrays on the GPU, and an empty record. The second of the given arrays lists the input
        spikes, and may reach it with zeros at its end.
        """
        if (stream := streams.choose(self._gpu)) is None:
            with streams.using(self._gpu):
                return self.run(launch, steps, given, wanted)
        given = *given, wanted.probes
        stage = self._stage(steps, given, wanted)
        self._on_host[: stage.used_bytes] = 0
        inputs = []
        for values, (_, _, on_host, on_gpu) in zip(given, stage.given, strict=True):
            if on_host is not None and values.size:
                on_host[: len(values)] = values
            inputs.append(self._store.upload(values) if on_host is None else on_gpu)
        bits, totals, counts, traces = outputs = [
            self._store.zeros(shape, dtype) if on_gpu is None else on_gpu for shape, dtype, _, on_gpu in stage.results
        ]
        buffer = self._on_gpu.data
        buffer.copy_from_host_async(self._host_address, stage.used_bytes, stream)
        launch(inputs[:-1], Record(bits, totals, counts, inputs[-1], traces))
        buffer.copy_to_host_async(self._host_address, stage.used_bytes, stream)
        self._status.data.copy_to_host_async(self._status_address, self._status.nbytes, stream)
        try:
            stream.synchronize()
        except RuntimeError:
            memory.synchronize()  # raises the same fault, with the names of the kernels in flight
            raise
        order.raise_failures()  # such as a bad index in a user's model
        results = [
            self._store.read(array) if place.on_host is None else place.on_host.copy()
            for array, place in zip(outputs[1:], stage.results[1:], strict=True)
        ]
        neurons = self._spikes(bits, stage.results[0].on_host, results[0].ravel()) if wanted.spikes else _NO_SPIKES
        return Outcome(steps, results[0], neurons, *results[1:]), self._status_on_host

    def _stage(self, steps: int, given: Sequence[np.ndarray], wanted: Wanted) -> _Stage:
        shapes = [each.shape for each in given]
        shapes[1] = (max(_FEW_SPIKES, given[1].size),)
        key = steps, wanted.spikes, wanted.counts, wanted.every, *shapes
        if (stage := self._stages.get(key)) is not None:
            return stage
        if len(self._stages) >= _MOST_STAGES:
            self._stages.clear()
        used = _ALIGNMENT

        def place(shape: tuple[int, ...], dtype: Any, most_bytes: int = _SMALL_BYTES) -> _Place:
            nonlocal used
            if (size := math.prod(shape) * np.dtype(dtype).itemsize) > most_bytes:
                return _Place(shape, dtype, None, None)
            start, used = used, used + round_up(size, _ALIGNMENT)
            on_host = self._on_host[start : start + size].view(dtype).reshape(shape)
            return _Place(shape, dtype, on_host, streams.cupy().ndarray(shape, dtype, self._on_gpu.data + start))

        inputs = [place(shape, each.dtype) for shape, each in zip(shapes, given, strict=True)]
        rows = steps if wanted.spikes else 0, self._trials
        results = [
            place((*rows, self._words), np.uint32),
            place(rows, np.int32),
            place((self._trials if wanted.counts else 0, self._neurons), np.int32, _SMALL_COUNTS_BYTES),
            place((ceil_div(steps, wanted.every), self._trials, wanted.probes.size), self._dtype),
        ]
        stage = self._stages[key] = _Stage(inputs, results, used)
        return stage

    def _spikes(self, bits: Any, bits_on_host: np.ndarray | None, lengths: np.ndarray) -> np.ndarray:
        if not lengths.any():
            return _NO_SPIKES
        if bits_on_host is not None:
            flags = np.unpackbits(bits_on_host.view(np.uint8), bitorder="little").view(bool)
            return (flags.nonzero()[0] % (32 * self._words)).astype(np.int32)
        bits, ends = bits.reshape(-1, self._words), lengths.cumsum(dtype=np.int64)
        neurons = np.empty(ends[-1], np.int32)
        # A power of two, so that CuPy's pool finds the same block again.
        room = 1 << (max(min(neurons.size, _LISTED_SPIKES), int(lengths.max())) - 1).bit_length()
        listed, row, done = memory.empty(room, np.int32, self._gpu), 0, 0
        while done < neurons.size:
            stop = int(ends.searchsorted(done + room, side="right"))
            row_ends = self._store.upload(ends[row:stop] - done)
            list_spikes.launch_async(bits[row:stop], row_ends, listed, over=WARP * (stop - row), block=2 * WARP)
            part = neurons[done : ends[stop - 1]]
            if part.size:
                memory.copy_into(part, listed[: part.size])
            row, done = stop, done + part.size
        return neurons
