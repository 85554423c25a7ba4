import numpy as np
import pytest
from numba import cuda

from workbench import launch, tensor
from workbench.launch import Atomic, In, InOut, Out, kernel
from workbench_kernels import collectives, ptx

pytestmark = pytest.mark.compiler


@kernel
def scans(values: In[np.int64], results: Out[np.int64]):
    i = cuda.threadIdx.x
    results[0, i] = collectives.warp_scan(values[i])
    results[1, i], results[2, i] = collectives.block_scan(values[i])
    results[3, i] = collectives.block_scan(1)[0]


def test_scans_are_exact_past_32_bits(device):
    values = np.random.default_rng(0).integers(-(2**40), 2**40, 96)
    results = tensor.zeros((4, 96), "int64", device)
    scans.launch(tensor.array(values, "int64", device), results, grid=1, block=96, device=device)
    wanted = values.reshape(3, 32).cumsum(1).ravel(), values.cumsum() - values, [values.sum()] * 96, range(96)
    np.testing.assert_array_equal(tensor.to_numpy(results), wanted)


@pytest.mark.parametrize(("dtype", "step"), [("float16", 0.5), ("float32", 0.5), ("float64", 0.5 + 2**-30)])
def test_scans_of_floats_keep_their_fractions(dtype, step, device):
    @kernel
    def scan(values: In[np.dtype(dtype)], results: Out[np.float64]):
        i = cuda.threadIdx.x
        results[0, i] = collectives.warp_scan(values[i])
        results[1, i], results[2, i] = collectives.block_scan(values[i])

    values, results = np.full(96, step, dtype), np.zeros((3, 96))
    values[70] = np.inf  # which must not reach the sums before it
    scan.launch(values, results, grid=1, block=96, device=device)
    wide = values.astype(np.float64)
    np.testing.assert_array_equal(
        results, [wide.reshape(3, 32).cumsum(1).ravel(), [0, *wide.cumsum()[:-1]], [np.inf] * 96]
    )


@kernel(cooperative=True)
def pass_along(counter: Atomic[np.uint64], ring: InOut[np.int64], steps: int):
    block, passed = cuda.blockIdx.x, 0
    for _ in range(steps):
        taken = ring[(block + 1) % cuda.gridDim.x]
        passed = collectives.grid_barrier(ptx.address(counter, 0), passed)
        ring[block] = taken
        passed = collectives.grid_barrier(ptx.address(counter, 0), passed)


@pytest.mark.gpu
def test_the_grid_barrier_keeps_blocks_in_step():
    ring = tensor.array(np.arange(20), "int64", "cuda")
    pass_along.launch(tensor.zeros(1, "uint64", "cuda"), ring, 1007, grid=20, block=64)
    np.testing.assert_array_equal(tensor.to_numpy(ring), np.roll(np.arange(20), -1007))


@pytest.mark.parametrize(("dtype", "large"), [(np.int32, 2**30), (np.int64, -(2**50)), (np.float64, 2.0**40)])
def test_sums_and_maxima_lose_none_of_a_wide_types_digits(device, dtype, large):
    wide = np.float64 if dtype is np.float64 else np.int64

    @launch.kernel
    def reduce(x: launch.In[dtype], out: launch.Out[wide]):
        value = x[cuda.threadIdx.x]
        out[0, cuda.threadIdx.x] = launch.intrinsics.block_sum(value)
        out[1, cuda.threadIdx.x] = launch.intrinsics.block_max(value)

    x, out = (large + np.arange(96)).astype(dtype), np.zeros((2, 96), wide)
    reduce.launch(x, out, grid=1, block=96, device=device)
    assert out.tolist() == [[x.sum(dtype=wide)] * 96, [x.max()] * 96]
