"""Loops on the runtime's intra-op thread pool."""

from collections.abc import Callable
from ctypes import byref
from typing import Any

from workbench.operators._native import guard
from workbench.operators._native.api import api, check


def run(context: int, total: int, batches: int, body: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    if type(body).__module__.startswith("numba."):
        from workbench.operators import _compiled_loop

        if _compiled_loop.accepts(body):
            return check(_compiled_loop.run(context, total, batches, body, arguments))
    errors: list[BaseException] = []
    loop = guard.Loop((lambda index: body(index, *arguments)) if arguments else body, errors)
    check(api.KernelContext_ParallelFor(context, guard.fronts()["step"], total, batches, byref(loop)))
    # An interrupt must not be lost because another thread happened to fail first.
    errors.sort(key=lambda error: not isinstance(error, KeyboardInterrupt))
    del errors[1:]
    if errors:
        raise errors.pop()
