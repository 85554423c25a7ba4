"""The kernels of a first CUDA course, as a student writes them. Each gives NumPy's result on both devices."""

from typing import Annotated

import numpy as np
import pytest
from numba import cuda
from numba.cuda import random

from tests.launch.unlinted import unlinted  # noqa: F401
from workbench.launch import Atomic, In, InOut, Out, Rank, Shared, kernel

TILE = 16
FULL = 0xFFFFFFFF
Matrix = Annotated[In[np.float32], Rank(2)]

pytestmark = pytest.mark.parametrize("debug", [False, True])


def whole_numbers(*shape, dtype=np.float32):
    """Sums of these are exact in any order."""
    return np.random.default_rng(shape).integers(-8, 9, shape).astype(dtype)


@kernel
def reduction(x: In[np.float32], total: Atomic[np.float32], tile: Shared[np.float32]):
    t, i = cuda.threadIdx.x, cuda.grid(1)
    tile[t] = x[i] if i < x.size else np.float32(0)
    cuda.syncthreads()
    step = cuda.blockDim.x // 2
    while step:
        if t < step:
            tile[t] += tile[t + step]
        cuda.syncthreads()
        step //= 2
    if t == 0:
        cuda.atomic.add(total, 0, tile[0])


def test_reduction(device, debug):
    x = whole_numbers(100_001)
    for block in (1, 32, 1024):
        total = np.zeros(1, np.float32)
        reduction.launch(x, total, block, over=x.size, block=block, device=device, debug=debug)
        assert total[0] == x.sum()


@kernel
def scan(x: In[np.int32], sums: Out[np.int32]):
    of_warps = cuda.shared.array(32, np.int32)
    t, lane = cuda.threadIdx.x, cuda.laneid
    value = x[cuda.blockIdx.x, t]
    for step in (1, 2, 4, 8, 16):
        earlier = cuda.shfl_up_sync(FULL, value, step)
        if lane >= step:
            value = np.int32(value + earlier)
    if lane == 31:
        of_warps[t // 32] = value
    cuda.syncthreads()
    for warp in range(t // 32):
        value = np.int32(value + of_warps[warp])
    sums[cuda.blockIdx.x, t] = value


def test_scan(device, debug):
    x = whole_numbers(30, 200, dtype=np.int32)
    sums = np.empty_like(x)
    scan.launch(x, sums, grid=30, block=200, device=device, debug=debug)
    assert np.array_equal(sums, x.cumsum(1))


@kernel
def tiled_product(a: Matrix, b: Matrix, c: Out[np.float32]):
    left, right = cuda.shared.array((TILE, TILE), np.float32), cuda.shared.array((TILE, TILE), np.float32)
    column, row = cuda.grid(2)
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    total = np.float32(0)
    for start in range(0, a.shape[1], TILE):
        left[y, x] = a[row, start + x] if row < a.shape[0] and start + x < a.shape[1] else np.float32(0)
        right[y, x] = b[start + y, column] if start + y < b.shape[0] and column < b.shape[1] else np.float32(0)
        cuda.syncthreads()
        for k in range(TILE):
            total += left[y, k] * right[k, x]
        cuda.syncthreads()
    if row < c.shape[0] and column < c.shape[1]:
        c[row, column] = total


def test_tiled_product(device, debug):
    a, b, c = whole_numbers(50, 37), whole_numbers(37, 65), np.empty((50, 65), np.float32)
    tiled_product.launch(a, b, c, over=(65, 50), block=(TILE, TILE), device=device, debug=debug)
    assert np.array_equal(c, a @ b)


@kernel
def histogram(data: In[np.uint8], counts: Out[np.int64]):
    own = cuda.shared.array(256, np.int32)
    own[cuda.threadIdx.x] = 0
    cuda.syncthreads()
    for i in range(cuda.grid(1), data.size, cuda.gridsize(1)):
        cuda.atomic.add(own, data[i], 1)
    cuda.syncthreads()
    cuda.atomic.add(counts, cuda.threadIdx.x, own[cuda.threadIdx.x])


def test_histogram(device, debug):
    data, counts = np.random.default_rng(0).integers(0, 256, 100_000, np.uint8), np.zeros(256, np.int64)
    histogram.launch(data, counts, grid=40, block=256, device=device, debug=debug)
    assert np.array_equal(counts, np.bincount(data))


@kernel
def transpose(x: Matrix, y: Out[np.float32]):
    tile = cuda.shared.array((TILE, 17), np.float32)
    left, top, i, j = cuda.blockIdx.x * TILE, cuda.blockIdx.y * TILE, cuda.threadIdx.y, cuda.threadIdx.x
    if top + i < x.shape[0] and left + j < x.shape[1]:
        tile[i][j] = x[top + i, left + j]
    cuda.syncthreads()
    if left + i < y.shape[0] and top + j < y.shape[1]:
        y[left + i, top + j] = tile[j, i]


def test_transpose(device, debug):
    x, y = whole_numbers(70, 45), np.empty((45, 70), np.float32)
    transpose.launch(x, y, over=(45, 70), block=(TILE, TILE), device=device, debug=debug)
    assert np.array_equal(y, x.T)


@kernel
def laplacian(u: In[np.float32], out: Out[np.float32]):
    k, j, i = cuda.grid(3)
    if i >= u.shape[0] or j >= u.shape[1] or k >= u.shape[2]:
        return
    before = u[i - 1, j, k] + u[i, j - 1, k] + u[i, j, k - 1]
    after = u[(i + 1) % u.shape[0], j, k] + u[i, (j + 1) % u.shape[1], k] + u[i, j, (k + 1) % u.shape[2]]
    out[i, j, k] = before + after - np.float32(6) * u[i, j, k]


def test_stencil(device, debug):
    u = whole_numbers(9, 14, 21)
    out = np.empty_like(u)
    laplacian.launch(u, out, over=u.shape[::-1], block=(8, 4, 2), device=device, debug=debug)
    assert np.array_equal(out, sum(np.roll(u, step, axis) for step in (1, -1) for axis in range(3)) - 6 * u)


@kernel
def keep_positive(x: In[np.float32], kept: Out[np.float32], count: Atomic[np.int32]):
    i = cuda.grid(1)
    keeps = i < x.size and x[i] > 0
    votes = cuda.ballot_sync(FULL, keeps)
    first = np.int32(0)
    if cuda.laneid == 0:
        first = cuda.atomic.add(count, 0, cuda.popc(votes))
    first = cuda.shfl_sync(FULL, first, 0)
    if keeps:
        kept[first + cuda.popc(np.uint32(votes & cuda.lanemask_lt()))] = x[i]


def test_warp_vote(device, debug):
    x, count = whole_numbers(10_007), np.zeros(1, np.int32)
    kept = np.zeros_like(x)
    keep_positive.launch(x, kept, count, over=x.size, device=device, debug=debug)
    assert np.array_equal(np.sort(kept[: count[0]]), np.sort(x[x > 0]))


def test_numbas_random_numbers_are_those_of_the_host(device, debug):
    @kernel(lints={"double-precision": "allow"})
    def draw(states: InOut[random.xoroshiro128p_dtype], out: Out[np.float32]):
        out[cuda.grid(1)] = random.xoroshiro128p_uniform_float32(states, cuda.grid(1))

    if device == "cpu" and cuda.is_available():
        pytest.skip("with a GPU, Numba puts the states on it")
    out, states = np.zeros(32, np.float32), np.empty(32, random.xoroshiro128p_dtype)
    draw.launch(random.create_xoroshiro128p_states(32, seed=1), out, grid=1, block=32, device=device, debug=debug)
    random.init_xoroshiro128p_states_cpu(states, 1, 0)
    assert out.tolist() == [random.xoroshiro128p_uniform_float32(states, i) for i in range(32)]
