"""A graph on the CPU, which is a list of functions to call again.

Plain NumPy work between them cannot be recorded, and a replay would skip it. So an array is read-only from the first
recorded operation that uses it until the capture ends, and an input that NumPy made during the capture is refused.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from workbench._runtime.executors import Action, current
from workbench._runtime.order import Handle
from workbench._runtime.work import Submission
from workbench.launch._capture import allocations
from workbench.launch._capture.base import Capture, elsewhere
from workbench.launch._compile import side_by_side
from workbench.launch.errors import CaptureError


class CpuCapture(Capture):
    """With `compiles_ahead`, the first replay compiles its steps on several cores."""

    def __init__(self, compiles_ahead: bool) -> None:
        super().__init__()
        self._compiles_ahead = compiles_ahead
        self._steps: list[Action] = []
        self._written_bytes = 0
        # By id. An entry keeps its array alive, so that the id stays its own.
        self._frozen: dict[int, np.ndarray] = {}
        self._written: dict[int, np.ndarray] = {}  # the owners of the memory that the steps write

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        try:
            with self, allocations.marking():
                yield
        except ValueError as error:
            if "read-only" in str(error):
                error.add_note(
                    "Arrays that recorded operations use are read-only until the capture ends, because a replay would "
                    "skip NumPy's work on them. Use a kernel, a tensor operation or tensor.elementwise for it."
                )
            raise
        finally:
            for array in self._frozen.values():
                self.before_use(array)
            self._frozen.clear()
            self._written.clear()

    def replay(self, stream: Any) -> Handle:
        compiles_ahead, self._compiles_ahead = self._compiles_ahead, False
        if compiles_ahead:
            side_by_side.run_steps(self._steps, self._written_bytes)
        else:
            for step in self._steps:
                step()
        return Handle()

    def run(self, action: Action, origin: object) -> None:
        self.is_empty = False
        self._steps.append(lambda: current.executor.run(action, origin))

    def before_operation(self, call: Action) -> None:
        """A profile of a replay lists the GPU's kernels too."""
        super().before_operation(call)
        self._steps.append(lambda: current.executor.before_operation(call))

    def before_submit(self, submission: Submission, stream: Any) -> None:
        raise elsewhere(submission[0])

    def after_allocation(self, array: Any) -> None:
        """An operation may hand its own memory to another one before it ends."""
        super().after_allocation(array)
        self._note_written([array])

    def before_use(self, operand: object) -> None:
        """Thaw it. A view that was taken of a frozen array is read-only too, although it was never frozen itself."""
        is_frozen = False
        for each in _lineage(operand):
            is_frozen = is_frozen or id(each) in self._frozen
            is_broadcast = any(stride == 0 and size > 1 for stride, size in zip(each.strides, each.shape, strict=True))
            if is_frozen and not is_broadcast:
                each.flags.writeable = True

    def after_use(self, reads: Sequence[object], writes: Sequence[object]) -> None:
        for owner in _owners(reads):
            if id(owner) not in self._written and allocations.is_marked(owner):
                raise CaptureError(
                    f"an input of {owner.dtype} with shape {owner.shape} was made by NumPy during the capture, and a "
                    "replay would not make it again. Make a constant before the capture, and compute anything else "
                    "with a kernel or a tensor operation"
                )
        self._note_written(writes)
        for array in (each for given in (*reads, *writes) for each in reversed(_lineage(given))):
            if array.flags.writeable and _can_be_made_writable(array):
                self._frozen[id(array)] = array
                array.flags.writeable = False

    def _note_written(self, arrays: Sequence[object]) -> None:
        for owner in _owners(arrays):
            if id(owner) not in self._written:
                self._written[id(owner)] = owner
                self._written_bytes += owner.nbytes
                # The forks that compile also run the steps, and must not write to memory that we share with them.
                self._compiles_ahead &= owner.flags.owndata


def _lineage(value: object) -> list[np.ndarray]:
    """The array that owns the memory, and then each view down to this one. It is empty for what is not NumPy's."""
    return [*_lineage(value.base), value] if isinstance(value, np.ndarray) else []


def _owners(values: Sequence[object]) -> list[np.ndarray]:
    return [lineage[0] for lineage in map(_lineage, values) if lineage]


def _can_be_made_writable(array: np.ndarray) -> bool:
    """NumPy refuses for memory that it borrows, such as a PyTorch tensor's, and for a view of a read-only array."""
    try:
        array.flags.writeable = True
    except ValueError:
        return False
    return True
