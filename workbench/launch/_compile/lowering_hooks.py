"""Stepping into Numba's lowering, so that `instrumentation` sees each statement of the functions that are checked."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

from workbench.launch._compile.instrumentation import Checker, Checks
from workbench_kernels.compiling import subscripts
from workbench_kernels.compiling.compat import types
from workbench_kernels.compiling.dependencies import Snapshot, is_checked

_MAX_HELPERS = 1024

# Checked helpers are shared between kernels too, but they hold line numbers, which a digest does not cover.
_helpers: dict[Hashable, dict[str, Any]] = {}
_places: dict[str, tuple[Any, ...]] = {}


@contextlib.contextmanager
def checking(snapshot: Snapshot, settings: Hashable, wanted: Checks) -> Iterator[dict[str, Any]]:
    """Add checks to the functions that are lowered in this block. It gives the `copies` to compile them into."""
    from numba.cuda.core.callconv import MinimalCallConv
    from numba.cuda.core.compiler_lock import global_compiler_lock
    from numba.cuda.lowering import Lower

    codes = {helper.digest: helper.function.__code__ for helper in snapshot.helpers.values()}
    places = {digest: (code.co_filename, code.co_firstlineno, code.co_linetable) for digest, code in codes.items()}
    if len(_places) > _MAX_HELPERS or any(_places.get(digest, place) != place for digest, place in places.items()):
        _helpers.clear()
        _places.clear()
    _places.update(places)
    copies = _helpers.setdefault((settings, wanted), {})

    def is_helper(function: Any) -> bool:
        return any(function is each.py_func for each in copies.values())

    def checker_for(lower: Any) -> Checker | None:
        function = lower.func_ir.func_id.func
        if is_checked(function) and wanted is not Checks.ALL:
            return Checker(lower, False, Checks.MARKED_FUNCTIONS)
        # Numba's own functions, and plain equivalents, are shared with kernels that have no checks.
        is_entry = any(function.__globals__.get("body") is each for each in copies.values())
        if wanted is not Checks.MARKED_FUNCTIONS and (is_entry or is_helper(function)):
            return Checker(lower, not is_helper(function), wanted)
        return None

    def lower_with_checks(lower: Any, statement: Any) -> None:
        if not hasattr(lower.builder, "checks"):
            lower.builder.checks = checker_for(lower)
        lower.builder.callee = subscripts.callee_in(lower, statement)
        if checks := lower.builder.checks:
            checks.lower(statement, lambda: lower_plainly(lower, statement))
        else:
            lower_plainly(lower, statement)

    def propagate_with_check(convention: Any, builder: Any, status: Any) -> None:
        """After a call that has raised."""
        checks, callee = getattr(builder, "checks", None), getattr(builder, "callee", None)
        called = callee.dispatcher.py_func if isinstance(callee, types.Dispatcher) else None
        if called and is_checked(called) and not (checks and checks.is_marked):
            return
        if checks and not is_helper(called) and not isinstance(callee, types.RecursiveCall):
            checks.raised(ValueError, ("a call on this line refused its arguments",))
        propagate_plainly(convention, builder, status)

    def raise_with_check(
        convention: Any, builder: Any, kind: Any, exc_args: Any = None, *rest: Any, **keywords: Any
    ) -> None:
        if checks := getattr(builder, "checks", None):
            checks.raised(kind, exc_args or ())
        raise_plainly(convention, builder, kind, exc_args, *rest, **keywords)

    with global_compiler_lock:
        lower_plainly, Lower.lower_inst = Lower.lower_inst, lower_with_checks
        raise_plainly, MinimalCallConv.return_user_exc = MinimalCallConv.return_user_exc, raise_with_check
        propagate_plainly = MinimalCallConv.return_status_propagate
        MinimalCallConv.return_status_propagate = propagate_with_check
        try:
            yield copies
        finally:
            Lower.lower_inst, MinimalCallConv.return_user_exc = lower_plainly, raise_plainly
            MinimalCallConv.return_status_propagate = propagate_plainly
