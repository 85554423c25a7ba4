"""Causal attention on the CPU, in float32: q and out [B, H, Tq, d], k and v [B, G, Tk, d], with any strides.

A task is a head, which a thread goes through QUERIES queries at a time. Scores are held as [key, query], so that the
softmax works down columns, a query to a SIMD lane, and k and v are read where they lie.
"""

import math

import numpy as np
from numba import njit

from workbench_kernels.tensor.cpu_blocks import BLOCK_COLUMNS, cpu_loop_for_views, multiply
from workbench_kernels.tensor.cpu_math import exp

QUERIES = 32
_helper = njit(nogil=True, error_model="numpy", fastmath={"contract"})


@_helper
def _copy(target: np.ndarray, source: np.ndarray, rows: int, columns: int, factor: np.float32) -> None:
    for i in range(rows):
        for j in range(columns):
            target[i, j] = source[i, j] * factor


@_helper
def _masked_scores(scores: np.ndarray, k: np.ndarray, q_columns: np.ndarray, count: int, scale: np.float32) -> None:
    """`k` ends with the last key that the last of the `count` queries sees."""
    multiply(scores, k, q_columns, count, False)
    for key in range(len(k)):
        first_to_see = key - (len(k) - count)
        for i in range(QUERIES):
            scores[key, i] = scores[key, i] * scale if i >= first_to_see else np.float32(-np.inf)


@_helper
def _forward_head(q: np.ndarray, k: np.ndarray, v: np.ndarray, out: np.ndarray, log_sum_exp: np.ndarray) -> None:
    queries, width = q.shape
    scale, one = np.float32(1 / math.sqrt(width)), np.float32(1)
    scores, columns = np.zeros((len(k), QUERIES), np.float32), np.zeros((width, QUERIES), np.float32)
    row_state = np.zeros((2, QUERIES), np.float32)
    largest, total = row_state[0], row_state[1]
    for first in range(0, queries, QUERIES):
        count = min(QUERIES, queries - first)
        seen = len(k) - queries + first + count
        _copy(columns.T, q[first:], count, width, one)
        _masked_scores(scores, k[:seen], columns, count, scale)
        for i in range(QUERIES):
            largest[i], total[i] = -np.inf, 0
        for key in range(seen):
            for i in range(QUERIES):
                largest[i] = scores[key, i] if scores[key, i] > largest[i] else largest[i]
        for key in range(seen):
            for i in range(QUERIES):
                weight = exp(scores[key, i] - largest[i])
                scores[key, i] = weight
                total[i] += weight
        multiply(columns, v[:seen].T, scores, count, False)
        for i in range(count):
            log_sum_exp[first + i] = largest[i] + math.log(total[i])
            inverse = one / total[i]
            for j in range(width):
                out[first + i, j] = columns[j, i] * inverse


@cpu_loop_for_views("out", "log_sum_exp")
def forward(
    first_task: int, stop: int, q: np.ndarray, k: np.ndarray, v: np.ndarray, out: np.ndarray, log_sum_exp: np.ndarray
) -> None:
    heads, group_size = q.shape[1], q.shape[1] // k.shape[1]
    for task in range(first_task, stop):
        b, h = divmod(task, heads)
        _forward_head(q[b, h], k[b, h // group_size], v[b, h // group_size], out[b, h], log_sum_exp[b, h])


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
) -> None:
    """For one key/value head, and the query heads that share it."""
    heads, queries, width = q.shape
    scale, one = np.float32(1 / math.sqrt(width)), np.float32(1)
    keys, padded = len(k), -(-width // BLOCK_COLUMNS) * BLOCK_COLUMNS
    p, ds = np.zeros((keys, QUERIES), np.float32), np.zeros((keys, QUERIES), np.float32)
    dk_sum, dv_sum = np.zeros((keys, padded), np.float32), np.zeros((keys, padded), np.float32)
    rows, columns = np.zeros((QUERIES, padded), np.float32), np.zeros((width, QUERIES), np.float32)
    row_state = np.zeros((2, QUERIES), np.float32)
    shift, delta = row_state[0], row_state[1]
    for h in range(heads):
        for first in range(0, queries, QUERIES):
            count = min(QUERIES, queries - first)
            seen = keys - queries + first + count
            for i in range(count):
                dot = 0.0
                for j in range(width):
                    dot += d_out[h, first + i, j] * out[h, first + i, j]
                shift[i], delta[i] = log_sum_exp[h, first + i], dot
            _copy(columns.T, q[h, first:], count, width, one)
            _masked_scores(p, k[:seen], columns, count, scale)
            _copy(columns.T, d_out[h, first:], count, width, one)
            multiply(ds, v[:seen], columns, count, False)
            for key in range(seen):
                for i in range(QUERIES):
                    weight = exp(p[key, i] - shift[i])
                    p[key, i] = weight
                    ds[key, i] = weight * (ds[key, i] - delta[i])
            multiply(columns, k[:seen].T, ds, count, False)
            _copy(dq[h, first:], columns.T, count, width, scale)
            _copy(rows, d_out[h, first:], count, width, one)
            multiply(dv_sum, p[:seen, :count], rows, width, True)
            _copy(rows, q[h, first:], count, width, one)
            multiply(dk_sum, ds[:seen, :count], rows, width, True)
    _copy(dk, dk_sum, keys, width, scale)
    _copy(dv, dv_sum, keys, width, one)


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
) -> None:
    groups, group_size = k.shape[1], q.shape[1] // k.shape[1]
    for task in range(first_task, stop):
        b, g = divmod(task, groups)
        h = slice(g * group_size, (g + 1) * group_size)
        _backward_group(
            d_out[b, h], q[b, h], k[b, g], v[b, g], out[b, h], log_sum_exp[b, h], dq[b, h], dk[b, g], dv[b, g]
        )
