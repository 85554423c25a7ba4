"""Checks of scalar arguments. Each returns a plain Python number."""

import math
import numbers
from typing import Any

MAX_SEED = 2**64 - 1


def integer(name: str, value: Any, least: int, most: int | None = None) -> int:
    wanted = f"an integer of {least:,} or more" if most is None else f"an integer from {least:,} to {most:,}"
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be {wanted}, got {value!r}")
    if int(value) < least or (most is not None and int(value) > most):
        raise ValueError(f"{name} must be {wanted}, got {value!r}")
    return int(value)


def number(name: str, value: Any, *, below: float = math.inf, zero: bool = True) -> float:
    """A finite number that is not negative."""
    wanted = f"a finite number {'of 0 or more' if zero else 'above 0'}" + f" and below {below:g}" * (below < math.inf)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be {wanted}, got {value!r}")
    if not (0 <= float(value) < below and (zero or value)):
        raise ValueError(f"{name} must be {wanted}, got {value!r}")
    return float(value)
