"""Making a repeated call cheap."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from workbench._runtime.arrays import on_gpu
from workbench.tensor._repeating.recipes import Recipes
from workbench.tensor._repeating.wrappers import Wrapper
from workbench.tensor.operation import profiled

P = ParamSpec("P")
R = TypeVar("R")


def remembered(function: Callable[P, R]) -> Callable[P, R]:
    """Make a wrapper cheap to call on a GPU, by remembering its checks and launches for each layout of its arguments.

    A later call whose arrays have the same shapes, strides, types and overlaps, and whose other arguments are equal,
    only allocates and launches. That is done only for a wrapper that does nothing but use an `Operation` and kernels.
    If it prints, writes to elements or calls CuPy or NumPy, it runs in full each time. Keep NumPy work
    for the CPU in a helper whose name ends in `_on_cpu`. This includes `profiled`.

    >>> @tensor.remembered
    ... def normalised_twice(x):
    ...     return tensor.softmax(tensor.softmax(x))
    >>> normalised_twice(tensor.zeros((2, 8))).shape
    (2, 8)
    """
    general = profiled(function)
    latest: tuple[Wrapper, Recipes] | None = None

    def recipes() -> Recipes:
        nonlocal latest
        if latest is None or not latest[0].is_current():
            wrapper = Wrapper(function)
            latest = wrapper, Recipes(general, wrapper.only_launches)
        return latest[1]

    @functools.wraps(function)
    def operation(*arguments: Any, **keywords: Any) -> Any:
        if arguments and on_gpu(arguments[0]):
            return recipes().call(arguments, keywords)
        return general(*arguments, **keywords)

    # With its owner, because `functools.wraps` would hand the attribute on to a function that does more.
    vars(operation)["_recipes"] = operation, recipes
    return operation


def recipes_of(operation: Callable[..., Any]) -> Recipes:
    """For a caller that describes the arrays itself."""
    owner, recipes = getattr(operation, "_recipes", (None, None))
    return recipes() if owner is operation else Recipes(operation, can_repeat=False)  # type: ignore[misc]
