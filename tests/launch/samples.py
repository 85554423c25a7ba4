"""Small kernels that several test files launch."""

import os
import subprocess
import sys
from typing import Annotated

import numpy as np
from numba import cuda

from workbench.launch import In, InOut, Out, Strided, kernel


@kernel
def axpy(a: np.float32, x: In[np.float32], y: InOut[np.float32]):
    i = cuda.grid(1)
    if i < y.size:
        y[i] += a * x[i]


@kernel
def copy(source: Annotated[In[np.float32], Strided], target: Annotated[Out[np.float32], Strided]):
    i = cuda.grid(1)
    if i < target.size:
        target[i] = source[i]


def host(array):
    return array if isinstance(array, np.ndarray) else array.get()


def run_python(code, **environment):
    """The output of a new process."""
    child = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env={**os.environ, **environment}, timeout=240
    )
    assert child.returncode == 0, child.stderr
    return child.stdout
