"""Finding races in the log of a launch whose blocks run one after another.

Two accesses to one element race if they come from different threads, one of them writes, and nothing orders them. A
barrier orders the threads of a block, and a warp function its lanes. A fence in the first thread's block orders what
came before it, for a thread that has since made an atomic operation or has met one that did.

An element remembers only five accesses, and fences and atomics are not matched up. Both can hide a race, but neither
invents one. The clock counts events.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.launch._simulator.state import WARP, Event, words
from workbench_kernels import cpu

ACCESS = np.dtype(
    [("clock", "i8"), ("site", "i8"), ("caller", "i8"), ("block", "u4"), ("thread", "i2"), ("kind", "i2")], align=True
)
_ELEMENT = np.dtype([("address", "i8"), ("next", "i4"), ("value", "u4"), ("is_polled", "?")], align=True)
_THREAD = np.dtype([("acquired", "i8"), ("updated", "i8"), ("has_fenced", "?")], align=True)
_NOW = words(
    "clock block block_clock barrier_clock "
    "used "  # how many of `elements`
    "race_address race_span race_is_update race_lacks_fence"
)
# An element's last store, atomic operation and read. Of the last two kinds, one more is kept, by the farthest thread.
_STORE, _ATOMIC, _OTHER_ATOMIC, _READ, _OTHER_READ, _SLOTS = range(6)
_ORDERED, _OTHER_LANE, _OTHER_WARP, _OTHER_BLOCK = range(4)
_WIDEST_GRAIN = 4
SHARED_SPAN = 0


class History(NamedTuple):
    now: np.ndarray  # _NOW [1]
    spans: np.ndarray  # [spans, 2]: the start and end of shared memory, and then of each array that may be written
    grains: np.ndarray  # [spans]: the bytes of an element, which are those of the narrowest access so far
    buckets: np.ndarray  # a hash table by address: the first of a chain of `elements`, or 0
    elements: np.ndarray  # _ELEMENT
    accesses: np.ndarray  # ACCESS [elements, _SLOTS]
    threads: np.ndarray  # _THREAD: the clocks of the last atomic operation that it knows of, and of its last update
    met: np.ndarray  # [threads, WARP]: the clock up to which each lane's accesses come before this thread's
    fenced: np.ndarray  # [blocks]: the clock of the last fence
    race: np.ndarray  # ACCESS [2]: the two halves of the first race

    @classmethod
    def empty(cls, spans: Sequence[tuple[int, int]], blocks: int, threads: int, max_elements: int) -> "History":
        """Only the pages that are touched cost anything."""
        elements = 1 + min(max_elements, sum(end - start for start, end in spans))
        return cls(
            np.zeros(1, _NOW),
            np.array(spans, np.int64),
            np.full(len(spans), _WIDEST_GRAIN, np.int64),
            np.zeros(elements | 1, np.int32),
            np.zeros(elements, _ELEMENT),
            np.zeros((elements, _SLOTS), ACCESS),
            np.zeros(threads, _THREAD),
            np.zeros((threads, WARP), np.int64),
            np.zeros(blocks, np.int64),
            np.zeros(2, ACCESS),
        )


@cpu.compiled(allocates=False, boundscheck=False)
def search(events: np.ndarray, history: History) -> bool:
    """Go on through these events. True if there is a race, whose cure the events after it help to choose."""
    now, threads = history.now[0], history.threads
    for number in range(len(events)):
        event = events[number]
        now.clock += 1
        if event.kind == Event.BLOCK.value:
            now.block, now.block_clock, now.barrier_clock = event.address, now.clock, now.clock
            for thread in range(len(threads)):
                threads[thread].acquired, threads[thread].has_fenced = 0, False
        elif event.kind == Event.BARRIER.value:
            now.barrier_clock, acquired = now.clock, 0
            for thread in range(len(threads)):
                acquired = max(acquired, threads[thread].acquired)
            for thread in range(len(threads)):
                threads[thread].acquired = acquired
        elif event.kind == Event.WARP_CALL.value:
            _meet(history, event.thread, event.address)
        elif event.kind == Event.FENCE.value:
            history.fenced[now.block], threads[event.thread].has_fenced = now.clock, True
        else:
            _access(history, event)
    return now.race_address != 0


def _meet(history: History, first: int, group: int) -> None:
    """The lanes in the mask `group` learn all that any of them knows."""
    lanes, leader = min(WARP, len(history.threads) - first), -1
    for lane in range(lanes):
        if group >> lane & 1:
            leader = first + lane if leader < 0 else leader
            _learn(history, leader, first + lane)
            history.met[leader, lane] = history.now[0].clock
    for lane in range(lanes):
        if group >> lane & 1:
            _learn(history, first + lane, leader)


def _learn(history: History, thread: int, other: int) -> None:
    history.threads[thread].acquired = max(history.threads[thread].acquired, history.threads[other].acquired)
    for lane in range(WARP):
        history.met[thread, lane] = max(history.met[thread, lane], history.met[other, lane])


def _access(history: History, event: Any) -> None:
    now, thread, span = history.now[0], history.threads[event.thread], 0
    while not history.spans[span, 0] <= event.address < history.spans[span, 1]:
        span += 1
        if span == len(history.spans):
            return
    history.grains[span] = min(history.grains[span], event.size & -event.size)
    for offset in range(0, event.size, history.grains[span]):
        word = event.low if offset < 8 else event.high
        _access_element(history, event, span, event.address + offset, word >> 8 * (offset & 7))
    thread.has_fenced = False
    if _is_atomic(event.kind):
        thread.acquired = now.clock


def _access_element(history: History, event: Any, span: int, address: int, value: int) -> None:
    now, thread, index = history.now[0], history.threads[event.thread], _find(history, address)
    element, store, read = history.elements[index], history.accesses[index, _STORE], history.accesses[index, _READ]
    # An update in between rules out the second half of a swap, which no atomic would cure.
    has_just_read = read.thread == event.thread and read.clock > max(now.block_clock, thread.updated)
    kind, is_repeat = event.kind, False
    if kind == Event.WRITE.value:
        kind = Event.SIGNAL.value if thread.has_fenced else Event.UPDATE.value if has_just_read else kind
        thread.updated = now.clock if has_just_read else thread.updated
        if _is_concurrent(history, store, event, span):
            is_repeat = (element.value ^ value) & ((1 << 8 * history.grains[span]) - 1) == 0
            now.race_is_update |= address == now.race_address and has_just_read and store.kind == kind
        element.value = value
    elif kind == Event.ATOMIC.value and has_just_read and read.clock > now.barrier_clock:
        element.is_polled = True  # looking before a compare-and-swap or a maximum is right, however stale the value

    for slot in range(_READ if kind == Event.READ.value else _SLOTS):
        earlier = history.accesses[index, slot]
        # Whoever read the first of two equal stores would read the same after the second.
        is_harmless = is_repeat and earlier.clock >= store.clock and not _is_atomic(earlier.kind)
        is_harmless |= _may_meet(kind, earlier.kind, element.is_polled) or _may_meet(
            earlier.kind, kind, element.is_polled
        )
        if not is_harmless and not now.race_address and _is_concurrent(history, earlier, event, span):
            now.race_address, now.race_span, now.race_lacks_fence = address, span, earlier.clock < thread.acquired
            history.race[0] = earlier
            _note(history.race[1], now, event, kind)
    _remember(history, index, event, kind, span)


def _remember(history: History, index: int, event: Any, kind: int, span: int) -> None:
    slot = _READ if kind == Event.READ.value else _ATOMIC if _is_atomic(kind) else _STORE
    latest, other = history.accesses[index, slot], history.accesses[index, slot + 1]
    if slot == _STORE:  # what would race with an earlier access races with this one too
        _forget(history, index)
    elif _distance(history, latest, event.thread, span) >= _distance(history, other, event.thread, span):
        history.accesses[index, slot + 1] = latest
    _note(latest, history.now[0], event, kind)


def _forget(history: History, index: int) -> None:
    for slot in range(_SLOTS):
        history.accesses[index, slot].clock = 0


def _find(history: History, address: int) -> int:
    """The element's index. When there is no room for a new one, all the others are forgotten."""
    now, bucket = history.now[0], address // _WIDEST_GRAIN % len(history.buckets)
    index = history.buckets[bucket]
    while index and history.elements[index].address != address:
        index = history.elements[index].next
    if index:
        return index
    if now.used == len(history.elements) - 1:
        now.used = 0
        for each in range(len(history.buckets)):
            history.buckets[each] = 0
    now.used += 1
    element = history.elements[now.used]
    element.address, element.next, element.is_polled = address, history.buckets[bucket], False
    history.buckets[bucket] = now.used
    _forget(history, now.used)
    return now.used


def _note(access: Any, now: Any, event: Any, kind: int) -> None:
    access.clock, access.block, access.caller = now.clock, now.block, event.caller
    access.site, access.thread, access.kind = event.site, event.thread, kind


def _is_atomic(kind: int) -> bool:
    return kind == Event.ATOMIC.value or kind == Event.ATOMIC_SUM.value


def _may_meet(kind: int, other: int, is_polled: bool) -> bool:
    if other == Event.READ.value:
        return is_polled and (_is_atomic(kind) or kind == Event.SIGNAL.value)
    return _is_atomic(other) and (_is_atomic(kind) or kind == Event.SIGNAL.value)


def _distance(history: History, earlier: Any, thread: int, span: int) -> int:
    """What it would take to order an earlier access before this thread's."""
    now = history.now[0]
    if earlier.clock < now.block_clock:
        return _OTHER_BLOCK if earlier.clock and span != SHARED_SPAN else _ORDERED
    if earlier.clock < now.barrier_clock or earlier.thread == thread:
        return _ORDERED
    if earlier.thread // WARP != thread // WARP:
        return _OTHER_WARP
    return _ORDERED if earlier.clock < history.met[thread, earlier.thread % WARP] else _OTHER_LANE


def _is_concurrent(history: History, earlier: Any, event: Any, span: int) -> bool:
    if _distance(history, earlier, event.thread, span) == _ORDERED:
        return False
    fenced = history.fenced[earlier.block]
    if earlier.clock > history.threads[event.thread].acquired:
        return True
    # The last to arrive may reset a counter, or read one that was counted after a fence.
    if _is_atomic(earlier.kind) or earlier.kind == Event.SIGNAL.value:
        return not fenced and event.kind == Event.READ.value
    return earlier.clock > fenced
