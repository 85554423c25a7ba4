"""Element types: ONNX's codes, and the NumPy types that can stand for them."""

from typing import Any

import ml_dtypes
import numpy as np

ANY = 0
_STRING = 8
DTYPES: dict[int, np.dtype] = {
    code: np.dtype(dtype)
    for code, dtype in {
        1: np.float32, 2: np.uint8, 3: np.int8, 4: np.uint16, 5: np.int16, 6: np.int32, 7: np.int64, 9: np.bool_,
        10: np.float16, 11: np.float64, 12: np.uint32, 13: np.uint64, 16: ml_dtypes.bfloat16,
    }.items()
}  # fmt: skip
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_NAMES = ", ".join(sorted(dtype.name for dtype in _CODES))


def code_of(dtype: np.dtype | None) -> int:
    return ANY if dtype is None else _CODES[dtype]


def as_dtype(value: Any, argument: str, *, alternative: str = "") -> np.dtype:
    try:
        # To NumPy, None means float64.
        dtype = None if value is None else np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or dtype not in _CODES:
        raise TypeError(f"{argument} must be one of {_NAMES}{alternative}; got {value!r}")
    return dtype


def unsupported(what: str, code: int) -> TypeError:
    found = {ANY: "is not a tensor", _STRING: "holds strings"}.get(code, f"has ONNX element type {code}")
    return TypeError(f"{what} {found}, and operators handle only tensors of {_NAMES}")
