"""Softmax and log-softmax of [rows, D], forward and backward. A team of threads owns a row (see rows.py).

The first pass finds the maximum m and the sum Z of exp(x - m) together, rescaling Z whenever m rises. The two are never
added: m + log Z would lose log Z when m is large.
"""

import math
from typing import Any, TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.params import Const, In, Out, Shared
from workbench_kernels.tensor import cpu_math, rows, teams
from workbench_kernels.tensor.cpu_math import cpu_loop, cpu_sum

T = TypeVar("T")

ZERO, MINUS_INFINITY = np.float32(0), np.float32(-np.inf)
_LOG2_E = np.float32(math.log2(math.e))
# The maximum starts at the lowest finite number, so a run of -inf adds exp(-inf) = 0 and not exp(-inf + inf) = NaN.
# A row of nothing else has Z = 0, which makes its results NaN.
_LOWEST = np.finfo(np.float32).min


def exp(x: Any) -> Any:
    return ptx.exp2(x * _LOG2_E)


def _merge(pair: Any, lanes: Any) -> Any:
    largest = teams.lane_max(pair[0], lanes)
    return largest, teams.lane_sum(pair[1] * exp(pair[0] - largest), lanes)


def statistics(x: Any, stash: Any, team: Any, row: Any) -> Any:
    """m and Z of a row that has been fetched."""
    largest, total = _LOWEST, ZERO
    place = row.first
    while place < row.end:
        xs = rows.read(x, stash, row, place, MINUS_INFINITY)
        before, of_pack = largest, ZERO
        for i in ptx.unrolled(len(xs)):
            largest = ptx.maximum(largest, xs[i])
        for i in ptx.unrolled(len(xs)):
            of_pack += exp(xs[i] - largest)
        total = total * exp(before - largest) + of_pack
        place = rows.after(row, place)
    return teams.combine(team, _merge, (largest, total))


def write_probabilities(x: Any, stash: Any, row: Any, largest: Any, total: Any, log: Any, y: Any) -> None:
    ys = cuda.local.array(ptx.vector_length(x), np.float32)
    log_total, share = math.log(total), np.float32(1) / total
    place = row.first
    while place < row.end:
        xs = rows.read(x, stash, row, place, MINUS_INFINITY)
        for i in ptx.unrolled(len(xs)):
            ys[i] = xs[i] - largest - log_total if log else exp(xs[i] - largest) * share
        rows.write(y, x, row, place, ys)
        place = rows.after(row, place)


def softmax(x: In[T], y: Out[T], log: Const[bool], team: rows.Team, stash: Shared[T]) -> None:
    row = rows.locate(x, team, rows.first_group(team))
    rows.fetch(x, stash, row, MINUS_INFINITY)
    rows.await_stash()
    largest, total = statistics(x, stash, team, row)
    write_probabilities(x, stash, row, largest, total, log, y)


def softmax_backward(
    dy: In[T], y: In[T], dx: Out[T], log: Const[bool], team: rows.Team, dy_stash: Shared[T], y_stash: Shared[T]
) -> None:
    row = rows.locate(y, team, rows.first_group(team))
    rows.fetch(dy, dy_stash, row, ZERO)
    rows.fetch(y, y_stash, row, ZERO)
    rows.await_stash()
    total = ZERO
    place = row.first
    while place < row.end:
        dys, ys = rows.read(dy, dy_stash, row, place, ZERO), rows.read(y, y_stash, row, place, ZERO)
        for i in ptx.unrolled(len(ys)):
            total += dys[i] if log else dys[i] * ys[i]
        place = rows.after(row, place)
    total = teams.total(team, total)
    dxs = cuda.local.array(ptx.vector_length(y), np.float32)
    place = row.first
    while place < row.end:
        dys, ys = rows.read(dy, dy_stash, row, place, ZERO), rows.read(y, y_stash, row, place, ZERO)
        for i in ptx.unrolled(len(ys)):
            dxs[i] = dys[i] - exp(ys[i]) * total if log else ys[i] * (dys[i] - total)
        rows.write(dx, y, row, place, dxs)
        place = rows.after(row, place)


@cpu_sum
def statistics_on_cpu(x: np.ndarray) -> Any:
    """m and Z of one row."""
    largest, total = cpu_math.largest(x), 0.0
    for j in range(len(x)):
        total += cpu_math.exp(x[j] - largest)
    return largest, np.float32(total)


@cpu_loop
def softmax_on_cpu(x: np.ndarray, y: np.ndarray, log: bool) -> None:
    for row in range(len(x)):
        xs, ys = x[row], y[row]
        largest, total = statistics_on_cpu(xs)
        log_total, share = np.log(total), np.float32(1) / total
        if log:
            for j in range(len(xs)):
                ys[j] = xs[j] - largest - log_total
        else:
            for j in range(len(xs)):
                ys[j] = cpu_math.exp(xs[j] - largest) * share


@cpu_sum
def _weighted_sum(dy: np.ndarray, y: np.ndarray, log: bool) -> Any:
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
