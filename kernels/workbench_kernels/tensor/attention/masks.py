"""Which keys a query sees. Causal masks, windows and lengths all leave a diagonal band of the scores visible.

Documents narrow each row of the band to the columns of its own document.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.params import Array, Count, In, Index
from workbench_kernels.tensor.attention.heads import HeadsOut, T, row_start

MAX_LENGTH = 2**30  # so that the sum of two positions fits in 32 bits
UNLIMITED = MAX_LENGTH
_EVERYTHING = np.int32(-(2**31)), np.int32(2**31 - 1)  # a document whose limits compile to nothing

Lengths: TypeAlias = Array[np.int32] | np.ndarray
Documents: TypeAlias = Array[np.int32] | None  # as in `variants.Variant`
Document: TypeAlias = tuple[Index, Index]  # its first and last columns


class Mask(NamedTuple):
    """How many positions before and after its own a query sees."""

    behind: np.int32
    ahead: np.int32


class Band(NamedTuple):
    """One sequence's scores, [rows, columns]. Row i sees the columns from i + low to i + high, both included."""

    rows: Count
    columns: Count
    low: Index
    high: Index


def band_of(mask: Mask, lengths: Lengths, b: Index, queries: Count, keys: Count) -> Band:
    """For sequence b, with a row for each query that is not padding. Each row sees a key. `lengths` may be empty."""
    if lengths.size:
        keys = min(max(lengths[b], 0), keys)
    if min(mask.behind, mask.ahead) < UNLIMITED or keys == 0:
        queries = min(queries, keys)
    first_position = keys - queries
    low, high = max(first_position - mask.behind, -queries), min(first_position + mask.ahead, keys)
    return Band(np.int32(queries), np.int32(keys), np.int32(low), np.int32(high))


def transposed(band: Band) -> Band:
    """The same band, with a row for each key."""
    return Band(band.columns, band.rows, np.int32(-band.high), np.int32(-band.low))


def position_of(band: Band, query: Index) -> Index:
    """The queries are the last positions of their sequence. `band` has a row for each query."""
    return np.int32(query + band.columns - band.rows)


def columns_seen(band: Band, first_row: Index, count: Count) -> tuple[Index, Index]:
    """The start and stop of the columns that any of `count` rows sees. There are none unless start < stop."""
    first, stop = max(first_row, 0), min(first_row + count, band.rows)
    return np.int32(max(first + band.low, 0)), np.int32(min(stop + band.high, band.columns) if first < stop else 0)


def columns_visited(documents: Documents, band: Band, b: Index, first_row: Index, count: Count) -> tuple[Index, Index]:
    """`columns_seen`, less those outside the rows' documents."""
    start, stop = columns_seen(band, first_row, count)
    if documents is None:
        return start, stop
    first, last = document_of(documents, band, b, first_row), document_of(documents, band, b, first_row + count - 1)
    return max(start, first[0]), np.int32(min(stop, last[1] + 1))


def document_of(documents: Documents, band: Band, b: Index, row: Index) -> Document:
    """Of the nearest row in the band. There are no more queries than keys, so the shorter side is the one to shift."""
    if documents is None:
        return _EVERYTHING
    position = np.uint32(max(min(row, band.rows - 1), 0) + max(band.columns - band.rows, 0))
    first_position = max(band.rows - band.columns, 0)
    return np.int32(documents[b, position, 0] - first_position), np.int32(documents[b, position, 1] - first_position)


def first_seen(band: Band, row: Index, document: Document) -> Index:
    return max(max(np.int32(row + band.low), np.int32(0)), document[0])


def last_seen(band: Band, row: Index, document: Document) -> Index:
    return min(np.int32(min(np.int64(row) + band.high, band.columns - 1)), document[1])


def nearest_seen(band: Band, row: Index, column: Index) -> tuple[Index, Index]:
    """A row and a column that see each other: these two, if they do."""
    row = np.int32(min(max(row, -band.high, 0), band.rows - 1))
    return row, min(max(column, first_seen(band, row, _EVERYTHING)), last_seen(band, row, _EVERYTHING))


def sees(band: Band, row: Index, column: Index) -> bool:
    """For a row and a column that are not negative."""
    return (band.low <= np.int32(column - row) <= band.high) & (column < band.columns) & (row < band.rows)


def clear_padding(
    array: HeadsOut[T], lengths: In[np.int32], mask: Mask, queries: int, keys: int, of_keys: bool
) -> None:
    """Write zeros to the rows that lie past their sequence's end. Block (x, y) takes a share y of head x's."""
    b, head = divmod(np.int64(cuda.blockIdx.x), array.shape[1])
    band = band_of(mask, lengths, b, queries, keys)
    first_row = (band.columns if of_keys else band.rows) + cuda.blockIdx.y * cuda.blockDim.y + cuda.threadIdx.y
    for row in range(first_row, array.shape[2], cuda.gridDim.y * cuda.blockDim.y):
        for column in range(cuda.threadIdx.x, array.shape[3], cuda.blockDim.x):
            ptx.store_floats(array, row_start(array, b, head, row) + column, (np.float32(0),))
