"""Checking scalar arguments."""

import math
import numbers
from typing import Any

import numpy as np

from workbench.launch.signature import describe

FLOAT32_MAX = float(np.finfo(np.float32).max)
UINT64_MAX = 2**64 - 1


def real(name: str, value: Any, low: float = -FLOAT32_MAX, high: float = FLOAT32_MAX, *, below: bool = False) -> float:
    """A number from `low` to `high`; with `below`, `high` itself is left out."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {describe(value)}")
    if not low <= value <= high or (below and value == high):  # type: ignore[operator]
        bounds = [f"at least {low:g}"] * (low > -FLOAT32_MAX)
        bounds += [f"{'under' if below else 'at most'} {high:g}"] * (high < FLOAT32_MAX)
        bounds += ["finite in float32"] * (high == FLOAT32_MAX)
        raise ValueError(f"{name} must be {' and '.join(bounds)}, got {value!r}")
    return float(value)


def integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {describe(value)}")
    if not low <= int(value) <= high:
        raise ValueError(
            f"{name} must be {f'from {low} to {high}' if high < math.inf else f'at least {low}'}, got {value}"
        )
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {describe(value)}")
    return bool(value)
