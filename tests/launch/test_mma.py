"""Tensor cores in kernels such as a user would write. The data are small integers, so that every product is exact."""

from typing import Annotated, TypeVar

import numpy as np
import pytest
from numba import cuda

from workbench import tensor
from workbench.launch import CompileError, Const, In, Out, Strided, kernel
from workbench.launch.intrinsics import mma, unrolled

T, U = TypeVar("T"), TypeVar("U")
ONE_WARP = {"grid": 1, "block": 32}


@kernel
def product(a: Annotated[In[T], Strided], b: Annotated[In[T], Strided], c: Out[U], first: int):
    row, column = 16 * cuda.blockIdx.y, 16 * cuda.blockIdx.x
    sums = mma.accumulator()
    for k in range(first, a.shape[1], 16):
        mma.multiply_add(sums, mma.load_a(a, row, k), mma.load_b(b, k, column))
    mma.store(c, row, column, sums)


@kernel
def through_shared_memory(a: In[T], b: In[T], c: Out[np.float32], pitch: Const[int], row: int, column: int):
    """Each of two warps multiplies a tile of a by two of b."""
    a_tile = cuda.shared.array((48, pitch), a.dtype, alignment=16)
    b_tile = cuda.shared.array((48, pitch), b.dtype, alignment=16)
    for i in range(cuda.threadIdx.y, 48, 8):
        for j in range(cuda.threadIdx.x, 48, 8):
            a_tile[i, j], b_tile[i, j] = a[i, j], b[i, j]
    cuda.syncthreads()
    sums, top = mma.accumulators(1, 2), 16 * (cuda.threadIdx.y // 4)
    for j in unrolled(2):
        mma.multiply_add(sums[0, j], mma.load_a(a_tile, top + row, column), mma.load_b(b_tile, row, 16 * j + column))
        for n in unrolled(8):
            down, across = mma.place(n)
            c[top + down, 16 * j + across] = sums[0, j, n]


def integers(dtype, device, *shapes):
    random = np.random.default_rng(0)
    return [tensor.array(random.integers(-3, 4, shape), dtype, device) for shape in shapes]


def floats(array):
    return tensor.to_numpy(array).astype(np.float32)


@pytest.mark.parametrize(("dtype", "result"), [("bfloat16", "float32"), ("float16", "float16")])
def test_a_product_of_a_matrix_and_a_transposed_one(device, dtype, result):
    (a, weights), c = integers(dtype, device, (32, 80), (48, 80)), tensor.zeros((32, 48), result, device)
    product.launch(a, weights.T, c, 0, grid=(3, 2), block=32, device=device)
    np.testing.assert_array_equal(floats(c), floats(a) @ floats(weights).T)


@pytest.mark.parametrize(
    ("pitch", "row", "column"),
    [(56, 0, 0), (56, 5, 8), (56, 0, 3), pytest.param(49, 1, 8, marks=pytest.mark.slow)],
)
def test_tiles_in_shared_memory_need_no_alignment(device, pitch, row, column):
    (a, b), c = integers("bfloat16", device, (48, 48), (48, 48)), tensor.zeros((32, 32), "float32", device)
    through_shared_memory.launch(a, b, c, pitch, row, column, grid=1, block=(8, 8), device=device)
    a, b = floats(a)[row:, column:], floats(b)[row:, column:]
    np.testing.assert_array_equal(floats(c), a[:32, :16] @ b[:16, :32])


@pytest.mark.parametrize(
    ("depth", "first", "rows", "message"),
    [(24, 0, 16, "axis"), (16, -16, 16, "out of bounds"), (16, 0, 15, "index 15")],
)
def test_a_tile_that_is_not_inside_its_matrix_is_an_index_error(device, depth, first, rows, message):
    (a, weights), c = integers("bfloat16", device, (16, depth), (16, depth)), tensor.zeros((rows, 16), device=device)
    with pytest.raises(IndexError, match=message) as raised:
        product.launch(a, weights.T, c, first, **ONE_WARP, device=device)
    assert device != "cpu" or "mma." in str(raised.value).splitlines()[-1]  # the user's own line


@pytest.mark.gpu
def test_debug_checks_a_tile_in_shared_memory():
    (a, b), c = integers("bfloat16", "cuda", (48, 48), (48, 48)), tensor.zeros((32, 32), "float32", "cuda")
    with pytest.raises(IndexError, match="axis 0"):
        through_shared_memory.launch(a, b, c, 56, 17, 0, grid=1, block=(8, 8), debug=True)


def swapped(a: In[T], b: In[U]):
    mma.multiply_add(mma.accumulator(), mma.load_b(b, 0, 0), mma.load_a(a, 0, 0))


def in_order(a: In[T], b: In[U]):
    mma.multiply_add(mma.accumulator(), mma.load_a(a, 0, 0), mma.load_b(b, 0, 0))


@pytest.mark.parametrize(
    ("function", "dtype", "message"),
    [(swapped, "float16", "in that order"), (in_order, "bfloat16", "of one type"), (in_order, "float32", "two axes")],
)
def test_operands_that_would_multiply_to_nonsense_do_not_compile(function, dtype, message):
    a, b = tensor.zeros((16, 16), dtype, "cpu"), np.zeros((16, 16), np.float16)
    with pytest.raises(CompileError, match=message):
        kernel(function).launch(a, b, **ONE_WARP, device="cpu")


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("arch", "dtype", "instruction"),
    [
        ("sm_80", "bfloat16", "m16n8k16"),
        pytest.param("sm_75", "float16", "m16n8k8", marks=pytest.mark.slow),
        pytest.param("sm_75", "bfloat16", "shfl.sync", marks=pytest.mark.slow),
    ],
)
def test_each_card_gets_the_instructions_that_it_has(arch, dtype, instruction):
    a, b = integers(dtype, "cpu", (48, 48), (48, 48))
    report = through_shared_memory.report(a, b, np.zeros((32, 32), np.float32), 56, 0, 0, arch=arch)
    assert instruction in report.ptx and "ldmatrix" in report.ptx
