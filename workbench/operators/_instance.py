"""The life of one node in one session: its creation, and each of its runs. The trampolines call into here."""

import weakref
from collections.abc import Callable

from workbench.operators import _borrowed
from workbench.operators._native import failures
from workbench.operators.context import Context
from workbench.operators.declaration import Declaration
from workbench.operators.node import Node


def create(declaration: Declaration, dangling: _borrowed.DanglingViews, info: int) -> Callable[[int], None]:
    """Returns the node's state, of which the runtime is the only holder, so that it goes when the session does."""
    instance = Instance(declaration, dangling)
    state = instance.run
    try:
        instance.create(info, weakref.ref(state))
    except BaseException as error:
        del state
        raise failures.summarize(error, instance.label) from None
    return state


class Instance:
    def __init__(self, declaration: Declaration, dangling: _borrowed.DanglingViews) -> None:
        self._declaration, self._dangling = declaration, dangling
        self.label = f"{declaration.domain}.{declaration.name} node"

    def create(self, info: int, is_alive: Callable[[], object]) -> None:
        self._node = node = Node(self._declaration, info, is_alive)
        try:
            self._wanted = {index: each.name for index, each in enumerate(node.outputs) if each is not None}
            self.label += f" {node.name!r}" if node.name else f" that makes {next(iter(self._wanted.values()), '')!r}"
            self._gpu = None
            if node.device.is_gpu:
                from workbench.operators._cuda import GpuRuns

                self._gpu = GpuRuns(node.device.index, self._dangling)
                self._compute = self._gpu.create(self._declaration.create, node)
            else:
                self._compute = self._declaration.create(node)
        finally:
            node._info = None
        if not callable(self._compute):
            raise TypeError(f"an operator's function must return compute(context), got {self._compute!r}")

    def run(self, handle: int) -> None:
        context = Context(self._node, handle, self._declaration.copy)
        try:
            try:
                if self._dangling.borrows:
                    self._dangling.refuse([], "from an earlier run")
                if self._gpu is not None:
                    self._gpu.run(self._fill_outputs, context)
                    return
                self._fill_outputs(context)
            finally:
                # Python cannot be interrupted between the start of a `finally` and a plain assignment.
                context._handle = None
            for borrow in context._borrows:
                if borrow[0]() is not None:
                    self._dangling.refuse(context._borrows, "after it returned")
            return
        except BaseException as error:
            failure = failures.summarize(error, self.label)
        # Numba can leak the arguments of a call that raised, so a view that is held now must not stop later runs.
        if (
            _borrowed.still_held(context._borrows)
            and isinstance(failure, failures.Failure)
            and not self._dangling.borrows
        ):
            failure = failures.Failure(f"{failure}. If compute kept an array of this run, delete it without reading it")
        raise failure

    def _fill_outputs(self, context: Context) -> None:
        self._compute(context)
        if len(context._made) != len(self._wanted):
            index, name = next(each for each in self._wanted.items() if each[0] not in context._made)
            raise RuntimeError(f"compute did not make output {index} ({name!r}); fill context.output({index}, shape)")
        if context._copies:
            if self._gpu is None:
                _borrowed.wait_for_launches()
            while context._copies:
                _, (private, real) = context._copies.popitem()
                real[...] = private
