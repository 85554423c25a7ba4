"""Keeping other threads, and Ctrl-C, out of work that must not be entered twice or left half done."""

import threading

from workbench_kernels.interrupts import uninterrupted

__all__ = ["parallel_lock", "uninterrupted"]

# Every call into a `parallel=True` CPU kernel holds this. Where neither OpenMP nor TBB loads, Numba falls back to a
# thread pool that aborts the process when two threads enter it.
parallel_lock = threading.RLock()
