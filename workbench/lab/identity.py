"""Telling whether two runs are of the same function and parameters, in this process or a month later.

A function is its name and bytecode, with the constants and arrays that it reads from outside and, in the same way, the
functions, kernels and classes of its own module or notebook that it uses. Comments and line numbers do not count.
Neither do outside lists, dicts and other objects, which are as often logs and caches as they are settings.
"""

import contextlib
import dis
import enum
import functools
import hashlib
import pickle
import secrets
import types
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

from workbench.lab.definition import Experiment, name_of, underlying

_CONSTANTS = (types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes, range, PurePath, enum.Enum)


def function_digest(function: Experiment) -> str:
    return _digest((name_of(function), _Describer(function).given(function)))


def point_digest(function: Experiment, params: Mapping[str, Any]) -> str:
    return _digest(_Describer(function).given(dict(params)))


def _digest(description: object) -> str:
    return hashlib.sha256(ascii(description).encode()).hexdigest()[:20]


class _Describer:
    """Reduces values to nested tuples of text, free of memory addresses and hash order."""

    def __init__(self, function: Experiment) -> None:
        self._home = getattr(underlying(function), "__module__", None)
        self._seen: set[int] = set()

    def given(self, value: Any) -> object:
        """Describe something handed over on purpose, all of which counts."""
        if isinstance(value, Mapping):
            return sorted((repr(key), self.given(item)) for key, item in value.items())
        if isinstance(value, list | tuple):
            return [self.given(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(self.given(item)) for item in value)
        if isinstance(value, functools.partial):
            return self.given([value.func, value.args, value.keywords])
        if isinstance(value, types.MethodType):
            return self.given(value.__func__), self.given(value.__self__)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if (description := self._found(value)) is not None:
            return description
        if type(value).__module__ == self._home and hasattr(value, "__dict__"):
            return self._found(type(value)), [(name, self._found(item)) for name, item in vars(value).items()]
        try:
            return hashlib.sha256(pickle.dumps(value, protocol=5)).hexdigest()
        except Exception:  # what cannot be compared is never taken for the same
            return secrets.token_hex()

    def _found(self, value: Any) -> object:
        """Describe something that the code merely refers to; None if it does not count."""
        if isinstance(value, _CONSTANTS):
            return repr(value)
        if isinstance(value, tuple):
            return [self._found(item) for item in value]
        if isinstance(value, frozenset | functools.partial):
            return self.given(value)
        if isinstance(value, types.CodeType):
            return value.co_code.hex(), value.co_names, value.co_varnames, self._found(value.co_consts)
        if type(value).__module__ == "numpy" and hasattr(value, "tobytes") and not value.dtype.hasobject:
            return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        if getattr(getattr(value, "__dataclass_params__", None), "frozen", False) and not isinstance(value, type):
            return type(value).__name__, [self._found(getattr(value, name)) for name in value.__dataclass_fields__]
        if isinstance(value, types.FunctionType | types.BuiltinFunctionType | type) and value.__module__ != self._home:
            return value.__module__, value.__qualname__
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type) and self._is_new(value):
            members = {name: item for name, item in vars(value).items() if callable(item) or name[:2] != "__"}
            return [(name, self._found(item)) for name, item in members.items()]
        if callable(value) and not isinstance(value, type) and hasattr(value, "__wrapped__"):
            return self._found(value.__wrapped__)
        return None

    def _function(self, function: types.FunctionType) -> object:
        if not self._is_new(function):
            return function.__name__
        instructions = list(_instructions(function.__code__))
        outside = {
            each.argval: function.__globals__.get(each.argval) for each in instructions if each.opname == "LOAD_GLOBAL"
        }
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                outside[name] = cell.cell_contents
        assigned = {each.argval for each in instructions if each.opname in ("STORE_GLOBAL", "STORE_DEREF")}
        read = [(name, self._found(value)) for name, value in outside.items() if name not in assigned]
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        return self._found(function.__code__), self._found(defaults), read

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._seen
        self._seen.add(id(value))
        return is_new


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
