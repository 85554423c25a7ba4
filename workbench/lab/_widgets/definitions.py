"""Telling when the names that a panel's functions and values came from have been given to something else.

A panel holds objects, but its user sees names and text. Only the identity of objects is compared, never their code.
"""

import contextlib
import inspect
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.lab.definition import Experiment, name_of, underlying

# For each module's file: the module's spec, which a reload replaces, and when the file had last been changed by then.
_imports: dict[str, tuple[object, int]] = {}


@dataclass(frozen=True)
class _Name:
    namespace: dict[str, Any]
    name: str
    then: Any  # what it held
    is_followed: bool = False  # whether it is the name that the value was defined under, and still held it

    @property
    def now(self) -> Any:
        return self.namespace.get(self.name, self.then)

    @property
    def has_changed(self) -> bool:
        """A function's name that is used again for a result or a panel is no new definition."""
        is_same = self.now is self.then or _is_same_definition(self.now, self.then)
        return not is_same and callable(self.now) == callable(self.then)


class Definitions:
    """Each value's names are noted when it is first asked about."""

    def __init__(self) -> None:
        self._noted: dict[int, tuple[Any, list[_Name]]] = {}

    def newer(self, experiment: Experiment) -> Experiment | None:
        """The function that has since been defined under this one's own name."""
        for each in self._names(experiment):
            is_newer = each.is_followed and each.has_changed and name_of(each.now) == each.name
            if is_newer and _is_generator(each.now) == _is_generator(experiment):
                return each.now
        return None

    def warnings(self, values: list[Any]) -> list[str]:
        """A sentence for each of the values that is no longer what its name or its file says."""
        names = [name for value in values for name in self._names(value)]
        self._noted = {id(value): self._noted[id(value)] for value in values}  # others may hold much memory
        changed = [each.name for each in names if each.has_changed]
        files = [Path(each.namespace["__file__"]).name for each in names if _was_edited(each.namespace)]
        return [
            *(
                f"{name} has changed, but Start still uses the earlier one. Run the cells from there to here again."
                for name in dict.fromkeys(changed)
            ),
            *(
                f"{file} was edited after it was imported. Until it is reloaded, Start runs the earlier code."
                for file in dict.fromkeys(files)
            ),
        ]

    def _names(self, value: Any) -> list[_Name]:
        if id(value) not in self._noted:
            notebook = vars(sys.modules["__main__"])
            holders = [name for name, held in list(notebook.items()) if held is value and not name.startswith("_")]
            names = [*_definition_of(value), *(_Name(notebook, each, value) for each in holders)]
            self._noted[id(value)] = value, names
        return self._noted[id(value)][1]


def _definition_of(value: Any) -> list[_Name]:
    """The name of the function itself, of the function that made it, or of its class."""
    inner: Any = underlying(value)
    inner = inner.__self__ if inspect.ismethod(inner) else inner
    inner = inner if hasattr(inner, "__qualname__") else type(inner)
    module = sys.modules.get(getattr(inner, "__module__", ""))
    namespace = getattr(inspect.unwrap(inner), "__globals__", None) or getattr(module, "__dict__", {})
    name = inner.__qualname__.partition(".")[0]
    if not callable(held := namespace.get(name)):
        return []
    is_older = name == inner.__qualname__ and inspect.unwrap(underlying(held)) is not inspect.unwrap(inner)
    return [_Name(namespace, name, inner) if is_older else _Name(namespace, name, held, is_followed=held is value)]


def _is_generator(function: Experiment) -> bool:
    return inspect.isgeneratorfunction(inspect.unwrap(function))


def _is_same_definition(one: Any, other: Any) -> bool:
    """Whether two functions come from one `def` in a loop."""
    is_function = inspect.isfunction(one) and inspect.isfunction(other) and "<locals>" not in one.__qualname__
    return is_function and inspect.unwrap(one).__code__ is inspect.unwrap(other).__code__


def _was_edited(namespace: dict[str, Any]) -> bool:
    with contextlib.suppress(KeyError, TypeError, OSError):
        file, spec = namespace["__file__"], namespace["__spec__"]
        changed_at = Path(file).stat().st_mtime_ns
        if file not in _imports or _imports[file][0] is not spec:
            _imports[file] = spec, changed_at
        return _imports[file][1] != changed_at
    return False
