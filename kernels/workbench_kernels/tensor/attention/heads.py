"""Finding rows in strided [B, heads, T, d] arrays, and sharing them out among the blocks of a GPU launch."""

from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.params import Array, Count, In, Index, Out, Strided

T = TypeVar("T")
HeadsIn: TypeAlias = Annotated[In[T], Strided]
HeadsOut: TypeAlias = Annotated[Out[T], Strided]
Heads: TypeAlias = Array[Any]  # either of those, as a helper sees it


def row_start(array: Heads, b: Index, head: Index, row: Index) -> Index:
    """The index of array[b, head, row, 0], as `ptx` counts. It is 64-bit, and may be negative."""
    offset_bytes = b * array.strides[0] + head * array.strides[1] + row * array.strides[2]
    # Items are 2 or 4 bytes. A signed division would take a dozen instructions.
    return offset_bytes >> (ptx.item_bytes(array) >> 1)


def quotient(dividend: Count, divisor: Count) -> Count:
    """For numbers under 2^32, where a GPU divides several times faster."""
    return np.int64(np.uint32(dividend) // np.uint32(divisor))


def block_place(array: Heads) -> tuple[Index, Index, Index]:
    """This block's (sequence, head, tile number) in a one-dimensional grid.

    Every head's first tile starts before any head's second, so that a kernel can put its longest tiles first.
    """
    batch, heads = array.shape[:2]
    tile = quotient(cuda.blockIdx.x, batch * heads)
    rest = cuda.blockIdx.x - tile * batch * heads
    b = quotient(rest, heads)
    return b, rest - b * heads, tile
