"""Keeping BLAS to one thread while any of our threads multiplies, because its sums depend on its number of threads.

threadpoolctl's own `with` block does not suit overlapping callers. Some libraries (MKL, and OpenBLAS built with OpenMP)
have a limit for each thread, which every thread must set. Others have one for the process, which only the last thread
to finish may restore.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

_lock = threading.Lock()
_multiplying: set[int] = set()  # the threads' identifiers
_process_counts: dict[Any, int] = {}  # what to restore, for each library with one limit for the process


@contextlib.contextmanager
def single_threaded() -> Iterator[None]:
    """BLAS runs on this thread alone during the block."""
    counts: dict[Any, int] = {}
    try:
        with _lock:
            _multiplying.add(threading.get_ident())
            for library, is_per_thread in _libraries().items():
                (counts if is_per_thread else _process_counts).setdefault(library, library.num_threads)
                _set_threads(library, 1)
        yield
    finally:
        with _lock:
            _multiplying.discard(threading.get_ident())
            if not _multiplying:
                counts |= _process_counts
                _process_counts.clear()
            for library, count in counts.items():
                _set_threads(library, count)


@functools.cache
def _libraries() -> dict[Any, bool]:
    """Each BLAS library, and whether its limit is for the calling thread alone."""
    from threadpoolctl import ThreadpoolController

    return {
        library: library.info(debugging_info=True)["thread_limit_scope"] == "current_thread"
        for library in ThreadpoolController().select(user_api="blas").lib_controllers
    }


def _set_threads(library: Any, count: int) -> None:
    # From 3.8, threadpoolctl lets the first thread that limits OpenBLAS claim it, and silently ignores the others.
    end_claim = getattr(library, "clear_controlling_thread", lambda force: None)
    end_claim(force=True)
    library.set_num_threads(count)
    end_claim(force=True)


def _forget_other_threads() -> None:
    _multiplying.clear()
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_forget_other_threads)
