"""The two ends of a decoding step, which keep its tokens and positions on the device.

tokens is int32 [B, capacity]: each sequence's prompt, and then what has been generated. `clock` counts generated
tokens, and is also the sampler's draw counter. It starts below zero while short prompts are fed through the step: then
sequence b is at position prompt_ends[b] + clock, but not before first_positions[b]. One that has to wait for a longer
prompt repeats that position, which changes nothing.
"""

from typing import TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.params import In, InOut, Out

F = TypeVar("F")


def embed_next(
    table: In[F],
    tokens: In[np.int32],
    first_positions: In[np.int32],
    prompt_ends: In[np.int32],
    clock: In[np.int64],
    positions: Out[np.int32],
    x: Out[np.float32],
) -> None:
    """A block copies the embedding of one sequence's current token into x [B, width]."""
    ptx.release_next_kernel()
    sequence, width = cuda.blockIdx.x, x.shape[1]
    position = max(first_positions[sequence], prompt_ends[sequence] + clock[0])
    # The sampler gives -1 for logits that are not finite; the host reports it when it reads the tokens.
    token = max(tokens[sequence, position], 0)
    for column in range(cuda.threadIdx.x, width, cuda.blockDim.x):
        x[sequence, column] = ptx.load_floats(table, token * width + column, 1)[0]
    if cuda.threadIdx.x == 0:
        positions[sequence] = position


def append_drawn(drawn: In[np.int32], positions: In[np.int32], tokens: InOut[np.int32], clock: InOut[np.int64]) -> None:
    """One block appends each sequence's new token, and advances the clock."""
    now = clock[0]
    cuda.syncthreads()
    if now >= 0:
        for sequence in range(cuda.threadIdx.x, drawn.size, cuda.blockDim.x):
            tokens[sequence, positions[sequence] + 1] = drawn[sequence]
    if cuda.threadIdx.x == 0:
        clock[0] = now + 1
