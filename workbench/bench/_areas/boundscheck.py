"""What the default check of indices costs on a GPU, for three kernels as a student writes them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numba import cuda

from workbench import launch
from workbench._runtime import memory
from workbench.bench._results import Result, require
from workbench.device import Device
from workbench.launch import In, Out

ELEMENTS, STENCIL_SIDE, PRODUCT_SIDE, TILE = 1 << 26, 8192, 2048, 16


def axpy(x: In[np.float32], y: launch.InOut[np.float32]) -> None:
    i = cuda.grid(1)
    if i < y.size:
        y[i] += 2 * x[i]


def stencil(u: In[np.float32], v: Out[np.float32]) -> None:
    j, i = cuda.grid(2)
    if 0 < i < u.shape[0] - 1 and 0 < j < u.shape[1] - 1:
        v[i, j] = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - 4 * u[i, j]


def tiled_product(a: In[np.float32], b: In[np.float32], c: Out[np.float32]) -> None:
    a_tile, b_tile = cuda.shared.array((TILE, TILE), np.float32), cuda.shared.array((TILE, TILE), np.float32)
    (column, row), x, y = cuda.grid(2), cuda.threadIdx.x, cuda.threadIdx.y
    total = 0.0
    for start in range(0, a.shape[1], TILE):
        a_tile[y, x], b_tile[y, x] = a[row, start + x], b[start + y, column]
        cuda.syncthreads()
        for k in range(TILE):
            total += a_tile[y, k] * b_tile[k, x]
        cuda.syncthreads()
    c[row, column] = total


def boundscheck(device: Device) -> Iterator[Result]:
    """The data are small integers, so that every result is exact."""
    if not device.is_gpu:
        return
    x = np.random.default_rng(0).integers(-8, 8, ELEMENTS, np.int8).astype(np.float32)
    yield _compared(device, axpy, [x], 2 * x, 1.05, over=x.size)
    u = x.reshape(STENCIL_SIDE, STENCIL_SIDE)
    laplacian = np.pad(u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1], 1)
    yield _compared(device, stencil, [u], laplacian, 1.2, over=u.shape)
    a, b = x[: 2 * PRODUCT_SIDE**2].reshape(2, PRODUCT_SIDE, PRODUCT_SIDE)
    yield _compared(device, tiled_product, [a, b], a @ b, 1.2, over=a.shape, block=(TILE, TILE))


def _compared(
    device: Device,
    function: Callable[..., None],
    inputs: list[np.ndarray],
    wanted: np.ndarray,
    most: float,
    **shape: Any,
) -> Result:
    given, calls = [memory.to_device(each, device.index) for each in inputs], {}
    for name, is_checked in ("checked", True), ("unchecked", False):
        out = memory.to_device(np.zeros_like(wanted), device.index)
        calls[name] = launch.kernel(function, literals="data", boundscheck=is_checked).bind(*given, out, **shape)
        calls[name]()
        require(np.array_equal(memory.to_host(out), wanted), f"the {name} {function.__name__} is wrong")
    ours, baseline = launch.measure_interleaved(calls, repeats=9, device=device).values()
    name = f"{function.__name__} with its indices checked"
    return Result(
        name, ours.median_s * 1e6, "µs", "lower", ours.spread_s * 1e6, "unchecked", baseline.median_s * 1e6, 1 / most
    )
