"""Halting the optimiser on the device, where the steps that follow a diverged one are already queued.

    norm_or_nan = norm if np.isfinite(norm_or_nan + loss) else np.nan

All three are float32 [1], and one thread does it. AdamW reads `norm_or_nan` as the gradient's norm, and changes nothing
while that is not finite.
"""

import math

import numpy as np

from workbench_kernels.params import In, InOut


def latch_divergence(loss: In[np.float32], norm: In[np.float32], norm_or_nan: InOut[np.float32]) -> None:
    norm_or_nan[0] = norm[0] if math.isfinite(norm_or_nan[0] + loss[0]) else np.float32(np.nan)
