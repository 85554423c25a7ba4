"""A compile error as a few lines: the cause in the user's terms, the user's own line, and what to do.

Numba's messages list every overload that it tried, and often name no line. The line is found here from the frames of
the compiler that were at work, which hold the statement that they were typing or lowering.
"""

import difflib
import dis
import random
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np

import workbench_kernels
from workbench.launch._call.checks import Argument
from workbench.launch._compile.failures import quote
from workbench.launch.errors import CompileError
from workbench_kernels.compiling import compat
from workbench_kernels.compiling.dependencies import Helper, Namespace, Snapshot
from workbench_kernels.params import Kind

Place = tuple[str, int]

_MAX_CAUSE_LINES = 3
_MAX_PLACES = 3
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_SYMBOLS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_SYMBOLS |= {"lshift": "<<", "rshift": ">>", "and_": "&", "or_": "|", "xor": "^"}
_ONE_ELEMENT = "A thread works on one element at a time; for scratch space use cuda.local.array or cuda.shared.array"
# The first pattern that Numba's message matches gives the cause. Its groups fill in the text.
_CAUSES = {
    r"Unsupported array index type (float\d+)": "an index must be an integer, not {0}. Divide with //, or use int()",
    r"cannot index .*?array\(\S+ (\d)d.* with (\d+) indices": "a {0}-dimensional array cannot take {1} indices",
    r">>> \w+\(.*\bDim3\b": "cuda.threadIdx, blockIdx, blockDim and gridDim each need .x, .y or .z",
    r"function (shared|local)\.array": "cuda.{0}.array takes a shape and a NumPy type. The shape must be made of "
    "literals, globals or Const parameters, with no arithmetic, and a Const needs specialize=True",
    r">>> getitem\(((?:u?int|float)\d+|bool),": "this value is a single {0}, and cannot be indexed",
    r">>> setitem\(array\(.*?\), [^,]*, (?:readonly )?array": f"an element cannot hold an array. {_ONE_ELEMENT}",
    r">>> add\(Literal\[str\]|>>> str\(": 'a kernel cannot build a string; write print("x is", x)',
    r"NRT required|_array_allocate|>>> (?:empty|zeros|ones|full|array)\(": "a kernel cannot make an array or a list, "
    f"and arithmetic on whole arrays would make one. {_ONE_ELEMENT}",
    r"Cannot unify (.*) and (.*) for '(?:\w*_v\d+_)?(\w+)": "{2} is {0} here and {1} elsewhere; it needs one type",
    r"Cannot bind .* due to \"TypeError: (.*)\"": "this call does not fit its function: {0}",
    r"Unknown attribute '(\w+)' of type (.*)": "{1} has no attribute {0!r} in a kernel",
    r"unsupported opcode \(IMPORT_NAME\)": "a kernel cannot import; put the import above it",
}


def explain(kernel: str, error: BaseException, arguments: Sequence[Argument], snapshot: Snapshot) -> CompileError:
    """The error to raise for what the compiler raised. Numba's own message is kept as its `details`."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    places = _places(error, text, snapshot)
    if misnamed := _misnamed(error, text, snapshot):
        cause, places = misnamed[0], [misnamed[1]]
    elif "readonly array" in text and re.search("setitem|store|atomic", text):
        read = ", ".join(each.parameter.name for each in arguments if each.parameter.kind is Kind.IN)
        cause = f"an In parameter ({read}) or a constant array cannot be written; annotate it Out, InOut or Atomic"
    else:
        cause = _cause(error, text)
    found = CompileError("\n".join([f"{kernel} does not compile: {cause}", *(quote(*each) for each in places)]))
    found.details = text
    return found


def refuse_random_numbers(kernel: str, snapshot: Snapshot) -> None:
    """This must come first: Numba-CUDA recurses for ever on NumPy's, and afterwards compiles nothing."""
    for helper in snapshot.helpers.values():
        used = list(helper.names.items())
        for name, value in used:
            if isinstance(value, Namespace):
                used += value.names.items()
            elif isinstance(getattr(value, "__self__", None), np.random.RandomState | random.Random):
                place = next(place for step, place in _loads(helper) if step.argval == name)
                raise CompileError(
                    f"{kernel} does not compile: a kernel cannot use NumPy's or Python's random numbers. Pass an array "
                    f"of them, or use numba.cuda.random\n{quote(*place)}"
                )


def _cause(error: BaseException, text: str) -> str:
    for pattern, cause in _CAUSES.items():
        if found := re.search(pattern, text):
            return cause.format(*map(_without_literals, found.groups()))
    if found := re.search(r">>> ([\w.]+)\((.*)\)", text):
        name, given = found[1], _without_literals(found[2])
        reason = re.search(r"raised a specific error:\n\s*\w+: (?!Failed in|No implementation)(.*)", text)
        symbol = _SYMBOLS.get(name) or _SYMBOLS.get(name.removeprefix("i"))
        subject = f"the operator {symbol}" if symbol else {"getitem": "indexing", "setitem": "storing"}.get(name, name)
        return f"{subject} does not take ({given}) in a kernel" + (f": {reason[1]}" if reason else "")
    if not isinstance(error, compat.NumbaError) and isinstance(error, RuntimeError | KeyError):
        return "Numba-CUDA fails on a call here. Kernels can use the math module, but little of NumPy"
    lines = [line for line in re.split(r"\n(?:File \"|During: )", text)[0].splitlines() if line.strip()]
    told = " ".join([line.strip() for line in lines if not line.startswith("Failed in ")][:_MAX_CAUSE_LINES])
    return told if isinstance(error, compat.NumbaError) else f"{type(error).__name__}: {told}"


def _without_literals(types: str) -> str:
    return re.sub(r"Literal\[(\w+)\]\([^)]*\)", r"\1", types)


def _places(error: BaseException, text: str, snapshot: Snapshot) -> list[Place]:
    """The line that failed, and then those that called it. A user's lines are preferred to the workbench's own."""
    owners = {
        (code.co_filename, line): helper
        for helper in snapshot.helpers.values()
        for code in _codes(helper.function.__code__)
        for _, _, line in code.co_lines()
    }
    named = [(path, int(line)) for path, line in re.findall(r"(?: at|Raised from) (.+?) \((\d+)\)", text)]
    innermost: dict[Helper, Place] = {}
    for place in (*_compiler_places(error), *named):
        if place in owners and place[1] != owners[place].function.__code__.co_firstlineno:
            innermost.setdefault(owners[place], place)
    ours = Path(workbench_kernels.__file__).parent
    places = [each for each in innermost.values() if not Path(each[0]).is_relative_to(ours)] or [*innermost.values()]
    root = snapshot.root.function.__code__
    return places[:_MAX_PLACES] or [(root.co_filename, root.co_firstlineno)]


def _compiler_places(error: BaseException | None) -> Iterator[Place]:
    """Innermost first. Numba's statements, and the constraints that it types them with, each have a `loc`."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.insert(0, error)
        error = error.__cause__ or error.__context__
    for link in chain:
        frames, step = [], link.__traceback__
        while step is not None:
            frames.append(step.tb_frame)
            step = step.tb_next
        held = [frame.f_locals.get(name) for frame in reversed(frames) for name in ("inst", "stmt", "expr", "self")]
        for each in (link, *held):
            place: Any = getattr(each, "__dict__", {}).get("loc")
            if hasattr(place, "filename"):
                yield place.filename, place.line


def _misnamed(error: BaseException, text: str, snapshot: Snapshot) -> tuple[str, Place] | None:
    """Numba calls any global that it cannot type "not defined", and fails on a ufunc with a bare KeyError."""
    undefined = re.search(
        r"name '(\w+)' is not defined|OverloadSelector.*\nDuring: .* = (?:global|freevar)\((\w+):", text
    )
    missing = re.search(r"module '([\w.]+)' has no attribute '(\w+)'", text)
    for helper in snapshot.helpers.values():
        for step, place in _loads(helper):
            name = step.argval
            if missing and name == missing[2]:
                module = missing[1].removeprefix("numba.")
                return f"{module} has no {name!r}{_suggestion(name, dir(sys.modules.get(missing[1])))}", place
            if isinstance(error, KeyError) and f"<ufunc '{getattr(_ufunc(helper, name), '__name__', '')}'>" == text:
                return f"NumPy's {name} cannot be called in a kernel; use an operator or the math module", place
            if not undefined or name not in undefined.groups() or step.opname not in ("LOAD_GLOBAL", "LOAD_DEREF"):
                continue
            if name in helper.names:
                kind = type(helper.names[name]).__name__
                return (
                    f"{name!r} is of type {kind}; a kernel can read a number, a tuple, a NumPy array or a function",
                    place,
                )
            known = [*helper.function.__code__.co_varnames, *helper.function.__globals__]
            return f"{name!r} is not defined{_suggestion(name, known)}", place
    return None


def _suggestion(name: str, known: Sequence[str]) -> str:
    closest = difflib.get_close_matches(name, known, 1, cutoff=0.75)
    return f". Did you mean {closest[0]!r}?" if closest else ""


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes(inner)


def _loads(helper: Helper) -> Iterator[tuple[dis.Instruction, Place]]:
    for code in _codes(helper.function.__code__):
        for step in dis.get_instructions(code):
            if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD"):
                yield step, (code.co_filename, (step.positions and step.positions.lineno) or code.co_firstlineno)


def _ufunc(helper: Helper, name: str) -> np.ufunc | None:
    scopes: list[Any] = [helper, *(each for each in helper.names.values() if isinstance(each, Namespace))]
    return next((found for each in scopes if isinstance(found := each.names.get(name), np.ufunc)), None)
