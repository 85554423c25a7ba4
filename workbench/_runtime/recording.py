"""Whether this thread is recording a graph, and CPU work that takes part in a recording."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench._runtime import memory, order, streams
from workbench._threads import parallel_lock

on_cpu = threading.local()


def is_capturing() -> bool:
    """Whether this thread is inside `launch.capture`."""
    if simulated_recording() is not None:
        return True
    return bool(order.recordings) and streams.cupy().cuda.get_current_stream().ptr in order.recordings


def simulated_recording() -> list[Callable[[], Any]] | None:
    return getattr(on_cpu, "launches", None)


def run_on_host(action: Callable[[], Any]) -> None:
    """Do CPU work now or, during a capture, at each replay."""

    def run() -> None:
        memory.wait_for_host_writes(None)
        with parallel_lock, np.errstate(all="ignore"):
            action()

    if (recording := simulated_recording()) is None:
        run()
    else:
        recording.append(run)
