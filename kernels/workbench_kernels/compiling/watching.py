"""Telling whether any of some names or attributes has been given another value, cheaply enough to ask at every launch.

A built-in kernel uses about a hundred names, and looking at each takes as long as the launch itself. But CPython gives
a dict a new version number whenever it changes, and keeps a function's code in one word of the function. So the usual
answer comes from comparing those few words with what they were. Python offers no way to read them, and their places are
therefore found by experiment. Where that fails, as for dicts from Python 3.14 on, each name is looked at.
"""

import collections
import ctypes
import functools
import sys
from collections.abc import Callable, Iterable
from types import CellType, FunctionType
from typing import Any

_WORD_BYTES = ctypes.sizeof(ctypes.c_void_p)
_Word = ctypes.c_char * _WORD_BYTES
_join = b"".join


class Watch:
    """Add all that is to be watched before the first call of `is_current`."""

    def __init__(self) -> None:
        self._names: dict[tuple[int, str], tuple[dict[str, Any], str, Any]] = {}
        self._attributes: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        # Views into objects that the two tables keep alive. They also keep the old values, so no address is used again.
        self._words: list[memoryview] = []
        self._seen: bytes | None = None
        self._rest_is_unchanged: Callable[[], bool] | None = None

    def name(self, scope: dict[str, Any], name: str) -> None:
        """It need not be defined yet."""
        self._names[id(scope), name] = scope, name, scope.get(name)

    def attribute(self, owner: Any, name: str) -> Any:
        """Returns its value."""
        value = getattr(owner, name)
        self._attributes[id(owner), name] = owner, name, value
        return value

    def is_current(self) -> bool:
        if _join(self._words) == self._seen:
            return self._rest_is_unchanged is None or self._rest_is_unchanged()
        is_unchanged = self._is_unchanged
        # The words are read first, so that they cannot include an edit that another thread makes during the test.
        words = _join(self._words)
        if not is_unchanged():
            return False
        self._seen = words
        return True

    @functools.cached_property
    def _is_unchanged(self) -> Callable[[], bool]:
        """The exact test. Making it also chooses the words, and a test for whatever they do not cover."""
        names, attributes, offsets = self._names.values(), self._attributes.values(), _offsets()
        # A notebook's scope changes all the time, so its version would say nothing.
        scopes = {
            id(scope) for scope, _, _ in names if scope.get("__name__") != "__main__" and (type(scope), "") in offsets
        }
        covered = [each for each in attributes if (type(each[0]), each[1]) in offsets]
        other_names = [each for each in names if id(each[0]) not in scopes]
        other_attributes = [each for each in attributes if (type(each[0]), each[1]) not in offsets]
        if other_names or other_attributes:
            self._rest_is_unchanged = _test(other_names, other_attributes)
        addresses = [each + offsets[dict, ""] for each in scopes]
        addresses += [id(owner) + offsets[type(owner), name] for owner, name, _ in covered]
        self._words = [memoryview(_Word.from_address(each)) for each in addresses]
        return _test(names, attributes)


def _test(names: Iterable[tuple[Any, str, Any]], attributes: Iterable[tuple[Any, str, Any]]) -> Callable[[], bool]:
    """One expression is over twice as fast as a loop."""
    objects: dict[str, Any] = {}

    def named(value: Any) -> str:
        objects[f"_{id(value)}"] = value
        return f"_{id(value)}"

    tests = [f"{named(scope)}.get({name!r}) is {named(value)}" for scope, name, value in names]
    tests += [f"{named(owner)}.{name} is {named(value)}" for owner, name, value in attributes]
    return eval(f"lambda: {' and '.join(tests) or True}", objects)  # type: ignore[no-any-return]


@functools.cache
def _offsets() -> dict[tuple[type, str], int]:
    """Where the word lies that changes with an attribute of a type. A dict's version goes by the name ""."""
    if sys.implementation.name != "cpython":
        return {}
    function, cell, scope = lambda x=0: x, CellType(None), {"name": object()}
    trials: dict[tuple[type, str], tuple[Any, Callable[[int], None]]] = {
        (FunctionType, "__code__"): (function, lambda _: setattr(function, "__code__", function.__code__.replace())),
        (FunctionType, "__defaults__"): (function, lambda i: setattr(function, "__defaults__", (i,))),
        (CellType, "cell_contents"): (cell, lambda _: setattr(cell, "cell_contents", object())),
        (dict, ""): (scope, lambda _: scope.update(name=object())),
    }
    found = {key: _changing_word(*trial) for key, trial in trials.items()}
    return {key: offset for key, offset in found.items() if offset is not None}


def _changing_word(owner: Any, change: Callable[[int], None], tries: int = 4) -> int | None:
    """The offset of the one word of the object, past its header, that every change alters."""
    offsets = range(object.__basicsize__, type(owner).__basicsize__, _WORD_BYTES)
    changes: collections.Counter[int] = collections.Counter()
    for i in range(tries):
        before = {each: _Word.from_address(id(owner) + each).raw for each in offsets}
        change(i)
        changes.update(each for each in offsets if _Word.from_address(id(owner) + each).raw != before[each])
    always = [each for each in offsets if changes[each] == tries]
    return always[0] if len(always) == 1 else None
