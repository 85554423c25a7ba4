"""Noticing views that were kept after compute, when the runtime takes their memory back.

Reading one would give another tensor's data, or crash, and NumPy cannot revoke a view. So the run that kept it fails,
and so does every later run of the operator, before it computes, until the view is gone.
"""

import functools
import gc
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator

Borrow = tuple[weakref.ref, str, int | None]  # the array's base, and what to call it: "input", 0

_PAUSE_S = 0.002


class DanglingViews:
    """What one operator has kept, in any node or session."""

    def __init__(self) -> None:
        self.borrows: list[Borrow] = []
        self._lock = threading.Lock()

    def refuse(self, borrows: list[Borrow], when: str) -> None:
        """Add the arrays of a run that has ended, and raise if anybody still holds one, of this run or another."""
        with self._lock:
            self.borrows = held = still_held(self.borrows + borrows)
        if held:
            names = dict.fromkeys(what if index is None else f"{what} {index}" for _, what, index in held)
            raise RuntimeError(
                f"compute kept {' and '.join(names)}, or a view of it, {when}, but the runtime takes that memory back. "
                "Delete what was kept without reading it; the operator does not run until then. "
                "Keep a .copy() instead, or declare the operator with copy=True"
            )


def wait_for_launches() -> None:
    """A kernel that was launched on host arrays is still to copy its results back into them."""
    if (launch := sys.modules.get("workbench.launch")) is not None:
        launch.synchronize()


def still_held(borrows: list[Borrow]) -> list[Borrow]:
    """Those that are really kept, and not merely in a launch, in garbage, or with a thread that is ending."""
    for release in _ways_to_release():
        if not any(base() is not None for base, *_ in borrows):
            return []
        release()
    return [borrow for borrow in borrows if borrow[0]() is not None]


def _ways_to_release() -> Iterator[Callable[[], object]]:
    """The cheapest first: a full collection can take a tenth of a second."""
    yield wait_for_launches
    for generation in (0, 1, 2, 2):
        yield functools.partial(gc.collect, generation)
        yield functools.partial(time.sleep, _PAUSE_S)
