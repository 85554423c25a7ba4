"""Telling whether anything that compiled code was made from has changed, cheaply enough to ask at every launch.

A user's names and arrays are looked at every time. A built-in kernel uses about a hundred names of ours, which would
take as long as the launch itself. Those change only when a module is reloaded, and so they are looked at only after a
notebook's cell, where IPython may have reloaded one in place.
"""

import sys
from typing import Any

import numpy as np

_OURS = "workbench.", "workbench_kernels."


class _Cells:
    """Counts the starts and ends of a notebook's cells."""

    def __init__(self) -> None:
        self.count = 0
        if "IPython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()):
            for event in ("pre_run_cell", "post_run_cell"):
                shell.events.register(event, self.tick)

    def tick(self, *_: object) -> None:
        self.count += 1


cells = _Cells()


class Bindings:
    """Some names, attributes and arrays, with the values that they had."""

    def __init__(self) -> None:
        self._names: dict[tuple[int, str], tuple[dict[str, Any], str, Any]] = {}
        self._attributes: list[tuple[Any, str, Any]] = []
        self._arrays: list[tuple[Any, bytes]] = []

    def name(self, scope: dict[str, Any], name: str) -> None:
        """It need not be defined yet."""
        self._names[id(scope), name] = scope, name, scope.get(name)

    def attribute(self, owner: Any, name: str) -> Any:
        """Returns its value."""
        self._attributes.append((owner, name, value := getattr(owner, name)))
        return value

    def frozen(self, value: Any) -> Any:
        """The value, with a copy in place of each array in it. Numba compiles an array's contents in."""
        if isinstance(value, np.ndarray | np.void):
            self._arrays.append((value, value.tobytes()))
            return value.copy("K")
        if not isinstance(value, tuple):
            return value
        items = [self.frozen(each) for each in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)

    def hold(self) -> bool:
        for scope, name, value in self._names.values():
            if scope.get(name) is not value:
                return False
        for owner, name, value in self._attributes:
            if getattr(owner, name) is not value:
                return False
        return not self._arrays or all(array.tobytes() == contents for array, contents in self._arrays)


class Watch:
    def __init__(self) -> None:
        self._always, self._after_a_cell = Bindings(), Bindings()
        self._cell = cells.count

    def of(self, module: dict[str, Any]) -> Bindings:
        """Where to add what belongs to the module with these globals."""
        if not str(module.get("__name__")).startswith(_OURS):
            return self._always
        if "__spec__" in module:  # `importlib.reload` gives a module a new one
            self._always.name(module, "__spec__")
        return self._after_a_cell

    def is_current(self) -> bool:
        if self._cell != (cell := cells.count):
            if not self._after_a_cell.hold():
                return False
            self._cell = cell
        return self._always.hold()
