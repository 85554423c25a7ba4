"""The cache of recorded graphs that training, scoring and generation all use, and its rule for what is stale."""

from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

from cachetools import LRUCache

from workbench import launch
from workbench.lm._transformer import Transformer

Action = Callable[[], object]
A = TypeVar("A", bound=Action)


class _Entry(NamedTuple, Generic[A]):
    action: A
    graph: launch.Graph
    activation_digest: str | None


class GraphCache(Generic[A]):
    """Keeps the most recently used graphs, up to `capacity` of them, or of what `size_of` counts for their actions.

    A replay skips the checks of arguments, which take longer than the kernels of a small model. A graph keeps its
    arrays alive, so each owner of arrays has its own instance, and the memory goes when the owner does.
    """

    def __init__(self, model: Transformer, capacity: int, size_of: Callable[[A], int] = lambda _: 1) -> None:
        self._model = model
        self._entries: LRUCache[Hashable, _Entry[A]] = LRUCache(capacity, lambda entry: size_of(entry.action))

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def get(self, key: Hashable, make: Callable[[], A]) -> tuple[A, launch.Graph]:
        """The action that `make` gave for this key, and its graph.

        Both are made again once a recorded kernel, or anything that the model's activation refers to, has been edited.
        """
        digest = None if self._model.activation is None else self._model.activation.digest
        entry = self._entries.pop(key, None)
        if entry is None or entry.activation_digest != digest or not entry.graph.is_current():
            del entry  # to free its arrays first
            action = make()
            entry = _Entry(action, launch.record(action, device=self._model.device), digest)
        self._entries[key] = entry
        return entry.action, entry.graph
