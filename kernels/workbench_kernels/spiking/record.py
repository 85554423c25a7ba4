"""What a chunk of steps keeps. B is the number of trials, N of neurons, and P of probes."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.collectives import WARP, warp_scan
from workbench_kernels.params import Atomic, In, Out

Value = TypeVar("Value", np.int32, np.float32)

NO_FAILURE = np.iinfo(np.int64).max
LANE_WORDS = 4


class Record(NamedTuple, Generic[Value]):
    """An empty array is not filled."""

    raster: Atomic[np.uint32]  # [steps, B, words]: on a GPU a bit for each neuron, so that no burst can overflow it
    totals: Atomic[np.int32]  # [steps, B]: the spikes in each row of the raster
    counts: Atomic[np.int32]  # [B, N]
    probes: In[np.int32]  # [P]: the neurons whose state is kept
    traces: Out[Value]  # [steps in which they are read, B, P]


def list_raster(raster: In[np.uint32], row_ends: In[np.int64], neurons: Out[np.int32]) -> None:
    """A raster of bits [rows, words] as the ascending numbers of its set bits, row after row.

    One warp takes a row, and each lane 128 bits at a time; `words` is a multiple of four. `row_ends` [rows] is the
    running sum of the rows' spikes.
    """
    row, lane = cuda.grid(1) >> 5, cuda.threadIdx.x & 31
    rows, width = raster.shape
    if row >= rows:
        return
    listed, word = row_ends[row - 1] if row else 0, LANE_WORDS * lane
    while listed < row_ends[row] and word - LANE_WORDS * lane < width:
        bits = ptx.load_words(raster, row * width + min(word, width - LANE_WORDS), LANE_WORDS)
        mine = np.int32(0)
        for i in ptx.unrolled(LANE_WORDS):
            mine = np.int32(mine + cuda.popc(bits[i]) if word < width else 0)
        up_to_mine = warp_scan(mine)
        place = listed + up_to_mine - mine
        for i in ptx.unrolled(LANE_WORDS):
            left = bits[i] if mine else np.uint32(0)
            while left:
                neurons[place] = 32 * (word + i) + cuda.ffs(left) - 1
                place += 1
                left = np.uint32(left & (left - 1))
        listed += cuda.shfl_sync(ptx.FULL_WARP, up_to_mine, WARP - 1)
        word += LANE_WORDS * WARP
