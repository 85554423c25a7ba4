"""Telling whether two runs are of the same function and parameters, in this process or a month later.

A function is its name and bytecode, with the constants and arrays that it reads from outside and, in the same way, the
functions, kernels and classes of its own module or notebook that it uses. Comments and line numbers do not count.

Outside lists, dicts and objects, and the files that parameters name, are as often logs and switches as they are
settings. They are noted apart, as "inputs", so that a sweep can warn when it reuses a run after one has changed.
"""

import contextlib
import dis
import enum
import functools
import hashlib
import itertools
import pickle
import secrets
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

from workbench.lab.definition import Experiment, Params, module_of, name_of

_CONSTANTS = (types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes, range, PurePath, enum.Enum)
_CHANGING_METHODS = ("add", "append", "clear", "discard", "extend", "insert", "pop", "remove", "setdefault", "update")
# Larger arrays and containers are sampled, so that a data set that an experiment reads does not delay its start.
_MOST_ELEMENTS = 1 << 24
_MOST_ITEMS = 10_000


def function_digests(function: Experiment) -> tuple[str, dict[str, str]]:
    """A digest of the function, and one for each of its inputs by name."""
    describer = _Describer(function)
    code = _digest((name_of(function), describer.given(function)))
    inputs = {name: _Describer(function).contents(value) for name, value in describer.inputs.items()}
    return code, {name: _digest(contents) for name, contents in inputs.items() if contents is not None}


def file_digests(params: Params) -> dict[str, str]:
    digests = {}
    for value in params.values():
        with contextlib.suppress(OSError, ValueError):
            if isinstance(value, Path) and value.is_file():
                digests[str(value)] = _digest((value.stat().st_size, value.stat().st_mtime_ns))
    return digests


def point_digest(function: Experiment, params: Params) -> str:
    return _digest(_Describer(function, counts_inputs=True).given(dict(params)))


def _digest(description: object) -> str:
    return hashlib.sha256(ascii(description).encode()).hexdigest()[:20]


class _Describer:
    """Reduces values to nested tuples of text, free of memory addresses and hash order."""

    def __init__(self, function: Experiment, counts_inputs: bool = False) -> None:
        self._counts_inputs = counts_inputs  # two closures in a grid may differ in nothing but a list
        self._home = module_of(function)
        self._seen: set[int] = set()
        self._enclosing: list[int] = []
        self.inputs: dict[str, Any] = {}

    def given(self, value: Any) -> object:
        """Describe something handed over on purpose, all of which counts."""
        if id(value) in self._enclosing:
            return "cycle", self._enclosing.index(id(value))
        self._enclosing.append(id(value))
        description = self._whole(value)
        self._enclosing.pop()
        return description

    def _whole(self, value: Any) -> object:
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
        if self._is_own_object(value):
            return self._found(type(value)), [(name, self.given(item)) for name, item in vars(value).items()]
        try:
            return hashlib.sha256(pickle.dumps(value, protocol=5)).hexdigest()
        except Exception:  # what cannot be compared is never taken for the same
            return secrets.token_hex()

    def contents(self, value: Any) -> object:
        """Describe the plain data in an input; None if it is not a container."""
        if isinstance(value, types.SimpleNamespace) or self._is_own_object(value):
            value = vars(value)
        if not isinstance(value, dict | list | set | tuple):
            return self._found(value)
        if not isinstance(value, tuple) and not self._is_new(value):
            return None
        items = sorted(value, key=repr) if isinstance(value, set) else value
        first = list(itertools.islice(items.items() if isinstance(items, dict) else items, _MOST_ITEMS))
        return len(value), [self.contents(item) for item in first]

    def _is_own_object(self, value: Any) -> bool:
        return type(value).__module__ == self._home and hasattr(value, "__dict__")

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
        if (data := _data(value)) is not None:
            return data
        if getattr(getattr(value, "__dataclass_params__", None), "frozen", False) and not isinstance(value, type):
            return type(value).__name__, [self.given(getattr(value, name)) for name in value.__dataclass_fields__]
        if isinstance(value, types.FunctionType | types.BuiltinFunctionType | type) and value.__module__ != self._home:
            return value.__module__, value.__qualname__
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type) and self._is_new(value):
            members = {name: item for name, item in vars(value).items() if callable(item) or not name.startswith("__")}
            return [(name, self._found(item)) for name, item in members.items()]
        if callable(value) and not isinstance(value, type) and hasattr(value, "__wrapped__"):
            return self._found(value.__wrapped__)
        if type(value).__module__.startswith("workbench.") and "__reduce__" in vars(type(value)):
            return self._found(value.__reduce__())  # a kernel: its function, parameters and options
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
        changed = _changed_names(instructions)
        inputs = {name: outside[name] for name, found in read if _has_gap(outside[name], found) and name not in changed}
        self.inputs |= inputs
        if self._counts_inputs:
            read += [(name, self.contents(value)) for name, value in inputs.items()]
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        return self._found(function.__code__), self._found(defaults), read

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._seen
        self._seen.add(id(value))
        return is_new


def _has_gap(value: Any, found: Any) -> bool:
    """Whether `found` leaves out the value or, for a tuple, any part of it."""
    return found is None or (isinstance(value, tuple) and any(map(_has_gap, value, found)))


def _data(value: Any) -> object:
    """Describe a NumPy or CuPy array, or a pandas table; None for anything else."""
    library = type(value).__module__.partition(".")[0]
    if library == "pandas" and hasattr(value, "iloc"):
        with contextlib.suppress(TypeError):  # cells that hold lists
            rows = sys.modules["pandas"].util.hash_pandas_object(value.iloc[:: value.size // _MOST_ELEMENTS + 1])
            return value.shape, repr(list(getattr(value, "columns", ()))), _data(rows.to_numpy())
    if library in ("numpy", "cupy") and hasattr(value, "tobytes") and not value.dtype.hasobject:
        sample = value.flat[:: value.size // _MOST_ELEMENTS + 1] if value.size > _MOST_ELEMENTS else value
        return str(value.dtype), value.shape, hashlib.sha256(sample.tobytes()).hexdigest()
    return None


def _changed_names(instructions: list[dis.Instruction]) -> set[str]:
    """Names at the start of an expression such as `log.append(...)`, `counts[key] += 1` or `state.step = 0`."""

    def start(instruction: dis.Instruction) -> object:
        return instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)

    changes = {
        start(each)
        for each in instructions
        if each.opname in ("STORE_SUBSCR", "STORE_ATTR")
        or (each.opname in ("LOAD_ATTR", "LOAD_METHOD") and each.argval in _CHANGING_METHODS)
    }
    loads = (each for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_DEREF"))
    return {each.argval for each in loads if start(each) in changes}


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
