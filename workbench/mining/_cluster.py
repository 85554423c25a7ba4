"""A Dask worker as one more device of a miner.

A batch is one task. The client alone decides what is settled, and in order, so a task that Dask runs again after a
worker's death can neither lose a nonce nor repeat a winner.
"""

import functools
import pickle
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any

from workbench import _dask
from workbench.device import Device, DeviceError, resolve
from workbench.mining._algorithm import Algorithm, PreparedJob
from workbench.mining._workers import Candidate, Worker, local_worker

if TYPE_CHECKING:
    from distributed import Client, Future

_POLL_S, _RECHECK_S, _FETCH_S = 0.005, 1.0, 5.0
_JOBS_KEPT = 16


class DaskWorker(Worker):
    smallest = 1024
    batch_s = 0.25  # a task costs milliseconds, and cancelling does not wait for these

    def __init__(self, client: "Client", address: str, threads: int, device: str, fixed_size: int | None) -> None:
        super().__init__(address, "", fixed_size)
        # A second task for each thread waits on the worker, so that the network's delay is hidden.
        self.concurrency = 2 * threads
        self._client, self._device = client, device
        self._sent: weakref.WeakKeyDictionary[PreparedJob, bytes] = weakref.WeakKeyDictionary()

    def compile(self, job: PreparedJob, ended: threading.Event) -> int:
        size, self.model, self.launch_shape = self._run(_compile, job, ended)
        return max(size, self.smallest)

    def scan(self, job: PreparedJob, start: int, count: int, ended: threading.Event) -> list[Candidate] | None:
        return self._run(_scan, job, ended, start, count)

    def _run(self, task: Callable[..., Any], job: PreparedJob, ended: threading.Event, *arguments: int) -> Any:
        if job not in self._sent:
            algorithm = _dask.pickled(job.algorithm, job.algorithm.functions, "the hash")
            self._sent[job] = pickle.dumps((algorithm, job.header, job.target, job.prepared))
        submit = functools.partial(self._client.submit, task, self._sent[job], self._device, *arguments, pure=False)
        future, is_pinned = submit(workers=self.name, allow_other_workers=True), True
        try:
            while True:
                try:
                    return _result(future, ended)
                except (TimeoutError, CancelledError):
                    if future.status == "error":
                        raise
                # Restarting the cluster cancels its tasks. And once a task has been left with no worker at all, Dask
                # holds it for the address that it names, which a restarted worker no longer has.
                if future.cancelled() or (is_pinned and self.name not in self._client.nthreads()):
                    future.release()
                    future, is_pinned = submit(), False
        finally:
            future.release()


def _result(future: "Future", ended: threading.Event) -> Any:
    """Raises TimeoutError after a while. Fetching has its limit too, since a worker can die with a finished result."""
    deadline = time.monotonic() + _RECHECK_S
    while not ended.is_set():
        if future.done():
            return future.result(timeout=_FETCH_S)
        if time.monotonic() > deadline:
            raise TimeoutError
        ended.wait(_POLL_S)
    raise InterruptedError("the search has ended")


def threads_by_address(client: "Client") -> dict[str, int]:
    if not (workers := client.nthreads()):
        raise DeviceError("the Dask cluster has no workers; wait for one with client.wait_for_workers(1)")
    return workers


# What follows runs on the workers.


def _compile(sent: bytes, device: str) -> tuple[int, str, tuple[int, int]]:
    job, worker = _ready(sent, device)
    return worker.sizes[job.algorithm], worker.model, worker.launch_shape


def _scan(sent: bytes, device: str, start: int, count: int) -> list[Candidate] | None:
    job, worker = _ready(sent, device)
    return worker.scan(job, start, count, threading.Event())


@functools.lru_cache(_JOBS_KEPT)
def _ready(sent: bytes, device: str) -> tuple[PreparedJob, Worker]:
    """Any task may be the first here, since it may have come from a worker that died."""
    algorithm, *rest = pickle.loads(sent)
    job, worker = PreparedJob(_unpickled(algorithm), *rest), _worker_on(resolve(device))
    worker.begin(job.algorithm, worker.compile(job, threading.Event()))
    return job, worker


@functools.lru_cache(_JOBS_KEPT)
def _unpickled(algorithm: bytes) -> Algorithm:
    """The next header then finds its hash compiled."""
    return pickle.loads(algorithm)


@functools.cache
def _worker_on(device: Device) -> Worker:
    return local_worker(device, threads=1)
