"""Noticing arrays that were kept after compute, when the runtime takes their memory back.

Reading one later would give another tensor's data, or crash. NumPy cannot revoke a view, so the run fails to make the
mistake known, and every kept array that can be found is given a copy of its data to stand on.
"""

import gc
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

Loan = tuple[weakref.ref, str, int | None]  # the array's base, and what to call it: "input", 0

_PAUSE_S = 0.002


def refuse_kept(loans: list[Loan], when: str = "after it returned") -> None:
    """Raise if any of the arrays is still held. Only called once a first look has found one alive."""
    if kept := reclaim(loans):
        names = dict.fromkeys(what if index is None else f"{what} {index}" for _, what, index in kept)
        raise RuntimeError(
            f"compute kept {' and '.join(names)}, or a view of it, {when}, but that memory belongs to the runtime. "
            "Keep a .copy() instead, or declare the operator with copy=True"
        )


def reclaim(loans: list[Loan]) -> list[Loan]:
    """The loans that are really kept, and not merely in a launch, in garbage, or with a thread that is ending."""
    for release in _ways_to_release():
        if not (loans := [loan for loan in loans if loan[0]() is not None]):
            return []
        release()
    bases = [loan[0]() for loan in loans]
    _detach([base for base in bases if isinstance(base, memoryview)])
    return [loan for loan, base in zip(loans, bases, strict=True) if base is not None]


def wait_for_launches() -> None:
    """A kernel that was launched on host arrays is still to copy its results back into them."""
    if (launch := sys.modules.get("workbench.launch")) is not None:
        launch.synchronize()


def _ways_to_release() -> Iterator[Callable[[], Any]]:
    """The cheapest first: a full collection can take a tenth of a second."""
    yield wait_for_launches
    for generation in (0, 1, 2, 2):
        yield lambda generation=generation: gc.collect(generation)  # type: ignore[misc]
        yield lambda: time.sleep(_PAUSE_S)


def _detach(bases: list[memoryview]) -> None:
    """Must run while the memory is still there."""
    if not bases:
        return
    wanted = set(map(id, bases))
    for array in [each for each in _reachable_arrays() if id(_root(each)) in wanted]:
        # Restoring an array from its own state is the one way to move its data.
        np.ndarray.__setstate__(array, np.ndarray.__reduce__(array)[2])  # type: ignore[arg-type]


def _reachable_arrays() -> list[np.ndarray]:
    """The collector does not track arrays, nor containers that hold nothing else, so those are found from holders."""
    found: dict[int, np.ndarray] = {}
    holders = gc.get_objects()
    while holders:
        held = gc.get_referents(*holders)
        found.update((id(each), each) for each in held if issubclass(type(each), np.ndarray))
        holders = [each for each in held if type(each) in (dict, tuple) and not gc.is_tracked(each)]
    return list(found.values())


def _root(array: Any) -> Any:
    while isinstance(array, np.ndarray):
        array = array.base
    return array
