"""One device of a miner: how large its batches should be, and what it has done."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

from workbench.mining import hashing
from workbench.mining.job import Job
from workbench.mining.scanners import Scanner
from workbench_kernels.mining.search import UNSURE

# Cancelling waits for the batches under way, so each is sized to come back in about this time.
BATCH_S = 0.016
BATCH_BITS = 31  # the top bit of an offset is UNSURE
TOP_SHIFT = 512 - 64


class Worker:
    def __init__(self, scanner: Scanner, fixed_size: int | None) -> None:
        self.scanner = scanner
        self.sizes: dict[str, int] = {}  # for each variant that is ready
        self._fixed_size = fixed_size
        self._latest_variant = ""
        self._lock = threading.Lock()
        self._evaluated = self._batches = self._active = 0
        self._busy_s = self._clock = 0.0

    def prepare(self, job: Job) -> None:
        """Compile whatever a search for this job will call, so that no batch is held up or mistimed by it."""
        job.hash(0)
        hashing.midstate(job.header, 0, job.variant)
        size = self.scanner.prepare(job.variant == "legacy")
        self.sizes.setdefault(job.variant, self._fixed_size or size)

    def candidates(self, job: Job, start: int, count: int) -> list[tuple[int, bool]]:
        """The nonces of a batch that might win, in order, each with whether the device was sure of its top 64 bits."""
        midstate = hashing.midstate(job.header, start, job.variant)
        with self._working(job.variant, count):
            reported = self.scanner.scan(
                midstate, start % 2**32, count, job.target >> TOP_SHIFT, job.variant == "legacy"
            )
        if reported is None:
            half = count // 2
            return self.candidates(job, start, half) + self.candidates(job, start + half, count - half)
        return sorted((start + each % UNSURE, each < UNSURE) for each in reported)

    def statistics(self) -> dict[str, Any]:
        blocks, threads = self.scanner.launch_shape or (0, 0)
        with self._lock:
            return {
                "device": self.scanner.device.name,
                "model": self.scanner.device.model,
                "blocks": blocks,
                "threads": threads,
                "batch_size": self.sizes.get(self._latest_variant, self._fixed_size or 0),
                "batches": self._batches,
                "nonces_evaluated": self._evaluated,
                "busy_s": self._busy_s,
                "hashes_per_s": self._evaluated / self._busy_s if self._busy_s else 0.0,
            }

    @contextlib.contextmanager
    def _working(self, variant: str, count: int) -> Iterator[None]:
        started = self._change_active(+1)
        try:
            yield
        finally:
            ended = self._change_active(-1)
        with self._lock:
            self._evaluated += count
            self._batches += 1
            self._latest_variant = variant
            if self._fixed_size is None:
                self.sizes[variant] = self._adapted(self.sizes[variant], count, max(ended - started, 1e-9))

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
        fitting = int(count * BATCH_S / seconds)
        # A short batch is mostly overhead, so it can show that the size is too small, but not that it is too large.
        lowest = size // 4 if seconds > BATCH_S else size
        return min(max(fitting, lowest, self.scanner.smallest), 2**BATCH_BITS - 1)
