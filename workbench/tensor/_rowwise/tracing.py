"""Turning a NumPy formula for one row into an expression, by calling it with stand-ins for its arguments."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from workbench._checks import describe
from workbench.launch import CompileError
from workbench.tensor._derivatives import expressions, rules
from workbench.tensor._derivatives.expressions import Expression, as_condition, as_float, node, where

WIDTH = expressions.argument("width")
_REDUCING_UFUNCS = {"add": "sum", "maximum": "max", "minimum": "min"}
_OTHER_NAMES = {"amax": "max", "amin": "min", "fabs": "absolute", "invert": "logical_not", "matmul": "dot"}


class Refusal(CompileError):
    """Something that a row formula cannot do. Whoever called the formula adds the line."""


class Call:
    """What a formula may look at while it is traced. Its expression then holds only for the same width and numbers."""

    def __init__(self, width: int, numbers: dict[Expression, float]) -> None:
        self.width, self._known = width, {WIDTH: float(width), **numbers}

    def value_of(self, result: Expression) -> float | None:
        """None unless it follows from the width and the numbers."""
        values: dict[Expression, Any] = dict(self._known)
        for step in expressions.in_order([result]):
            if step.is_constant():
                values[step] = step.detail
            elif step.name in ("argument", "call", *expressions.REDUCTIONS) or not hasattr(np, step.name):
                if step not in values:
                    return None
            else:
                values[step] = getattr(np, step.name)(*(values[each] for each in step.operands))
        return float(values[result])


class Traced(NDArrayOperatorsMixin):
    """Stands for a row, or for a number, in a formula."""

    dtype = np.dtype(np.float32)

    def __init__(self, call: Call, expression: Expression, is_row: bool) -> None:
        self.call, self.expression, self.is_row = call, expression, is_row

    def __repr__(self) -> str:
        return f"<a {'row' if self.is_row else 'number'} in a formula that is being compiled>"

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *operands: Any, out: Any = None, **options: Any
    ) -> "Traced":
        name = ufunc.__name__.replace("bitwise", "logical")
        name = _OTHER_NAMES.get(name, name)
        if method == "reduce" and name in _REDUCING_UFUNCS:
            return getattr(self, _REDUCING_UFUNCS[name])(**options)  # type: ignore[no-any-return]
        if name == "dot":
            return _dot(*operands)
        is_known = name in _COMPOSITES or name in rules.RULES or name in expressions.OPERATORS
        if method != "__call__" or options or not is_known:
            _refuse(f"np.{ufunc.__name__}{'' if method == '__call__' else f'.{method}'}", options)
        result = combined(_COMPOSITES.get(name) or (lambda *each: expressions.apply(name, *each)), operands)
        # As in NumPy, `x -= 1` changes a row under all its names, and gives a new number.
        if out is not None and isinstance(out[0], Traced) and out[0].is_row:
            out[0].expression = result.expression
            return out[0]
        return result

    def __array_function__(self, function: Any, kinds: Any, arguments: Any, options: Any) -> Any:
        name = _OTHER_NAMES.get(function.__name__, function.__name__)
        if name in _FUNCTIONS:
            return _FUNCTIONS[name](*arguments, **options)
        if name not in vars(Traced) or not arguments or arguments[0] is not self:
            _refuse(f"np.{function.__name__}")
        found = getattr(self, name)
        return found(*arguments[1:], **options) if callable(found) else found

    def sum(self, axis: Any = None, *, keepdims: bool = False) -> "Traced":
        return self._reduced(axis, total)

    def mean(self, axis: Any = None, *, keepdims: bool = False) -> "Traced":
        return self._reduced(axis, lambda row: total(row) / WIDTH)

    def max(self, axis: Any = None, *, keepdims: bool = False) -> "Traced":
        return self._reduced(axis, _largest)

    def min(self, axis: Any = None, *, keepdims: bool = False) -> "Traced":
        return self._reduced(axis, lambda row: -_largest(-row))

    def var(self, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> "Traced":
        return ((self - self.mean()) ** 2)._reduced(axis, lambda squares: total(squares) / (WIDTH - ddof))  # type: ignore[no-any-return]

    def std(self, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> "Traced":
        return combined(_length, [self.var(axis, ddof=ddof)])

    def dot(self, other: Any) -> "Traced":
        return _dot(self, other)

    def clip(self, min: Any = None, max: Any = None) -> "Traced":
        bounds = -math.inf if min is None else min, math.inf if max is None else max
        return combined(lambda *each: node("clip", *map(as_float, each)), [self, *bounds])

    def round(self) -> "Traced":
        return combined(np.rint, [self])

    def copy(self) -> "Traced":
        return Traced(self.call, self.expression, self.is_row)

    def astype(self, dtype: Any) -> "Traced":
        if np.dtype(dtype) not in (np.float32, np.float64):
            _refuse(f"astype({np.dtype(dtype)})")
        return combined(as_float, [self])

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.call.width,) if self.is_row else ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return int(self.is_row)

    def __len__(self) -> int:
        if not self.is_row:
            raise Refusal("this is a single number, which has no len()")
        return self.call.width

    def __bool__(self) -> bool:
        advice = (
            "Python's if, and, or, min and max cannot depend on a row's values. Use np.where, & and |, or np.maximum"
        )
        return bool(self._number(advice))

    def __float__(self) -> float:
        return self._number("float() and math's functions cannot take a row's values. Use NumPy's, such as np.sqrt")

    def __int__(self) -> int:
        return int(self._number("int() and range() cannot take a row's values. np.floor rounds them down"))

    def __index__(self) -> int:
        if not float(self).is_integer():
            raise Refusal(f"a whole number is needed here, got {float(self)}")
        return int(self)

    def __array__(self, *arguments: Any, **options: Any) -> np.ndarray:
        return np.array(self._number("a row cannot be put into an array, or given to a function that needs a real one"))

    def __getitem__(self, index: Any, value: Any = None) -> NoReturn:
        raise Refusal("a row cannot be indexed, sliced or looped over. np.where with a [D] mask picks out columns")

    __setitem__ = __getitem__

    def __getattr__(self, name: str) -> NoReturn:
        if name == "__cuda_array_interface__":  # an operation is asking where the array lies
            raise Refusal("of the operations, a row formula can call only those that elementwise or rowwise has made")
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a row has no attribute {name!r}")
        _refuse(f".{name}")

    def _number(self, advice: str) -> float:
        value = None if self.is_row else self.call.value_of(self.expression)
        if value is None:
            raise Refusal(advice)
        return value

    def _reduced(self, axis: Any, reduce: Callable[[Any], Any]) -> "Traced":
        if axis not in (None, 0, -1):
            raise Refusal(f"the formula is given one row, so axis must be -1 or left out, got {axis!r}")
        return Traced(self.call, reduce(as_float(self.expression)), False) if self.is_row else self


def total(row: Expression) -> Any:
    return node("sum", row) if row.is_row else row * WIDTH


def combined(function: Callable[..., Any], operands: Sequence[Any]) -> Traced:
    """A function of expressions, applied to operands of which at least one is traced."""
    traced = [each for each in operands if isinstance(each, Traced)]
    return Traced(traced[0].call, function(*map(expression_of, operands)), any(each.is_row for each in traced))


def called(formula: Any, arguments: Sequence[Any]) -> Traced:
    """An elementwise operation's result. It is compiled as it always is, so it may branch and loop."""
    return combined(lambda *each: node("call", *map(as_float, each), detail=(formula, None)), arguments)


def expression_of(value: Any) -> Expression:
    if isinstance(value, Traced):
        return value.expression
    if isinstance(value, numbers.Real | np.bool_) or (isinstance(value, np.ndarray) and value.ndim == 0):
        return as_float(value)
    advice = ". Make the array an argument of the formula" if hasattr(value, "shape") else ""
    raise Refusal(f"a formula works on its arguments and on numbers, but this is {describe(value)}{advice}")


def _refuse(what: str, options: Any = ()) -> NoReturn:
    used = f"{what} with {', '.join(options)}=" if options else what
    raise Refusal(f"a row formula cannot use {used}. It may use NumPy's arithmetic, np.where, sum, mean, max and min")


def _largest(row: Expression) -> Any:
    return node("max", row) if row.is_row else row


def _length(squares: Any) -> Expression:
    """The root of a sum of squares, with the slope 0 at 0, as PyTorch's norm and std have."""
    return where(squares == 0, 0, np.sqrt(squares))


def _dot(a: Any, b: Any) -> Traced:
    product = combined(np.multiply, [a, b])
    return product.sum() if np.ndim(a) and np.ndim(b) else product


def _norm(x: Traced, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Traced:
    if ord not in (None, 2):
        _refuse("np.linalg.norm", ["ord"])
    return combined(_length, [(x * x).sum(axis)])


def _filled(like: Traced, value: Any, dtype: Any = None) -> Traced:
    return combined(lambda _, each: each, [like, value])


def _remainder(a: Any, b: Any) -> Any:
    rest = np.fmod(a, b)
    return rest + where((rest != 0) & (rest * np.copysign(1, b) < 0), b, 0)


# Ufuncs that need no code of their own on either device
_COMPOSITES: dict[str, Callable[..., Any]] = {
    "positive": as_float,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "expit": lambda x: 1 / (1 + np.exp(-x)),
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, where(x == 0, 0, math.nan))),
    "logical_not": lambda x: as_condition(x) ^ as_condition(1),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "logaddexp": lambda a, b: np.maximum(a, b) + np.log1p(np.exp(where(a == b, 0, -abs(a - b)))),
    "remainder": _remainder,
    "floor_divide": lambda a, b: np.rint((a - _remainder(a, b)) / b),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "where": lambda condition, a, b: combined(where, [condition, a, b]),
    "clip": lambda a, a_min=None, a_max=None, min=None, max=None: Traced.clip(
        a, min if a_min is None else a_min, max if a_max is None else a_max
    ),
    "dot": _dot,
    "norm": _norm,
    "full_like": _filled,
    "zeros_like": lambda like, dtype=None: _filled(like, 0),
    "ones_like": lambda like, dtype=None: _filled(like, 1),
}
