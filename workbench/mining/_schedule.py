"""One pass over a range: cutting it into batches, handing them to devices, and taking the results in order.

The calling thread makes every decision, and threads of a pool only run batches. So a cancel, Ctrl-C or failure meets
one place that knows how far the unbroken run of checked nonces reaches.
"""

import collections
import contextlib
import dataclasses
import functools
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from workbench.launch import CompileError
from workbench.mining._algorithm import PreparedJob
from workbench.mining._workers import CAPACITY, Candidate, Worker
from workbench.mining.results import SearchError, SearchResult, how_to_resume
from workbench_kernels import interrupts
from workbench_kernels.arithmetic import ceil_div

_POLL_S = 0.005
_DRAIN_S = 0.06
# A batch that is still out after this many idle polls has hung. Unlike a clock, polls stand still in a suspended job.
PATIENCE_POLLS = 12_000
_PROBES = 8
_MAX_WAITING = 1024  # finished batches kept behind an unfinished one


@dataclasses.dataclass
class _Task:
    """A batch, or a device's preparation. Not a Future: Ctrl-C inside `futures.wait` can leave one locked for ever."""

    worker: Worker
    call: Callable[[], Any]
    end: int = -1
    result: Any = None
    error: BaseException | None = None
    is_done: bool = False

    def run(self, finished: queue.SimpleQueue[None], ended: threading.Event) -> None:
        try:
            with interrupts.stopping(ended.is_set):  # a user's hash may have no end
                self.result = self.call()
        except BaseException as error:
            self.error = error
        self.is_done = True
        finished.put(None)


class Scheduler:
    """`checked` is the length of the unbroken run of nonces from `start` that are settled."""

    def __init__(self, workers: Sequence[Worker], job: PreparedJob, start: int, end: int, *, all_winners: bool) -> None:
        self._workers, self._job, self._start, self._end = workers, job, start, end
        self._next = start
        self._batches: collections.deque[_Task] = collections.deque()
        self._running: list[_Task] = []
        self._finished: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_failing = False
        self._ended = threading.Event()
        self.checked = 0
        self._concurrency = sum(worker.concurrency for worker in workers)
        # Going far past the first winner is waste; for all winners, a batch's must fit into its buffer.
        nonces_per_win = 2**job.algorithm.bits // (job.target + 1)
        useful = nonces_per_win * CAPACITY // 4 if all_winners else nonces_per_win * 2 // self._concurrency
        self._longest = min(useful, ceil_div(max(end - start + 1, 0), self._concurrency))

    def winners(self, is_cancelled: Callable[[], bool]) -> Generator[SearchResult, None, None]:
        """Each winner, in order. Ends with the range, or on a cancel."""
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
            interrupt.add_note(how_to_resume(self._start + self.checked, self.checked))
            raise
        finally:
            self._ended.set()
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
        """Workers that are new to the hash compile side by side. Returns False on a cancel."""
        unready = [worker for worker in self._workers if self._job.algorithm not in worker.sizes]
        tasks = [_Task(worker, functools.partial(self._get_ready, worker)) for worker in unready]
        for task in tasks:
            pool.submit(task.run, self._finished, self._ended)
        for task in tasks:
            while not task.is_done:
                if not self._poll() and is_cancelled():
                    return False
            self._result(task)
        return True

    def _get_ready(self, worker: Worker) -> None:
        """A wrong hash function might never give a candidate, so a few nonces are checked whatever their hashes."""
        self._job.hash(0)
        size = worker.compile(self._job, self._ended)
        everything = dataclasses.replace(self._job, target=2**self._job.algorithm.bits - 1)
        count = min(_PROBES, self._job.algorithm.nonce_format.last + 1)
        for candidate in worker.scan(everything, 0, count, self._ended) or ():
            self._confirmed(worker, candidate)
        worker.begin(self._job.algorithm, size)

    def _hand_out(self, pool: ThreadPoolExecutor) -> None:
        running = []
        for batch in self._running:
            if not batch.is_done:
                running.append(batch)
            elif batch.error is not None:
                self._is_failing = True
        self._running = running
        for worker in self._workers:
            for _ in range(worker.concurrency - sum(batch.worker is worker for batch in running)):
                if self._is_failing or self._next > self._end or len(self._batches) >= _MAX_WAITING:
                    return
                size = min(worker.sizes[self._job.algorithm], max(self._longest, worker.smallest))
                # The kernels vary only the lowest 32 bits, so a batch ends before they carry.
                end = min(self._next + size - 1, self._next | 0xFFFFFFFF, self._end)
                call = functools.partial(worker.candidates, self._job, self._next, end - self._next + 1, self._ended)
                batch = _Task(worker, call, end)
                pool.submit(batch.run, self._finished, self._ended)
                self._batches.append(batch)
                running.append(batch)
                self._next = end + 1

    def _settle(self, batch: _Task) -> Iterator[SearchResult]:
        for candidate in self._result(batch):
            if (value := self._confirmed(batch.worker, candidate)) < self._job.target:
                self.checked = candidate.nonce - self._start + 1
                work = self._job.algorithm.nonce_format.to_bytes(candidate.nonce)
                yield SearchResult("found", self.checked, candidate.nonce, value, work)
        self.checked = batch.end - self._start + 1

    def _confirmed(self, worker: Worker, candidate: Candidate) -> int:
        """The host's own hash. A device that disagrees with it may also miss winners."""
        value = self._job.hash(candidate.nonce)
        if candidate.top not in (None, top := self._job.top_of(value)):
            cause = (
                f"it gave a wrong hash for nonce {candidate.nonce:#x}, which begins {top:#x}, not {candidate.top:#x}"
            )
            raise self._error(worker, ". ".join(filter(None, [cause, self._job.algorithm.mismatch_advice])))
        return value

    def _result(self, task: _Task) -> Any:
        if isinstance(task.error, CompileError | SearchError | IndexError | RecursionError):
            raise task.error
        if task.error is not None:
            raise self._error(task.worker, f"{type(task.error).__name__}: {task.error}") from task.error
        return task.result

    def _error(self, worker: Worker, cause: str) -> SearchError:
        return SearchError(worker.name, cause, self._start + self.checked, self.checked)
