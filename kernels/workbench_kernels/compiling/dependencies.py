"""A snapshot of a function's code and of everything that it refers to.

Numba freezes globals and keeps each helper's compiled code, so a redefined helper would go unnoticed. Here the
snapshot gives the cache key, tells when it is out of date, and makes private copies of the functions to compile or
simulate. The copies are also why a plain Python function can be a helper.
"""

import dis
import enum
import functools
import hashlib
import secrets
import struct
import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from workbench_kernels.compiling import compat
from workbench_kernels.compiling.watching import Watch

# These change only with their version, which is part of every cache key.
_LIBRARIES = {
    "builtins",
    "cmath",
    "llvmlite",
    "math",
    "ml_dtypes",
    "numba",
    "numba_cuda",
    "numpy",
    "operator",
    "typing",
}
CHECKED = "a user's function, compiled with checks"  # the mark that `safety` leaves among a function's constants
_MISSING = object()
_DOUBLE = struct.Struct("d")


@dataclass(eq=False)
class Helper:
    function: FunctionType
    inline: bool  # before typing, so that literal arguments stay literal
    options: Any = None  # those of `cpu.compiled`, if it has them
    names: dict[str, Any] = field(default_factory=dict)  # globals and closure variables, as they were
    defaults: tuple[Any, ...] | None = None
    digest: str = "recursive"
    named_as: Any = None  # what the code names: the function, or something such as a dispatcher around it


@dataclass(eq=False)
class Namespace:
    """A module, with the attributes that are used."""

    module: ModuleType
    names: dict[str, Any] = field(default_factory=dict)


class Snapshot:
    """Where the code calls a `tensor.elementwise`, its helper is the operation's attribute `operations_as`."""

    def __init__(self, function: Any, operations_as: str = "formula") -> None:
        self._operations_as = operations_as
        self.helpers: dict[FunctionType, Helper] = {}
        self.extensions: list[str] = []  # the intrinsics and overloads in use, by the names that the code gives them
        self.is_cacheable = True  # whether the digest describes all of it
        self.is_recursive = False
        self._watch = Watch()
        self.root = self._helper(function, inline=True)
        self.is_current = self._watch.is_current

    @functools.cached_property
    def locations(self) -> str:
        codes = [helper.function.__code__ for helper in self.helpers.values()]
        return _hash([(code.co_filename, code.co_firstlineno, code.co_linetable) for code in codes])

    @functools.cached_property
    def has_checked_helpers(self) -> bool:
        return any(map(is_checked, self.helpers))

    def _helper(self, function: FunctionType, inline: bool, options: Any = None) -> Helper:
        if function in self.helpers:
            self.is_recursive |= self.helpers[function].digest == Helper.digest  # which it has until it is complete
            return self.helpers[function]
        helper = self.helpers[function] = Helper(function, inline, options)
        watch = self._watch.of(function.__globals__)
        code = watch.attribute(function, "__code__")
        # A function that gains defaults cannot change a call that compiled before.
        defaults = function.__defaults__ and watch.attribute(function, "__defaults__")
        helper.defaults = watch.frozen(defaults)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name, *attributes in _references(code, frozenset(cells)):
            if name not in helper.names:
                if name in cells:
                    value = watch.attribute(cells[name], "cell_contents")
                else:
                    watch.name(function.__globals__, name)
                    value = function.__globals__.get(name, _MISSING)
                if value is _MISSING:
                    continue
                helper.names[name] = self._resolve(name, watch.frozen(value))
            self._follow(helper.names[name], attributes)
        names = sorted((name, self._describe(value)) for name, value in helper.names.items())
        helper.digest = _hash([_describe_code(code), inline, options, self._describe(helper.defaults), names])
        return helper

    def _follow(self, value: Any, attributes: list[str]) -> None:
        for name in attributes:
            if not isinstance(value, Namespace) or not hasattr(value.module, name):
                return
            if name not in value.names:
                found = getattr(value.module, name)
                if not _in_library(value.module):
                    watch = self._watch.of(vars(value.module))
                    watch.name(vars(value.module), name)
                    found = watch.frozen(found)
                value.names[name] = self._resolve(name, found)
            value = value.names[name]

    def _resolve(self, name: str, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return Namespace(value)
        if callable(value) and not _in_library(value):
            if unwrapped := self._unwrap(value):
                helper = self._helper(*unwrapped)
                helper.named_as = value
                return helper
            if compat.extension_sources(value):
                self.extensions.append(name)
        return value

    def _describe(self, value: Any) -> Any:
        if isinstance(value, Helper):
            return value.digest
        if isinstance(value, Namespace):
            return value.module.__name__, sorted((name, self._describe(each)) for name, each in value.names.items())
        if isinstance(value, tuple | list):
            return type(value).__name__, getattr(value, "_fields", ()), [self._describe(each) for each in value]
        if isinstance(value, dict):
            return [(self._describe(key), self._describe(each)) for key, each in value.items()]
        if isinstance(value, enum.Enum | np.dtype | compat.types.Type | bytes | range):
            return repr(value)
        if value is None or isinstance(value, int | float | complex | str | np.ndarray | np.generic):
            return token(value)
        if isinstance(value, enum.EnumMeta):
            return repr(list(value))
        if _in_library(value) or (isinstance(value, type) and issubclass(value, tuple)):
            return getattr(value, "__qualname__", type(value).__qualname__), getattr(value, "_fields", ())
        if isinstance(value, type) and value.__module__.startswith("workbench_kernels."):
            return value.__qualname__, _file_digest(str(sys.modules[value.__module__].__file__))
        if unwrapped := self._unwrap(value):
            return self._helper(*unwrapped).digest
        if sources := compat.extension_sources(value):
            return [self._generator_digest(source) for source in sources]
        # Nothing says what this object compiles to, so its code is never shared.
        self.is_cacheable = False
        return secrets.token_hex()

    def _unwrap(self, value: Any) -> tuple[Any, ...] | None:
        """The arguments of a Helper, if the value is a function that we can copy."""
        if hasattr(type(value), "dispatcher") and hasattr(value, "cpu_options"):
            return value.py_func, False, value.cpu_options
        if hasattr(type(value), "backward") and hasattr(value, "formula"):  # a tensor.elementwise or rowwise
            return getattr(value, self._operations_as), False
        return compat.unwrap(value)

    def _generator_digest(self, source: FunctionType) -> str:
        if not source.__module__.startswith("workbench_kernels.ptx"):
            return self._helper(source, inline=False).digest
        # The module's text covers the generator, and its closure holds an instruction's own text and equivalent.
        held = [cell.cell_contents for cell in source.__closure__ or ()]
        return _hash([_file_digest(source.__code__.co_filename), source.__qualname__, self._describe(held)])


def is_checked(function: Any) -> bool:
    return any(isinstance(each, str) and each == CHECKED for each in function.__code__.co_consts)


def private_copy(
    helper: Helper,
    copies: dict[Any, Any],
    wrap: Callable[[Helper, FunctionType], Any],
    substitute: Callable[[Any], Any] = lambda value: value,
) -> Any:
    """`wrap` of a copy of the function that refers to wrapped copies of its helpers. `copies` is by digest."""
    if helper.digest in copies:
        return copies[helper.digest]

    def thaw(value: Any) -> Any:
        if isinstance(value, Helper):
            return private_copy(value, copies, wrap, substitute)
        if not isinstance(value, Namespace):
            return substitute(value)
        if _in_library(value.module):
            return substitute(value.module)
        module = ModuleType(value.module.__name__)
        vars(module).update(vars(value.module), **{name: thaw(each) for name, each in value.names.items()})
        return module

    original = helper.function
    cells = {name: CellType() for name in original.__code__.co_freevars}
    scope = {"__name__": original.__module__, "__builtins__": __builtins__}
    copy = FunctionType(original.__code__, scope, original.__name__, helper.defaults, tuple(cells.values()))
    copies[helper.digest] = wrapped = wrap(helper, copy)
    for name, value in helper.names.items():
        if name in cells:
            cells[name].cell_contents = thaw(value)
        else:
            scope[name] = thaw(value)
    return wrapped


@functools.cache
def _file_digest(path: str) -> str:
    """Of one module of `ptx`, with the others beside it that it may call."""
    file = Path(path)
    files = sorted(file.parent.glob("*.py")) if file.parent.name == "ptx" else [file]
    return hashlib.sha256(b"".join(each.read_bytes() for each in files)).hexdigest()


def _in_library(value: Any) -> bool:
    if hasattr(value, "_defn") or hasattr(value, "py_func"):
        value = getattr(value, "_defn", None) or value.py_func
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return (name or type(value).__module__).partition(".")[0].lstrip("_") in _LIBRARIES and (
        not isinstance(value, FunctionType) or name is not None
    )


def _references(code: CodeType, free: frozenset[str]) -> Iterator[list[str]]:
    """Each global or closure variable that the code reads, followed by the attributes taken from it."""
    chain: list[str] = []
    for step in dis.get_instructions(code):
        if chain and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            if chain:
                yield chain
            is_outer = step.opname == "LOAD_GLOBAL" or (step.opname == "LOAD_DEREF" and step.argval in free)
            chain = [step.argval] if is_outer else []
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _references(inner, free & frozenset(inner.co_freevars))


def _describe_code(code: CodeType) -> Any:
    constants = [_describe_code(each) if isinstance(each, CodeType) else token(each) for each in code.co_consts]
    return (
        code.co_name,
        code.co_code,
        code.co_exceptiontable,
        code.co_argcount,
        code.co_names,
        code.co_varnames,
        code.co_freevars,
        constants,
    )


def _hash(description: Any) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()


def token(value: Any) -> Hashable:
    """Equal only for the same type and bytes: 0.0 and -0.0 differ, as do 1, 1.0 and True, and a NaN equals itself."""
    kind = type(value)
    if kind is int or kind is str or value is None:
        return value
    if kind is bool:
        return "bool", value
    if kind is float:
        return "float", _DOUBLE.pack(value)
    if isinstance(value, tuple | list):
        return kind.__name__, getattr(value, "_fields", ()), *map(token, value)
    if isinstance(value, np.ndarray | np.generic | complex):
        array = np.asarray(value)
        return kind.__name__, str(array.dtype), array.shape, array.tobytes()
    return kind.__name__, repr(value)
