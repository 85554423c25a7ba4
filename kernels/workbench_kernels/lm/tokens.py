"""The small kernels around a decoding step, which keep its tokens and positions on the device.

tokens and positions are int32 [B]: what the next step reads, and where it stands. `counter` counts the steps
taken, and the sampler draws by it.
"""

from typing import TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.params import In, InOut, Out

F = TypeVar("F")


def embed(table: In[F], tokens: In[np.int32], x: Out[np.float32]) -> None:
    """x = table[tokens]. A block owns a sequence."""
    ptx.release_next_kernel()
    sequence, width = cuda.blockIdx.x, x.shape[1]
    for column in range(cuda.threadIdx.x, width, cuda.blockDim.x):
        x[sequence, column] = ptx.load_floats(table, tokens[sequence] * width + column, 1)[0]


def penalise_repeats(
    logits: InOut[np.float32], seen: InOut[np.uint8], tokens: In[np.int32], penalty: np.float32
) -> None:
    """Add the current tokens to `seen` [B, V], and make all that it marks less likely. A thread owns a logit."""
    sequence, token = cuda.blockIdx.x, cuda.blockIdx.y * cuda.blockDim.x + cuda.threadIdx.x
    if token < logits.shape[1] and (seen[sequence, token] or token == tokens[sequence]):
        seen[sequence, token] = 1
        logit = logits[sequence, token]
        logits[sequence, token] = logit * penalty if logit < 0 else logit / penalty


def advance(
    tokens: InOut[np.int32], positions: InOut[np.int32], counter: InOut[np.int64], drawn: InOut[np.int32]
) -> None:
    """One block notes the new tokens in drawn [steps, B], and moves every sequence on."""
    step = counter[0]
    cuda.syncthreads()
    for sequence in range(cuda.threadIdx.x, len(tokens), cuda.blockDim.x):
        drawn[step, sequence] = tokens[sequence]
        # The sampler gives -1 for logits that are not finite, which the host reports when it reads `drawn`.
        tokens[sequence] = max(tokens[sequence], 0)
        positions[sequence] += 1
    if cuda.threadIdx.x == 0:
        counter[0] = step + 1
