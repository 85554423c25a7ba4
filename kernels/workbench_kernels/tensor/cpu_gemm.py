"""Matrix products on the CPU, in float32: c = a @ b, or c += a @ b.

`multiply` is for small matrices that are in the cache. `multiply_tile` copies a large product's operands into such
matrices, a part at a time. The order of an element's sum depends only on the depth, and so not on how c is shared out.
"""

import numpy as np

from workbench_kernels import cpu
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.cpu_memory import aligned_zeros
from workbench_kernels.tensor.cpu_blocks import BLOCK_COLUMNS, BLOCK_ROWS, SQUARE, copy_square, multiply_block
from workbench_kernels.tensor.cpu_views import cpu_loop_for_views

# DEPTH x TILE_COLUMNS of b stay in the second cache while the rows of a go by.
DEPTH, TILE_COLUMNS, _ROWS = 256, 256, 48
_helper = cpu.compiled(allocates=False, boundscheck=False)


@_helper
def copy(target: np.ndarray, source: np.ndarray) -> None:
    """As much of `target` as `source` covers. Both have any strides."""
    height, width = source.shape
    by_column = source.strides[1] != 4
    in_squares = target.strides[1] == 4 and (source.strides[0] == 4 or not by_column)
    rows, columns = (height - height % SQUARE, width - width % SQUARE) if in_squares else (0, 0)
    for outer in range(0, columns if by_column else rows, SQUARE):  # in the source's own order
        for inner in range(0, rows if by_column else columns, SQUARE):
            i, j = (inner, outer) if by_column else (outer, inner)
            copy_square(target, source, i, j, by_column)
    for i in range(rows if columns == width else 0, height):
        for j in range(columns if i < rows else 0, width):
            target[i, j] = source[i, j]


@_helper
def multiply(c: np.ndarray, a: np.ndarray, b: np.ndarray, columns: int, add: bool) -> None:
    """In the first `columns` columns, and as far as `a` reaches.

    `a` has any strides. The rows of `b` and `c` are contiguous, and hold whole blocks.
    """
    for row in range(0, a.shape[0], BLOCK_ROWS):
        for column in range(0, columns, BLOCK_COLUMNS):
            multiply_block(c, a, b, row, column, add)


def tile_scratch() -> tuple[np.ndarray, np.ndarray]:
    panels = TILE_COLUMNS // BLOCK_COLUMNS, DEPTH, BLOCK_COLUMNS
    return aligned_zeros((DEPTH, _ROWS), np.float32), aligned_zeros(panels, np.float32)


@cpu_loop_for_views("c", allocates=False)
def multiply_tile(c: np.ndarray, a: np.ndarray, b: np.ndarray, add: bool, scratch: tuple[np.ndarray, ...]) -> None:
    """`b` has at most TILE_COLUMNS columns. The rows of `c` are contiguous, and hold whole blocks."""
    gathered, panels = scratch
    count = ceil_div(b.shape[1], BLOCK_COLUMNS)
    for k in range(0, len(b), DEPTH):
        for panel in range(count):
            copy(panels[panel], b[k : k + DEPTH, panel * BLOCK_COLUMNS : (panel + 1) * BLOCK_COLUMNS])
        for first in range(0, len(a), _ROWS):
            rows = a[first : first + _ROWS, k : k + DEPTH]
            if a.strides[1] != 4:  # the elements of a row would evict each other from the cache
                copy(gathered, rows.T)
                rows = gathered[: rows.shape[1], : rows.shape[0]].T
            for row in range(0, len(rows), BLOCK_ROWS):
                for panel in range(count):
                    multiply_block(c[first:, panel * BLOCK_COLUMNS :], rows, panels[panel], row, 0, add or k > 0)
