"""A formula as each device runs it: in float32 throughout, and with that device's quick forms of math's functions."""

import functools
import math
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from workbench.tensor._derivatives import duals
from workbench_kernels import cpu, ptx
from workbench_kernels.compiling import dependencies, literals, rewriting, safety
from workbench_kernels.compiling.dependencies import Helper, Snapshot
from workbench_kernels.params import Float32
from workbench_kernels.tensor import cpu_math, gpu_math

Function = Callable[..., Any]

_IGNORES_NAN = "min and max ignore a NaN"


@duals.primitive("maximum")
def _maximum(a: Float32, b: Float32) -> Float32:
    return np.float32(a if a > b or a != a else b)


@duals.primitive("minimum")
def _minimum(a: Float32, b: Float32) -> Float32:
    return np.float32(a if a < b or a != a else b)


@duals.primitive("clip")
def _clip(x: Float32, low: Float32, high: Float32) -> Float32:
    return _minimum(_maximum(x, low), high)


@duals.primitive("where")
def _where(condition: bool, a: Float32, b: Float32) -> Float32:
    return np.float32(a if condition else b)


class _IgnoringNan(rewriting.Rewriter):
    """Numba's `max` and `min` keep a NaN that comes first, except for two operands on a GPU."""

    def assignment(self, statement: Any) -> None:
        step = statement.value
        if rewriting.operation_of(step) != "call" or len(step.args) < 2:
            return
        if (callee := self.constant(step.func)) is max or callee is min:
            extreme = callee if self.front_end.is_cuda else {max: np.fmax, min: np.fmin}[callee]
            result, *others = step.args
            for other in others:
                result = self.assigned(self.call(extreme, result, other), result)
            statement.value = result


rewriting.register(_IgnoringNan, lambda marks: _IGNORES_NAN in marks)


def _of_float32(name: str, function: Function) -> Function:
    return duals.primitive(name)(lambda x: function(np.float32(x)))


@functools.cache
def _replacements(quick_forms: ModuleType) -> dict[int, Any]:
    """By the id of what they replace. NumPy's functions would be slow, or not compile at all, for single numbers."""
    found: dict[Any, Any] = {np.maximum: _maximum, np.minimum: _minimum, np.clip: _clip, np.where: _where, np.abs: abs}
    for name in "exp", "expm1", "log", "log1p", "tanh", "erf", "sqrt", "sin", "cos":
        rule = getattr(quick_forms, "RULES", {}).get(name, name)
        function = _of_float32(rule, getattr(quick_forms, name)) if hasattr(quick_forms, name) else getattr(math, name)
        found |= {getattr(library, name): function for library in (math, np) if hasattr(library, name)}
    replacements: dict[int, Any] = {id(old): new for old, new in found.items()}
    for library in math, np:
        stand_in = replacements[id(library)] = ModuleType(f"quick_{library.__name__}")
        public = {name: each for name, each in vars(library).items() if not name.startswith("_")}
        vars(stand_in).update({name: replacements.get(id(each), each) for name, each in public.items()})
    return replacements


def quick_forms_for(on_gpu: bool) -> ModuleType:
    return gpu_math if on_gpu else cpu_math


def converted(
    snapshot: Snapshot, quick_forms: ModuleType, *, takes_duals: bool = False, boundscheck: bool = True
) -> Function:
    """A copy of a function and its helpers for one device. Later edits do not reach it."""
    replacements, is_checked = _replacements(quick_forms), boundscheck and safety.needs_checks(snapshot)

    def wrap(helper: Helper, copy: FunctionType) -> Function:
        if takes_duals:
            duals.mark(copy)
        if helper.options is not None:
            return cpu.Compiled(copy, helper.options)
        if is_checked:
            safety.mark(copy)
        if {"max", "min"} & {*copy.__code__.co_names}:
            rewriting.add_marks(copy, _IGNORES_NAN)
        literals.mark(copy, np.float32, fast_division=True)
        return ptx.inline(copy) if helper.inline and helper is not snapshot.root else copy

    copy: Function = dependencies.private_copy(
        snapshot.root, {}, wrap, lambda value: replacements.get(id(value), value)
    )
    return copy


def value_and_slope(function: Function) -> Function:
    """For a function that takes dual numbers: one that gives its value and its slope by its first argument."""

    def both(x: Float32, *others: Any) -> tuple[Float32, Float32]:
        y = function(duals.variable(x), *others)
        return duals.detach(y), duals.slope_of(y)

    duals.mark(both)  # type: ignore[arg-type]
    return both
