"""out = logits.argmax(axis=1), from logits [rows, V] to int32 [rows]. The lowest index wins a tie, and NaN is largest.

On a GPU a block owns a row, and its threads take turns at chunks of eight logits.
"""

from typing import TypeVar

import numpy as np
from numba import cuda

from workbench_kernels.params import In, Out
from workbench_kernels.tensor import ranks

T = TypeVar("T")


def argmax(logits: In[T], out: Out[np.int32]) -> None:
    best = ranks.best_rank(logits, ranks.locate_row(logits))
    if cuda.threadIdx.x == 0:
        out[cuda.blockIdx.x] = ranks.index_at(best)


def argmax_on_cpu(logits: np.ndarray, out: np.ndarray) -> None:
    """NumPy's has the same rules, and is already SIMD code."""
    out[...] = logits.argmax(axis=1)
