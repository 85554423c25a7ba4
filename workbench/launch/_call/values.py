"""Scalars and constants: conversion to the declared type, and the identity that selects a variant."""

import functools
import math
import numbers
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench._checks import describe
from workbench.launch._call.signature import Parameter

MAX_CONSTANT_BYTES = 32 * 1024
_STRUCT_CODES = {(np.dtype(code).kind, np.dtype(code).itemsize): code for code in "?bBhHiIqQefd"}


@functools.lru_cache(maxsize=4096)
def converter(parameter: Parameter, dtype: np.dtype) -> Callable[[Any], Any]:
    """A function from what the caller passed to a Python number that `dtype` holds."""

    def wrong_type(value: Any) -> Exception:
        return parameter.refuse(TypeError, f"a scalar of type {dtype}", describe(value))

    if dtype.kind in "iu":
        low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)

        def integer(value: Any) -> int:
            if type(value) is not int:
                if not isinstance(value, numbers.Integral | np.bool_):
                    raise wrong_type(value)
                value = int(value)
            if not low <= value <= high:
                raise parameter.refuse(ValueError, f"an integer from {low} to {high} ({dtype})", str(value))
            return value

        return integer
    if dtype.kind == "b":

        def flag(value: Any) -> bool:
            if not isinstance(value, bool | np.bool_):
                raise wrong_type(value)
            return bool(value)

        return flag
    if dtype.kind == "c":

        def pair(value: Any) -> complex:
            if not isinstance(value, numbers.Complex):
                raise wrong_type(value)
            return complex(value)

        return pair
    largest = float(np.finfo(dtype if dtype.kind == "f" else np.float32).max)

    def real(value: Any) -> float:
        if type(value) is not float:
            if not isinstance(value, numbers.Real | dtype.type):
                raise wrong_type(value)
            value = value if isinstance(value, int) else float(value)
        # Slightly larger numbers, such as the usual ways to write the limit, still round to it.
        if largest < abs(value) < math.inf and _overflows(dtype, value):
            raise parameter.refuse(ValueError, f"a number that {dtype} can hold", repr(value))
        return float(value)

    return real


def _overflows(dtype: np.dtype, value: float) -> bool:
    with np.errstate(over="ignore"):
        return abs(value) > sys.float_info.max or bool(np.isinf(dtype.type(float(value))))


def packing(parameter: Parameter) -> tuple[str, Callable[[Any], Any]]:
    """A scalar's format in `struct`, and a function from what the caller passed to what that format takes."""
    dtype = parameter.dtype
    convert = converter(parameter, dtype)
    if code := _STRUCT_CODES.get((dtype.kind, dtype.itemsize)):
        return code, convert
    return f"{dtype.itemsize}s", lambda value: dtype.type(convert(value)).tobytes()


def constant(parameter: Parameter, value: Any) -> Any:
    """The value to compile in: of the declared type, and safe from later changes by the caller."""
    if value is None and parameter.optional:
        return None
    if parameter.dtype is not None:
        return (parameter.python_type or parameter.dtype.type)(converter(parameter, parameter.dtype)(value))
    if isinstance(value, tuple):
        items = [constant(parameter, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        if value.nbytes > MAX_CONSTANT_BYTES:
            raise parameter.refuse(ValueError, f"at most {MAX_CONSTANT_BYTES:,} bytes", f"{value.nbytes:,}; use In")
        snapshot = value.copy()
        snapshot.flags.writeable = False
        return snapshot
    if not isinstance(value, int | float | complex | str | np.number | np.bool_):
        raise parameter.refuse(TypeError, "a number, a string, a tuple or a small NumPy array", describe(value))
    return value


def length(parameter: Parameter, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise parameter.refuse(TypeError, "the shared array's length", describe(value))
    if value < 0:
        raise parameter.refuse(ValueError, "a length of zero or more", str(value))
    return operator.index(value)
