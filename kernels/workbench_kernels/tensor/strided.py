"""Copying between two arrays of one shape and any strides, `target[...] = source`. A thread owns one element.

Offsets are 64-bit throughout, so a small view may span any amount of memory.
"""

from typing import Annotated, TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.params import Array, In, Index, Out, Strided

T = TypeVar("T")


def _offset(array: Array, position: Index) -> Index:
    """How many elements lie between the first and the one at `position` in row-major order."""
    offset = 0
    for axis in ptx.unrolled(array.ndim - 1):
        extent = array.shape[array.ndim - 1 - axis]
        outer = np.int64(np.uint64(position) // np.uint64(extent))  # a signed division takes far longer
        offset += (position - outer * extent) * array.strides[array.ndim - 1 - axis]
        position = outer
    return (offset + position * array.strides[0]) // ptx.item_bytes(array)


def copy_strided(source: Annotated[In[T], Strided], target: Annotated[Out[T], Strided]) -> None:
    position = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    if position < source.size:
        value = ptx.take(source, _offset(source, position), 1)[0]
        ptx.view(target, _offset(target, position), 1, target.dtype)[0] = value
