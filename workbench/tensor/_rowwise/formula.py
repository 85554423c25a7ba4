"""A row formula as it stands now, its traces, and the programs that are made from them."""

import functools
import re
import traceback
from collections.abc import Iterator
from numbers import Real
from typing import Any, NamedTuple

from workbench._checks import describe
from workbench.launch import CompileError
from workbench.tensor._derivatives import expressions
from workbench.tensor._derivatives.expressions import Expression
from workbench.tensor._elementwise.formula import snapshot_for_duals
from workbench.tensor._formula_operation import Parameters
from workbench.tensor._rowwise import tracing
from workbench.tensor._rowwise.gradients import gradients
from workbench.tensor._rowwise.programs import Program
from workbench.tensor._rowwise.source import Kind, Variable
from workbench_kernels.compiling.dependencies import Namespace
from workbench_kernels.compiling.subscripts import quote

_MAX_STEPS = 1000  # which take about a minute to compile
_REMEMBERED = 256


class Trace(NamedTuple):
    """What a formula comes to for some kinds of arguments. Equal traces share their compiled code."""

    name: str
    inputs: tuple[Variable | None, ...]  # None for an argument that is None
    result: Expression
    gives_rows: bool

    @property
    def kinds(self) -> list[Kind | None]:
        return [None if each is None else each.kind for each in self.inputs]

    def forward(self) -> Program:
        return _forward(self)

    def backward(self, wanted: tuple[int, ...]) -> Program:
        """From the arguments and then dy, to the gradients of the arguments at the `wanted` positions."""
        return _backward(self, wanted)


class RowFormula(Parameters):
    """It is never updated: after an edit `is_current()` is False, and its owner makes a new one.

    Attributes:
        notices_edits: False if the formula reads an object that may change unseen, such as a dict of settings. It is
            then traced at every call, which compiles nothing unless the result is new.
    """

    def __init__(self, name: str, function: Any) -> None:
        super().__init__(name, function)
        self.function, snapshot = function, snapshot_for_duals(function)
        self._codes = {each.__code__ for each in snapshot.helpers}
        self.is_current = snapshot.is_current
        values = [value for helper in snapshot.helpers.values() for value in _leaves(helper.names)]
        self.notices_edits = snapshot.is_cacheable and not any(isinstance(each, list | dict) for each in values)
        self.trace = functools.lru_cache(_REMEMBERED)(self._trace) if self.notices_edits else self._trace

    def _trace(self, kinds: tuple[Kind | None, ...], width: int, numbers: tuple[float, ...]) -> Trace:
        inputs = [
            None if kind is None else _variable(_own_name(name, position), kind)
            for position, (name, kind) in enumerate(zip(self.names, kinds, strict=True))
        ]
        settings = [each.expression for each in inputs if each is not None and each.kind is Kind.NUMBER]
        call = tracing.Call(width, dict(zip(settings, numbers, strict=True)))
        stand_ins = [each and tracing.Traced(call, each.expression, each.expression.is_row) for each in inputs]
        try:
            returned = self.function(*stand_ins)
        except tracing.Refusal as refusal:
            frames = traceback.walk_tb(refusal.__traceback__)
            lines = [quote(frame.f_code.co_filename, line) for frame, line in frames if frame.f_code in self._codes]
            raise CompileError("\n".join([f"{self.name} does not compile: {refusal}", *lines[-1:]])) from None
        if not isinstance(returned, tracing.Traced | Real):
            raise CompileError(f"{self.name}: the formula must return a row or one number, got {describe(returned)}")
        result = expressions.as_float(tracing.expression_of(returned))
        if (steps := len(expressions.in_order([result]))) > _MAX_STEPS:
            raise CompileError(f"{self.name}: a row formula may have {_MAX_STEPS:,} steps, but this one has {steps:,}")
        name = re.sub(r"\W", "_", "formula" if self.name == "lambda" else self.name)
        return Trace(name, tuple(inputs), result, getattr(returned, "is_row", False))


@functools.lru_cache(_REMEMBERED)
def _forward(trace: Trace) -> Program:
    return Program(trace.name, trace.inputs, [Variable("y", _kind_of_result(trace), trace.result)])


@functools.lru_cache(_REMEMBERED)
def _backward(trace: Trace, wanted: tuple[int, ...]) -> Program:
    dy, chosen = _variable("dy", _kind_of_result(trace)), [each for i in wanted if (each := trace.inputs[i])]
    found = gradients(trace.result, trace.gives_rows, dy.expression, [each.expression for each in chosen])
    results = [Variable(f"d{each.name}", each.kind, gradient) for each, gradient in zip(chosen, found, strict=True)]
    return Program(f"{trace.name}_backward", [*trace.inputs, dy], results)


def _kind_of_result(trace: Trace) -> Kind:
    return Kind.ROWS if trace.gives_rows else Kind.PER_ROW


def _variable(name: str, kind: Kind) -> Variable:
    return Variable(name, kind, expressions.argument(name, kind in (Kind.ROWS, Kind.COLUMNS)))


def _own_name(name: str, position: int) -> str:
    """A parameter's name, unless one of our own inputs may have it."""
    return f"{name}_{position}" if re.fullmatch(r"dy|width|reduced\d+|.*_\d+", name) else name


def _leaves(values: Any) -> Iterator[Any]:
    for each in values.values() if isinstance(values, dict) else values:
        if isinstance(each, Namespace | tuple):
            yield from _leaves(each.names if isinstance(each, Namespace) else each)
        else:
            yield each
