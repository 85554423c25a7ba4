"""The whole sponge on the GPU, for many messages of one length. One thread owns a message.

`words` is uint32[messages, blocks * rate], already padded. `digests` is uint64[messages, 8], canonical. A row whose
`unsure` is set met the arithmetic's alarm (see `field`), and the caller must redo it.
"""

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.mining.poseidon2 import field
from workbench_kernels.mining.poseidon2.constants import LANES
from workbench_kernels.mining.poseidon2.permutation import load, permute, store
from workbench_kernels.params import In, Out


def sponge(words: In[np.uint32], rate: np.int32, digests: Out[np.uint64], unsure: Out[np.bool_]) -> None:
    row = cuda.grid(1)
    if row >= words.shape[0]:
        return
    state, block = cuda.local.array((2, LANES), np.uint32), cuda.local.array(LANES, np.uint32)
    for lane in ptx.unrolled(LANES):
        store(state, lane, np.uint64(0))
    witness, blocks = np.uint32(0), words.shape[1] // rate
    for step in ptx.rolled(blocks + 1):
        for lane in ptx.unrolled(LANES):
            block[lane] = words[row, step * rate + lane] if step < blocks and lane < rate else np.uint32(0)
        witness = permute(state, block, witness, False)
        squeeze = step + 1 - blocks
        if squeeze >= 0:
            for lane in ptx.unrolled(4):
                digests[row, 4 * squeeze + lane] = field.canonical(load(state, lane))
    unsure[row] = witness == field.ALARM
