"""Finding races in shared memory, for `debug=True`.

Two accesses to one byte race if they come from different threads, one of them writes, and neither a barrier nor a warp
function that both threads took part in lies between them. Two atomic operations do not race, and nor do two stores
of the same value.
"""

from typing import Any, NamedTuple

import numpy as np

from workbench.launch._compile.failures import Access
from workbench.launch._simulator.state import WARP

ACCESS = np.dtype([(name, np.int64) for name in ("clock", "thread", "site", "how", "byte")], align=True)
_WRITE, _READ, _OTHER_READ = range(3)


class History(NamedTuple):
    accesses: np.ndarray  # ACCESS [shared bytes, 3]: the last write, the last read, and one by another thread
    synchronised: np.ndarray  # [threads, WARP]: the clock when a thread last met each lane of its warp
    earlier: np.ndarray  # [2]: where in `accesses` the first half of a race is

    @classmethod
    def empty(cls, shared_bytes: int, threads: int) -> "History":
        return cls(np.zeros((shared_bytes, 3), ACCESS), np.zeros((threads, WARP), np.int64), np.zeros(2, np.int64))


def synchronise(history: History, first: int, group: int, clock: int) -> None:
    for lane in range(WARP):
        for other in range(WARP):
            if group >> lane & group >> other & 1:
                history.synchronised[first + lane, other] = clock


def record(history: History, worker: Any, thread: Any, shared: np.ndarray) -> bool:
    """Note the access that the thread `worker.culprit` has just made. True if it races with an earlier one."""
    number, how = worker.culprit, thread.operation
    for byte in range(thread.value, min(thread.value + thread.argument, len(shared))):
        for slot in range(1 if how == Access.READ.value else 3):
            earlier = history.accesses[byte, slot]
            is_alike = how == earlier.how and (how == Access.ATOMIC.value or earlier.byte == shared[byte])
            if not is_alike and _is_concurrent(history, worker, earlier):
                history.earlier[0], history.earlier[1] = byte, slot
                return True
        slot = _READ if how == Access.READ.value else _WRITE
        latest, other = history.accesses[byte, slot], history.accesses[byte, _OTHER_READ]
        # A reader in another warp is the one to keep, since only a barrier orders it.
        is_kept = other.clock >= worker.barrier_clock and other.thread // WARP != number // WARP
        if slot == _READ and latest.thread != number and not is_kept:
            other.clock, other.thread, other.site, other.how = latest.clock, latest.thread, latest.site, latest.how
        latest.clock, latest.thread, latest.site, latest.how = worker.clock, number, thread.mask, how
        latest.byte = shared[byte]
    return False


def _is_concurrent(history: History, worker: Any, earlier: Any) -> bool:
    if earlier.clock < worker.barrier_clock or earlier.thread == worker.culprit:
        return False
    if earlier.thread // WARP != worker.culprit // WARP:
        return True
    return earlier.clock >= history.synchronised[worker.culprit, earlier.thread % WARP]
