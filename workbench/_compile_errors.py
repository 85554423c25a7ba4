"""A compile error as a few lines: the cause in the user's terms, the user's own line, and what to do.

Numba's messages list every overload that it tried, and often name no line. The line is found here from the frames of
the compiler that were at work, which hold the statement that they were typing or lowering.
"""

import difflib
import dis
import itertools
import linecache
import math
import re
import sys
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from workbench_kernels.compiling import compat
from workbench_kernels.compiling.dependencies import Helper, Namespace, Snapshot
from workbench_kernels.compiling.subscripts import quote

Place = tuple[str, int]

_MAX_CAUSE_LINES = 3
_MAX_PLACES = 3
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_SYMBOLS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_SYMBOLS |= {"lshift": "<<", "rshift": ">>", "and_": "&", "or_": "|", "xor": "^"}
_ONE_ELEMENT = "A thread works on one element at a time"
_UNSUPPORTED = (
    "Numba cannot compile something on this line. A kernel can use the math module, but no arithmetic on whole arrays, "
    'little of NumPy, and no f-strings; to print, write print("x is", x[i])'
)
# Reasons that come from overloads which have nothing to do with the user's call.
_OTHER_OVERLOADS = "Failed in|No implementation|All arguments must be Sets|Typing and implementation"
# The first pattern that Numba's message matches gives the cause. Its groups fill in the text.
_CAUSES = {
    r"(the derivative of .* is not known)": "{0}. Write it in other terms, or give tensor.elementwise a derivative=",
    r"float\d+ with a slope": "a derivative cannot be carried through this line. Use plain arithmetic on single "
    "numbers, or give tensor.elementwise a derivative=",
    r"Unsupported array index type (float\d+)": "an index must be an integer, not {0}. Divide with //, or use int()",
    r"cannot index .*?array\(\S+ (\d)d.* with (\d+) indices": "a {0}-dimensional array cannot take {1} indices",
    r">>> \w+\(.*\bDim3\b": "cuda.threadIdx, blockIdx, blockDim and gridDim each need .x, .y or .z",
    r"function (shared|local)\.array": "cuda.{0}.array takes a shape and a NumPy type. The shape must be made of "
    "literals, globals or Const parameters, with no arithmetic, and a Const needs specialize=True",
    r">>> getitem\(((?:u?int|float)\d+|bool),": "this value is a single {0}, and cannot be indexed",
    r">>> setitem\(array\(.*?\), [^,]*, (?:readonly )?array": f"an element cannot hold an array. {_ONE_ELEMENT}",
    r">>> add\(Literal\[str\]|>>> str\(": 'a kernel cannot build a string; write print("x is", x)',
    r"Only accept returning of array": "a function cannot return a new array or view to a kernel. Write x.reshape(...) "
    "or x.ravel() where it is needed",
    r"Untyped global name 'set'": "a kernel has no sets, nor the parts of NumPy that use them. To transpose, write .T",
    r"DictType": "a kernel cannot use a dict; use a tuple or an array",
    r"NRT required|_array_allocate|>>> (?:empty|zeros|ones|full|array)\(": (
        f"a kernel cannot make an array or a list, and arithmetic on whole arrays would make one. {_ONE_ELEMENT}; "
        "for scratch space use cuda.local.array or cuda.shared.array"
    ),
    r"Cannot unify (.*) and (.*) for '(?:\w*_v\d+_)?(\w+)": "{2} is {0} here and {1} elsewhere; it needs one type",
    r"Cannot bind .* due to \"TypeError: (.*)\"": "this call does not fit its function: {0}",
    r"Unknown attribute '(\w+)' of type Module\(<module '([\w.]+)'": "a kernel cannot use {1}.{0}",
    r"Unknown attribute 'astype' of type": "a kernel has no astype; convert one number at a time, as in np.int32(x[i])",
    r"Unknown attribute '(\w+)' of type (.*)": "{1} has no attribute {0!r} in a kernel",
    r"unsupported opcode \(STORE_(?:GLOBAL|DEREF)\)": "a kernel cannot assign to a global. Pass an array for the "
    "result, and use cuda.atomic.add if many threads add to it",
    r"Variable '(\w+)' is not defined": "{0} is used before it is assigned. Assigning to it makes it local, even if "
    "there is a global of that name",
    r"Invalid use of ((?:readonly )?array|UniTuple).*\nNo type info": "this is indexed with [ ], and cannot be called",
    r"Invalid use of (\w+) with.*\nNo type info": "this value is a single {0}, and not a function; leave out the ( )",
    r"Invalid use of getiter with parameters \((.*)\)": "a loop cannot go over a single {0}; write range(...)",
    r"failed to unpack ((?:u?int|float)\d+)": "a single {0} cannot be unpacked. cuda.grid(2) gives two indices",
    r">>> i?xor\(float": "^ is the exclusive or of integers; a power is written **",
    r"set_try_status": "a kernel cannot catch exceptions; test the condition with if",
    r"printing unimplemented": "a kernel can print only numbers and plain strings; print an array's elements",
    r"unsupported opcode \(IMPORT_NAME\)": "a kernel cannot import; put the import above it",
}


class Explanation(NamedTuple):
    cause: str
    places: list[Place]  # the line that failed, and then those that called it

    def __str__(self) -> str:
        return "\n".join([self.cause, *(quote(*each) for each in self.places)])


def explanation(error: BaseException, snapshots: Sequence[Snapshot]) -> Explanation:
    """For what either of Numba's compilers raised about the functions in these snapshots."""
    helpers = [helper for snapshot in snapshots for helper in snapshot.helpers.values()]
    text = plain_text(error)
    places = _places(error, text, helpers)
    found = _misnamed(error, text, helpers) or _missing_return(text, helpers, places)
    return found or Explanation(_cause(error, text), places)


def plain_text(error: BaseException) -> str:
    """The message without its colours."""
    return re.sub(r"\x1b\[[0-9;]*m", "", str(error))


def _cause(error: BaseException, text: str) -> str:
    for pattern, cause in _CAUSES.items():
        if found := re.search(pattern, text):
            return cause.format(*map(_without_literals, found.groups()))
    if found := re.search(r">>> ([\w.]+|<unknown function>)\((.*)\)", text):
        name, given = found[1], _without_literals(found[2])
        reason = re.search(rf"raised a specific error:\n\s*\w+: (?!{_OTHER_OVERLOADS})(.*)", text)
        advice = f": {reason[1]}" if reason else f". {_ONE_ELEMENT}" if "array(" in given else ""
        symbol = _SYMBOLS.get(name) or _SYMBOLS.get(name.removeprefix("i"))
        subject = f"the operator {symbol}" if symbol else {"getitem": "indexing", "setitem": "storing"}.get(name, name)
        subject = subject.replace("<unknown function>", "a conversion")
        return f"{subject} does not take ({given}) in a kernel{advice}"
    if not isinstance(error, compat.NumbaError) and isinstance(error, RuntimeError | KeyError):
        return _UNSUPPORTED
    lines = [line for line in re.split(r"\n(?:File \"|During: )", text)[0].splitlines() if line.strip()]
    told = " ".join([line.strip() for line in lines if not line.startswith("Failed in ")][:_MAX_CAUSE_LINES])
    if isinstance(error, ValueError) and "values to unpack" in text:
        return "this call has too few or too many arguments. An atomic is written cuda.atomic.add(array, index, value)"
    return told if isinstance(error, compat.NumbaError) else f"{type(error).__name__}: {told}"


def _without_literals(types: str) -> str:
    return re.sub(r"Literal\[(\w+)\]\([^)]*\)", r"\1", types)


def _places(error: BaseException, text: str, helpers: Sequence[Helper]) -> list[Place]:
    """The line that failed, and then those that called it. A user's lines are preferred to the workbench's own."""
    owners = {
        (code.co_filename, line): helper
        for helper in helpers
        for code in _codes(helper.function.__code__)
        for _, _, line in code.co_lines()
    }
    named = [(path, int(line)) for path, line in re.findall(r"(?: at|Raised from) (.+?) \((\d+)\)", text)]
    innermost: dict[Helper, Place] = {}
    for place in (*_compiler_places(error), *named):
        code = owners[place].function.__code__ if place in owners else None
        if code and (place[1] != code.co_firstlineno or code.co_name == "<lambda>"):  # a def's line says nothing
            innermost.setdefault(owners[place], place)
    places = [place for helper, place in innermost.items() if not _is_ours(helper)]
    return (places or [*innermost.values()])[:_MAX_PLACES]


def _is_ours(helper: Helper) -> bool:
    return str(helper.function.__module__).startswith(("workbench.", "workbench_kernels."))


def _missing_return(text: str, helpers: Sequence[Helper], places: Sequence[Place]) -> Explanation | None:
    """Numba complains where the None is used, which for a formula is in our code."""
    if not re.search(r">>> .*\b(none|OptionalType)\b|Cannot unify.*\bnone\b", text):
        return None
    users = [each.function.__code__ for each in helpers if not _is_ours(each)]
    calls = [each for each in places[:1] if each[0] in {code.co_filename for code in users}]
    for code in users:
        if calls and not re.search(rf"\b{re.escape(code.co_name)}\(", linecache.getline(*calls[0])):
            continue
        for before, step in itertools.pairwise(dis.get_instructions(code)):
            source = before if step.opname == "RETURN_VALUE" else step  # Python 3.12 has one instruction for both
            if step.opname.startswith("RETURN") and source.opname.endswith("_CONST") and source.argval is None:
                cause = f"{code.co_name} can end here without returning a value; every path needs a return"
                return Explanation(cause, [_place(code, step), *calls])
    return None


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


def _misnamed(error: BaseException, text: str, helpers: Sequence[Helper]) -> Explanation | None:
    """Numba calls any global that it cannot type "not defined", and fails on a ufunc with a bare KeyError."""
    undefined = re.search(
        r"name '(\w+)' is not defined|OverloadSelector.*\nDuring: .* = (?:global|freevar)\((\w+):"
        r"|assigned to variable '(\w+)' in globals",
        text,
    )
    missing = re.search(r"module '([\w.]+)' has no attribute '(\w+)'", text)
    for helper in helpers:
        for step, place in loads(helper):
            name = step.argval
            if missing and name == missing[2]:
                module = missing[1].removeprefix("quick_")  # a formula's stand-in for a module
                known = dir(sys.modules.get(module))
                return Explanation(
                    f"{module.removeprefix('numba.')} has no {name!r}{_suggestion(name, known)}", [place]
                )
            if isinstance(error, KeyError) and f"<ufunc '{getattr(_ufunc(helper, name), '__name__', '')}'>" == text:
                cause = f"NumPy's {name} cannot be called in a kernel; use an operator or the math module"
                return Explanation(cause, [place])
            if not undefined or name not in undefined.groups() or step.opname not in ("LOAD_GLOBAL", "LOAD_DEREF"):
                continue
            if name in helper.names:
                kind = type(helper.names[name]).__name__
                cause = f"{name!r} is of type {kind}; a kernel can read a number, a tuple, a NumPy array or a function"
                return Explanation(cause, [place])
            known = [*helper.function.__code__.co_varnames, *helper.function.__globals__]
            return Explanation(f"{name!r} is not defined{_suggestion(name, known)}", [place])
    return None


def _suggestion(name: str, known: Sequence[str]) -> str:
    if name in ("min", "max", "abs", "round"):
        return f". Python's own {name} works here"
    closest = difflib.get_close_matches(name, known, 1, cutoff=0.75)
    if not closest and hasattr(math, name):
        closest = [f"math.{name}"]
    return f". Did you mean {closest[0]!r}?" if closest else ""


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes(inner)


def loads(helper: Helper) -> Iterator[tuple[dis.Instruction, Place]]:
    """Where the function reads a global, a closure's variable or an attribute."""
    for code in _codes(helper.function.__code__):
        for step in dis.get_instructions(code):
            if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD"):
                yield step, _place(code, step)


def _place(code: CodeType, step: dis.Instruction) -> Place:
    return code.co_filename, (step.positions and step.positions.lineno) or code.co_firstlineno


def _ufunc(helper: Helper, name: str) -> np.ufunc | None:
    scopes: list[Any] = [helper, *(each for each in helper.names.values() if isinstance(each, Namespace))]
    return next((found for each in scopes if isinstance(found := each.names.get(name), np.ufunc)), None)
