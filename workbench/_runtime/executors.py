"""The executor: the one object that decides what becomes of this thread's work.

Usually it is `EAGER`, which does everything at once. A capture, a dry run, a profile or a trace stands in front of it
for the length of a `with` block, and passes on to the one behind it whatever it does not deal with itself.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Self

from workbench._runtime.work import Submission
from workbench.device import Device

Action = Callable[[], object]


class Executor:
    outer: "Executor | None" = None
    pretended_gpu: Device | None = None  # in a dry run, NumPy arrays count as being on this card
    simulates = True  # whether launches with no GPU run on the simulator
    is_capturing = False  # inside `launch.capture`

    def __enter__(self) -> Self:
        self.outer = current.executor
        self.pretended_gpu = self.pretended_gpu or self.outer.pretended_gpu
        self.is_capturing = self.is_capturing or self.outer.is_capturing
        self.simulates = self.simulates and self.outer.simulates
        current.executor = self
        return self

    def __exit__(self, *error: object) -> None:
        current.executor = self.outer or EAGER

    @contextlib.contextmanager
    def stepped_aside(self) -> Iterator[None]:
        """Let the executor behind this one be current for a while."""
        before, current.executor = current.executor, self.outer or EAGER
        try:
            yield
        finally:
            current.executor = before

    def run(self, action: Action, origin: object) -> None:
        """Do some work on the CPU. `origin` is the function or the simulated launch that a profile should name."""
        if self.outer:
            self.outer.run(action, origin)
        else:
            action()

    def postpones(self, variant: Hashable, size: Callable[[], int], compile_it: Action) -> bool:
        """Whether a launch is to be left out, so that its variant can be compiled later, beside others."""
        return self.outer is not None and self.outer.postpones(variant, size, compile_it)

    def writes_tensor(self, tensor: Any) -> None:
        """Raise a PyTorch tensor's version, so that autograd refuses to use a value of it that it saved earlier."""
        if self.outer:
            self.outer.writes_tensor(tensor)
        else:
            sys.modules["torch"].autograd.graph.increment_version(tensor)

    # The rest only tell the executor what is happening.

    def before_operation(self, call: Action) -> None:
        """A built-in tensor operation is being called. `call()` would make the same call."""
        if self.outer:
            self.outer.before_operation(call)

    def before_submit(self, submission: Submission, stream: Any) -> None:
        """Work is about to be queued on a GPU."""
        if self.outer:
            self.outer.before_submit(submission, stream)

    def before_use(self, operand: object) -> None:
        """An argument on the CPU is about to be checked."""
        if self.outer:
            self.outer.before_use(operand)

    def after_use(self, reads: Sequence[object], writes: Sequence[object]) -> None:
        """The work just given to `run` has these operands and results."""
        if self.outer:
            self.outer.after_use(reads, writes)

    def after_pretended_launch(self, launch: object) -> None:
        """A kernel was launched with no GPU."""
        if self.outer:
            self.outer.after_pretended_launch(launch)

    def after_allocation(self, array: Any) -> None:
        """An operation has allocated a result or scratch memory."""
        if self.outer:
            self.outer.after_allocation(array)

    def depends_on(self, is_current: Callable[[], bool]) -> None:
        """The work uses code that is out of date once `is_current()` is False."""
        if self.outer:
            self.outer.depends_on(is_current)


EAGER = Executor()


class _Current(threading.local):
    executor = EAGER
    borrows_memory = False  # whether the arrays in use own none, so that queued work holds none


current = _Current()
