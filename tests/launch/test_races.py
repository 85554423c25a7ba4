"""Races, which the simulator finds, and right kernels that it must not take for one."""

import numpy as np
import pytest
from numba import cuda

from tests.launch.unlinted import unlinted  # noqa: F401
from workbench.launch import InOut, kernel


def floats(*shape):
    return np.zeros(shape, np.float32)


@kernel
def shares(x: InOut[np.float32], distance: int, between: int, after: int):
    tile, t = cuda.shared.array(64, np.float32), cuda.threadIdx.x
    tile[t] = t  # the write
    if between == 1:
        cuda.syncwarp()
    elif between == 2:
        cuda.syncthreads()
    x[t] = tile[t ^ distance]  # the read
    if after == 1:
        tile[t] = -1  # the second write
    cuda.syncthreads()
    if after == 2:
        tile[0] += 1  # the sum
    else:
        tile[0] = 5
        cuda.atomic.add(tile, 1, 1)


@pytest.mark.parametrize(
    ("distance", "between", "after", "message"),
    [
        (1, 0, 0, "thread 0 reads an element of tile that thread 1 writes.*the read.*the write"),
        (32, 1, 0, "thread 32 writes an element of tile that thread 0 reads"),
        (32, 2, 1, "thread 0 writes an element of tile that thread 32 reads.*the second write.*the read"),
        (0, 0, 2, "thread 0 writes an element of tile that thread 1 reads.*the sum"),
        (1, 1, 0, None),
        (32, 2, 0, None),
    ],
)
def test_debug_finds_races_in_shared_memory(distance, between, after, message):
    def launch(debug):
        shares.launch(floats(64), distance, between, after, grid=3, block=64, device="cpu", debug=debug)

    launch(False)
    if message is None:
        launch(True)
    else:
        with pytest.raises(RuntimeError, match=f"(?s)shares: a race in shared memory, in block 0: {message}"):
            launch(True)
