"""The lock that every call into a `parallel=True` CPU kernel holds.

Where neither OpenMP nor TBB loads, Numba falls back to a thread pool that aborts the process when two threads enter it.
"""

import threading

parallel_lock = threading.RLock()
