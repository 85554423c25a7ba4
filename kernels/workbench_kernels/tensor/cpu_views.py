"""One compiled form of a CPU loop for arrays of every layout."""

import functools
import inspect
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from numba import typeof, types

from workbench_kernels import cpu


def cpu_loop_for_views(*outputs: str, allocates: bool = True) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Like `cpu.compiled`, which would compile again for each mix of contiguous, strided and read-only arguments.

    A parameter named `scratch` keeps its own type.
    """

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        loop = cpu.compiled(fastmath={"contract"}, allocates=allocates, boundscheck=False)(function)
        names = tuple(inspect.signature(function).parameters)
        entries: WeakKeyDictionary[Any, Callable[..., None]] = WeakKeyDictionary()  # an edit brings a new dispatcher

        @functools.wraps(function)
        def call(*arguments: Any) -> None:
            dispatcher = loop.dispatcher
            if dispatcher not in entries:
                named = zip(names, map(typeof, arguments), strict=True)
                kinds = [kind if name == "scratch" else _general(kind, name in outputs) for name, kind in named]
                entries[dispatcher] = dispatcher.compile(tuple(kinds))
            entries[dispatcher](*arguments)

        setattr(call, "py_func", function)  # noqa: B010  (for profiles)
        return call

    return decorate


def _general(kind: Any, is_output: bool) -> Any:
    if isinstance(kind, types.BaseTuple) and len(kind):
        return types.BaseTuple.from_types(
            [_general(each, False) for each in kind], getattr(kind, "instance_class", None)
        )
    return kind.copy(layout="A", readonly=not is_output) if isinstance(kind, types.Array) else kind
