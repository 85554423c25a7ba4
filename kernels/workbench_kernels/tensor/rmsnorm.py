"""RMSNorm of x [rows, D] with a weight w [D], forward and backward.

    c = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + eps)
    h = x * c
    y = h * w
    g = dy * w
    dx = c * (g - h * (g * h).mean(-1, keepdims=True))
    dw = (dy * h).sum(0)

Several threads share a row, and each owns a few packs of 16 bytes (see rows.py). The backward kernel sums dw over the
rows as column_sums.py describes. On sm_90 each kernel lets the next one start early, which hides a part of its launch.
"""

from typing import TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.params import Array, Const, Float32, In, Index, Out, Pack, Registers, Shared
from workbench_kernels.tensor import column_sums, rows
from workbench_kernels.tensor.cpu_math import cpu_loop, cpu_sum

T = TypeVar("T")
W = TypeVar("W")
P = TypeVar("P")

_ZERO = np.float32(0)


def rmsnorm(
    x: In[T],
    branch: In[T] | None,
    weight: In[W],
    total: Out[T] | None,
    y: Out[T],
    eps: np.float32,
    layout: rows.Layout,
    x_buffer: Shared[T],
    branch_buffer: Shared[T],
) -> None:
    """With a `branch`, total = x + branch and y is the norm of that."""
    row = rows.locate(x, layout)
    ptx.release_next_kernel()
    rows.fetch(x, x_buffer, row)
    if branch is not None:
        rows.fetch(branch, branch_buffer, row)
    rows.wait()
    results = cuda.local.array(ptx.vector_length(x), np.float32)
    squares = _ZERO
    for pack in ptx.rolled(row.packs):
        xs = _read_sum(x, x_buffer, branch, branch_buffer, row, pack, results)
        for i in ptx.unrolled(len(xs)):
            squares += xs[i] * xs[i]
    c = ptx.reciprocal_root(rows.total(row, squares) * ptx.reciprocal(np.uint32(x.shape[1])) + eps)
    for pack in ptx.rolled(row.packs):
        ws = rows.read_columns(weight, x, row, pack)
        xs = _read_sum(x, x_buffer, branch, branch_buffer, row, pack, results)
        if total is not None:
            rows.write(total, x, row, pack, results)
        for i in ptx.unrolled(len(xs)):
            results[i] = xs[i] * c * ws[i]
        rows.write(y, x, row, pack, results)


def _read_sum(
    x: Array, x_buffer: Array, branch: Array | None, branch_buffer: Array, row: rows.Row, pack: Index, sums: Registers
) -> Pack:
    """A pack of x or of x + branch, rounded as it would be by an addition of its own."""
    xs = rows.read(x, x_buffer, row, pack, _ZERO)
    if branch is None:
        return xs
    branches = rows.read(branch, branch_buffer, row, pack, _ZERO)
    for i in ptx.unrolled(len(xs)):
        sums[i] = xs[i] + branches[i]
    return ptx.unpack(x, ptx.pack(x, ptx.take(sums, 0, ptx.vector_length(x))))


def rmsnorm_backward(
    dy: In[T],
    x: In[T],
    residual: In[T] | None,
    weight: In[W],
    sums: In[np.float32] | None,
    dx: Out[T],
    dw_parts: Out[P],
    eps: np.float32,
    packs: Const[int],
    layout: rows.Layout,
    dy_buffer: Shared[T],
    x_buffer: Shared[T],
    residual_buffer: Shared[T],
) -> None:
    """dx, plus `residual` if there is one, and this block's row of `dw_parts`.

    A thread has at most `packs` packs, and each buffer has room for two rows. A row that is too wide for one block is
    shared by several, which take its `sums` from `row_sums`.
    """
    vector = ptx.vector_length(x)
    ws, dws = cuda.local.array((packs, vector), np.float32), cuda.local.array((packs, vector), np.float32)
    dxs = cuda.local.array(vector, np.float32)
    row = rows.locate(x, layout)
    ptx.await_previous_kernel()
    ptx.release_next_kernel()
    _fetch_inputs(dy, x, residual, dy_buffer, x_buffer, residual_buffer, row)
    for pack in ptx.unrolled(packs):
        for i in ptx.unrolled(vector):
            ws[pack, i] = dws[pack, i] = _ZERO
        if pack < row.packs:
            loaded = rows.read_columns(weight, x, row, pack)
            for i in ptx.unrolled(vector):
                ws[pack, i] = loaded[i]
    per_column = ptx.reciprocal(np.uint32(x.shape[1]))
    while row.number - cuda.threadIdx.y < x.shape[0]:
        following = column_sums.following(x, row, layout, dw_parts)
        _fetch_inputs(dy, x, residual, dy_buffer, x_buffer, residual_buffer, following)
        ptx.await_older_copies()
        squares, products = _ZERO, _ZERO
        if sums is None:
            for pack in ptx.unrolled(packs):
                if pack < row.packs:
                    dys, xs = rows.read(dy, dy_buffer, row, pack, _ZERO), rows.read(x, x_buffer, row, pack, _ZERO)
                    for i in ptx.unrolled(vector):
                        squares += xs[i] * xs[i]
                        products += dys[i] * ws[pack, i] * xs[i]
            squares, products = rows.totals(row, squares, products)
        else:
            squares, products = ptx.load_floats(sums, 2 * min(row.number, x.shape[0] - 1), 2)
        c = ptx.reciprocal_root(squares * per_column + eps)
        mean_gh = products * per_column * c
        for pack in ptx.unrolled(packs):
            if pack < row.packs:
                dys, xs = rows.read(dy, dy_buffer, row, pack, _ZERO), rows.read(x, x_buffer, row, pack, _ZERO)
                for i in ptx.unrolled(vector):
                    h = xs[i] * c
                    dxs[i] = c * (dys[i] * ws[pack, i] - h * mean_gh)
                    dws[pack, i] += dys[i] * h
                if residual is not None:
                    residuals = rows.read(residual, residual_buffer, row, pack, _ZERO)
                    for i in ptx.unrolled(vector):
                        dxs[i] += residuals[i]
                rows.write(dx, x, row, pack, dxs)
        row = following
    column_sums.write_part(dw_parts, dy_buffer, row, layout, packs, dws)


def _fetch_inputs(
    dy: Array,
    x: Array,
    residual: Array | None,
    dy_buffer: Array,
    x_buffer: Array,
    residual_buffer: Array,
    row: rows.Row,
) -> None:
    rows.fetch(dy, dy_buffer, row)
    rows.fetch(x, x_buffer, row)
    if residual is not None:
        rows.fetch(residual, residual_buffer, row)
    ptx.commit_copies()


def row_sums(
    dy: In[T],
    x: In[T],
    weight: In[W],
    sums: Out[np.float32],
    layout: rows.Layout,
    dy_buffer: Shared[T],
    x_buffer: Shared[T],
) -> None:
    """sums[row] = (x * x).sum(), (dy * w * x).sum()"""
    row = rows.locate(x, layout)
    rows.fetch(dy, dy_buffer, row)
    rows.fetch(x, x_buffer, row)
    rows.wait()
    squares, products = _ZERO, _ZERO
    for pack in ptx.rolled(row.packs):
        ws = rows.read_columns(weight, x, row, pack)
        dys, xs = rows.read(dy, dy_buffer, row, pack, _ZERO), rows.read(x, x_buffer, row, pack, _ZERO)
        for i in ptx.unrolled(len(xs)):
            squares += xs[i] * xs[i]
            products += dys[i] * ws[i] * xs[i]
    both = rows.totals(row, squares, products)
    if rows.is_leader(row):
        ptx.store_floats(sums, 2 * row.number, both)


@cpu_sum
def _scale_on_cpu(x: np.ndarray, eps: np.float32) -> Float32:
    squares = 0.0
    for j in range(len(x)):
        squares += x[j] * x[j]
    return np.float32(1 / np.sqrt(squares / len(x) + eps))


@cpu_sum
def _mean_product_on_cpu(dy: np.ndarray, weight: np.ndarray, x: np.ndarray) -> Float32:
    products = 0.0
    for j in range(len(x)):
        products += dy[j] * weight[j] * x[j]
    return np.float32(products / len(x))


@cpu_loop
def rmsnorm_on_cpu(x: np.ndarray, y: np.ndarray, weight: np.ndarray, eps: np.float32) -> None:
    for row in range(len(x)):
        xs, ys = x[row], y[row]
        c = _scale_on_cpu(xs, eps)
        for j in range(len(xs)):
            ys[j] = xs[j] * c * weight[j]


@cpu_loop
def rmsnorm_backward_on_cpu(
    dy: np.ndarray, x: np.ndarray, residual: np.ndarray, dx: np.ndarray, weight: np.ndarray, eps: np.float32
) -> np.ndarray:
    """Returns these rows' part of dw. A `residual` with no columns is left out."""
    dw, results = np.zeros(len(weight)), np.empty(len(weight), np.float32)
    for row in range(len(x)):
        dys, xs, residuals, dxs = dy[row], x[row], residual[row], dx[row]
        c = _scale_on_cpu(xs, eps)
        mean_gh = _mean_product_on_cpu(dys, weight, xs) * c
        for j in range(len(xs)):
            h = xs[j] * c
            dw[j] += dys[j] * h
            results[j] = c * (dys[j] * weight[j] - h * mean_gh)
        for j in range(len(residuals)):
            results[j] += residuals[j]
        for j in range(len(xs)):
            dxs[j] = results[j]
    return dw
