"""The validators for scalar arguments. Each error names the argument, what came and what fits."""

import math
import numbers
import operator
from typing import Any

import numpy as np

FLOAT32_MAX = float(np.finfo(np.float32).max)
UINT64_MAX = 2**64 - 1
_LONGEST_DESCRIPTION = 60


def describe(value: Any) -> str:
    """A short phrase for an error message, such as "float 2.5" or "an array of int32 with shape (3,)"."""
    if hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, np.generic):
        return f"an array of {value.dtype} with shape {tuple(value.shape)}"
    text = repr(value)
    if len(text) > _LONGEST_DESCRIPTION:
        text = text[: _LONGEST_DESCRIPTION - 3] + "..."
    return f"{type(value).__name__} {text}"


def is_integer(value: Any) -> bool:
    """True and False do not count."""
    return type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    """An integer from `low` to `high`, both included."""
    if type(value) is int and low <= value <= high:
        return value
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if not is_integer(value):
        advice = " (write 10**6, not 1e6)" if isinstance(value, float) and 1000 <= value < math.inf else ""
        raise TypeError(f"{name} must be an integer{advice}, got {describe(value)}")
    number = operator.index(value)
    if not low <= number <= high:
        wanted = f"from {_shown(low)} to {_shown(high)}" if high < math.inf else f"at least {_shown(low)}"
        raise ValueError(f"{name} must be {wanted}, got {_shown(number)}")
    return number


def real(name: str, value: Any, low: float = -FLOAT32_MAX, high: float = FLOAT32_MAX, *, below: bool = False) -> float:
    """A number from `low` to `high`; with `below`, `high` itself is left out."""
    number = _number(name, value)
    if not low <= number <= high or (below and number == high):
        bounds = []
        if low > -FLOAT32_MAX:
            bounds.append(f"at least {low:g}")
        if high < FLOAT32_MAX:
            bounds.append(f"{'under' if below else 'at most'} {high:g}")
        elif high == FLOAT32_MAX:
            bounds.append("finite in float32")
        raise ValueError(f"{name} must be {' and '.join(bounds) or 'a number'}, got {value!r}")
    return float(number)


def positive(name: str, value: Any) -> float:
    """A finite number above zero."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number, got {describe(value)}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {describe(value)}")
    return bool(value)


def _number(name: str, value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {describe(value)}")
    return value


def _shown(number: float) -> str:
    """Hundreds of digits tell a reader nothing, and Python refuses to print thousands."""
    if not isinstance(number, int) or number.bit_length() <= 64:
        return f"{number:,}"
    if number & (number + 1) == 0:
        return f"2^{number.bit_length()} - 1"
    return f"{'a negative' if number < 0 else 'a'} number of {number.bit_length()} bits"
