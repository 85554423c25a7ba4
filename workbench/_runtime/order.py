"""Ordering work across streams by the memory that it touches, and keeping its buffers alive until it ends.

Each stream with unfinished work has a timeline of batches. A batch stays open, with no event, until something needs
one: work on a second stream, a handle that is still held, or enough accumulated work to be worth pruning. Sealing it
records one event, which stands for everything in it.
"""

import asyncio
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Hashable, Sequence
from ctypes import c_void_p
from typing import Any

from workbench import _driver
from workbench._driver import DeviceFault
from workbench._runtime import streams
from workbench._runtime.executors import EAGER, current
from workbench._runtime.work import LEAST_WEIGHT, Check, Span, Submission, Work, conflict
from workbench._tracebacks import drop_our_frames

_BATCH_BYTES = 64 << 20
_PRUNE_BATCHES = 8
# A wait spins this long, because a sleep overshoots by more than most kernels take. Then it lets other threads run.
_SPIN_S, _NAP_S = 2e-3, 1e-4

lock = threading.RLock()
_timelines: dict[Hashable, "Timeline"] = {}
# Checked kernels that are not yet known to have been right: the work, which keeps the kernel loaded, its batch, and the
# thread that launched it.
_unverified: dict[Check, tuple[Work, "Batch | None", int]] = {}
_in_foreign_graphs: dict[Check, tuple[Work, "Batch | None", int]] = {}  # likewise, with no batch
_captured_elsewhere: set[Work] = set()  # another library's graph may use these variants at any time


class Batch:
    __slots__ = ("_spans", "event", "submissions", "timeline", "weight")

    def __init__(self, timeline: "Timeline") -> None:
        self.timeline: Timeline | None = timeline  # None once it is known to have finished
        self.event: Any = None
        self.submissions: list[Submission] = []
        self.weight = 0
        self._spans: set[Span] | None = None

    @property
    def spans(self) -> set[Span]:
        """Of a sealed batch. Work on a single stream never needs them, so they are worked out late."""
        if self._spans is None:
            self._spans = {span for work, values, _ in self.submissions for span in work.spans_at(values)}
        return self._spans

    def finished(self) -> bool:
        with lock:
            if (timeline := self.timeline) is None:
                return True
            if self.event is None:
                timeline.seal()
            if self.event is None or not _has_passed(self.event):
                return False
            while self.timeline is not None:
                timeline.release_oldest()
            return True

    def wait(self) -> None:
        """Polls, so that Ctrl-C gets through."""
        started = time.perf_counter()
        while not self.finished():
            if time.perf_counter() - started > _SPIN_S:
                time.sleep(_NAP_S)


class Timeline:
    __slots__ = ("device", "key", "last_handle", "open", "sealed", "stream")

    def __init__(self, key: Hashable, stream: Any, device: int) -> None:
        self.key, self.stream, self.device = key, stream, device
        self.open = Batch(self)
        self.sealed: deque[Batch] = deque()
        self.last_handle: Callable[[], Handle | None] = lambda: None  # a weak reference

    def seal(self) -> None:
        if self.open.submissions and not streams.is_capturing(self.stream):
            try:
                self.open.event = streams.record_event(self.stream, self.device)
            except RuntimeError as error:
                raise _with_context(error) from None
            self.sealed.append(self.open)
            self.open = Batch(self)

    def prune(self) -> None:
        while self.sealed and _has_passed(self.sealed[0].event):
            self.release_oldest()

    def release_oldest(self) -> None:
        batch = self.sealed.popleft()
        batch.timeline = batch.event = None
        batch.submissions.clear()
        if not self.sealed and not self.open.submissions:
            del _timelines[self.key]


class Handle:
    """The completion of an asynchronous launch: poll it, wait for it or await it."""

    __slots__ = ("__weakref__", "batch", "checks")

    def __init__(self, batch: Any = None, checks: Sequence[Check] = ()) -> None:
        self.batch, self.checks = batch, checks

    def ready(self) -> bool:
        """Whether the work has ended. It raises if the GPU has faulted."""
        return self.batch is None or self.batch.finished()

    def wait(self) -> None:
        """Return once the work has ended, or raise a kernel's IndexError. After Ctrl-C it can be called again."""
        try:
            if self.batch is not None:
                self.batch.wait()
                raise_failures(self.checks)
        except Exception as error:
            drop_our_frames(error)
            raise

    def __await__(self) -> Generator[Any, None, None]:
        while not self.ready():
            yield from asyncio.sleep(_NAP_S).__await__()
        self.wait()


def submit(work: Work, stream: Any, keep: Any, values: Sequence[Any] = ()) -> Handle:
    """Queue work after whatever it conflicts with, and hold `keep` until it ends.

    Its device must be current. The values are kept too, so they must not be changed afterwards.
    """
    submission = work, values, keep
    if current.executor is not EAGER:
        current.executor.before_submit(submission, stream)
    key: Hashable = work.device
    with lock:
        borrowed = False
        if stream.ptr:
            if stream.is_capturing():
                work.queue(stream, values)
                if not current.executor.is_capturing:
                    _captured_elsewhere.add(work)
                    _in_foreign_graphs.update(dict.fromkeys(work.checks, (work, None, threading.get_ident())))
                return Handle()
            key, borrowed = streams.identity(stream, work.device)
        timeline = _timelines.get(key)
        if timeline is not None and timeline.last_handle() is not None:  # a held handle must cover no later work
            timeline.seal()
        contended = len(_timelines) > (timeline is not None) and _wait_for_other_timelines(
            timeline, work.spans_at(values), stream
        )
        try:
            work.queue(stream, values)
        except RuntimeError as error:
            raise _with_context(error) from None
        if timeline is None or key not in _timelines:
            timeline = _timelines[key] = Timeline(key, stream, work.device)
        batch = timeline.open
        batch.submissions.append(submission)
        batch.weight += LEAST_WEIGHT if current.borrows_memory else work.weight
        for check in work.checks:
            _unverified[check] = work, batch, threading.get_ident()
        handle = Handle(batch, work.checks)
        timeline.last_handle = weakref.ref(handle)
        if contended or borrowed or batch.weight >= _BATCH_BYTES:
            timeline.seal()
            timeline.prune()
        elif len(timeline.sealed) >= _PRUNE_BATCHES:
            timeline.prune()
        return handle


def _wait_for_other_timelines(own: Timeline | None, spans: Sequence[Span], stream: Any) -> bool:
    """Returns whether another stream is still busy."""
    for batch in _conflicting(spans, own):
        stream.wait_event(batch.event)
    return any(timeline is not own for timeline in _timelines.values())


def _conflicting(spans: Sequence[Span] | None, skip: Timeline | None = None) -> list[Batch]:
    """The newest unfinished batch of each timeline that conflicts with `spans`; None conflicts with everything."""
    found = []
    for timeline in [timeline for timeline in _timelines.values() if timeline is not skip]:
        timeline.seal()
        timeline.prune()
        for batch in reversed(timeline.sealed):
            if spans is None or conflict(batch.spans, spans):
                found.append(batch)
                break
    return found


def wait_on_host(spans: Sequence[Span] | None = None) -> None:
    with lock:
        batches = _conflicting(spans)
    for batch in batches:
        batch.wait()


def raise_failures(awaited: Sequence[Check] = (), *, of_any_thread: bool = False) -> None:
    """Raise the error of a kernel that has met a bad index, if this thread launched it or has just waited for it.

    Another thread's error is left to that thread, so that a job in the background neither suffers nor hides it.
    """
    for check, entry in (_in_foreign_graphs | _unverified).items():
        _, batch, thread = entry
        has_ended = batch is not None and batch.timeline is None  # read before the check, which is then final
        if not check.has_failed():
            with lock:
                if has_ended and _unverified.get(check) is entry:
                    del _unverified[check]
        elif of_any_thread or thread == threading.get_ident() or check in awaited:
            if batch is not None:
                batch.wait()
            with lock:
                if check.has_failed():
                    raise check.take_error()


def limit_held_memory(limit_bytes: int) -> None:
    """Let go of finished work, and wait for the oldest while unfinished work holds more than the limit."""
    with lock:
        for timeline in list(_timelines.values()):
            timeline.prune()
        # The newest two of a timeline stay, so that the GPU has work while the host waits.
        older = [batch for timeline in _timelines.values() for batch in list(timeline.sealed)[:-2]]
    excess = sum(batch.weight for batch in older) - limit_bytes
    for batch in older:
        if excess <= 0:
            break
        batch.wait()
        excess -= batch.weight


def _has_passed(event: Any) -> bool:
    # CuPy's own query reports a fault as "not yet".
    status = _driver.library().cuEventQuery(c_void_p(event.ptr))
    if status not in (0, _driver.NOT_READY):
        raise _with_context(_driver.DriverError(status, "waiting for the GPU"))
    return not status


def _with_context(error: RuntimeError) -> Exception:
    if not _driver.is_fault(getattr(error, "status", 0)):
        return error
    batches = [batch for timeline in _timelines.values() for batch in (*timeline.sealed, timeline.open)]
    names = (
        ", ".join(dict.fromkeys(work.name for batch in batches for work, _, _ in batch.submissions)) or "none of ours"
    )
    return DeviceFault(
        f"{error}. The fault may come from earlier work; launches in flight: {names}. "
        "The GPU is unusable until this process (in a notebook, the kernel) restarts"
    )
