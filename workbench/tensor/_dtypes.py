"""The types that operations take."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

Array: TypeAlias = Any  # a NumPy or CuPy array; as an argument, also any array with DLPack
Stream: TypeAlias = Any  # a CuPy, PyTorch or Numba stream, or None for CuPy's current one
DTypeLike: TypeAlias = Any  # a NumPy or PyTorch dtype, or a name such as "bfloat16"

F32, F16, BF16, I32 = np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16), np.dtype(np.int32)
FLOATS = F32, F16, BF16
IDS = I32, np.dtype(np.int64)
INTEGERS = tuple(map(np.dtype, (np.int32, np.int64, np.uint32, np.uint64)))
ALIGNMENT = 16  # the bytes of a pack, which is the most that a GPU thread loads at once
