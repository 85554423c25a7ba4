"""Reading a wrapper's code, to tell whether skipping it could skip anything but checks and planning.

A repeat makes only the allocations and launches that it saw. So a wrapper, with the helpers that it calls, must keep to
a small vocabulary: an `Operation`, kernels, and arrays' layouts. One that prints, assigns to an element, updates in
place or calls an array library simply runs in full each time. A helper whose name ends in `_on_cpu` is not read.
"""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from workbench.tensor.storage import as_dtype
from workbench_kernels.compiling.watching import Watch

_EFFECTS = {"STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "STORE_GLOBAL", "IMPORT_NAME"}
_LAYOUT = {"device", "dtype", "flags", "itemsize", "nbytes", "ndim", "reshape", "shape", "size", "strides", "T", "view"}
_METHODS_THAT_ACT = {*dir(np.ndarray), "get", "set", "append", "extend", "update", "pop", "_current"} - _LAYOUT
_BUILTINS = {"all", "any", "isinstance", "len", "list", "map", "max", "min", "range", "tuple", "zip", "enumerate"}
# What these do is known: they check, or they allocate and launch in ways that a watcher sees.
_TRUSTED = {"math", "workbench._checks", "workbench._runtime.recording", "workbench.launch.kernels"} | {
    f"workbench.tensor.{name}"
    for name in ("operation", "rows", "_copying", "_flat", "_blas", "_cublas", "_elementwise.mapping")
}


class Wrapper:
    def __init__(self, function: Any) -> None:
        self._seen: set[FunctionType] = set()
        self._watch = Watch()
        self.only_launches = self._function_passes(function)
        self.is_current = self._watch.is_current  # False once something that it calls or reads has been redefined

    def _function_passes(self, function: FunctionType) -> bool:
        if function in self._seen:
            return True
        self._seen.add(function)
        own_code = self._watch.attribute(function, "__code__")
        steps = [
            step for code in _codes(own_code) for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"
        ]
        value: Any = None  # what the last step has loaded, if that is known
        for step in steps:
            if step.opname in _EFFECTS or (step.opname == "BINARY_OP" and step.argrepr.endswith("=")):
                return False
            is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
            if step.opname == "LOAD_GLOBAL" or (is_attribute and isinstance(value, ModuleType)):
                scope = vars(value) if is_attribute else function.__globals__
                value = scope.get(step.argval)
                if step.argval in scope:
                    self._watch.name(scope, step.argval)
                elif is_attribute or not (step.argval in _BUILTINS or step.argval.endswith("Error")):
                    return False
                if not (step.argval.endswith("_on_cpu") or self._value_passes(value)):
                    return False
            elif is_attribute and step.argval in _METHODS_THAT_ACT:
                return False
            else:
                value = None
        return function.__closure__ is None

    def _value_passes(self, value: Any) -> bool:
        if isinstance(value, tuple):
            return all(map(self._value_passes, value))
        if value is None or isinstance(value, int | float | str | np.dtype | np.generic | ModuleType):
            return True
        if isinstance(value, type) and issubclass(value, np.generic | tuple):
            return True
        # What a cached function does is skipped already.
        if getattr(value, "__module__", None) in _TRUSTED or value is as_dtype or hasattr(value, "cache_info"):
            return True
        return isinstance(value, FunctionType) and self._function_passes(inspect.unwrap(value))


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes(inner)
