"""Saying in a few lines why a formula does not compile."""

import re
from collections.abc import Sequence

from workbench._compile_errors import explanation, plain_text
from workbench.launch import CompileError
from workbench_kernels.compiling.dependencies import Snapshot
from workbench_kernels.compiling.subscripts import quote


def explained(name: str, error: Exception, snapshots: Sequence[Snapshot], partials: int) -> CompileError:
    """`snapshots` are of the user's functions, the formula first. `partials` is how many values the derivative owes."""
    if isinstance(error, CompileError):
        found = error
    else:
        found = CompileError(f"{name} does not compile: {explanation(error, snapshots)}")
        found.details = plain_text(error)
    codes = [helper.function.__code__ for each in snapshots for helper in each.helpers.values()]
    lines = {quote(code.co_filename, line) for code in codes for _, _, line in code.co_lines() if line}
    if not lines.isdisjoint(str(found).splitlines()):
        return found
    # The user's lines compile, so the trouble is with what they return.
    if re.search("failed to unpack|wrong tuple length", found.details):
        return CompileError(f"{name}: the derivative must return {partials} values, one for each array parameter")
    if re.search(r"<unknown function>\(|NRT required|_array_allocate", found.details):
        return CompileError(f"{name}: the formula must return one number, and so must the derivative of one array")
    return found
