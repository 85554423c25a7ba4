"""The search engine's contract, on one device or several."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numba

from workbench.device import Device, DeviceLike, resolve
from workbench.mining.hashing import NONCE_BYTES
from workbench.mining.job import LARGEST, Job, checked_integer
from workbench.mining.scanners import CpuScanner, GpuScanner
from workbench.mining.schedule import Pass
from workbench.mining.worker import BATCH_BITS, Worker

if TYPE_CHECKING:
    import pandas as pd

_THREAD_BITS = 10


@dataclass(frozen=True)
class SearchResult:
    """`hash_count` nonces from the start were checked without a gap, so a search goes on at `start + hash_count`."""

    status: Literal["found", "exhausted", "cancelled"]
    hash_count: int
    nonce: int | None = None
    hash: int | None = None

    @property
    def work(self) -> bytes | None:
        """The winner as the 64 big-endian bytes that a node expects."""
        return None if self.nonce is None else self.nonce.to_bytes(NONCE_BYTES, "big")


class Miner:
    """Searches on a device or a list of them. Threads may share one miner.

    `batch_size` fixes the most nonces in a batch, which otherwise adapts to each device. `threads` is the number for
    each "cpu" in the list; by default they share the cores.
    """

    def __init__(
        self,
        device: DeviceLike | Sequence[DeviceLike] = "auto",
        *,
        batch_size: int | None = None,
        threads: int | None = None,
    ) -> None:
        listed = device if isinstance(device, Sequence) and not isinstance(device, str) else [device]
        self.devices = tuple(map(resolve, listed))
        if not self.devices:
            raise ValueError('device must name at least one device, like ["cuda:0", "cpu"], got an empty list')
        if batch_size is not None:
            batch_size = checked_integer("batch_size", batch_size, least=1, bits=BATCH_BITS)
        threads = _cpu_share(self.devices) if threads is None else checked_integer("threads", threads, 1, _THREAD_BITS)
        self._workers = [
            Worker(GpuScanner(each) if each.is_gpu else CpuScanner(each, threads), batch_size) for each in self.devices
        ]

    def __repr__(self) -> str:
        return f"<Miner on {', '.join(map(str, self.devices))}>"

    def search(
        self, job: Job, start: int = 0, end: int = LARGEST, cancel: threading.Event | None = None
    ) -> SearchResult:
        """The lowest winner from `start` to `end`, both included."""
        start, end = _checked_range(job, start, end)
        if cancel is None:
            cancel = threading.Event()
        elif not callable(getattr(cancel, "is_set", None)):
            raise TypeError(f"cancel must be a threading.Event, got {type(cancel).__name__}")
        if start > end:
            return SearchResult("exhausted", 0)
        if cancel.is_set():
            return SearchResult("cancelled", 0)
        progress = Pass(self._workers, job, start, end, all_winners=False)
        with contextlib.closing(progress.winners(cancel.is_set)) as winners:
            for nonce, value in winners:
                return SearchResult("found", progress.checked, nonce, value)
        return SearchResult("exhausted" if start + progress.checked > end else "cancelled", progress.checked)

    def winners(self, job: Job, start: int = 0, end: int = LARGEST) -> Iterator[SearchResult]:
        """Every winner from `start` to `end`, in order. The devices work only while the next is being asked for."""
        progress = Pass(self._workers, job, *_checked_range(job, start, end), all_winners=True)
        return (SearchResult("found", progress.checked, *winner) for winner in progress.winners(lambda: False))

    def stats(self) -> "pd.DataFrame":
        """A row for each device, over this miner's life. Nonces evaluated past a winner or a cancel count too."""
        import pandas as pd

        return pd.DataFrame([worker.statistics() for worker in self._workers])


def _cpu_share(devices: Sequence[Device]) -> int:
    gpus = sum(each.is_gpu for each in devices)
    cores = min(resolve("cpu").processors, numba.config.NUMBA_NUM_THREADS)
    # A GPU is worth thousands of cores, so each gets one to itself, for the threads that feed it.
    return max(1, (cores - gpus) // max(1, len(devices) - gpus))


def _checked_range(job: Job, start: int, end: int) -> tuple[int, int]:
    if not isinstance(job, Job):
        raise TypeError(f"job must be a mining.Job, got {type(job).__name__}")
    return checked_integer("start", start), checked_integer("end", end)
