"""Halting the optimiser on the device, where the steps that follow a diverged one are already queued.

    verdict = norm if np.isfinite(verdict + loss) else np.nan

All three are float32 [1], and one thread does it. AdamW reads `verdict` as the gradient's norm, and changes nothing
while that is not finite.
"""

import math

import numpy as np

from workbench_kernels.params import In, InOut


def latch_divergence(loss: In[np.float32], norm: In[np.float32], verdict: InOut[np.float32]) -> None:
    verdict[0] = norm[0] if math.isfinite(verdict[0] + loss[0]) else np.float32(np.nan)
