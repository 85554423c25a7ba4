"""Arrays that suit the CPU's caches."""

from typing import Any

import numpy as np

CACHE_LINE = 64


def aligned_zeros(shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
    """In cache lines of its own, so that no SIMD load straddles two, and no thread's store slows another's load."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 2 * CACHE_LINE, np.uint8)
    return raw[-raw.ctypes.data % CACHE_LINE :][:size].view(dtype).reshape(shape)
