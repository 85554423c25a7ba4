"""Arithmetic as a graph, in which the rules of differentiation and row formulas are both written."""

import operator
import struct
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

OPERATORS = {
    "add": ("+", operator.add),
    "subtract": ("-", operator.sub),
    "multiply": ("*", operator.mul),
    "less": ("<", operator.lt),
    "less_equal": ("<=", operator.le),
    "equal": ("==", operator.eq),
    "not_equal": ("!=", operator.ne),
    "greater_equal": (">=", operator.ge),
    "greater": (">", operator.gt),
    "logical_and": ("&", operator.and_),
    "logical_or": ("|", operator.or_),
    "logical_xor": ("^", operator.xor),
}
REDUCTIONS = "sum", "max"
_LOGIC = "logical_and", "logical_or", "logical_xor"
_CONDITIONS = OPERATORS.keys() - {"add", "subtract", "multiply"}
_LARGEST_UNROLLED_POWER = 16

_existing: "weakref.WeakValueDictionary[Any, Expression]" = weakref.WeakValueDictionary()


class Expression(NDArrayOperatorsMixin):
    """A float32 or a condition. Python's operators and NumPy's ufuncs make more, and equal ones are one object.

    Attributes:
        name: That of a NumPy ufunc or a reduction, or "where", "call", "constant" or "argument".
        detail: A constant's value, an argument's name, or what a call calls.
        is_row: Whether it has a value for each column, and not one for the whole row.
        stage: How many reductions must follow one another before it is known.
    """

    def __init__(self, name: str, operands: tuple["Expression", ...], detail: Any, is_row: bool) -> None:
        self.name, self.operands, self.detail = name, operands, detail
        self.is_condition = name in _CONDITIONS
        self.is_row: bool = name not in REDUCTIONS and (is_row or any(each.is_row for each in operands))
        self.stage: int = max((each.stage for each in operands), default=0) + (name in REDUCTIONS)

    __hash__ = object.__hash__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, out: Any = None) -> "Expression":
        return apply(ufunc.__name__.replace("bitwise", "logical"), *operands)

    def is_constant(self, value: float | None = None) -> bool:
        return self.name == "constant" and value in (None, self.detail)


def node(name: str, *operands: Expression, detail: Any = None, is_row: bool = False) -> Expression:
    key = name, *map(id, operands), struct.pack("d", detail) if name == "constant" else detail, is_row
    return _existing.setdefault(key, Expression(name, operands, detail, is_row))


def argument(name: str, is_row: bool = False) -> Expression:
    return node("argument", detail=name, is_row=is_row)


def as_float(value: Any) -> Expression:
    if not isinstance(value, Expression):
        return node("constant", detail=float(value))
    return where(value, 1, 0) if value.is_condition else value


def as_condition(value: Any) -> Expression:
    if isinstance(value, Expression) and value.is_condition:
        return value
    return node("not_equal", as_float(value), as_float(0))


def where(condition: Any, a: Any, b: Any) -> Expression:
    if not isinstance(condition, Expression) or condition.is_constant():
        return as_float(a if as_float(condition).detail else b)
    return node("where", as_condition(condition), as_float(a), as_float(b))


def apply(name: str, *given: Any) -> Expression:
    """The ufunc of this name, with arithmetic on constants done at once, in float64."""
    if name in _LOGIC:
        return node(name, *map(as_condition, given))
    operands = tuple(map(as_float, given))
    if all(each.is_constant() for each in operands) and hasattr(np, name):
        with np.errstate(all="ignore"):
            return as_float(getattr(np, name)(*(each.detail for each in operands)))
    simpler = _simplified(name, operands[0], operands[-1])
    return node(name, *operands) if simpler is None else simpler


def _simplified(name: str, a: Expression, b: Expression) -> Expression | None:
    if name in ("add", "subtract") and b.is_constant(0):
        return a
    if name in ("multiply", "divide") and b.is_constant(1):
        return a
    if (name == "add" and a.is_constant(0)) or (name == "multiply" and a.is_constant(1)):
        return b
    if name == "negative" and a.name == "negative":
        return a.operands[0]
    if name == "divide" and not b.is_row and (a.is_row or b.is_constant()):
        return apply("multiply", a, 1 / b)
    if name == "power" and b.is_constant() and abs(b.detail) <= _LARGEST_UNROLLED_POWER and 2 * b.detail % 1 == 0:
        return _unrolled_power(a, b.detail)
    return None


def _unrolled_power(base: Expression, exponent: float) -> Any:
    if exponent < 0:
        return 1 / _unrolled_power(base, -exponent)
    if exponent < 1:
        return np.sqrt(base) if exponent else as_float(1)
    if exponent % 2:
        return base * _unrolled_power(base, exponent - 1)
    half = _unrolled_power(base, exponent / 2)
    return half * half


def in_order(
    results: Iterable[Expression], counts: Callable[[Expression], bool] = lambda each: True
) -> list[Expression]:
    """The results and all that they are made of, each after its operands. It stops at any that does not count."""
    found: dict[Expression, None] = {}
    waiting = list(filter(counts, results))[::-1]
    while waiting:
        missing = [each for each in waiting[-1].operands if each not in found and counts(each)]
        if missing:
            waiting += missing[::-1]
        else:
            found[waiting.pop()] = None
    return list(found)
