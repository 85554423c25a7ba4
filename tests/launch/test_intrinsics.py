from typing import TypeVar

import ml_dtypes
import numpy as np
import pytest
from numba import cuda

from workbench.launch import In, Out, SimulatorError, intrinsics, kernel
from workbench.launch.intrinsics import load_floats, store_floats, take, unrolled

T = TypeVar("T")
FLOATS = [np.float32, np.float16, ml_dtypes.bfloat16]


@kernel
def triple(x: In[T], y: Out[T]):
    first = cuda.grid(1) * 8
    values, results = load_floats(x, first, 8), cuda.local.array(8, np.float32)
    for i in unrolled(8):
        results[i] = np.float32(3) * values[i]
    store_floats(y, first, take(results, 0, 8))


@kernel
def reduce(x: In[np.float32], out: Out[np.float32]):
    i = cuda.threadIdx.x
    out[0, i], out[1, i] = intrinsics.warp_sum(x[i]), intrinsics.warp_max(x[i])
    out[2, i], out[3, i] = intrinsics.block_sum(x[i]), intrinsics.block_max(x[i])


@kernel
def swap_halves(x: In[T], y: Out[T]):
    low, high = intrinsics.unpack_bf16(intrinsics.load_words(x, 0, 1)[0])
    intrinsics.store_words(y, 0, (intrinsics.pack_bf16(high, low),))


@pytest.mark.parametrize("dtype", FLOATS)
def test_accesses_are_16_bytes_wide(compiles_cleanly, dtype):
    x = np.zeros(8, dtype)
    ptx = compiles_cleanly(triple, x, x).ptx
    assert ptx.count("ld.global.v4") == ptx.count("st.global.v4") == x.nbytes // 16


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_are_rounded_once(dtype):
    x = np.random.default_rng(0).standard_normal(512).astype(dtype)
    y = np.empty_like(x)
    triple.launch(x, y, grid=1, block=64)
    assert y.tobytes() == (3 * x.astype(np.float32)).astype(dtype).tobytes()


@pytest.mark.gpu
def test_reductions():
    x, out = np.random.default_rng(0).integers(-99, 0, 96).astype(np.float32), np.zeros((4, 96), np.float32)
    reduce.launch(x, out, grid=1, block=96)
    warps = x.reshape(3, 32)
    expected = [warps.sum(1).repeat(32), warps.max(1).repeat(32), np.full(96, x.sum()), np.full(96, x.max())]
    assert np.array_equal(out, expected)


@pytest.mark.gpu
def test_bf16_packing():
    x, y = np.array([1.5, -7], ml_dtypes.bfloat16), np.zeros(2, ml_dtypes.bfloat16)
    swap_halves.launch(x, y, grid=1, block=1)
    assert y.tolist() == [-7, 1.5]


def test_the_simulator_names_what_it_cannot_run():
    @kernel
    def shuffles(out: Out[np.float32]):
        out[0] = cuda.shfl_sync(-1, out[0], 0)

    x = np.zeros(8, np.float32)
    for made, arguments, name in [
        (triple, (x, x.copy()), "load_floats"),
        (reduce, (x, x.copy()), "warp_sum"),
        (shuffles, (x,), "cuda.shfl_sync"),
    ]:
        with pytest.raises(SimulatorError, match=f"uses .*{name}.*report"):
            made.launch(*arguments, over=1, device="cpu")
