"""The user's line, for the compile errors that Numba reports without one or without their cause."""

import dis
import linecache
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any

import numpy as np

from workbench.launch.errors import CompileError
from workbench_kernels.dependencies import Helper, Namespace, Snapshot

_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
_UNPLACED = re.compile(
    r"(?:NameError: name '(?P<undefined>\w+)' is not defined"
    r"|KeyError: <ufunc '(?P<ufunc>\w+)'>"
    r"|<numba.*OverloadSelector.*\nDuring: lowering .* = (?:global|freevar)\((?P<unusable>\w+): .*)\Z"
)
_USABLE = "a number, a tuple, a NumPy array or a function"


def located(error: CompileError, snapshot: Snapshot) -> CompileError:
    """Numba calls any global that it cannot type "not defined", and fails on a ufunc with a bare KeyError."""
    found = _UNPLACED.search(str(error))
    if not found:
        return error
    name, ufunc = found["undefined"] or found["unusable"], found["ufunc"]
    for helper in snapshot.helpers.values():
        for code, step in _loads(helper.function.__code__):
            if ufunc and _is_ufunc(helper, step.argval, ufunc):
                cause = f"NumPy's {ufunc} cannot be called in a kernel; use an operator or the math module"
            elif step.argval != name or step.opname not in _LOADS[:2]:
                continue
            elif name in helper.names:
                cause = f"{name!r} is of type {type(helper.names[name]).__name__}; a kernel can read {_USABLE}"
            else:
                cause = found[0]
            line = (step.positions and step.positions.lineno) or code.co_firstlineno
            place = f'File "{code.co_filename}", line {line}: {linecache.getline(code.co_filename, line).strip()}'
            return CompileError(f"{str(error)[: found.start()]}{cause}\n{place}")
    return error


def _loads(code: CodeType) -> Iterator[tuple[CodeType, dis.Instruction]]:
    yield from ((code, step) for step in dis.get_instructions(code) if step.opname in _LOADS)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _loads(inner)


def _is_ufunc(helper: Helper, name: str, ufunc: str) -> bool:
    scopes: list[Any] = [helper, *(each for each in helper.names.values() if isinstance(each, Namespace))]
    return any(isinstance(value := each.names.get(name), np.ufunc) and value.__name__ == ufunc for each in scopes)
