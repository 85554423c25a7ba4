"""The one place where every method of attention, forward and backward, lets you change a score.

`adjust(score, head, query, key)` gets q . k / sqrt(d) as a float32, the number of the query head, and the positions
of the query and the key in their sequence. It returns the new score, and its slope with respect to the old one. It is
also called for masked pairs, whose positions may lie outside the sequence, and whose results are dropped.
"""

from collections.abc import Callable

import numpy as np

from workbench_kernels.params import Float32, Index


def unchanged(score: Float32, head: Index, query: Index, key: Index) -> tuple[Float32, Float32]:
    return score, np.float32(1)


adjust: Callable[[Float32, Index, Index, Index], tuple[Float32, Float32]] = unchanged
