"""The search's contract, on one device, on several, or on a Dask cluster."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numba

from workbench import _checks, _dask
from workbench._tracebacks import short_traceback
from workbench.device import Device, DeviceLike, resolve
from workbench.mining._cluster import DaskWorker, threads_by_address
from workbench.mining._schedule import Scheduler
from workbench.mining._workers import LARGEST_BATCH, Worker, local_worker
from workbench.mining.job import Job
from workbench.mining.results import SearchResult

if TYPE_CHECKING:
    import pandas as pd
    from distributed import Client

_MAX_THREADS = 1023


class Miner:
    """Searches for winning nonces. Threads may share one miner.

    Args:
        device: A device, or a list of them. With `executor`, the one name that each worker resolves for itself.
        batch_size: The most nonces in a batch. By default it adapts to each device.
        threads: How many threads each "cpu" in the list has. By default they share the cores.
        executor: A Dask `Client`, whose workers then do the searching.

    >>> miner, job = mining.Miner(), mining.Job(bytes(32), difficulty=1000)
    >>> miner.search(job).nonce
    705
    """

    def __init__(
        self,
        device: DeviceLike | Sequence[DeviceLike] = "auto",
        *,
        batch_size: int | None = None,
        threads: int | None = None,
        executor: "Client | None" = None,
    ) -> None:
        if batch_size is not None:
            batch_size = _checks.integer("batch_size", batch_size, 1, LARGEST_BATCH)
        self._batch_size, self._executor, self._remote_device = batch_size, executor, ""
        self._workers: list[Worker] = []
        self.devices: tuple[Device, ...] = ()
        if executor is not None:
            _dask.check_client(executor)
            if not isinstance(device, str) or threads is not None:
                raise ValueError('with executor, each worker uses its own threads, and device is one name like "cuda"')
            self._remote_device = device
            return
        listed = device if isinstance(device, Sequence) and not isinstance(device, str) else [device]
        self.devices = tuple(map(resolve, listed))
        if not self.devices:
            raise ValueError('device must name at least one device, like ["cuda:0", "cpu"], got an empty list')
        threads = _cpu_share(self.devices) if threads is None else _checks.integer("threads", threads, 1, _MAX_THREADS)
        self._workers = [local_worker(each, threads, batch_size) for each in self.devices]

    def __repr__(self) -> str:
        return f"<Miner on {', '.join(map(str, self.devices)) or 'a Dask cluster'}>"

    @short_traceback
    def search(
        self, job: Job, start: int = 0, end: int | None = None, cancel: threading.Event | None = None
    ) -> SearchResult:
        """Find the lowest winner in a range of nonces.

        Args:
            job: What to search for.
            start: The first nonce.
            end: The last nonce, which is included. The default is the hash's last.
            cancel: An event that another thread sets to end the search early.
        """
        start, end = _checked_range(job, start, end)
        if cancel is None:
            cancel = threading.Event()
        elif not callable(getattr(cancel, "is_set", None)):
            raise TypeError(f"cancel must be a threading.Event, got {type(cancel).__name__}")
        if start > end:
            return SearchResult("exhausted", 0)
        if cancel.is_set():
            return SearchResult("cancelled", 0)
        scheduler = Scheduler(self._present_workers(), job._prepared(), start, end, all_winners=False)
        with contextlib.closing(scheduler.winners(cancel.is_set)) as winners:
            for winner in winners:
                return winner
        return SearchResult("exhausted" if start + scheduler.checked > end else "cancelled", scheduler.checked)

    def winners(self, job: Job, start: int = 0, end: int | None = None) -> Iterator[SearchResult]:
        """Every winner from `start` to `end`, in order. The devices work only while the next is being asked for."""
        start, end = _checked_range(job, start, end)
        return Scheduler(self._present_workers(), job._prepared(), start, end, all_winners=True).winners(lambda: False)

    def stats(self) -> "pd.DataFrame":
        """A row for each device, over this miner's life. Nonces evaluated past a winner or a cancel count too.

        `hashes_per_s` is `nonces_evaluated` over `busy_s`, the time with a batch under way. `blocks` and `threads` are
        the launch's shape, and `batch_size` is the present size of a batch.
        """
        import pandas as pd

        return pd.DataFrame([worker.statistics() for worker in self._workers])

    def _present_workers(self) -> list[Worker]:
        """A cluster's workers come and go, so each search asks for them."""
        if self._executor is None:
            return self._workers
        threads, known = threads_by_address(self._executor), {worker.name for worker in self._workers}
        self._workers = self._workers + [
            DaskWorker(self._executor, address, count, self._remote_device, self._batch_size)
            for address, count in threads.items()
            if address not in known
        ]
        return [worker for worker in self._workers if worker.name in threads]


def _cpu_share(devices: Sequence[Device]) -> int:
    gpus = sum(each.is_gpu for each in devices)
    cores = min(resolve("cpu").processors, numba.config.NUMBA_NUM_THREADS)
    # A GPU is worth thousands of cores, so each gets one to itself, for the threads that feed it.
    return max(1, (cores - gpus) // max(1, len(devices) - gpus))


def _checked_range(job: Job, start: int, end: int | None) -> tuple[int, int]:
    if not isinstance(job, Job):
        raise TypeError(f"job must be a mining.Job, got {type(job).__name__}")
    if end is None:
        end = job.last_nonce
    return _checks.integer("start", start, 0, job.last_nonce), _checks.integer("end", end, 0, job.last_nonce)
