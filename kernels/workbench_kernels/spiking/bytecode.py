"""Reading what a model's methods do with their arguments. Bytecode serves where there is no source, as in a shell."""

import dis
import functools
import linecache
import random
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from workbench_kernels.compiling.dependencies import Namespace, Snapshot

_GENERATORS = random.Random, np.random.RandomState, np.random.Generator


def uses(function: FunctionType, argument: int = 0) -> Iterator[tuple[Any, bool, int]]:
    """Each attribute that is taken from an argument (None for the whole of it), whether it is stored, and the line."""
    own_name, follows, line = function.__code__.co_varnames[argument], False, function.__code__.co_firstlineno
    previous, updated = None, False
    for step in _instructions(function.__code__):
        line = _line(step) or line
        if step.opname == "COPY" and previous and "LOAD" in previous:  # as in self.v += 1
            updated = follows
        if step.opname in ("EXTENDED_ARG", "COPY"):
            continue
        is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
        if follows:
            yield (step.argval if is_attribute else None), step.opname == "STORE_ATTR", line
        elif step.opname == "STORE_ATTR" and previous == "SWAP" and updated:
            yield step.argval, True, line
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        follows = ("LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF") and names[-1] == own_name
        previous = step.opname


def stores(function: FunctionType) -> Iterator[tuple[str, int]]:
    """Each attribute that is stored, on any object, and the line."""
    return ((each.argval, _line(each)) for each in _instructions(function.__code__) if each.opname == "STORE_ATTR")


def with_helpers(function: FunctionType) -> list[FunctionType]:
    """The function, and those that it names, and so on."""
    found = [function]
    for each in found:
        names = _names(each.__code__)
        outside = [cell.cell_contents for cell in each.__closure__ or () if _is_set(cell)]
        outside += [each.__globals__[name] for name in names if name in each.__globals__]
        owners = [vars(value) for value in outside if isinstance(value, ModuleType | type)]
        for value in [*outside, *(owner[name] for owner in owners for name in names if name in owner)]:
            helper = getattr(value, "py_func", value)
            if isinstance(helper, FunctionType) and helper not in found:
                found.append(helper)
    return found


def mentions(function: FunctionType, attribute: str) -> bool:
    return any(attribute in _names(each.__code__) for each in with_helpers(function))


def random_draws(function: FunctionType) -> Iterator[str]:
    """The places where the function or a helper uses Python's or NumPy's random numbers."""

    def names_of_generators(names: dict[str, Any]) -> Iterator[str]:
        for name, value in names.items():
            if isinstance(value, Namespace):
                yield from [name] if value.module in (random, np.random) else names_of_generators(value.names)
            elif isinstance(getattr(value, "__self__", value), _GENERATORS):
                yield name

    for user, helper in Snapshot(function).helpers.items():
        for name in names_of_generators(helper.names):
            yield place(user, next((_line(each) for each in _instructions(user.__code__) if each.argval == name), 0))


def place(function: FunctionType, line: int = 0) -> str:
    """For the end of a message. Without a line, it is the function's first."""
    path, line = function.__code__.co_filename, line or function.__code__.co_firstlineno
    return f'\n  File "{path}", line {line}\n    {linecache.getline(path, line).strip()}'.rstrip()


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    return tuple(dis.get_instructions(code))


def _names(code: CodeType) -> list[str]:
    """The globals and attributes that the code uses, with those of the functions inside it."""
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def _is_set(cell: CellType) -> bool:
    """The cell of a helper that is defined after the class is still empty when the class is decorated."""
    return cell != CellType()


def _line(instruction: dis.Instruction) -> int:
    return (instruction.positions and instruction.positions.lineno) or 0
