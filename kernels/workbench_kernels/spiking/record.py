"""What a chunk of steps keeps. B is the number of trials, N of neurons, and P of probes."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from workbench_kernels.params import Atomic, In, Out

Value = TypeVar("Value", np.int32, np.float32)

NO_FAILURE = np.iinfo(np.int64).max


class Record(NamedTuple, Generic[Value]):
    """An empty array is not filled."""

    raster: Atomic[np.uint32]  # [steps, B, words]: on a GPU a bit for each neuron, so that no burst can overflow it
    totals: Atomic[np.int32]  # [steps, B]: the spikes in each row of the raster
    counts: Atomic[np.int32]  # [B, N]
    probes: In[np.int32]  # [P]: the neurons whose state is kept
    traces: Out[Value]  # [steps, B, P]
