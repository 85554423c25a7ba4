"""Whether two arrays share memory, or one array with itself."""

import math
from types import SimpleNamespace

import numpy as np

from workbench._runtime.arrays import ArrayInfo

WORK_LIMIT = 1_000_000


def share_memory(a: ArrayInfo, b: ArrayInfo) -> bool | None:
    """Whether two arrays have a byte in common; None when the exact test exceeds its work limit."""
    (a_start, a_end), (b_start, b_end) = a.span, b.span
    if a_end <= b_start or b_end <= a_start:
        return False
    try:
        return bool(np.shares_memory(_outline(a), _outline(b), max_work=WORK_LIMIT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return None


def _outline(info: ArrayInfo) -> np.ndarray:
    """A NumPy array with the same addresses, for NumPy's overlap solver. Its elements must never be read."""
    layout = {"shape": info.shape, "strides": info.strides, "typestr": f"|V{info.dtype.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__={**layout, "data": (info.pointer, True), "version": 3}))


def overlaps_itself(info: ArrayInfo) -> bool:
    if 0 in info.shape:
        return False
    axes = sorted((abs(stride), extent) for stride, extent in zip(info.strides, info.shape, strict=True) if extent > 1)
    reach = info.dtype.itemsize
    for stride, extent in axes:
        if stride < reach:
            break
        reach += stride * (extent - 1)
    else:
        return False
    if math.prod(info.shape) > WORK_LIMIT:
        return True
    offsets = np.zeros(1, np.int64)
    for stride, extent in axes:
        offsets = np.add.outer(offsets, stride * np.arange(extent)).ravel()
    return bool(np.diff(np.sort(offsets)).min() < info.dtype.itemsize)
