"""One pass over a range: cutting it into batches, handing them to devices, and taking the results in order.

The calling thread makes every decision, and threads of a pool only run batches. So a cancel, Ctrl-C or failure meets
one place that knows how far the unbroken run of checked nonces reaches.
"""

import collections
import contextlib
import functools
import queue
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from workbench.device import DeviceError
from workbench.mining.job import Job
from workbench.mining.scanners import CAPACITY
from workbench.mining.worker import TOP_SHIFT, Worker

_POLL_S = 0.005
_DRAIN_S = 0.06
# A batch that is still out after this many idle polls has hung. Unlike a clock, polls stand still in a suspended job.
PATIENCE_POLLS = 12_000
_MAX_WAITING = 1024  # finished batches kept behind an unfinished one


class SearchError(DeviceError):
    """A device failed. Every nonce before `resume` has been checked, and there were `hash_count` of them."""

    def __init__(self, device: str, cause: str, resume: int, hash_count: int) -> None:
        super().__init__(device, cause, resume, hash_count)
        self.device, self.resume, self.hash_count = device, resume, hash_count

    def __str__(self) -> str:
        return f"{self.device} failed: {self.args[1]}. {_advice(self.resume, self.hash_count)}"


@dataclass
class _Task:
    """A batch, or a device's preparation. Not a Future: Ctrl-C inside `futures.wait` can leave one locked for ever."""

    worker: Worker
    call: Callable[[], Any]
    end: int = -1
    result: Any = None
    error: BaseException | None = None
    is_done: bool = False

    def run(self, finished: queue.SimpleQueue[None]) -> None:
        try:
            self.result = self.call()
        except BaseException as error:
            self.error = error
        self.is_done = True
        finished.put(None)


class Pass:
    """`checked` is the length of the unbroken run of nonces from `start` that are settled."""

    def __init__(self, workers: Sequence[Worker], job: Job, start: int, end: int, *, all_winners: bool) -> None:
        self._workers, self._job, self._start, self._end = workers, job, start, end
        self._next = start
        self._batches: collections.deque[_Task] = collections.deque()
        self._running: list[_Task] = []
        self._finished: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_failing = False
        self.checked = 0
        self._concurrency = sum(worker.scanner.concurrency for worker in workers)
        # Going far past the first winner is waste; for all winners, a batch's must fit into its buffer.
        nonces_a_win = 2**512 // (job.target + 1)
        useful = nonces_a_win * CAPACITY // 4 if all_winners else nonces_a_win * 2 // self._concurrency
        self._longest = min(useful, -((start - end - 1) // self._concurrency))

    def winners(self, is_cancelled: Callable[[], bool]) -> Generator[tuple[int, int], None, None]:
        """Each winner and its hash. Ends with the range, or on a cancel."""
        pool = ThreadPoolExecutor(self._concurrency, "miner")
        try:
            if not self._prepare(pool, is_cancelled):
                return
            idle_polls = 0
            while self._start + self.checked <= self._end and not is_cancelled():
                if self._batches and self._batches[0].is_done:
                    yield from self._settle(self._batches.popleft())
                    idle_polls = 0
                    continue
                self._hand_out(pool)
                idle_polls += not self._poll()
                if idle_polls > PATIENCE_POLLS:
                    raise self._error(self._batches[0].worker, f"no answer in {PATIENCE_POLLS * _POLL_S:.0f} s")
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(_advice(self._start + self.checked, self.checked))
            raise
        finally:
            pool.shutdown(wait=False)
            deadline = time.monotonic() + _DRAIN_S
            while not all(batch.is_done for batch in self._running) and time.monotonic() < deadline:
                self._poll()

    def _poll(self) -> bool:
        """Wait a moment for a task to end."""
        with contextlib.suppress(queue.Empty):
            self._finished.get(timeout=_POLL_S)
            return True
        return False

    def _prepare(self, pool: ThreadPoolExecutor, is_cancelled: Callable[[], bool]) -> bool:
        for worker in self._workers:
            if self._job.variant not in worker.sizes:
                preparing = _Task(worker, functools.partial(worker.prepare, self._job))
                pool.submit(preparing.run, self._finished)
                while not self._poll():
                    if is_cancelled():
                        return False
                self._result(preparing)
        return True

    def _hand_out(self, pool: ThreadPoolExecutor) -> None:
        running = []
        for batch in self._running:
            if not batch.is_done:
                running.append(batch)
            elif batch.error is not None:
                self._is_failing = True
        self._running = running
        for worker in self._workers:
            for _ in range(worker.scanner.concurrency - sum(batch.worker is worker for batch in running)):
                if self._is_failing or self._next > self._end or len(self._batches) >= _MAX_WAITING:
                    return
                size = min(worker.sizes[self._job.variant], max(self._longest, worker.scanner.smallest))
                # The kernels vary only the lowest 32 bits, so a batch ends before they carry.
                end = min(self._next + size - 1, self._next | 0xFFFFFFFF, self._end)
                call = functools.partial(worker.candidates, self._job, self._next, end - self._next + 1)
                batch = _Task(worker, call, end)
                pool.submit(batch.run, self._finished)
                self._batches.append(batch)
                running.append(batch)
                self._next = end + 1

    def _settle(self, batch: _Task) -> Iterator[tuple[int, int]]:
        job = self._job
        for nonce, is_sure in self._result(batch):
            value = job.hash(nonce)
            # A device that invents winners may also miss them.
            if is_sure and value >> TOP_SHIFT > job.target >> TOP_SHIFT:
                raise self._error(batch.worker, f"it gave a wrong hash for nonce {nonce:#x}")
            if value < job.target:
                self.checked = nonce - self._start + 1
                yield nonce, value
        self.checked = batch.end - self._start + 1

    def _result(self, task: _Task) -> Any:
        if task.error is not None:
            raise self._error(task.worker, f"{type(task.error).__name__}: {task.error}") from task.error
        return task.result

    def _error(self, worker: Worker, cause: str) -> SearchError:
        return SearchError(worker.scanner.device.name, cause, self._start + self.checked, self.checked)


def _advice(resume: int, checked: int) -> str:
    return f"{checked:,} nonces were checked; resume the search with start={resume}"
