"""Where an operand lies in memory: whether a kernel can use it there, and whether it meets another."""

from typing import Any

import numpy as np

from workbench._runtime import aliasing, arrays
from workbench._runtime.arrays import ArrayInfo
from workbench.tensor._copying import address
from workbench.tensor._dtypes import ALIGNMENT, Array


def is_plain(info: ArrayInfo) -> bool:
    """Whether it is contiguous and aligned. An array of under 16 bytes is never read 16 bytes at a time."""
    alignment = info.dtype.itemsize if info.device is None else min(ALIGNMENT, info.array.nbytes or 1)
    return bool(info.array.flags.c_contiguous) and info.pointer % (1 << (alignment.bit_length() - 1)) == 0


def is_writable(value: Any, array: Array) -> bool:
    if value is array and array.flags.c_contiguous:
        return not isinstance(array, np.ndarray) or array.flags.writeable
    info = arrays.inspect(value)
    return info is not None and info.writable and not aliasing.overlaps_itself(info)


def span(array: Array) -> tuple[int, int]:
    start = address(array)
    if array.flags.c_contiguous:
        return start, start + array.nbytes
    return arrays.byte_span(start, array.shape, array.strides, array.itemsize)


def overlap(a: Array, a_span: tuple[int, int], b: Array, b_span: tuple[int, int]) -> bool:
    """The spans settle nearly every case, and quickly enough for all pairs of a model's gradients."""
    if a_span[1] <= b_span[0] or b_span[1] <= a_span[0]:
        return False
    return aliasing.share_memory(arrays.inspect(a), arrays.inspect(b)) is not False  # type: ignore[arg-type]


def is_same_view(a: Array, b: Array) -> bool:
    return a is b or (address(a), a.shape, a.strides, a.dtype) == (address(b), b.shape, b.strides, b.dtype)
