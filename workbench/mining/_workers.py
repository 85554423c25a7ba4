"""The devices of a miner. Each runs batches on any thread, learns how large they should be, and counts its work."""

import abc
import contextlib
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from workbench._runtime import memory, order, streams
from workbench.device import Device
from workbench.mining._algorithm import BLOCK, Algorithm, PreparedJob
from workbench_kernels.mining.search import UNSURE

CAPACITY = 4096  # candidates that one batch can report
LARGEST_BATCH = UNSURE - 1


class Candidate(NamedTuple):
    nonce: int
    top: int | None  # the highest bits of its hash according to the device, unless it was unsure


class Worker(abc.ABC):
    """`concurrency` batches at a time keep it busy, and one of under `smallest` nonces would be no quicker."""

    concurrency: int
    smallest: int
    batch_s = 0.016  # cancelling waits for the batches under way, so each is sized to come back in about this time

    def __init__(self, name: str, model: str, fixed_size: int | None) -> None:
        self.name, self.model = name, model
        self.launch_shape = 0, 0  # blocks, and threads in each
        self.sizes: weakref.WeakKeyDictionary[Algorithm, int] = weakref.WeakKeyDictionary()  # for those that are ready
        self._fixed_size, self._latest_size = fixed_size, fixed_size or 0
        self._lock = threading.Lock()
        self._evaluated = self._batches = self._active = 0
        self._busy_s = self._clock = 0.0

    @abc.abstractmethod
    def compile(self, job: PreparedJob, ended: threading.Event) -> int:
        """Get ready, so that no batch is held up or mistimed by the compiler. Returns a batch size to begin with."""

    @abc.abstractmethod
    def scan(self, job: PreparedJob, start: int, count: int, ended: threading.Event) -> list[Candidate] | None:
        """A batch's candidates, or None if there were more than CAPACITY. Once `ended` is set, nobody wants them."""

    def begin(self, algorithm: Algorithm, size: int) -> None:
        self.sizes.setdefault(algorithm, self._fixed_size or size)

    def candidates(self, job: PreparedJob, start: int, count: int, ended: threading.Event) -> list[Candidate]:
        """The nonces of a batch that might win, in order."""
        with self._working(job.algorithm, count):
            found = self.scan(job, start, count, ended)
        if found is not None:
            return sorted(found)
        half = count // 2
        return self.candidates(job, start, half, ended) + self.candidates(job, start + half, count - half, ended)

    def statistics(self) -> dict[str, Any]:
        with self._lock:
            return {
                "device": self.name,
                "model": self.model,
                "blocks": self.launch_shape[0],
                "threads": self.launch_shape[1],
                "batch_size": self._latest_size,
                "batches": self._batches,
                "nonces_evaluated": self._evaluated,
                "busy_s": self._busy_s,
                "hashes_per_s": self._evaluated / self._busy_s if self._busy_s else 0.0,
            }

    @contextlib.contextmanager
    def _working(self, algorithm: Algorithm, count: int) -> Iterator[None]:
        started = self._change_active(+1)
        try:
            yield
        finally:
            ended = self._change_active(-1)
        with self._lock:
            self._evaluated += count
            self._batches += 1
            if self._fixed_size is None:
                self.sizes[algorithm] = self._adapted(self.sizes[algorithm], count, max(ended - started, 1e-9))
            self._latest_size = self.sizes[algorithm]

    def _change_active(self, change: int) -> float:
        """Batches overlap, so the busy time is that during which any was under way."""
        with self._lock:
            now = time.perf_counter()
            if self._active:
                self._busy_s += now - self._clock
            self._clock = now
            self._active += change
            return now

    def _adapted(self, size: int, count: int, seconds: float) -> int:
        fitting = int(count * self.batch_s / seconds)
        # A short batch is mostly overhead, so it can show that the size is too small, but not that it is too large.
        lowest = size // 4 if seconds > self.batch_s else size
        return min(max(fitting, lowest, self.smallest), LARGEST_BATCH)


class CpuWorker(Worker):
    smallest = 8

    def __init__(self, device: Device, threads: int, fixed_size: int | None) -> None:
        super().__init__(device.name, device.model, fixed_size)
        self.concurrency, self.launch_shape = threads, (1, threads)

    def compile(self, job: PreparedJob, ended: threading.Event) -> int:
        self.scan(job, 0, 0, ended)
        return 128

    def scan(self, job: PreparedJob, start: int, count: int, ended: threading.Event) -> list[Candidate] | None:
        reported = np.empty((CAPACITY, 2), np.uint64)
        passed = job.algorithm.search_on_cpu(*job.search_arguments(start, count), reported)
        return _candidates(start, reported[:passed]) if passed <= CAPACITY else None


class _Buffers(NamedTuple):
    stream: Any
    finished: Any
    counters: Any
    reported: Any


class GpuWorker(Worker):
    # On two streams, one batch fills the multiprocessors that the other leaves, and the host's time is hidden.
    concurrency = 2
    smallest = 1024

    def __init__(self, device: Device, fixed_size: int | None) -> None:
        super().__init__(device.name, device.model, fixed_size)
        self._device = device
        self._blocks: weakref.WeakKeyDictionary[Algorithm, int] = weakref.WeakKeyDictionary()
        self._spare_buffers: list[_Buffers] = []

    def compile(self, job: PreparedJob, ended: threading.Event) -> int:
        search, constants = job.algorithm.gpu_search(job.prepared, self._device)
        with self._buffers() as buffers:
            arguments = *job.search_arguments(0, 0), buffers.counters, buffers.reported, *constants
            blocks = self._blocks[job.algorithm] = search.resident_blocks(*arguments, block=BLOCK)
        self.launch_shape = blocks, BLOCK
        return blocks * BLOCK

    def scan(self, job: PreparedJob, start: int, count: int, ended: threading.Event) -> list[Candidate] | None:
        search, constants = job.algorithm.gpu_search(job.prepared, self._device)
        with self._buffers() as buffers, streams.using(self._device.index, buffers.stream):
            memory.clear(buffers.counters)
            arguments = *job.search_arguments(start, count), buffers.counters, buffers.reported, *constants
            launched = search.launch_async(*arguments, grid=self._blocks[job.algorithm], block=BLOCK)
            buffers.finished.record(buffers.stream)
            buffers.finished.synchronize()
            order.raise_failures(launched.checks)
            passed = int(buffers.counters.get()[0])
            if passed > CAPACITY:
                return None
            return _candidates(start, buffers.reported[:passed].get()) if passed else []

    @contextlib.contextmanager
    def _buffers(self) -> Iterator[_Buffers]:
        try:
            buffers = self._spare_buffers.pop()
        except IndexError:
            buffers = self._new_buffers()
        yield buffers
        self._spare_buffers.append(buffers)

    def _new_buffers(self) -> _Buffers:
        cuda, index = streams.cupy().cuda, self._device.index
        with cuda.Device(index), cuda.Stream(non_blocking=True) as stream:
            # A blocking event lets the thread sleep; waiting on the stream would spin on a core.
            finished = cuda.Event(block=True, disable_timing=True)
            counters, reported = memory.empty(2, np.uint64, index), memory.empty((CAPACITY, 2), np.uint64, index)
        return _Buffers(stream, finished, counters, reported)


def _candidates(start: int, reported: np.ndarray) -> list[Candidate]:
    return [Candidate(start + offset % UNSURE, top if offset < UNSURE else None) for offset, top in reported.tolist()]


def local_worker(device: Device, threads: int, fixed_size: int | None = None) -> Worker:
    return GpuWorker(device, fixed_size) if device.is_gpu else CpuWorker(device, threads, fixed_size)
