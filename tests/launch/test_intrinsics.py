from typing import TypeVar

import ml_dtypes
import numpy as np
import pytest
from numba import cuda

from workbench.launch import CompileError, In, Out, intrinsics, kernel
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


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_are_rounded_once(device, dtype):
    x = np.random.default_rng(0).standard_normal(512).astype(dtype)
    y = np.empty_like(x)
    triple.launch(x, y, grid=1, block=64, device=device)
    assert y.tobytes() == (3 * x.astype(np.float32)).astype(dtype).tobytes()


def test_reductions(device):
    x, out = np.random.default_rng(0).integers(-99, 0, 96).astype(np.float32), np.zeros((4, 96), np.float32)
    reduce.launch(x, out, grid=1, block=96, device=device)
    warps = x.reshape(3, 32)
    expected = [warps.sum(1).repeat(32), warps.max(1).repeat(32), np.full(96, x.sum()), np.full(96, x.max())]
    assert np.array_equal(out, expected)


def test_bf16_packing(device):
    x, y = np.array([1.5, -7], ml_dtypes.bfloat16), np.zeros(2, ml_dtypes.bfloat16)
    swap_halves.launch(x, y, grid=1, block=1, device=device)
    assert y.tolist() == [-7, 1.5]


def test_an_instruction_has_its_equivalent_on_the_simulator_and_on_older_cards(device, compiles_cleanly):
    def plain(a, b):
        return min(a, b), max(a, b)

    text = "{ .reg .u32 t; min.u32 t, $2, $3; max.u32 $1, $2, $3; mov.u32 $0, t; }"
    in_order = intrinsics.instruction(text, "u32 u32", "u32 u32", since=86, plain=plain)

    @kernel
    def sort(x: In[np.uint32], y: Out[np.uint32]):
        y[0], y[1] = in_order(x[0], x[1])

    x, y = np.uint32([9, 4]), np.zeros(2, np.uint32)
    sort.launch(x, y, grid=1, block=1, device=device)
    assert y.tolist() == [4, 9]
    report = compiles_cleanly(sort, x, y)
    assert (".reg .u32 t" in report.ptx) == (int(report.arch[3:]) >= 86)


@pytest.mark.compiler
def test_an_instruction_with_no_equivalent_is_refused_on_older_cards():
    smallest = intrinsics.instruction("redux.sync.min.u32 $0, $1, -1;", "u32", "u32", volatile=True, since=80)

    @kernel
    def least(x: Out[np.uint32]):
        x[0] = smallest(x[0])

    with pytest.raises(CompileError, match=r"redux.sync.min.u32 needs sm_80 or newer"):
        least.report(np.zeros(1, np.uint32), arch="sm_75")
    with pytest.raises(ValueError, match=r"operand types are .*, not i32"):
        intrinsics.instruction("mov.u32 $0, 1;", "i32")


@kernel
def swap_packs(x: In[np.float32], y: Out[np.float32], first: int, has_barrier: bool):
    tile, t = cuda.shared.array(8, np.float32, alignment=16), cuda.threadIdx.x
    intrinsics.copy_async(tile, 4 * t, x, first + 4 * t)
    intrinsics.await_copies()
    if has_barrier:
        cuda.syncthreads()
    intrinsics.store_words(y, 4 * t, intrinsics.load_words(tile, 4 - 4 * t, 4))


def test_an_asynchronous_copy_has_its_indices_checked(device):
    x, y = np.arange(8, dtype=np.float32), np.zeros(8, np.float32)
    with pytest.raises(IndexError, match="indices 8 to 11"):
        swap_packs.launch(x, y, 4, True, grid=1, block=2, device=device)
    swap_packs.launch(x, y, 0, True, grid=1, block=2, device=device)
    assert y.tolist() == [4, 5, 6, 7, 0, 1, 2, 3]


def test_an_asynchronous_copy_is_watched_for_races():
    x, y = np.arange(8, dtype=np.float32), np.zeros(8, np.float32)
    with pytest.raises(RuntimeError, match="a race in shared memory"):
        swap_packs.launch(x, y, 0, False, grid=1, block=2, device="cpu", debug=True)
