"""Our pool of CPU threads.

Waking a thread takes about as long as an operation on half a million floats. So after a job that asks for it, a thread
stays awake for a moment in case more follows, and whoever waits for that job does not sleep at once either.
"""

import functools
import os
import threading
from collections.abc import Callable
from concurrent import futures

import numba
import numpy as np

from workbench_kernels.cpu_atomics import signal_and_wait

# A thread that finds the GIL held falls asleep, so it first leaves its caller about 10 µs to start on its own share.
_HEAD_START_POLLS = 300


class Job(futures.Future[None]):
    def __init__(self, action: Callable[[], object], stays_awake: bool) -> None:
        super().__init__()
        self._actions, self._stays_awake, self.has_ended = [action], stays_awake, _flag()
        self.spins = stays_awake and bool(signal_and_wait.dispatcher.signatures)

    def run(self) -> None:
        if self.set_running_or_notify_cancel():
            try:
                self._actions.pop()()  # a thread that stays awake must not keep the action's arrays alive
                self.set_result(None)
            except BaseException as error:
                self.set_exception(error)

    def finish(self) -> None:
        """Cancel it, or wait for it if it has begun."""
        if self.cancel():
            self._actions.clear()
        else:
            if self.spins:
                signal_and_wait(_flag(), self.has_ended, 0)
            self.exception()
        if self._stays_awake and not self.spins:
            # This compiles it for later jobs, in the caller's thread and after the loops that the caller needed.
            signal_and_wait(self.has_ended, self.has_ended, 0)


_lock = threading.Lock()
# For each thread that is awake and idle: the flag that it watches, and the place for its next job.
_idle: dict[int, tuple[np.ndarray, list[Job]]] = {}


def start(action: Callable[[], object], *, stays_awake: bool = False) -> Job:
    job = Job(action, stays_awake)
    with _lock:
        if _idle:
            _, (flag, mailbox) = _idle.popitem()
            mailbox.append(job)
            flag[0] = 1
            return job
    _pool().submit(_serve, job)
    return job


def _serve(job: Job) -> None:
    flag, mailbox = _flag(), [job]
    while mailbox:
        job = mailbox.pop()
        job.run()
        if job.spins:
            flag[0] = 0
            with _lock:
                _idle[id(flag)] = flag, mailbox
            signal_and_wait(job.has_ended, flag, _HEAD_START_POLLS)
            with _lock:
                _idle.pop(id(flag), None)


def _flag() -> np.ndarray:
    return np.zeros(1, np.int64)


@functools.cache
def _pool() -> futures.ThreadPoolExecutor:
    return futures.ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS, "workbench-cpu")


def _forget_threads() -> None:
    global _lock
    _lock = threading.Lock()
    _idle.clear()
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
