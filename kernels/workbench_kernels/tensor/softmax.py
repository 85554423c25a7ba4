"""Softmax and log-softmax of x [rows, D], forward and backward.

    m = x.max(-1, keepdims=True)
    Z = np.exp(x - m).sum(-1, keepdims=True)
    p = np.exp(x - m) / Z                       dx = p * (dy - (dy * p).sum(-1, keepdims=True))
    log_p = (x - m) - np.log(Z)                 dx = dy - np.exp(log_p) * dy.sum(-1, keepdims=True)

Several threads share a row, and each owns a few packs of 16 bytes (see rows.py). The first pass is an online softmax:
it finds m and Z together, and rescales Z whenever m rises. The second pass writes the results. m and log Z are never
added, because a large m would swallow log Z.
"""

import math
from typing import TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.collectives import Pair, subwarp_max, subwarp_sum
from workbench_kernels.params import Array, Const, Float32, In, Index, Out, Shared
from workbench_kernels.tensor import cpu_math, rows
from workbench_kernels.tensor.cpu_math import cpu_loop, cpu_sum
from workbench_kernels.tensor.gpu_math import exp

T = TypeVar("T")

ZERO, MINUS_INFINITY = np.float32(0), np.float32(-np.inf)
# The maximum starts at the lowest finite number, so a run of -inf adds exp(-inf) = 0 and not exp(-inf + inf) = NaN.
# A row of nothing else has Z = 0, which makes its results NaN.
_LOWEST = np.finfo(np.float32).min


def softmax(x: In[T], y: Out[T], log: Const[bool], layout: rows.Layout, buffer: Shared[T]) -> None:
    row = rows.locate(x, layout)
    rows.fetch(x, buffer, row)
    rows.wait()
    largest, total = statistics(x, buffer, row)
    write_probabilities(x, buffer, row, largest, total, log, y)


def statistics(x: Array, buffer: Array, row: rows.Row) -> Pair:
    """m and Z, first of this thread's packs and then of the row."""
    largest, total = _LOWEST, ZERO
    for pack in ptx.rolled(row.packs):
        xs = rows.read(x, buffer, row, pack, MINUS_INFINITY)
        before, of_pack = largest, ZERO
        for i in ptx.unrolled(len(xs)):
            largest = ptx.maximum(largest, xs[i])
        for i in ptx.unrolled(len(xs)):
            of_pack += exp(xs[i] - largest)
        total = total * exp(before - largest) + of_pack
    return rows.reduce(row, _merge, (largest, total), (_LOWEST, ZERO))


def _merge(mine: Pair, lanes: Index) -> Pair:
    """The m and Z of several threads: each rescales its Z to the common m."""
    own_largest, own_total = mine
    largest = subwarp_max(own_largest, lanes)
    return largest, subwarp_sum(own_total * exp(own_largest - largest), lanes)


def write_probabilities(
    x: Array, buffer: Array, row: rows.Row, largest: Float32, total: Float32, log: bool, y: Array
) -> None:
    ys = cuda.local.array(ptx.vector_length(x), np.float32)
    log_total, share = math.log(total), np.float32(1) / total
    for pack in ptx.rolled(row.packs):
        xs = rows.read(x, buffer, row, pack, MINUS_INFINITY)
        for i in ptx.unrolled(len(xs)):
            ys[i] = xs[i] - largest - log_total if log else exp(xs[i] - largest) * share
        rows.write(y, x, row, pack, ys)


def softmax_backward(
    dy: In[T], y: In[T], dx: Out[T], log: Const[bool], layout: rows.Layout, dy_buffer: Shared[T], y_buffer: Shared[T]
) -> None:
    row = rows.locate(y, layout)
    rows.fetch(dy, dy_buffer, row)
    rows.fetch(y, y_buffer, row)
    rows.wait()
    total = ZERO
    for pack in ptx.rolled(row.packs):
        dys, ys = rows.read(dy, dy_buffer, row, pack, ZERO), rows.read(y, y_buffer, row, pack, ZERO)
        for i in ptx.unrolled(len(ys)):
            total += dys[i] if log else dys[i] * ys[i]
    total = rows.total(row, total)
    dxs = cuda.local.array(ptx.vector_length(y), np.float32)
    for pack in ptx.rolled(row.packs):
        dys, ys = rows.read(dy, dy_buffer, row, pack, ZERO), rows.read(y, y_buffer, row, pack, ZERO)
        for i in ptx.unrolled(len(ys)):
            dxs[i] = dys[i] - exp(ys[i]) * total if log else ys[i] * (dys[i] - total)
        rows.write(dx, y, row, pack, dxs)


@cpu_sum
def statistics_on_cpu(x: np.ndarray, exponentials: np.ndarray) -> Pair:
    """m and Z of one row. It stores each exp(x - m), to save working them out again."""
    largest, total = cpu_math.largest(x), 0.0
    for j in range(len(x)):
        exponentials[j] = cpu_math.exp(x[j] - largest)
        total += exponentials[j]
    return largest, np.float32(total)


@cpu_loop
def softmax_on_cpu(x: np.ndarray, y: np.ndarray, log: bool) -> None:
    exponentials = np.empty(x.shape[1], np.float32)  # y may be x, and a loop that stored there would stay scalar
    for row in range(len(x)):
        xs, ys = x[row], y[row]
        largest, total = statistics_on_cpu(xs, exponentials)
        log_total, share = np.log(total), np.float32(1) / total
        if log:
            for j in range(len(xs)):
                ys[j] = xs[j] - largest - log_total
        else:
            for j in range(len(ys)):
                ys[j] = exponentials[j] * share


@cpu_sum
def _weighted_sum(dy: np.ndarray, y: np.ndarray, log: bool) -> Float32:
    total = 0.0
    for j in range(len(y)):
        total += dy[j] if log else dy[j] * y[j]
    return np.float32(total)


@cpu_loop
def softmax_backward_on_cpu(dy: np.ndarray, y: np.ndarray, dx: np.ndarray, log: bool) -> None:
    for row in range(len(y)):
        dys, ys, dxs = dy[row], y[row], dx[row]
        total = _weighted_sum(dys, ys, log)
        for j in range(len(ys)):
            dxs[j] = dys[j] - cpu_math.exp(ys[j]) * total if log else ys[j] * (dys[j] - total)
