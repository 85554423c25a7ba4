"""Running the search kernels: one batch in, the offsets of its possible winners out. Any thread may call `scan`."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench._runtime import memory, streams
from workbench.device import Device
from workbench.launch import kernel
from workbench_kernels.mining import cpu, search
from workbench_kernels.mining.constants import LANES

CAPACITY = 4096  # possible winners that one batch can report
BLOCK = 128

# The permutation's float64 is deliberate: see `field.add_limb`.
search_kernel = kernel(search.search, max_threads=BLOCK, lints={"double-precision": "allow"})


class Scanner:
    """`concurrency` batches at a time keep the device busy, and one of under `smallest` nonces would be no quicker."""

    concurrency: int
    smallest: int

    def __init__(self, device: Device) -> None:
        self.device = device
        self.launch_shape: tuple[int, int] | None = None  # blocks, and threads in each
        self._spare_buffers: list[Any] = []

    def prepare(self, legacy: bool) -> int:
        """Compile, and give a batch size to begin with."""
        raise NotImplementedError

    def scan(self, midstate: np.ndarray, first: int, count: int, target_top: int, legacy: bool) -> list[int] | None:
        """What the kernel reported, or None if that was more than CAPACITY."""
        raise NotImplementedError

    def _new_buffers(self) -> Any:
        raise NotImplementedError

    @contextlib.contextmanager
    def _buffers(self) -> Iterator[Any]:
        try:
            buffers = self._spare_buffers.pop()
        except IndexError:
            buffers = self._new_buffers()
        yield buffers
        self._spare_buffers.append(buffers)


class CpuScanner(Scanner):
    smallest = 8

    def __init__(self, device: Device, threads: int) -> None:
        super().__init__(device)
        self.concurrency, self.launch_shape = threads, (1, threads)

    def prepare(self, legacy: bool) -> int:
        self.scan(np.zeros(LANES, np.uint64), 0, 0, 0, legacy)
        return 128

    def scan(self, midstate: np.ndarray, first: int, count: int, target_top: int, legacy: bool) -> list[int] | None:
        with self._buffers() as reported:
            passed = cpu.search(midstate, first, count, np.uint64(target_top), legacy, reported)
            return reported[:passed].tolist() if passed <= CAPACITY else None

    def _new_buffers(self) -> np.ndarray:
        return np.empty(CAPACITY, np.uint32)


@dataclass
class _GpuBuffers:
    stream: Any
    finished: Any
    tally: Any
    reported: Any


class GpuScanner(Scanner):
    # On two streams, one batch fills the multiprocessors that the other leaves, and the host's time is hidden.
    concurrency = 2
    smallest = 1024

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._blocks: dict[bool, int] = {}
        with streams.cupy().cuda.Device(device.index) as gpu:
            self.doubles = gpu.attributes.get("SingleToDoublePrecisionPerfRatio", 64) <= 4

    def prepare(self, legacy: bool) -> int:
        with self._buffers() as buffers:
            arguments = (0,) * LANES, 0, 0, 0, buffers.tally, buffers.reported, legacy, self.doubles, False
            self._blocks[legacy] = search_kernel.resident_blocks(*arguments, block=BLOCK)
        self.launch_shape = self._blocks[legacy], BLOCK
        return self._blocks[legacy] * BLOCK

    def scan(self, midstate: np.ndarray, first: int, count: int, target_top: int, legacy: bool) -> list[int] | None:
        with self._buffers() as buffers, streams.using(self.device.index, buffers.stream):
            tally, reported = buffers.tally, buffers.reported
            tally.fill(0)
            arguments = tuple(midstate.tolist()), first, count, target_top, tally, reported, legacy, self.doubles, False
            search_kernel.launch_async(*arguments, grid=self._blocks[legacy], block=BLOCK)
            buffers.finished.record(buffers.stream)
            buffers.finished.synchronize()
            passed = int(tally.get()[0])
            if passed > CAPACITY:
                return None
            return reported[:passed].get().tolist() if passed else []

    def _new_buffers(self) -> _GpuBuffers:
        cuda, index = streams.cupy().cuda, self.device.index
        with cuda.Device(index), cuda.Stream(non_blocking=True) as stream:
            # A blocking event lets the thread sleep; waiting on the stream would spin on a core.
            finished = cuda.Event(block=True, disable_timing=True)
            tally, reported = memory.empty(2, np.uint64, index), memory.empty(CAPACITY, np.uint32, index)
        return _GpuBuffers(stream, finished, tally, reported)
