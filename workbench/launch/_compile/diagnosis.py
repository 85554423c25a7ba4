"""A kernel's `CompileError`, with what only its parameters can explain."""

import linecache
import random
import re
from collections.abc import Sequence

import numpy as np

from workbench._compile_errors import Place, explanation, loads, plain_text
from workbench.launch._call.checks import Argument
from workbench.launch.errors import CompileError
from workbench_kernels.compiling.dependencies import Namespace, Snapshot
from workbench_kernels.compiling.subscripts import quote
from workbench_kernels.params import Kind

_WRITTEN_NAME = r"(?:^\s*|:\s+)(\w+)\[.*\]\s*[-+*/%&|^<>]*=(?!=)|atomic\.\w+\(\s*(\w+)"


def explain(kernel: str, error: BaseException, arguments: Sequence[Argument], snapshot: Snapshot) -> CompileError:
    """The error to raise for what the compiler raised. Numba's own message is kept as its `details`."""
    text, explained = plain_text(error), explanation(error, [snapshot])
    if re.search(r">>> \w*setitem\(readonly array|writes to a readonly array|modify readonly array", text):
        explained = explained._replace(cause=_read_only(explained.places, arguments, snapshot) or explained.cause)
    if not explained.places:
        code = snapshot.root.function.__code__
        explained.places.append((code.co_filename, code.co_firstlineno))
    found = CompileError(f"{kernel} does not compile: {explained}")
    found.details = text
    return found


def _read_only(places: Sequence[Place], arguments: Sequence[Argument], snapshot: Snapshot) -> str:
    """Numba does not say which array it was. It is the one that the line stores to, or else one that the lines name."""
    causes = {}
    for helper in snapshot.helpers.values():
        for name, value in helper.names.items():
            if isinstance(value, np.ndarray):
                causes[name] = f"a global array ({name}) is compiled in, and cannot be written; pass it as an argument"
    for parameter, value in arguments:
        if parameter.kind is Kind.IN or (parameter.kind is Kind.CONST and isinstance(value, np.ndarray)):
            what = "an In parameter" if parameter.kind is Kind.IN else "a Const"
            causes[parameter.name] = f"{what} ({parameter.name}) cannot be written; annotate it Out, InOut or Atomic"
    lines = "".join(linecache.getline(*each) for each in places)
    written = [name for found in re.findall(_WRITTEN_NAME, lines)[:1] for name in found if name in causes]
    named = [name for name in causes if re.search(rf"\b{re.escape(name)}\b", lines)]
    return ". Or ".join(causes[name] for name in written or named or causes)


def refuse_random_numbers(kernel: str, snapshot: Snapshot) -> None:
    """This must come first: Numba-CUDA recurses for ever on NumPy's, and afterwards compiles nothing."""
    for helper in snapshot.helpers.values():
        used = list(helper.names.items())
        for name, value in used:
            if isinstance(value, Namespace):
                used += value.names.items()
            elif isinstance(getattr(value, "__self__", None), np.random.RandomState | random.Random):
                place = next(place for step, place in loads(helper) if step.argval == name)
                raise CompileError(
                    f"{kernel} does not compile: a kernel cannot use NumPy's or Python's random numbers. Pass an array "
                    f"of them, or use numba.cuda.random\n{quote(*place)}"
                )
