"""Where a kernel's float64 values come from, for the double-precision lint.

The PTX shows the lines that compute in float64, but the line to change is often another, such as `total = 0.0`. So the
typed statements are followed back from each float64 operation to where a float64 first appears.
"""

import contextlib
import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from workbench_kernels.compiling import rewriting
from workbench_kernels.compiling.compat import types

_LOG_PREFIX = "float64 origin: "
_CONSTANTS = ("Const", "Global", "FreeVar")
_DOUBLES = types.float64, types.complex128
_GIVES_DOUBLE = "this call gives float64"
SLOW_PATH = (
    "sin, cos and tan keep a slow path for huge arguments, which others do not take; fastmath=True leaves it out, "
    "at some cost in accuracy"
)
# These use float64 inside, even when they are given float32.
_CALLS: dict[Any, str] = {
    **dict.fromkeys((math.sin, math.cos, math.tan), SLOW_PATH),
    round: "round works in float64; numba.cuda.libdevice.rintf rounds a float32 to a whole one",
}


class Origin(NamedTuple):
    path: str
    line: int
    advice: str
    used_at: int  # the line of an operation that it makes float64
    is_cured_by_literals: bool


@contextlib.contextmanager
def tracing() -> Iterator[dict[str, Any]]:
    """Note the origins on each LLVM module that is lowered in this block. It gives empty `copies` to compile into."""
    from numba.cuda.core.compiler_lock import global_compiler_lock
    from numba.cuda.lowering import BaseLower

    def lower_and_trace(lower: Any) -> None:
        lower.module.double_origins = list(_origins(lower.blocks, lower.fndesc.typemap, lower.fndesc.calltypes))
        lower_plainly(lower)

    with global_compiler_lock:
        lower_plainly, BaseLower.lower = BaseLower.lower, lower_and_trace
        try:
            yield {}
        finally:
            BaseLower.lower = lower_plainly


def as_log(modules: Iterable[Any]) -> str:
    """Lines to add to the assembler's log, with which they are cached."""
    origins = dict.fromkeys(each for module in modules for each in getattr(module, "double_origins", ()))
    return "".join(f"\n{_LOG_PREFIX}{json.dumps(each)}" for each in origins)


def from_log(log: str) -> list[Origin]:
    return [Origin(*json.loads(each)) for each in re.findall(f"^{_LOG_PREFIX}(.*)", log, re.MULTILINE)]


def _origins(blocks: dict[int, Any], typemap: Any, signatures: Any) -> Iterator[Origin]:
    assignments: dict[str, list[Any]] = {}
    for statement in (each for block in blocks.values() for each in block.body if type(each).__name__ == "Assign"):
        assignments.setdefault(statement.target.name, []).append(statement)

    # With literals=, a literal or an integer is float64 only because something else is.
    values = [each.value for group in assignments.values() for each in group]
    has_literals = any(type(each).__name__ == "Global" and each.name == rewriting.INSERTED for each in values)

    def is_double(variable: Any) -> bool:
        return types.unliteral(typemap[variable.name]) in _DOUBLES

    def is_cast(value: Any) -> bool:
        return getattr(value, "op", None) == "call" and isinstance(typemap[value.func.name], types.NumberClass)

    def follow(statement: Any, seen: set[int]) -> Iterator[tuple[Any, str, bool]]:
        if id(statement) in seen:
            return
        seen.add(id(statement))
        value = statement.value
        operands = [value] if type(value).__name__ == "Var" else value.list_vars() if hasattr(value, "op") else []
        if doubles := [each for each in operands if is_double(each)]:
            for earlier in (each for operand in doubles for each in assignments.get(operand.name, ())):
                yield from follow(earlier, seen)
        elif is_cast(value):
            yield statement.loc, f"this converts to {typemap[statement.target.name]}", False
        elif not has_literals and (advice := _advice(value, [types.unliteral(typemap[v.name]) for v in operands])):
            yield statement.loc, advice, advice != _GIVES_DOUBLE

    for statement in (each for group in assignments.values() for each in group):
        value = statement.value
        if getattr(value, "op", None) not in ("binop", "inplace_binop", "call") or not signatures.get(value):
            continue
        line, takes_double = statement.loc.line, any(each in _DOUBLES for each in signatures[value].args)
        if is_double(statement.target) or (takes_double and not is_cast(value)):
            for place, advice, is_cured in follow(statement, set()):
                yield Origin(place.filename, place.line, advice, line, is_cured)
        elif value.op == "call" and (callee := getattr(typemap[value.func.name], "typing_key", None)) in _CALLS:
            yield Origin(statement.loc.filename, line, _CALLS[callee], line, False)


def _advice(value: Any, operands: list[Any]) -> str | None:
    """For a value that is float64, though nothing that it is made from is."""
    has_integer = any(isinstance(each, types.Integer | types.Boolean) for each in operands)
    if type(value).__name__ in _CONSTANTS:
        name = getattr(value, "name", None)
        if name is not None and re.fullmatch(r"argument\d+", name):
            return "a Const[float] is float64; annotate it Const[np.float32]"
        wide, narrow = ("complex128", "complex64") if isinstance(value.value, complex) else ("float64", "float32")
        return f"{name or value.value} is {wide}; write np.{narrow}({name or value.value})"
    operation = getattr(value, "op", None)
    if operation in ("binop", "inplace_binop") and has_integer:
        if any(isinstance(each, types.Float) for each in operands):
            return "an integer makes float32 arithmetic float64; put np.float32(...) around the integer"
        return "dividing integers gives float64; use //, or put np.float32(...) around both"
    if operation == "getattr":
        return f"{value.attr} is float64; put np.float32(...) around it"
    if operation == "call":
        return _GIVES_DOUBLE + ("; put np.float32(...) around its integer arguments" if has_integer else "")
    return None
