"""RMSNorm of x [rows, D] with a weight [D], forward and backward. A team of threads owns a row (see rows.py).

    c = 1 / sqrt(mean(x^2) + eps);  h = x c;  y = h w
    g = dy w;  dx = c (g - h mean(g h));  dw = the sum over rows of dy h

Going backward, a block works through many groups of rows and keeps its part of dw, and a second kernel adds the parts
up. Floating-point atomics would be shorter, but would give other bits at each run.
"""

from typing import Any, TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.collectives import WARP, warp_sum
from workbench_kernels.params import In, InOut, Out, Shared
from workbench_kernels.tensor import rows, teams
from workbench_kernels.tensor.cpu_math import cpu_loop, cpu_sum

T = TypeVar("T")
W = TypeVar("W")

_ZERO = np.float32(0)
_PADDED_WARP = WARP + 1  # so that a column of a tile lies in 32 different banks
_reciprocal_root = ptx.instruction("rsqrt.approx.f32 $0, $1;", "f32", "f32")


def _read_sum(x: Any, x_stash: Any, branch: Any, branch_stash: Any, row: Any, place: Any, sums: Any) -> Any:
    """A pack of x or of x + branch, rounded as it would be by an addition of its own."""
    xs = rows.read(x, x_stash, row, place, _ZERO)
    if branch is None:
        return xs
    branches = rows.read(branch, branch_stash, row, place, _ZERO)
    for i in ptx.unrolled(len(xs)):
        sums[i] = xs[i] + branches[i]
    return ptx.unpack(x, ptx.pack(x, ptx.take(sums, 0, ptx.vector_length(x))))


def rmsnorm(
    x: In[T],
    branch: In[T] | None,
    weight: In[W],
    total: Out[T] | None,
    y: Out[T],
    eps: np.float32,
    team: rows.Team,
    x_stash: Shared[T],
    branch_stash: Shared[T],
) -> None:
    """With a `branch`, total = x + branch and y is the norm of that."""
    row = rows.locate(x, team, rows.first_group(team))
    rows.fetch(x, x_stash, row, _ZERO)
    if branch is not None:
        rows.fetch(branch, branch_stash, row, _ZERO)
    rows.await_stash()
    results = cuda.local.array(ptx.vector_length(x), np.float32)
    squares = _ZERO
    place = row.first
    while place < row.end:
        xs = _read_sum(x, x_stash, branch, branch_stash, row, place, results)
        for i in ptx.unrolled(len(xs)):
            squares += xs[i] * xs[i]
        place = rows.after(row, place)
    c = _reciprocal_root(teams.total(team, squares) * ptx.reciprocal(np.uint32(x.shape[1])) + eps)
    place = row.first
    while place < row.end:
        ws = rows.read_columns(weight, x, row, place)
        xs = _read_sum(x, x_stash, branch, branch_stash, row, place, results)
        if total is not None:
            rows.write(total, x, row, place, results)
        for i in ptx.unrolled(len(xs)):
            results[i] = xs[i] * c * ws[i]
        rows.write(y, x, row, place, results)
        place = rows.after(row, place)


def rmsnorm_backward(
    dy: In[T],
    x: In[T],
    residual: In[T] | None,
    weight: In[W],
    dx: Out[T],
    dw_parts: Out[np.float32],
    dw_overflow: InOut[np.float32] | None,
    eps: np.float32,
    team: rows.Team,
    dy_stash: Shared[T],
    x_stash: Shared[T],
    residual_stash: Shared[T],
    dw_stash: Shared[np.float32],
) -> None:
    """dx, plus `residual` if there is one, and a row of `dw_parts` for each cluster.

    All the rows of one team must be aligned alike, so that a thread keeps its columns. A block whose rows are not held
    keeps its sums in a row of `dw_overflow`.
    """
    vector = ptx.vector_length(x)
    dw = dw_stash if dw_overflow is None else dw_overflow[cuda.blockIdx.x]
    dxs, dws = cuda.local.array(vector, np.float32), cuda.local.array(vector, np.float32)
    threads = cuda.blockDim.x * cuda.blockDim.y
    for slot in range(4 * (cuda.threadIdx.y * cuda.blockDim.x + cuda.threadIdx.x), dw.size, 4 * threads):
        ptx.store_floats(dw, slot, (_ZERO, _ZERO, _ZERO, _ZERO))
    cuda.syncthreads()
    per_column = ptx.reciprocal(np.uint32(x.shape[1]))
    group = rows.first_group(team)
    while group * cuda.blockDim.y < x.shape[0]:
        row = rows.locate(x, team, group)
        rows.fetch(dy, dy_stash, row, _ZERO)
        rows.fetch(x, x_stash, row, _ZERO)
        if residual is not None:
            rows.fetch(residual, residual_stash, row, _ZERO)
        rows.await_stash()
        squares, products = _ZERO, _ZERO
        place = row.first
        while place < row.end:
            ws = rows.read_columns(weight, x, row, place)
            dys, xs = rows.read(dy, dy_stash, row, place, _ZERO), rows.read(x, x_stash, row, place, _ZERO)
            for i in ptx.unrolled(vector):
                squares += xs[i] * xs[i]
                products += dys[i] * ws[i] * xs[i]
            place = rows.after(row, place)
        squares, products = teams.totals(team, squares, products)
        c = _reciprocal_root(squares * per_column + eps)
        mean_gh = products * per_column * c
        place = row.first
        while place < row.end:
            ws, so_far = rows.read_columns(weight, x, row, place), ptx.load_floats(dw, rows.slot_of(row, place), vector)
            dys, xs = rows.read(dy, dy_stash, row, place, _ZERO), rows.read(x, x_stash, row, place, _ZERO)
            for i in ptx.unrolled(vector):
                h = xs[i] * c
                dxs[i] = c * (dys[i] * ws[i] - h * mean_gh)
                dws[i] = so_far[i] + dys[i] * h
            if residual is not None:
                residuals = rows.read(residual, residual_stash, row, place, _ZERO)
                for i in ptx.unrolled(vector):
                    dxs[i] += residuals[i]
            ptx.store_floats(dw, rows.slot_of(row, place), ptx.take(dws, 0, vector))
            rows.write(dx, x, row, place, dxs)
            place = rows.after(row, place)
        group += dw_parts.shape[0]
    cuda.syncthreads()
    _add_teams(dw, vector, team, dw_parts)


def _add_teams(dw: Any, vector: Any, team: Any, dw_parts: Any) -> None:
    part, width = rows.first_group(team), dw_parts.shape[1]
    start = np.int64(rows.rank_in_cluster(team) * team.segment)
    column = start + cuda.threadIdx.y * cuda.blockDim.x + cuda.threadIdx.x
    while column < min(width, start + np.int64(team.segment)):
        total = _ZERO
        for member in range(cuda.blockDim.y):
            lead = (part * cuda.blockDim.y + member) * width & (vector - 1)
            total += dw[np.uint32(member * team.pitch + lead + column - start)]
        dw_parts[part, column] = total
        column += cuda.blockDim.x * cuda.blockDim.y


def add_parts(parts: In[np.float32], out: Out[np.float32]) -> None:
    """The sum over rows of [rows, D]. A block of 32 x 32 threads takes 32 columns."""
    tile = cuda.shared.array((WARP, _PADDED_WARP), np.float32)
    lane, warp, start = cuda.threadIdx.x, cuda.threadIdx.y, cuda.blockIdx.x * WARP
    total = _ZERO
    if start + lane < out.size:
        for row in range(warp, parts.shape[0], WARP):
            total += parts[row, start + lane]
    tile[warp, lane] = total
    cuda.syncthreads()
    total = warp_sum(tile[lane, warp])
    if lane == 0 and start + warp < out.size:
        out[start + warp] = total


@cpu_sum
def _scale_on_cpu(x: np.ndarray, eps: np.float32) -> Any:
    squares = 0.0
    for j in range(len(x)):
        squares += x[j] * x[j]
    return np.float32(1 / np.sqrt(squares / len(x) + eps))


@cpu_sum
def _mean_product_on_cpu(dy: np.ndarray, weight: np.ndarray, x: np.ndarray) -> Any:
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
