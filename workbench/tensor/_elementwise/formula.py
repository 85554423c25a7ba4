"""An elementwise formula and its derivative as they stand now, and the functions that are compiled from them."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench.tensor._elementwise import errors, fast_math
from workbench.tensor._elementwise.mapping import Mapping
from workbench_kernels.compiling.dependencies import Snapshot

Function = Callable[..., Any]


class Formula:
    """It is never updated: after an edit `is_current()` is False, and its owner makes a new one."""

    def __init__(self, name: str, function: Any, derivative: Any) -> None:
        self._name = name
        self._snapshots = [Snapshot(each) for each in (function, derivative) if each is not None]
        # One look at both is quicker than a look at each.
        both: Any = lambda: (function, derivative)  # noqa: E731
        self.is_current = Snapshot(both).is_current
        self.digest = "".join(each.root.digest[:32] for each in self._snapshots)
        self.signature = inspect.signature(function)
        self.names = tuple(self.signature.parameters)
        self.defaults = function.__defaults__ or ()
        self.required = len(self.names) - len(self.defaults)
        # Each instance has caches of its own, which end with it.
        self.forward, self.backward = functools.cache(self._forward), functools.cache(self._backward)
        self.scalar = functools.cache(self._scalar)

    def renew(self, same: "Formula") -> None:
        """Keep what is compiled, after a redefinition that has changed nothing."""
        self.is_current = same.is_current

    def _scalar(self, on_gpu: bool) -> Function:
        """The formula as a function of its required parameters."""
        required = [f"x{i}" for i in range(self.required)]
        body = f"float32(f({self._with_defaults(required)}))"
        return _define(", ".join(required), [f"return {body}"], **self._scope(on_gpu))

    def _forward(self, is_array: tuple[bool, ...]) -> Mapping:
        """For a call in which these parameters are arrays, and the others numbers."""
        lines = [f"return (float32(f({_arguments(is_array, 0)})),)"]
        return self._mapping(self._name, lines, sum(is_array), 1, is_array.count(False))

    def _backward(self, is_array: tuple[bool, ...]) -> Mapping:
        """From dy and then the arrays, to each array's gradient."""
        partials = ", ".join(f"d{i}" for i in range(self.required))
        gradients = "".join(f"x[0] * float32(d{i}), " for i, each in enumerate(is_array) if each)
        lines = [f"{partials} = df({_arguments(is_array, 1)})", f"return {gradients}"]
        return self._mapping(f"{self._name}_backward", lines, 1 + sum(is_array), sum(is_array), is_array.count(False))

    @functools.cached_property
    def gated(self) -> Mapping:
        """From (gate, up) to f(gate) * up."""
        lines = [f"return (float32(f({self._with_defaults(['x[0]'])})) * x[1],)"]
        return self._mapping(f"gated_{self._name}", lines, 2, 1, 0)

    @functools.cached_property
    def gated_backward(self) -> Mapping:
        """From (dy, gate, up) to the gradients of gate and up."""
        gate = self._with_defaults(["x[1]"])
        lines = [f"return x[0] * x[2] * float32(df({gate})), x[0] * float32(f({gate}))"]
        return self._mapping(f"gated_{self._name}_backward", lines, 3, 2, 0)

    def _with_defaults(self, required: Sequence[str]) -> str:
        return ", ".join([*required, *(f"defaults[{i}]" for i in range(len(self.defaults)))])

    def _mapping(self, name: str, lines: Sequence[str], inputs: int, outputs: int, numbers: int) -> Mapping:
        explain = functools.partial(errors.explained, name, snapshots=self._snapshots, partials=self.required)
        return Mapping(
            name, lambda on_gpu: _define("x, n", lines, **self._scope(on_gpu)), inputs, outputs, numbers, explain
        )

    def _scope(self, on_gpu: bool) -> dict[str, Any]:
        functions = [fast_math.converted(each, on_gpu) for each in self._snapshots]
        return dict(zip(("f", "df"), functions, strict=False), defaults=tuple(map(np.float32, self.defaults)))


def _arguments(is_array: Sequence[bool], first_array: int) -> str:
    """Such as "x[0], n[0], x[1]", where x holds the arrays' elements and n the numbers."""
    arrays, numbers = iter(range(first_array, len(is_array) + 1)), iter(range(len(is_array)))
    return ", ".join(f"x[{next(arrays)}]" if each else f"n[{next(numbers)}]" for each in is_array)


def _define(parameters: str, lines: Sequence[str], **names: Any) -> Function:
    """Compiled code can call a function of any number of arguments only if the call is written out."""
    scope = {"__name__": __name__, "float32": np.float32, **names}
    exec("\n    ".join([f"def elementwise_formula({parameters}):", *lines]), scope)
    return scope["elementwise_formula"]  # type: ignore[no-any-return]
