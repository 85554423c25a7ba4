"""Attention on the CPU, in float32, for arrays with any strides. The package's docstring has the formulas.

A task is a head, which a thread goes through QUERIES queries at a time. Scores are held as [key, query], so that the
softmax works down columns, a query to a SIMD lane, and k and v are read where they lie.
"""

import math

import numpy as np

from workbench_kernels import cpu
from workbench_kernels.arithmetic import round_up
from workbench_kernels.tensor.attention import masks, scores
from workbench_kernels.tensor.attention.cpu_product import BLOCK_COLUMNS, cpu_loop_for_views, multiply
from workbench_kernels.tensor.attention.masks import Band, Mask
from workbench_kernels.tensor.cpu_math import exp

QUERIES = 32
_helper = cpu.compiled(fastmath={"contract"})


@_helper
def _copy(target: np.ndarray, source: np.ndarray, rows: int, columns: int, factor: np.float32) -> None:
    for i in range(rows):
        for j in range(columns):
            target[i, j] = source[i, j] * factor


@_helper
def _clear_from(rows: np.ndarray, first: int) -> None:
    for i in range(first, len(rows)):
        for j in range(rows.shape[1]):
            rows[i, j] = 0


def _score(product: np.float32, band: Band, head: int, query: int, key: int) -> tuple[np.float32, np.float32]:
    """The score, which is -inf if the query does not see the key, and its slope."""
    score, slope = scores.adjust(product, head, masks.position_of(band, query), np.int32(key))
    is_seen = (np.int32(key - band.high) <= np.int32(query)) & (np.int32(query) <= np.int32(key - band.low))
    return np.float32(score) if is_seen else np.float32(-np.inf), np.float32(slope)


@_helper
def _forward_head(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, out: np.ndarray, log_sum_exp: np.ndarray, band: Band, head: int
) -> None:
    width = q.shape[1]
    scale, one = np.float32(1 / math.sqrt(width)), np.float32(1)
    p, columns = np.zeros((np.int64(band.columns), QUERIES), np.float32), np.zeros((width, QUERIES), np.float32)
    row_state = np.zeros((2, QUERIES), np.float32)
    largest, total = row_state[0], row_state[1]
    for first in range(0, band.rows, QUERIES):
        count = min(QUERIES, band.rows - first)
        start, stop = masks.columns_seen(band, first, count)
        _copy(columns.T, q[first:], count, width, one)
        multiply(p, k[start:stop], columns, count, False)
        for i in range(QUERIES):
            largest[i], total[i] = -np.inf, 0
        for key in range(stop - start):
            for i in range(QUERIES):
                p[key, i] = _score(p[key, i] * scale, band, head, first + i, start + key)[0]
        for key in range(stop - start):
            for i in range(QUERIES):
                largest[i] = p[key, i] if p[key, i] > largest[i] else largest[i]
        for key in range(stop - start):
            for i in range(QUERIES):
                weight = exp(p[key, i] - largest[i])
                p[key, i] = weight
                total[i] += weight
        multiply(columns, v[start:stop].T, p, count, False)
        for i in range(count):
            log_sum_exp[first + i] = largest[i] + math.log(total[i])
            inverse = one / total[i]
            for j in range(width):
                out[first + i, j] = columns[j, i] * inverse
    _clear_from(out, band.rows)
    for query in range(band.rows, len(q)):
        log_sum_exp[query] = 0


@cpu_loop_for_views("out", "log_sum_exp")
def forward(
    first_task: int,
    stop: int,
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    out: np.ndarray,
    log_sum_exp: np.ndarray,
    lengths: np.ndarray,
    behind: int,
    ahead: int,
) -> None:
    heads, group_size = q.shape[1], q.shape[1] // k.shape[1]
    for task in range(first_task, stop):
        b, h = divmod(task, heads)
        band = masks.band_of(Mask(np.int32(behind), np.int32(ahead)), lengths, b, q.shape[2], k.shape[2])
        _forward_head(q[b, h], k[b, h // group_size], v[b, h // group_size], out[b, h], log_sum_exp[b, h], band, h)


@_helper
def _backward_group(
    d_out: np.ndarray,
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    out: np.ndarray,
    log_sum_exp: np.ndarray,
    dq: np.ndarray,
    dk: np.ndarray,
    dv: np.ndarray,
    band: Band,
    first_head: int,
) -> None:
    """For one key/value head, and the query heads that share it."""
    heads, _, width = q.shape
    scale, one = np.float32(1 / math.sqrt(width)), np.float32(1)
    keys, padded = np.int64(band.columns), round_up(width, BLOCK_COLUMNS)
    p, ds = np.zeros((keys, QUERIES), np.float32), np.zeros((keys, QUERIES), np.float32)
    dk_sum, dv_sum = np.zeros((keys, padded), np.float32), np.zeros((keys, padded), np.float32)
    rows, columns = np.zeros((QUERIES, padded), np.float32), np.zeros((width, QUERIES), np.float32)
    row_state = np.zeros((2, QUERIES), np.float32)
    shift, delta = row_state[0], row_state[1]
    for h in range(heads):
        for first in range(0, band.rows, QUERIES):
            count = min(QUERIES, band.rows - first)
            start, stop = masks.columns_seen(band, first, count)
            for i in range(count):
                dot = 0.0
                for j in range(width):
                    dot += d_out[h, first + i, j] * out[h, first + i, j]
                shift[i], delta[i] = log_sum_exp[h, first + i], dot
            _copy(columns.T, q[h, first:], count, width, one)
            multiply(p, k[start:stop], columns, count, False)
            _copy(columns.T, d_out[h, first:], count, width, one)
            multiply(ds, v[start:stop], columns, count, False)
            for key in range(stop - start):
                for i in range(QUERIES):
                    score, slope = _score(p[key, i] * scale, band, first_head + h, first + i, start + key)
                    weight = exp(score - shift[i])
                    p[key, i] = weight
                    ds[key, i] = weight * (ds[key, i] - delta[i]) * slope
            multiply(columns, k[start:stop].T, ds, count, False)
            _copy(dq[h, first:], columns.T, count, width, scale)
            _copy(rows, d_out[h, first:], count, width, one)
            multiply(dv_sum[start:], p[: stop - start, :count], rows, width, True)
            _copy(rows, q[h, first:], count, width, one)
            multiply(dk_sum[start:], ds[: stop - start, :count], rows, width, True)
        _clear_from(dq[h], band.rows)
    _copy(dk, dk_sum, keys, width, scale)
    _copy(dv, dv_sum, keys, width, one)
    _clear_from(dk, band.columns)
    _clear_from(dv, band.columns)


@cpu_loop_for_views("dq", "dk", "dv")
def backward(
    first_task: int,
    stop: int,
    d_out: np.ndarray,
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    out: np.ndarray,
    log_sum_exp: np.ndarray,
    dq: np.ndarray,
    dk: np.ndarray,
    dv: np.ndarray,
    lengths: np.ndarray,
    behind: int,
    ahead: int,
) -> None:
    groups, group_size = k.shape[1], q.shape[1] // k.shape[1]
    for task in range(first_task, stop):
        b, g = divmod(task, groups)
        h = slice(g * group_size, (g + 1) * group_size)
        band = masks.band_of(Mask(np.int32(behind), np.int32(ahead)), lengths, b, q.shape[2], k.shape[2])
        inputs = d_out[b, h], q[b, h], k[b, g], v[b, g], out[b, h], log_sum_exp[b, h]
        _backward_group(*inputs, dq[b, h], dk[b, g], dv[b, g], band, g * group_size)
