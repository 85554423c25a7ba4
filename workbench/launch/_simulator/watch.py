"""Watching one launch for races: how much of it is watched, and what is said of a race."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.launch._call.geometry import Geometry
from workbench.launch._compile.failures import position
from workbench.launch._simulator import messages, races
from workbench.launch._simulator.state import EVENT, LOG_BUDGET, WARP, Event

# Without debug=True, these keep the watch to about a second and about 200 MB.
MAX_THREADS, MAX_EVENTS, MAX_ELEMENTS = 1 << 18, 1 << 22, 1 << 20
MAX_DEBUG_ELEMENTS = 1 << 23
_EVENTS_PER_SEARCH = 1 << 14
_EVENTS_PER_WARP_TURN = WARP * (LOG_BUDGET + 2)  # the scheduler adds a few of its own
_VERBS = {Event.READ: "reads", Event.ATOMIC: "atomically changes", Event.ATOMIC_SUM: "atomically changes"}


class Span(NamedTuple):
    """The memory of an array that the kernel may write."""

    name: str
    start: int
    end: int


class Watch:
    """It covers the first `blocks` blocks, which one worker must run in order."""

    def __init__(self, kernel: str, shape: Geometry, spans: Sequence[Span], *, debug: bool) -> None:
        self._kernel, self._shape, self._spans, self._debug = kernel, shape, spans, debug
        self.blocks = math.prod(shape.grid)
        if not debug:
            self.blocks = min(self.blocks, MAX_THREADS // math.prod(shape.block))
        self._log = np.empty(_EVENTS_PER_SEARCH + _EVENTS_PER_WARP_TURN, EVENT)

    def start(self, shared: np.ndarray) -> tuple[int, int]:
        """Gives the worker its `log` and `log_full`."""
        spans = [(shared.ctypes.data, shared.ctypes.data + shared.nbytes), *(span[1:] for span in self._spans)]
        elements = MAX_DEBUG_ELEMENTS if self._debug else MAX_ELEMENTS
        self._history = races.History.empty(spans, self.blocks, math.prod(self._shape.block), elements)
        return self._log.ctypes.data, self._log[_EVENTS_PER_SEARCH:].ctypes.data

    def search(self, worker: Any) -> None:
        """Empty the worker's log, and raise if it shows a race. Once enough is seen, its block is the last."""
        if not worker["log"]:
            return
        events = self._log[: (worker["log"] - self._log.ctypes.data) // EVENT.itemsize]
        if races.search(events, self._history):
            raise RuntimeError(self._message())
        worker["log"] = self._log.ctypes.data
        if not self._debug and self._history.now[0]["clock"] > MAX_EVENTS:
            worker["log"], worker["stop_block"] = 0, min(worker["stop_block"], worker["block"] + 1)

    def _message(self) -> str:
        span, accesses = int(self._history.now[0]["race_span"]), self._history.race
        sites = [messages.sites_of(each) for each in accesses]
        threads = [f"thread {_position(each['thread'], self._shape.block)}" for each in accesses]
        blocks = [f"block {_position(each['block'], self._shape.grid)}" for each in accesses]
        verbs = [_VERBS.get(Event(each["kind"]), "writes") for each in accesses]
        if blocks[0] == blocks[1]:
            where = f"in {blocks[0]}"
        else:
            where, threads = "between blocks", [" of ".join(each) for each in zip(threads, blocks, strict=True)]
        memory = "shared" if span == races.SHARED_SPAN else "device"
        array = sites[0][0].detail if span == races.SHARED_SPAN else self._spans[span - 1].name
        lines = [
            f"{self._kernel}: a race in {memory} memory, {where}: {threads[0]} {verbs[0]} an element of {array} that "
            f"{threads[1]} {verbs[1]}.",
            *(f"{site}   ({thread})" for own, thread in zip(sites, threads, strict=True) for site in own),
            f"{self._cure(sites[0][-1][:2] == sites[1][-1][:2])} For a race that is meant, use @kernel(racecheck=False)"
            f"{', and launch without debug=True' if self._debug else ''}.",
        ]
        return "\n".join(lines)

    def _cure(self, is_one_line: bool) -> str:
        now = self._history.now[0]
        kinds = {Event(each["kind"]) for each in self._history.race}
        has_atomic = not kinds.isdisjoint({Event.ATOMIC, Event.ATOMIC_SUM})
        hint = ""
        if now["race_lacks_fence"]:
            hint = " If an atomic hands the data over, call cuda.threadfence() before it."
        if now["race_is_update"]:
            return f"Both update it, so one update can be lost: use an atomic, such as cuda.atomic.add.{hint}"
        if is_one_line and Event.READ not in kinds and not has_atomic:
            return "Either value may be left: give each thread an element of its own, or use an atomic."
        if Event.ATOMIC_SUM in kinds and Event.READ in kinds:
            hint += " To take a place in a list, use the value that the atomic returns."
        barrier = "Put a barrier, cuda.syncthreads(), between them."
        if is_one_line:
            barrier += " Where one line reads and writes, read into a variable first."
        if now["race_span"] == races.SHARED_SPAN:
            return barrier
        # In a larger grid, what two threads of one block do to device memory, two blocks probably do too.
        if math.prod(self._shape.grid) == 1:
            return barrier if has_atomic else f"{barrier} Or write to a second array."
        cure = "do the two steps in separate launches" if has_atomic else "write to a second array, or split the launch"
        return f"Blocks run in any order, and a barrier holds only within one: {cure}.{hint}"


def _position(number: int, lengths: tuple[int, ...]) -> str:
    return position([int(axis) for axis in np.unravel_index(number, lengths[::-1])][::-1])
