"""Marking a user's function, so that it is compiled with checks inside a built-in loop or kernel that has none.

    step = safety.checked(step)      # and then call it from a `cpu.compiled` loop or a kernel, like any helper

In a marked function a bad index raises IndexError and endless recursion RecursionError, each with the user's line, and
on the CPU Ctrl-C ends a loop. `cpu_checks` adds the checks for the CPU, and the launcher's `instrumentation` for a GPU.

The mark is an unused constant in the function's code, so it travels with every copy and is part of every cache key.
"""

import dis
import functools
import itertools
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from workbench_kernels import cpu
from workbench_kernels.compiling import dependencies, subscripts
from workbench_kernels.compiling.dependencies import CHECKED, Helper, Snapshot


def checked(function: Callable[..., Any]) -> Callable[..., Any]:
    """A marked copy of a function and its helpers, or the function itself if nothing in them can go wrong.

    The copy keeps the globals as they are now. Call this again to follow an edit: it gives the same copy until then.
    """
    return _latest(getattr(function, "py_func", function)).copy() or function


def needs_checks(snapshot: Snapshot) -> bool:
    return snapshot.is_recursive or any(_can_fail(each.__code__) for each in snapshot.helpers)


def mark(function: FunctionType) -> None:
    """Mark this one function, in place."""
    code = function.__code__
    # The checks name their lines, so compiled code must not be shared with the same function in another place.
    place = f"{code.co_filename}:{code.co_firstlineno}:{code.co_linetable.hex()}"
    function.__code__ = code.replace(co_consts=(*code.co_consts, CHECKED, place))


class _Latest:
    def __init__(self, function: FunctionType) -> None:
        self._function = function
        self._made: tuple[Snapshot, FunctionType | None] | None = None

    def copy(self) -> FunctionType | None:
        if self._made is None or not self._made[0].is_current():
            snapshot = Snapshot(self._function)
            copy = dependencies.private_copy(snapshot.root, {}, self._wrap) if needs_checks(snapshot) else None
            self._made = snapshot, copy
        return self._made[1]

    def _wrap(self, helper: Helper, copy: FunctionType) -> Any:
        is_root = helper.function is self._function
        if helper.options is not None and not is_root:  # compiled code of its own, which says whether it is checked
            return cpu.Compiled(copy, helper.options)
        mark(copy)
        vars(copy).update(vars(helper.function) if is_root else {})
        # Inlined before typing, the root would become part of its unchecked caller.
        vars(copy).update(inline_before_typing=helper.inline and not is_root)
        return copy


_latest = functools.lru_cache(maxsize=256)(_Latest)


def _can_fail(code: CodeType) -> bool:
    """Whether it indexes, loops, raises, or takes a power whose exponent may be a negative integer."""
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        if any(word in step.opname for word in ("SUBSCR", "BACKWARD", "RAISE")) or step.argrepr == "[]":
            return True
        if step.argrepr in ("**", "**=") and (step.is_jump_target or not _is_safe_exponent(before)):
            return True
    names_a_power = any(each.__name__ in code.co_names for each in subscripts.POWERS)
    return names_a_power or any(_can_fail(each) for each in code.co_consts if isinstance(each, CodeType))


def _is_safe_exponent(step: dis.Instruction) -> bool:
    """Whether it loads a literal that is a float, or is not negative."""
    value = step.argval if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") else None
    return isinstance(value, float) or (isinstance(value, int) and value >= 0)
