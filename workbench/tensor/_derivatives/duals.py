"""Dual numbers in compiled code: a value that carries its slope with respect to one argument of a formula.

A function that is marked here has each step `y = f(a, b)` of its Numba IR rewritten to

    y = chain_f(f(value(a), value(b)), a, b)

Where neither operand turns out to be a dual number, both additions compile to nothing. So the value is worked out
exactly as it is without a slope, and branches, loops and helpers need no rules of their own, nor any source text. Where
a dual number meets a plain one at the end of a branch, the plain one gets a slope of 0.
"""

import functools
import hashlib
import math
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
from numba.core.errors import TypingError

from workbench.tensor._derivatives import expressions, rules
from workbench.tensor._derivatives.expressions import Expression
from workbench_kernels.compiling import compat, rewriting
from workbench_kernels.compiling.compat import FrontEnd, types
from workbench_kernels.compiling.rewriting import kind_of, operation_of
from workbench_kernels.params import Float32
from workbench_kernels.tensor import cpu_math, gpu_math

_VERSION = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()
_MARK = f"takes dual numbers ({_VERSION})"
_PRIMITIVE = "differentiates as "
_NOT_ARITHMETIC = operator.is_, operator.is_not, operator.contains


class Dual(types.Type):
    """The slope is float32 whatever the value is."""

    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(f"{value} with a slope")

    @property
    def key(self) -> Any:
        return self.value

    def unify(self, typing_context: Any, other: Any) -> "Dual | None":
        if isinstance(other, Dual | types.Float):
            return Dual(typing_context.unify_pairs(self.value, _plain(other)))
        return self if isinstance(other, types.Integer | types.Boolean) else None


def mark(function: FunctionType) -> None:
    """Let this one function take dual numbers, in place."""
    rewriting.add_marks(function, _MARK)


def primitive(name: str) -> Callable[[Any], Any]:
    """Declare that a helper is given plain values, and has the slopes of the rule of this name."""

    def declare(function: Any) -> Any:
        rewriting.add_marks(function, _PRIMITIVE + name)
        return function

    return declare


def _declared_name(function: Any) -> str | None:
    marks = rewriting.marks(function.__code__) if isinstance(function, FunctionType) else []
    return next((each.removeprefix(_PRIMITIVE) for each in marks if each.startswith(_PRIMITIVE)), None)


# For marked functions to call. The rewrite gives them their meaning.


@primitive("variable")
def variable(x: Float32) -> Float32:
    """x with a slope of 1."""
    return np.float32(x)


@primitive("slope_of")
def slope_of(y: Float32) -> Float32:
    return np.float32(0)


@primitive("detach")
def detach(x: Float32) -> Float32:
    """x with no slope."""
    return np.float32(x)


@primitive("with_slope")
def with_slope(y: Float32, slope: Float32, x: Float32) -> Float32:
    """y, which is declared to change with x at this rate."""
    return np.float32(y)


def _plain(kind: Any) -> Any:
    return kind.value if isinstance(kind, Dual) else kind


def _parts(builder: Any, kind: Any, number: Any) -> tuple[Any, Any]:
    """The value, and the slope or None."""
    if isinstance(kind, Dual):
        return builder.extract_value(number, 0), builder.extract_value(number, 1)
    return number, None


def _joined(context: Any, builder: Any, kind: Dual, value: Any, slope: Any) -> Any:
    slope = context.get_constant(types.float32, 0) if slope is None else slope
    return builder.insert_value(builder.insert_value(context.get_constant_undef(kind), value, 0), slope, 1)


def _cast(context: Any, builder: Any, source: Any, target: Dual, number: Any) -> Any:
    value, slope = _parts(builder, source, number)
    return _joined(context, builder, target, context.cast(builder, value, _plain(source), target.value), slope)


@functools.cache
def _value(front_end: FrontEnd) -> Any:
    def value(typing_context: Any, number: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            if context.enable_nrt:
                context.nrt.incref(builder, number, values[0])
            return _parts(builder, number, values[0])[0]

        return _plain(number)(number), generate

    return front_end.intrinsic(value)


@functools.cache
def _chain(front_end: FrontEnd, name: str, constants: tuple[float | None, ...]) -> Any:
    """The intrinsic that gives a result its slope. `constants` has the value of each operand that is a literal."""

    def chain(typing_context: Any, result: Any, operands: Any) -> Any:
        slope = _slope(name, result, operands, constants)
        dual = Dual(types.float32 if name == "variable" else result)

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            if slope is None:
                if context.enable_nrt:
                    context.nrt.incref(builder, result, values[0])
                return values[0]
            known = {"y": context.cast(builder, values[0], result, types.float32)}
            for i, kind in enumerate(operands):
                value, known[f"dx{i}"] = _parts(builder, kind, builder.extract_value(values[1], i))
                known[f"x{i}"] = context.cast(builder, value, _plain(kind), types.float32)
            lowered = _lowered(front_end, context, builder, slope, known)
            return lowered if name == "slope_of" else _joined(context, builder, dual, values[0], lowered)

        return (result if slope is None or name == "slope_of" else dual)(result, operands), generate

    return front_end.intrinsic(chain)


def _slope(name: str, result: Any, operands: Sequence[Any], constants: Sequence[float | None]) -> Expression | None:
    """That of a step's result y, from its operands x0, x1, ... and their slopes dx0, dx1, ..."""
    if name == "variable":
        return expressions.as_float(1)
    changing = {i: expressions.argument(f"dx{i}") for i, each in enumerate(operands) if isinstance(each, Dual)}
    if not changing or isinstance(result, types.Integer | types.Boolean):
        return None
    if name == "slope_of":
        return changing[0]
    if not isinstance(result, types.Float):
        raise TypingError(f"the derivative of a {result} is not known")
    if name not in rules.RULES:
        raise TypingError(f"the derivative of {name} is not known")
    xs = [expressions.argument(f"x{i}") if c is None else expressions.as_float(c) for i, c in enumerate(constants)]
    slopes = rules.RULES[name](expressions.argument("y"), *xs)
    terms = [rules.chained(name, slopes[i], dx) for i, dx in changing.items() if slopes[i] is not None]
    return functools.reduce(operator.add, terms) if terms else None


def _lowered(front_end: FrontEnd, context: Any, builder: Any, result: Expression, arguments: dict[str, Any]) -> Any:
    values: dict[Expression, Any] = {}
    for step in expressions.in_order([result]):
        operands = [values[each] for each in step.operands]
        if step.name == "argument":
            values[step] = arguments[step.detail]
        elif step.name == "constant":
            values[step] = context.get_constant(types.float32, step.detail)
        elif step.name == "where":
            values[step] = builder.select(*operands)
        else:
            kinds = tuple(map(_type_of, step.operands))
            function = context.typing_context.resolve_value_type(_implementation(front_end, step.name))
            signature = context.typing_context.resolve_function_type(function, kinds, {})
            operands = [context.cast(builder, *each) for each in zip(operands, kinds, signature.args, strict=True)]
            value = context.get_function(function, signature)(builder, operands)
            values[step] = context.cast(builder, value, signature.return_type, _type_of(step))
    return values[result]


def _type_of(step: Expression) -> Any:
    return types.boolean if step.is_condition else types.float32


def _implementation(front_end: FrontEnd, name: str) -> Any:
    if name == "exp" and front_end.is_cuda:
        return _exp_on_gpu(compat.target_capability())
    if name == "exp":
        return cpu_math.exp.dispatcher
    if name == "divide" and front_end.is_cuda:
        from numba.cuda import libdevice

        return libdevice.fast_fdividef
    if name in expressions.OPERATORS:
        return expressions.OPERATORS[name][1]
    return {"divide": np.divide, "negative": operator.neg}.get(name) or rules.math_function(name)


@functools.cache
def _exp_on_gpu(capability: int) -> Any:
    """A device function is compiled once, so each architecture needs its own."""
    return compat.device_function(gpu_math.exp, inline=False, fastmath=False, lineinfo=False)  # type: ignore[arg-type]


class _Rewriter(rewriting.Rewriter):
    def __init__(self, front_end: FrontEnd, function: Any) -> None:
        super().__init__(front_end, function)
        # Literals must stay in sight of the pass that gives them their precision, and they have no slope anyway.
        self._from_arguments: set[str] = set()
        while found := {name for name in self.definitions.keys() - self._from_arguments if self._may_change(name)}:
            self._from_arguments |= found
        self._steps: dict[int, tuple[str, list[Any]]] = {}  # the rule and operands behind each rewritten expression

    def _may_change(self, name: str) -> bool:
        values = self.definitions[name]
        used = [each for value in values for each in ([value] if kind_of(value) == "Var" else _variables(value))]
        return any(kind_of(each) == "Arg" for each in values) or any(each.name in self._from_arguments for each in used)

    def assignment(self, statement: Any) -> None:
        step = statement.value
        name, given = self._rule(step)
        if name is None or not any(each.name in self._from_arguments for each in given):
            return
        # The copies keep the operands as they are now, for a softplus that ends later.
        operands = [self.assigned(each, each) if each.name in self._from_arguments else each for each in given]
        values = [
            self.assigned(self.call(_value(self.front_end), each), each) if each.name in self._from_arguments else each
            for each in given
        ]
        if step.op == "call":
            step.args = values[: len(step.args)]
            step.kws = [(key, value) for (key, _), value in zip(step.kws, values[len(step.args) :], strict=True)]
        elif step.op == "unary":
            step.value = values[0]
        else:
            step.lhs, step.rhs = values
        self._steps[id(step)] = name, operands
        if (exponent := self._softplus_operand(name, operands)) is not None:
            name, operands = "softplus", [exponent]
        constants = tuple(float(c) if isinstance(c := self.constant(each), int | float) else None for each in operands)
        result = self.assigned(step, statement.target)
        together = self.assigned(self.ir.Expr.build_tuple(operands, step.loc), result)
        statement.value = self.call(_chain(self.front_end, name, constants), result, together)

    def _rule(self, step: Any) -> tuple[str | None, list[Any]]:
        """The name and operands of a step that works on plain numbers. Any other gets dual numbers as they are."""
        if operation_of(step) in ("binop", "inplace_binop", "unary") and step.fn not in _NOT_ARITHMETIC:
            operands = [step.value] if step.op == "unary" else [step.lhs, step.rhs]
            return rules.NAMES.get(step.fn, step.fn.__name__), operands
        if operation_of(step) != "call" or step.vararg is not None:
            return None, []
        callee, operands = self.constant(step.func), [*step.args, *(value for _, value in step.kws)]
        name = _declared_name(getattr(callee, "py_func", callee)) or rules.NAMES.get(callee)
        is_cast = isinstance(callee, type) and issubclass(callee, int | np.generic)
        if name is None and (is_cast or isinstance(callee, np.ufunc) or getattr(callee, "__self__", None) is math):
            name = callee.__name__
        return (f"{name} with keywords" if name and step.kws and name != "detach" else name), operands

    def _softplus_operand(self, name: str, operands: list[Any]) -> Any:
        """The x of log1p(exp(x)) or log(1 + exp(x)), or None."""
        if name == "log":
            terms = self._operands_of("add", operands[0])
            operands = [each for each in terms if not (isinstance(c := self.constant(each), int | float) and c == 1)]
        if name not in ("log", "log1p") or len(operands) != 1:
            return None
        return next(iter(self._operands_of("exp", operands[0])), None)

    def _operands_of(self, name: str, result: Any) -> list[Any]:
        found, operands = self._steps.get(id(self.definition(result)), ("", []))
        return operands if found == name else []


def _variables(value: Any) -> list[Any]:
    return list(value.list_vars()) if kind_of(value) == "Expr" else []


def _register(front_end: FrontEnd) -> None:
    @front_end.extending.register_model(Dual)
    class Model(front_end.extending.models.StructModel):  # type: ignore[name-defined]
        def __init__(self, manager: Any, kind: Dual) -> None:
            super().__init__(manager, kind, [("value", kind.value), ("slope", types.float32)])

    for source in Dual, types.Float, types.Integer, types.Boolean:
        front_end.extending.lower_cast(source, Dual)(_cast)


for _front_end in compat.front_ends():
    _register(_front_end)
rewriting.register(_Rewriter, lambda marks: _MARK in marks, first=True)
