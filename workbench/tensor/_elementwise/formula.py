"""An elementwise formula and its derivative as they stand now, and the functions that are compiled from them."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench.tensor._derivatives import duals
from workbench.tensor._elementwise import errors, fast_math
from workbench.tensor._elementwise.mapping import Mapping
from workbench.tensor._formula_operation import Parameters
from workbench_kernels.compiling.dependencies import Snapshot

Function = Callable[..., Any]


class Formula(Parameters):
    """It is never updated: after an edit `is_current()` is False, and its owner makes a new one."""

    def __init__(self, name: str, function: Any, derivative: Any, boundscheck: bool) -> None:
        super().__init__(name, function)
        self._is_derived, self._boundscheck = derivative is None, boundscheck
        self.snapshots = [Snapshot(each) for each in (function, derivative) if each is not None]
        # It reaches the derivatives of the operations that the formula calls, and so everything that is compiled.
        self._for_duals = snapshot_for_duals(for_dual_numbers(function, derivative))
        self.is_current, self.digest = self._for_duals.is_current, self._for_duals.root.digest
        # Each instance has caches of its own, which end with it.
        self.forward, self.backward = functools.cache(self._forward), functools.cache(self._backward)
        self.scalar = functools.cache(self._scalar)
        self._scope = functools.cache(self._make_scope)

    def renew(self, same: "Formula") -> None:
        """Keep what is compiled, after a redefinition that has changed nothing."""
        self.is_current = same.is_current

    def _scalar(self, on_gpu: bool) -> Function:
        """The formula as a function of its required parameters."""
        required = [f"x{i}" for i in range(self.required)]
        body = f"float32(f({self._with_defaults(required)}))"
        return _define(", ".join(required), [f"return {body}"], **self._scope(on_gpu))

    def function(self, on_gpu: bool, slope_by: int | None) -> Function:
        """The formula, or its partial derivative by one argument, as a function of all its parameters."""
        names = [f"x{i}" for i in range(len(self.names))]
        value: tuple[list[str], list[str]] = [], [f"float32(f({', '.join(names)}))"]
        lines, (result,) = value if slope_by is None else self._slopes(names, [slope_by])
        return _define(", ".join(names), [*lines, f"return {result}"], **self._scope(on_gpu))

    def _forward(self, is_array: tuple[bool, ...]) -> Mapping:
        """For a call in which these parameters are arrays, and the others numbers."""
        lines = [f"return (float32(f({', '.join(_arguments(is_array, 0))})),)"]
        return self._mapping(self.name, lines, sum(is_array), 1, is_array.count(False))

    def _backward(self, is_array: tuple[bool, ...]) -> Mapping:
        """From dy and then the arrays, to each array's gradient."""
        lines, slopes = self._slopes(_arguments(is_array, 1), [i for i, each in enumerate(is_array) if each])
        lines.append("return " + "".join(f"x[0] * {each}, " for each in slopes))
        return self._mapping(f"{self.name}_backward", lines, 1 + sum(is_array), sum(is_array), is_array.count(False))

    def _slopes(self, arguments: list[str], wanted: Sequence[int]) -> tuple[list[str], list[str]]:
        """Lines of code, and then an expression for the partial derivative by each of the `wanted` arguments."""
        if not self._is_derived and max(wanted) < self.required:
            partials = ", ".join(f"d{i}" for i in range(self.required))
            return [f"{partials} = df({', '.join(arguments)})"], [f"float32(d{i})" for i in wanted]
        # The compiler merges what these calls have in common.
        calls = [[f"variable({each})" if i == j else each for j, each in enumerate(arguments)] for i in wanted]
        return [], [f"slope_of(dual_f({', '.join(each)}))" for each in calls]

    @functools.cached_property
    def gated(self) -> Mapping:
        """From (gate, up) to f(gate) * up."""
        lines = [f"return (float32(f({self._with_defaults(['x[0]'])})) * x[1],)"]
        return self._mapping(f"gated_{self.name}", lines, 2, 1, 0)

    @functools.cached_property
    def gated_backward(self) -> Mapping:
        """From (dy, gate, up) to the gradients of gate and up."""
        gate = self._with_defaults(["x[1]"])
        lines, (slope,) = self._slopes(gate.split(", "), [0])
        lines.append(f"return x[0] * x[2] * {slope}, x[0] * float32(f({gate}))")
        return self._mapping(f"gated_{self.name}_backward", lines, 3, 2, 0)

    def _with_defaults(self, required: Sequence[str]) -> str:
        return ", ".join([*required, *(f"defaults[{i}]" for i in range(len(self.defaults)))])

    def _mapping(self, name: str, lines: Sequence[str], inputs: int, outputs: int, numbers: int) -> Mapping:
        explain = functools.partial(errors.explained, name, snapshots=self.snapshots, partials=self.required)
        return Mapping(
            name, lambda on_gpu: _define("x, n", lines, **self._scope(on_gpu)), inputs, outputs, numbers, explain
        )

    def _make_scope(self, on_gpu: bool) -> dict[str, Any]:
        quick_forms = fast_math.quick_forms_for(on_gpu)
        converted = functools.partial(fast_math.converted, quick_forms=quick_forms, boundscheck=self._boundscheck)
        functions = map(converted, self.snapshots)
        scope = dict(zip(("f", "df"), functions, strict=False), defaults=tuple(map(np.float32, self.defaults)))
        return scope | {"dual_f": converted(self._for_duals, takes_duals=True)}


def snapshot_for_duals(function: Any) -> Snapshot:
    """One in which each `tensor.elementwise` that the function calls has the derivative that it was given."""
    return Snapshot(function, operations_as="_for_duals")


def for_dual_numbers(function: Any, derivative: Any) -> Any:
    """The formula itself or, if it has a derivative, a function whose slopes come from that."""
    if derivative is None:
        return function
    names = list(inspect.signature(function).parameters)
    count = len(names) - len(function.__defaults__ or ())
    required, optional = names[:count], names[count:]
    # The parameters keep their names for calls with keywords, so ours must be unlike any of them.
    lines = [
        f"_y = _f({', '.join([*(f'_detach({each})' for each in required), *optional])})",
        f"{', '.join(f'_d_{each}' for each in required)} = _df({', '.join(f'_detach({each})' for each in names)})",
        *(f"_y = _with_slope(_y, _d_{each}, {each})" for each in required),
        "return _y",
    ]
    scope = {"_f": function, "_df": derivative, "_detach": duals.detach, "_with_slope": duals.with_slope}
    made: Any = _define(", ".join(names), lines, **scope)
    made.__defaults__ = function.__defaults__
    return made


def _arguments(is_array: Sequence[bool], first_array: int) -> list[str]:
    """Such as x[0], n[0] and x[1], where x holds the arrays' elements and n the numbers."""
    arrays, numbers = iter(range(first_array, len(is_array) + 1)), iter(range(len(is_array)))
    return [f"x[{next(arrays)}]" if each else f"n[{next(numbers)}]" for each in is_array]


def _define(parameters: str, lines: Sequence[str], **names: Any) -> Function:
    """Compiled code can call a function of any number of arguments only if the call is written out."""
    scope = {
        "__name__": __name__,
        "float32": np.float32,
        "variable": duals.variable,
        "slope_of": duals.slope_of,
        **names,
    }
    exec("\n    ".join([f"def elementwise_formula({parameters}):", *lines]), scope)
    function: Any = scope["elementwise_formula"]
    if "dual_f" in function.__code__.co_names:
        duals.mark(function)
    return function  # type: ignore[no-any-return]
