"""On the CPU, kernels work on float32 copies of 16-bit arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from workbench_kernels.tensor import conversion

_LOOPS = {
    np.dtype(np.float16): (conversion.widen_float16, conversion.round_to_float16),
    np.dtype(ml_dtypes.bfloat16): (conversion.widen_bfloat16, conversion.round_to_bfloat16),
}


def widened(array: np.ndarray) -> np.ndarray:
    """A float32 array as it is, or a float32 copy of a 16-bit one."""
    if array.dtype not in _LOOPS:
        return array.astype(np.float32, copy=False)
    bits = array.view(np.uint16)
    bits = bits if bits.flags.forc else bits.copy("K")
    wide = np.empty_like(bits, np.float32)
    _LOOPS[array.dtype][0](bits.ravel("K"), wide.ravel("K"))
    return wide


def round_into(narrow: np.ndarray, wide: np.ndarray) -> None:
    """`narrow` may be float32 too."""
    if narrow.dtype not in _LOOPS:
        np.copyto(narrow, wide)
        return
    target = narrow.view(np.uint16)
    bits = target if target.flags.c_contiguous else np.empty(target.shape, np.uint16)
    _LOOPS[narrow.dtype][1](wide.ravel(), bits.ravel())
    if bits is not target:
        np.copyto(target, bits)


def with_widening(function: Callable[..., Any], arguments: Sequence[Any], written: Sequence[Any]) -> Callable[[], Any]:
    """The call `function(*arguments)`. Copies of arguments that lie in the `written` arrays are rounded back."""
    if any(map(_is_narrow, arguments)):
        return functools.partial(_call_widened, function, arguments, written)
    return functools.partial(function, *arguments)


def _is_narrow(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype in _LOOPS


def _call_widened(function: Callable[..., Any], arguments: Sequence[Any], written: Sequence[Any]) -> Any:
    copies: dict[tuple[Any, ...], tuple[np.ndarray, np.ndarray]] = {}

    def widen(value: Any) -> Any:
        if not _is_narrow(value):
            return value
        # An input that is also the output must stay one array.
        key = value.ctypes.data, value.shape, value.strides
        if key not in copies:
            copies[key] = value, widened(value)
        return copies[key][1]

    result = function(*map(widen, arguments))
    for narrow, wide in copies.values():
        if any(np.may_share_memory(narrow, each) for each in written):
            round_into(narrow, wide)
    return result
