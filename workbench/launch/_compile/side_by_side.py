"""Compiling on several cores. Numba compiles one function at a time in a process, so the work goes to forked copies.

A copy has every function that this process has, those of a notebook too, and never touches a GPU. All that it gives
back is entries in the disk cache. So if one fails, this process compiles, or raises, as it would have anyway.
"""

import contextlib
import faulthandler
import gc
import os
import signal
import sys
import tempfile
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from numba.core import event
from numba.core.compiler_lock import global_compiler_lock

from workbench._compile_notice import compiling
from workbench.device import resolve
from workbench_kernels.compiling import compat, disk_cache

Job = Callable[[], Any]

_MOST_PROCESSES = 8  # each takes some hundreds of megabytes
_MOST_COPIED_BYTES = 4 << 30
_PATIENCE_S = 120  # a fork can inherit a lock that another thread held, and wait for it for ever
_POLL_S = 0.01


def processes() -> int:
    """How many copies can usefully compile at once."""
    try:
        disk_cache.folder().mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return 1
    is_possible = sys.platform == "linux" and os.access(disk_cache.folder(), os.W_OK)
    return min(resolve("cpu").processors, _MOST_PROCESSES) if is_possible else 1


def compile_all(sized_jobs: Iterable[tuple[int, Job]]) -> None:
    """For jobs that only compile, each with a measure of its work. The largest start first; size 0 is left out.

    This process takes the smallest. That loads the compiler, which later copies then inherit.
    """
    jobs = _largest_first(sized_jobs)
    if len(jobs) > 1 and processes() > 1:
        _share_out(jobs[:-1]).wait(meanwhile=jobs[-1])


def start_all(sized_jobs: Iterable[tuple[int, Job]]) -> "Copies":
    """Like `compile_all`, but copies take every job, and this process goes on."""
    return _share_out(_largest_first(sized_jobs))


def _largest_first(sized_jobs: Iterable[tuple[int, Job]]) -> list[Job]:
    return [job for size, job in sorted(sized_jobs, key=lambda each: -each[0]) if size]


def _share_out(jobs: Sequence[Job]) -> "Copies":
    def work(claims: Path) -> None:
        for number, job in enumerate(jobs):
            if _claim(claims / str(number)):
                _attempt(job)

    return Copies(work, min(len(jobs), processes()))


def _attempt(job: Job) -> None:
    with contextlib.suppress(Exception):
        job()


def run_steps(steps: Sequence[Job], written_bytes: int) -> None:
    """Run the steps of a recording on the CPU. Once one has had to compile, copies compile for all that follow.

    What a step compiles shows only when it runs, so every copy runs them all, on its own copy of the arrays. It leaves
    out a step as soon as that needs a function which another copy has begun on.
    """
    remaining, counter = iter(steps), _Compilations()
    with event.install_listener("numba:compile", counter):
        for step in remaining:
            step()
            if counter.count:
                break
    later = list(remaining)

    def work(claims: Path) -> None:
        # One copy starts from the end, so that a long compilation near there is not the last to be begun.
        ordered = later[::-1] if _claim(claims / "from the end") else later
        with event.install_listener("numba:compile", _Compilations(claims)):
            for step in ordered:
                with contextlib.suppress(Exception, _Claimed):
                    step()

    if later and (count := min(len(later), processes(), _MOST_COPIED_BYTES // max(1, written_bytes))) > 1:
        Copies(work, count).wait()
    for step in later:
        step()


class _Claimed(BaseException):
    """Another process is compiling this function."""


class _Compilations(event.Listener):
    def __init__(self, claims: Path | None = None) -> None:
        self.count, self._depth, self._claims = 0, 0, claims

    def on_start(self, started: Any) -> None:
        self.count += 1
        self._depth += 1
        if self._claims is not None and self._depth == 1:  # and so not a helper
            name = disk_cache.name_for((started.data["dispatcher"].py_func.__qualname__, started.data["args"]))
            if not _claim(self._claims / name):
                raise _Claimed

    def on_end(self, ended: Any) -> None:
        self._depth -= 1


def _claim(path: Path) -> bool:
    try:
        path.mkdir()
    except FileExistsError:
        return False
    return True


class Copies:
    """Processes that each run `work(folder)`, in a folder that they share. None outlives this object."""

    def __init__(self, work: Callable[[Path], None], count: int) -> None:
        self._running: set[int] = set()
        ending = contextlib.ExitStack()
        self._stop = weakref.finalize(self, ending.close)
        with contextlib.suppress(OSError):
            claims = Path(ending.enter_context(tempfile.TemporaryDirectory()))
            ending.callback(_kill, self._running)
            for _ in range(count):
                self._running.add(_fork(lambda: work(claims)))

    def wait(self, meanwhile: Job = lambda: None) -> None:
        if not self._stop.alive:
            return
        try:
            with compiling():
                _attempt(meanwhile)
                deadline = time.monotonic() + _PATIENCE_S
                while self._are_running() and time.monotonic() < deadline:
                    time.sleep(_POLL_S)
        finally:
            self._stop()

    def _are_running(self) -> bool:
        self._running -= {child for child in [*self._running] if _has_ended(child, os.WNOHANG)}
        return bool(self._running)


def _kill(children: set[int]) -> None:
    while children:
        with contextlib.suppress(ProcessLookupError):
            os.kill(child := children.pop(), signal.SIGKILL)
        _has_ended(child, 0)


def _fork(work: Job) -> int:
    with compat.compiler_lock(), global_compiler_lock, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python and some libraries warn of any fork beside threads
        if child := os.fork():
            return child
    try:
        gc.disable()  # a collection could free the GPU's memory, which belongs to the parent
        faulthandler.disable()
        warnings.simplefilter("ignore")
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        work()
    finally:
        os._exit(0)


def _has_ended(child: int, options: int) -> bool:
    try:
        return os.waitpid(child, options)[0] == child
    except ChildProcessError:
        return True
