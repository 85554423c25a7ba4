"""Bringing a trainer's float32 master weights up to date with what a user has written to the 16-bit ones.

    master = np.where(master.astype(weights.dtype) == weights, master, weights)

Both are flat, and their length is a multiple of VECTOR. A thread owns VECTOR neighbouring elements.
"""

from typing import TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.params import In, InOut

F = TypeVar("F")

VECTOR = 8


def sync_master(weights: In[F], master: InOut[np.float32]) -> None:
    start = VECTOR * np.int64(cuda.grid(1))
    if start < master.size:
        current = ptx.load_floats(weights, start, VECTOR)
        rounded = ptx.unpack(weights, ptx.pack(weights, ptx.load_floats(master, start, VECTOR)))
        for i in ptx.unrolled(VECTOR):
            if rounded[i] != current[i]:
                master[start + i] = current[i]
