"""Making the literals of a formula take the data's precision, as they do in NumPy.

Numba types `0.04` as float64 and `2` as int64, and either one turns float32 arithmetic into float64. A function that
is marked here is compiled by these rules instead, for a GPU and for the CPU alike:

- A literal is a number in the code, a global or closure value, a module's constant such as `math.pi`, or arithmetic
  and `math` functions of those alone. It is worked out in float64, and rounded once where it is used.
- A literal or an integer that meets a float takes that float's type.
- Any other float that would be float64, as in `total = 0.0`, `i / n` or `math.sqrt(n)`, takes the given precision.
- Complex numbers count as floats, so `z * 2j` is complex64 if `z` is.
- Integer arithmetic is unchanged, and what is explicitly float64, such as `np.float64(x)`, stays so.

A pass over Numba's IR inserts the conversions; see `rewriting`.
"""

import functools
import hashlib
import itertools
import math
import operator
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

from workbench_kernels import cpu
from workbench_kernels.compiling import dependencies, rewriting
from workbench_kernels.compiling.compat import FrontEnd, types
from workbench_kernels.compiling.dependencies import Helper, Snapshot
from workbench_kernels.compiling.rewriting import UNKNOWN, kind_of, operation_of

_VERSION = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
MARKS = {name: f"literals are {name} ({_VERSION})" for name in ("float32", "float64")}
_FAST_DIVISION = "float32 division on a GPU is approximate"
_DIVISIONS = operator.truediv, operator.itruediv
_POWERS = operator.pow, operator.ipow, pow
_NOT_ARITHMETIC = operator.is_, operator.is_not, operator.contains
_COMPARISONS = operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt
_KEEP_INTEGERS = {"ceil", "floor", "trunc", "ldexp", "gcd", "isnan", "isinf", "isfinite"}


def with_precision(function: Callable[..., Any], precision: Any, *, fast_division: bool = False) -> FunctionType:
    """A plain copy of `function` and its helpers, whose literals are float32 or float64 once it is compiled.

    The copy keeps the globals as they are now. Call this again to follow an edit: it gives the same copy until then.
    With `fast_division`, a GPU divides float32 as CUDA's `__fdividef` does, to within two units in the last place.
    """
    return _latest(getattr(function, "py_func", function), precision_name(precision), fast_division).copy()


def mark(function: FunctionType, precision: Any, fast_division: bool = False) -> None:
    """Mark this one function, in place."""
    name = precision_name(precision)
    if _marked_precision(rewriting.marks(function.__code__)) is None:
        rewriting.add_marks(function, MARKS[name], *([_FAST_DIVISION] if fast_division else []))
        function.__defaults__ = function.__defaults__ and rounded(function.__defaults__, name)


def precision_name(precision: Any) -> str:
    if precision is None or precision not in (np.dtype(np.float32), np.dtype(np.float64)):
        raise ValueError(f"the precision of literals must be np.float32 or np.float64, got {precision!r}")
    return np.dtype(precision).name


class _Latest:
    def __init__(self, function: FunctionType, precision: str, fast_division: bool) -> None:
        self._function, self._precision, self._fast_division = function, precision, fast_division
        self._made: tuple[Snapshot, FunctionType] | None = None

    def copy(self) -> FunctionType:
        if self._made is None or not self._made[0].is_current():
            snapshot = Snapshot(self._function)
            self._made = snapshot, dependencies.private_copy(snapshot.root, {}, self._wrap)
        return self._made[1]

    def _wrap(self, helper: Helper, copy: FunctionType) -> Any:
        if helper.options is not None:  # compiled code of its own, with arithmetic of its own
            return cpu.Compiled(copy, helper.options)
        mark(copy, self._precision, self._fast_division)
        is_root = helper.function is self._function
        vars(copy).update(vars(helper.function) if is_root else {"inline_before_typing": helper.inline})
        return copy


_latest = functools.lru_cache(maxsize=256)(_Latest)


def _marked_precision(marks: list[str]) -> str | None:
    return next((name for name, text in MARKS.items() if text in marks), None)


def rounded(value: Any, precision: str) -> Any:
    if isinstance(value, tuple):
        items = [rounded(each, precision) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, complex):
        return np.result_type(precision, np.complex64).type(value)
    return np.dtype(precision).type(value) if isinstance(value, float) else value


# Each rule gives the type that a value takes, from its own type, that of the value which it meets, and the precision.


def _integer_meets(own: Any, other: Any, precision: Any) -> Any:
    return _float_in(other, own) if isinstance(own, types.Integer | types.Boolean) else own


def _literal_meets(own: Any, other: Any, precision: Any) -> Any:
    return _float_literal(own, other, _float_in(other, precision))


def _float_literal(own: Any, other: Any, precision: Any) -> Any:
    if isinstance(own, types.Complex):
        return types.complex128 if precision == types.float64 else types.complex64
    return precision if isinstance(own, types.Float) else own


def _needs_float(own: Any, other: Any, precision: Any) -> Any:
    return _float_in(other, precision) if isinstance(own, types.Integer | types.Boolean) else own


def _small_integer(own: Any, other: Any, precision: Any) -> Any:
    return types.int16


def _float_in(kind: Any, otherwise: Any) -> Any:
    if isinstance(kind, types.Complex):
        return kind.underlying_float
    return kind if isinstance(kind, types.Float) else otherwise


@functools.cache
def _conversion(front_end: FrontEnd, rule: Callable[..., Any], precision: str) -> Any:
    def convert(typing_context: Any, value: Any, other: Any) -> Any:
        target = types.unliteral(rule(value, types.unliteral(other), getattr(types, precision)))

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            # Numba narrows to 16 bits with an instruction, which would not be folded and would take a float64.
            step = types.float32 if str(target) == "float16" and value != target else value
            converted = context.cast(builder, context.cast(builder, values[0], value, step), step, target)
            if context.enable_nrt:
                context.nrt.incref(builder, target, converted)
            return converted

        return target(value, other), generate

    return front_end.intrinsic(convert)


@functools.cache
def _fast_division(front_end: FrontEnd) -> Any:
    from numba.cuda import libdevice

    def divide(typing_context: Any, left: Any, right: Any) -> Any:
        function = libdevice.fast_fdividef if left == right == types.float32 else operator.truediv
        kind = typing_context.resolve_value_type(function)
        signature = typing_context.resolve_function_type(kind, (left, right), {})
        return signature, lambda context, builder, _, values: context.get_function(kind, signature)(builder, values)

    return front_end.intrinsic(divide)


class _Rewriter(rewriting.Rewriter):
    """Inserts the conversions into one function's IR."""

    def __init__(self, front_end: FrontEnd, function: Any) -> None:
        super().__init__(front_end, function)
        marks = rewriting.marks(function.func_id.code)
        self._precision: Any = _marked_precision(marks)
        self._divides_fast = front_end.is_cuda and _FAST_DIVISION in marks

    def assignment(self, statement: Any) -> None:
        value = statement.value
        if kind_of(value) in ("Global", "FreeVar", "Const") and isinstance(value.value, tuple):
            value.value = rounded(value.value, self._precision)
        elif not self._is_literal(value):
            if kind_of(value) == "Expr":
                self._expression(value)
                if self._divides_fast and "binop" in value.op and value.fn in _DIVISIONS:
                    statement.value = self.call(_fast_division(self.front_end), value.lhs, value.rhs)
        elif len(self.definitions[statement.target.name]) > 1:
            statement.value = self._joined(value, self.assigned(value, statement.target))

    def _expression(self, step: Any) -> None:
        if step.op in ("binop", "inplace_binop") and step.fn not in _NOT_ARITHMETIC:
            step.lhs, step.rhs = self._operands(step.fn, [step.lhs, step.rhs])
        elif step.op == "cast" and self._is_literal(step.value):  # what is returned
            step.value = self._joined(step.value, step.value)
        elif step.op in ("build_tuple", "build_list"):
            step.items = [self._passed(each) for each in step.items]
        elif step.op == "call":
            callee = self.constant(step.func)
            if callee is float and len(step.args) == 1:
                step.func = self.named(np.dtype(self._precision).type, step.func)
            elif _is_arithmetic(callee):
                step.args = self._operands(callee, list(step.args))
            elif not (isinstance(callee, types.Type) or (isinstance(callee, type) and not issubclass(callee, tuple))):
                step.args = [self._passed(each) for each in step.args]
                step.kws = [(name, self._passed(each)) for name, each in step.kws]

    def _operands(self, function: Any, operands: list[Any]) -> list[Any]:
        """The operands of an operator or a function of numbers. At least one of them is not a literal."""
        if function in _COMPARISONS and any(isinstance(self.constant(each), int | str) for each in operands):
            return operands  # exact in any precision, and Numba prunes branches by such tests
        literals = [self._is_literal(each) for each in operands]
        data = operands[literals.index(False)]
        # Literals go first, so that an integer which meets one sees it rounded.
        operands = [
            self._converted(_literal_meets, each, data) if is_literal else each
            for each, is_literal in zip(operands, literals, strict=True)
        ]
        if getattr(function, "__name__", "") in _KEEP_INTEGERS:
            return operands
        rule = _needs_float if function in _DIVISIONS or _gives_floats(function) else _integer_meets
        for position, other in itertools.permutations(range(len(operands)), 2):
            if not (function in _POWERS and position == 1):  # a whole power is a few multiplications
                operands[position] = self._converted(rule, operands[position], operands[other])
        return [self._converted(rule, operands[0], operands[0])] if len(operands) == 1 else operands

    def _joined(self, literal: Any, variable: Any) -> Any:
        """For `x if x > 0 else 0`: float32 holds every int16, so Numba joins those two types as float32."""
        constant = self.constant(literal)
        is_small = isinstance(constant, int) and abs(constant) < 2**15
        return self._converted(_small_integer if is_small else _float_literal, variable, variable)

    def _passed(self, variable: Any) -> Any:
        """A value that leaves the formula. An integer stays as it is, as it may have to size an array."""
        if self._is_literal(variable) and not isinstance(self.constant(variable), int):
            return self._converted(_float_literal, variable, variable)
        return variable

    def _is_literal(self, value: Any) -> bool:
        if (constant := self.constant(value)) is not UNKNOWN:
            return isinstance(constant, float | complex) or type(constant) is int
        step = self.definition(value)
        if operation_of(step) == "call":
            return _is_arithmetic(self.constant(step.func)) and all(map(self._is_literal, step.args))
        return operation_of(step) in ("binop", "unary") and all(map(self._is_literal, step.list_vars()))

    def _converted(self, rule: Callable[..., Any], variable: Any, other: Any) -> Any:
        return self.assigned(self.call(_conversion(self.front_end, rule, self._precision), variable, other), variable)


def _is_arithmetic(function: Any) -> bool:
    is_builtin = any(function is each for each in (min, max, abs, pow, float, complex))
    return is_builtin or isinstance(function, np.ufunc) or getattr(function, "__module__", None) == math.__name__


def _gives_floats(function: Any) -> bool:
    if isinstance(function, np.ufunc):
        return not any(each.startswith("l") for each in function.types)
    return function is complex or getattr(function, "__module__", None) == math.__name__


rewriting.register(_Rewriter, _marked_precision)
