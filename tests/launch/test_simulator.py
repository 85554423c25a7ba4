import numba
import numpy as np
import pytest
from numba import cuda
from numba.cuda import grid

from tests.launch.samples import axpy, run_python
from workbench.launch import In, Out, SimulatorError, kernel


def test_large_launches_are_refused_at_once():
    x = np.zeros(65_537, np.float32)
    with pytest.raises(SimulatorError, match="limit of 65,536"):
        axpy.launch(1, x, x.copy(), over=x.size, device="cpu")


def test_a_missing_bounds_check_is_reported_with_its_line():
    @kernel
    def unguarded(x: In[np.int32], y: Out[np.int32]):
        y[cuda.grid(1)] = x[0]

    with pytest.raises(IndexError, match=r"(?s)unguarded.*out of bounds.*y\[cuda.grid\(1\)\] = x\[0\]"):
        unguarded.launch(np.ones(3, np.int32), np.ones(3, np.int32), over=3, block=4, device="cpu")


WITHOUT_THE_EXTRA = """
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "NumbaCuda" not in type(finder).__name__]
sys.modules["numba_cuda"] = sys.modules["cupy"] = None
import numpy as np
from numba import cuda
from workbench.launch import *
from tests.launch.samples import axpy

@cuda.jit(device=True)
def position():
    return cuda.threadIdx.x

@kernel
def reverse(x: InOut[np.float32], tile: Shared[np.float32]):
    tile[position()] = x[position()]
    cuda.syncthreads()
    x[position()] = tile[tile.size - 1 - position()]

@kernel
def writes(x: In[np.float32]):
    cuda.atomic.add(x, 0, 1)

x = np.arange(4, dtype=np.float32)
reverse[1, 4](x, 4)
print(x)
for attempt in (lambda: writes[1, 1](x), lambda: axpy.report(1, x, x)):
    try:
        attempt()
    except (CompileError, ModuleNotFoundError) as error:
        print(error)
"""


def test_it_works_without_numba_cuda():
    output = run_python(WITHOUT_THE_EXTRA, WORKBENCH_DEVICE="cpu")
    assert "[3. 2. 1. 0.]" in output
    assert "writes to an In parameter" in output
    assert "pip install" in output
    assert "[compiler]" in output


def test_every_spelling_of_cuda_is_simulated():
    @kernel
    def positions(y: Out[np.int32]):
        y[grid(1)] = numba.int32(numba.cuda.threadIdx.x)

    y = np.zeros(4, np.int32)
    positions.launch(y, grid=2, block=2, device="cpu")
    assert y.tolist() == [0, 1, 0, 1]


def test_an_overflow_that_a_gpu_would_not_have_is_pointed_out():
    @kernel
    def add(x: In[np.uint8], y: Out[np.int64]):
        y[0] = x[0] + x[1]

    with pytest.warns(RuntimeWarning, match="add: arithmetic overflowed in the simulator. If it was on x,"):
        add.launch(np.uint8([200, 200]), np.zeros(1, np.int64), grid=1, block=1, device="cpu")
