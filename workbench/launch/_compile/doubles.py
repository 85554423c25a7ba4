"""Where a kernel's float64 values come from, for the double-precision lint.

The PTX shows the lines that compute in float64, but the line to change is often another, such as `total = 0.0`. So the
typed statements are followed back from each float64 operation to where a float64 first appears.
"""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from workbench_kernels.compiling.compat import types

_LOG_PREFIX = "float64 origin: "
_CONSTANTS = ("Const", "Global", "FreeVar")


class Origin(NamedTuple):
    path: str
    line: int
    advice: str
    used_at: int  # the line of an operation that it makes float64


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

    def is_double(variable: Any) -> bool:
        return bool(types.unliteral(typemap[variable.name]) == types.float64)

    def follow(statement: Any, seen: set[int]) -> Iterator[tuple[Any, str]]:
        if id(statement) in seen:
            return
        seen.add(id(statement))
        value = statement.value
        operands = [value] if type(value).__name__ == "Var" else value.list_vars() if hasattr(value, "op") else []
        if doubles := [each for each in operands if is_double(each)]:
            for earlier in (each for operand in doubles for each in assignments.get(operand.name, ())):
                yield from follow(earlier, seen)
        elif advice := _advice(value, [types.unliteral(typemap[each.name]) for each in operands]):
            yield statement.loc, advice

    for statement in (each for group in assignments.values() for each in group):
        value = statement.value
        if getattr(value, "op", None) not in ("binop", "inplace_binop", "call") or not signatures.get(value):
            continue
        is_cast = value.op == "call" and isinstance(typemap[value.func.name], types.NumberClass)
        if is_double(statement.target) or (types.float64 in signatures[value].args and not is_cast):
            for place, advice in follow(statement, set()):
                yield Origin(place.filename, place.line, advice, statement.loc.line)


def _advice(value: Any, operands: list[Any]) -> str | None:
    """For a value that is float64, though nothing that it is made from is."""
    has_integer = any(isinstance(each, types.Integer | types.Boolean) for each in operands)
    if type(value).__name__ in _CONSTANTS:
        name = getattr(value, "name", None)
        if name is not None and re.fullmatch(r"argument\d+", name):
            return "a Const[float] is float64; annotate it Const[np.float32]"
        return f"{name or value.value} is float64; write np.float32({name or value.value})"
    operation = getattr(value, "op", None)
    if operation in ("binop", "inplace_binop") and has_integer:
        if any(isinstance(each, types.Float) for each in operands):
            return "an integer makes float32 arithmetic float64; put np.float32(...) around the integer"
        return "dividing integers gives float64; use //, or put np.float32(...) around both"
    if operation == "getattr":
        return f"{value.attr} is float64; put np.float32(...) around it"
    if operation == "call":
        return "this call gives float64" + ("; put np.float32(...) around its integer arguments" if has_integer else "")
    return None
