"""Matrix products by NumPy's BLAS, a piece to each of our threads.

BLAS's own threads spin between products, and so take the cores from every other operation.
"""

import numpy as np

from workbench._runtime import pieces
from workbench.tensor._blas_threads import single_threaded
from workbench.tensor._widening import round_into, widened
from workbench_kernels.arithmetic import ceil_div

# A piece is worth a thread if it has this many multiplications, or reads this many elements.
_LEAST_PRODUCTS, _LEAST_ELEMENTS = 1 << 23, 1 << 18
# Each piece rearranges the whole of the other operand, which this many rows make up for.
_LEAST_ROWS = 96
_MOST_PIECES = 16


def multiply(a: np.ndarray, b: np.ndarray, c: np.ndarray, add: bool) -> None:
    """c = a @ b, or c += a @ b, in float32 for matrices of any float type. The pieces depend only on the shapes."""
    if c.shape[1] > c.shape[0]:
        a, b, c = b.T, a.T, c.T
    b = widened(b)
    worthwhile = max(a.size * b.shape[1] // _LEAST_PRODUCTS, a.size // _LEAST_ELEMENTS)
    count = max(1, min(worthwhile, len(a) // _LEAST_ROWS, _MOST_PIECES))
    length = ceil_div(len(a), 1 << (count.bit_length() - 1))

    @single_threaded()
    def part(start: int) -> None:
        rows, results = widened(a[start : start + length]), c[start : start + length]
        if c.dtype != np.float32:
            round_into(results, rows @ b + widened(results) if add else rows @ b)
        elif add:
            results += rows @ b
        else:
            np.matmul(rows, b, results)

    pieces.in_threads(part, range(0, len(a), length))
