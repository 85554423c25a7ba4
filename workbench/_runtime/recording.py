"""Whether this thread is recording a graph, and CPU work that takes part in a recording.

On the CPU a recording holds functions to call again. Plain NumPy work between them cannot be recorded, and a replay
would skip it. So that this never happens in silence, an array is read-only from the first recorded operation that
uses it until the capture ends, and an input that NumPy made during the capture gives a warning.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from workbench._runtime import memory, observing, order, provenance, streams
from workbench._runtime.observing import this_thread


class CaptureWarning(UserWarning):
    """A graph's replay will not do something that the captured code did."""


class CpuRecording:
    def __init__(self) -> None:
        self.steps: list[Callable[[], Any]] = []
        self.is_empty = True
        self.private_bytes: int | None = 0  # that the steps write, or None if other processes could see some of them
        # By id. An entry keeps its array alive, so that the id stays its own.
        self._frozen: dict[int, np.ndarray] = {}
        self._explained: dict[int, np.ndarray] = {}  # owners of memory that a step writes, or that was warned of

    def add(self, step: Callable[[], Any]) -> None:
        self.steps.append(step)
        self.is_empty = False

    def protect(self, reads: list[np.ndarray], writes: list[np.ndarray]) -> None:
        for array in reads:
            owner = _lineage(array)[0]
            if id(owner) not in self._explained and provenance.is_marked(owner):
                self._explained[id(owner)] = owner
                warn(
                    f"an input of {array.dtype} with shape {array.shape} was made by NumPy during the capture. A "
                    "replay will not make it again: make a constant before the capture, and compute anything else "
                    "with a kernel or a tensor operation"
                )
        for array in writes:
            owner = _lineage(array)[0]
            if id(owner) not in self._explained and self.private_bytes is not None:
                self.private_bytes = self.private_bytes + owner.nbytes if owner.flags.owndata else None
            self._explained[id(owner)] = owner
        for array in (each for given in (*reads, *writes) for each in reversed(_lineage(given))):
            if array.flags.writeable and _can_be_made_writable(array):
                self._frozen[id(array)] = array
                array.flags.writeable = False

    def unprotect(self, array: np.ndarray) -> None:
        """A view that was taken of a frozen array is read-only too, although it was never frozen itself."""
        is_frozen = False
        for each in _lineage(array):
            is_frozen = is_frozen or id(each) in self._frozen
            is_broadcast = any(stride == 0 and size > 1 for stride, size in zip(each.strides, each.shape, strict=True))
            if is_frozen and not is_broadcast:
                each.flags.writeable = True

    def unprotect_all(self) -> None:
        for array in self._frozen.values():
            self.unprotect(array)
        self._frozen.clear()
        self._explained.clear()


def _lineage(array: np.ndarray) -> list[np.ndarray]:
    """The array that owns the memory, and then each view down to this one."""
    return [*_lineage(array.base), array] if isinstance(array.base, np.ndarray) else [array]


def _can_be_made_writable(array: np.ndarray) -> bool:
    """NumPy refuses for memory that it borrows, such as a PyTorch tensor's, and for a view of a read-only array."""
    try:
        array.flags.writeable = True
    except ValueError:
        return False
    return True


@contextlib.contextmanager
def on_cpu() -> Iterator[CpuRecording]:
    recording = CpuRecording()
    try:
        with observing.setting(recording=recording), provenance.marking():
            yield recording
    except ValueError as error:
        if "read-only" in str(error):
            error.add_note(
                "Arrays that recorded operations use are read-only until the capture ends, because a replay would "
                "skip NumPy's work on them. Use a kernel, a tensor operation or tensor.elementwise for it."
            )
        raise
    finally:
        recording.unprotect_all()


def is_capturing() -> bool:
    """Whether this thread is inside `launch.capture`."""
    if this_thread.recording is not None:
        return True
    return bool(order.recordings) and streams.cupy().cuda.get_current_stream().ptr in order.recordings


def unprotect(value: Any) -> None:
    """Call this on each operand before an operation looks at it. Outside a capture on the CPU it does nothing."""
    if this_thread.recording is not None and isinstance(value, np.ndarray):
        this_thread.recording.unprotect(value)


def protect(reads: Iterable[Any] = (), writes: Iterable[Any] = ()) -> None:
    """Call this once an operation is recorded, with its caller's arrays and its results."""
    if this_thread.recording is not None:
        this_thread.recording.protect(
            *([each for each in group if isinstance(each, np.ndarray)] for group in (reads, writes))
        )


def run_on_host(action: Callable[[], Any], function: Any = None) -> None:
    """Do CPU work now or, during a capture, at each replay. A profile lists it as `function`, if that is given."""

    def step() -> None:
        memory.wait_for_host_writes(None)
        with np.errstate(all="ignore"):
            if this_thread.profile is None:
                action()
            else:
                this_thread.profile.run(action, function or action)

    run_or_record(step)


def run_or_record(step: Callable[[], Any]) -> None:
    if this_thread.dry_run is not None and not this_thread.dry_run.simulate:
        return
    if this_thread.recording is not None:
        this_thread.recording.add(step)
        return
    if is_capturing():
        warn("work on host arrays runs once, now: a GPU's graph cannot record it, so a replay will skip it")
    step()


def warn(message: str) -> None:
    warnings.warn(message, CaptureWarning, stacklevel=3)
