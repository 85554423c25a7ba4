"""Running part of a model as a recorded graph, for as long as the recording matches the code."""

from collections.abc import Callable

from workbench import launch
from workbench._runtime import observing
from workbench._runtime.order import Work
from workbench.lm import transformer
from workbench.lm.transformer import Transformer

Action = Callable[[], object]


class Replay:
    """A replay skips the checks of arguments, which take longer than the kernels of a small model."""

    def __init__(self, model: Transformer) -> None:
        self._model = model
        self._graph: launch.Graph | None = None
        self._launches: set[Work] = set()
        self._activation: str | None = None

    def of(self, action: Action) -> Action:
        """Does what `action` would now. This records it the first time, and again after an edit of a kernel.

        Give the same action each time. Keeping it here would make a cycle, and so delay freeing its owner's memory.
        """
        # A replay would skip the NumPy lines of a user's architecture.
        if transformer.is_edited():
            return action
        activation = None if self._model.activation is None else self._model.activation.digest
        is_current = activation == self._activation and all(each.is_current() for each in self._launches)
        if self._graph is None or not is_current:
            self._graph, launches = None, set()
            with observing.watch(lambda work, _: launches.add(work)):
                self._graph = launch.record(action, device=self._model.device)
            self._launches, self._activation = launches, activation
        return self._graph.replay
