"""The slope of each function that a formula may use, with PyTorch's choices at the kinks.

A rule takes the result y and then the operands, and gives a slope for each operand, or None where there is none.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.tensor._derivatives.expressions import OPERATORS, Expression, as_float, where

Rule = Callable[..., tuple[Any, ...]]


def _flat(y: Any, *operands: Any) -> tuple[None, ...]:
    return (None,) * len(operands)


def _sign(x: Any) -> Expression:
    return where(x > 0, 1, where(x < 0, -1, 0))


def _extreme(y: Any, *operands: Any) -> tuple[Expression, ...]:
    """The operands that tie for a maximum or a minimum share the slope equally."""
    if len(operands) == 2:
        share: Any = where(operands[0] == operands[1], 0.5, 1)
    else:
        share = 1 / sum(as_float(each == y) for each in operands)
    return tuple(where(each == y, share, 0) for each in operands)


def _power(y: Any, base: Any, exponent: Any) -> tuple[Expression, Expression]:
    by_base = where(exponent == 0, 0, exponent * base ** (exponent - 1))
    return by_base, where((base == 0) & (exponent >= 0), 0, y * np.log(base))


def _clip(y: Any, x: Any, low: Any, high: Any) -> tuple[Expression, ...]:
    is_inside, is_low, is_high = (x >= low) & (x <= high), (x < low) & (low < high), (x > high) | (low > high)
    return as_float(is_inside), as_float(is_low), as_float(is_high)


def _bell(x: Any) -> Any:
    return 2 / math.sqrt(math.pi) * np.exp(-(x * x))


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


RULES: dict[str, Rule] = {
    "add": lambda y, a, b: (1, 1),
    "subtract": lambda y, a, b: (1, -1),
    "multiply": lambda y, a, b: (b, a),
    "divide": lambda y, a, b: (1 / b, -y * (1 / b)),
    "remainder": lambda y, a, b: (1, -np.floor(a / b)),
    "fmod": lambda y, a, b: (1, -np.trunc(a / b)),
    "power": _power,
    "positive": lambda y, x: (1,),
    "negative": lambda y, x: (-1,),
    "absolute": lambda y, x: (_sign(x),),
    "copysign": lambda y, a, b: (_sign(a) * _sign(y), None),
    "maximum": _extreme,
    "minimum": _extreme,
    "clip": _clip,
    "where": lambda y, condition, a, b: (None, where(condition, 1, 0), where(condition, 0, 1)),
    "square": lambda y, x: (2 * x,),
    "reciprocal": lambda y, x: (-y * y,),
    "sqrt": lambda y, x: (0.5 / y,),
    "hypot": lambda y, a, b: (a / y, b / y),
    "exp": lambda y, x: (y,),
    "exp2": lambda y, x: (y * math.log(2),),
    "expm1": lambda y, x: (np.exp(x),),
    "log": lambda y, x: (1 / x,),
    "log2": lambda y, x: (1 / math.log(2) / x,),
    "log10": lambda y, x: (1 / math.log(10) / x,),
    "log1p": lambda y, x: (1 / (1 + x),),
    "logaddexp": lambda y, a, b: (_sigmoid(a - b), _sigmoid(b - a)),
    "sin": lambda y, x: (np.cos(x),),
    "cos": lambda y, x: (-np.sin(x),),
    "tan": lambda y, x: (1 + y * y,),
    "arcsin": lambda y, x: (1 / np.sqrt(1 - x * x),),
    "arccos": lambda y, x: (-1 / np.sqrt(1 - x * x),),
    "arctan": lambda y, x: (1 / (1 + x * x),),
    "arctan2": lambda y, a, b: (b / (a * a + b * b), -a / (a * a + b * b)),
    "sinh": lambda y, x: (np.cosh(x),),
    "cosh": lambda y, x: (np.sinh(x),),
    **dict.fromkeys(("tanh", "coarse_tanh"), lambda y, x: (1 - y * y,)),
    "arcsinh": lambda y, x: (1 / np.hypot(x, 1),),
    "arccosh": lambda y, x: (1 / np.sqrt(x * x - 1),),
    "arctanh": lambda y, x: (1 / (1 - x * x),),
    "erf": lambda y, x: (_bell(x),),
    "erfc": lambda y, x: (-_bell(x),),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint", "sign", "floor_divide", "detach"), _flat),
    # log(1 + exp(x)) as one step, whose slope is still 1 where exp overflows.
    "softplus": lambda y, x: (_sigmoid(x),),
    "with_slope": lambda y, same, slope, x: (1, None, slope),
}

# Any other function has a slope of 0 or infinity somewhere, and there a zero must win over the other factor of the
# chain rule. 1 / (1 + exp(-x)) at x = -100 and sqrt(max(x, 0)) at x = -1 would otherwise have the slope 0 * inf.
_POLYNOMIALS = {"add", "subtract", "multiply", "positive", "negative", "square"}
# A soft cap on attention's scores cannot spare the instruction. It gives NaN there, as PyTorch does.
_UNGUARDED = {*_POLYNOMIALS, "coarse_tanh"}
_NEVER_STEEP = {"tanh", "erf", "erfc", "arctan", "softplus"}


def chained(name: str, slope: Any, factor: Any) -> Expression:
    """One step of the chain rule, through the function of this name."""
    slope, factor = as_float(slope), as_float(factor)
    # What one side of a `where` leaves out stays 0, whatever it meets.
    for masked in slope, factor:
        if masked.name == "where" and any(each.is_constant(0) for each in masked.operands[1:]):
            condition, *sides = masked.operands
            pairs = [(side, factor) if masked is slope else (slope, side) for side in sides]
            products = [
                0 if side.is_constant(0) else chained(name, *pair) for side, pair in zip(sides, pairs, strict=True)
            ]
            return where(condition, *products)
    if name in _UNGUARDED or slope.is_constant() or factor.is_constant():
        return as_float(slope * factor)
    scaled = factor
    if name == "divide" and slope.name == "multiply":  # -y / b alone underflows in exp(x) / np.exp(x).sum()
        slope, scaled = slope.operands[0], factor * slope.operands[1]
    # In this form the tests disappear where the compiler finds that the factor is 1.
    product = slope * scaled if name in _NEVER_STEEP else where(factor == 0, factor, slope * scaled)
    return where(slope == 0, slope, product)


def math_function(name: str) -> Callable[..., Any] | None:
    """What `math` calls the ufunc of this name."""
    if name == "remainder":  # math's rounds to the nearest, and NumPy's rounds down
        return None
    return getattr(math, {"power": "pow", "absolute": "fabs"}.get(name, name.replace("arc", "a")), None)


def _names() -> dict[Any, str]:
    names: dict[Any, str] = {function: name for name, (_, function) in OPERATORS.items()}
    for name in RULES:
        names |= {each: name for each in (getattr(np, name, None), math_function(name)) if each is not None}
    spellings: dict[str, list[Any]] = {
        "add": [operator.iadd],
        "subtract": [operator.isub],
        "multiply": [operator.imul],
        "divide": [operator.truediv, operator.itruediv],
        "floor_divide": [operator.floordiv, operator.ifloordiv],
        "remainder": [operator.mod, operator.imod],
        "power": [operator.pow, operator.ipow, pow],
        "positive": [operator.pos, float, np.float32, np.float64],
        "negative": [operator.neg],
        "absolute": [abs, np.fabs],
        "maximum": [max, np.fmax],
        "minimum": [min, np.fmin],
        "detach": [round, np.round],
    }
    return names | {each: name for name, functions in spellings.items() for each in functions}


NAMES = _names()  # of the rules, by function
