"""What a capture does on either device."""

from collections.abc import Callable
from typing import Any

from workbench._runtime.executors import Action, Executor
from workbench._runtime.order import Handle
from workbench._runtime.work import Work
from workbench.launch.errors import CaptureError


class Capture(Executor):
    is_capturing = True

    def __init__(self) -> None:
        self.is_empty = True
        self.written_tensors: list[Any] = []
        self._code: set[Callable[[], bool]] = set()

    def replay(self, stream: Any) -> Handle:
        raise NotImplementedError

    def is_current(self) -> bool:
        return all(is_current() for is_current in self._code)

    def writes_tensor(self, tensor: Any) -> None:
        self.written_tensors.append(tensor.detach())  # this shares its version, and keeps no history alive

    def before_operation(self, call: Action) -> None:
        self.is_empty = False  # although it has nothing to record if its arrays are empty

    def depends_on(self, is_current: Callable[[], bool]) -> None:
        self._code.add(is_current)


def elsewhere(work: Work) -> CaptureError:
    return CaptureError(f"{work.name} is not on the capture's device and stream, so a replay would skip it")
