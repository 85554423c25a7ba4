"""Attention on the CPU, in float32, for arrays with any strides. The package's docstring has the formulas.

A thread owns a head, and goes through it QUERIES queries at a time. Scores are held as [key, query], so that the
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
# LLVM optimises a helper again in each of its callers, so the two loops are long functions with only small helpers.
_helper = cpu.compiled(fastmath={"contract"}, allocates=False, boundscheck=False)


@_helper
def _load_columns(columns: np.ndarray, heads: np.ndarray, b: int, head: int, first: int, count: int) -> None:
    for i in range(count):
        for j in range(heads.shape[3]):
            columns[j, i] = heads[b, head, first + i, j]


@_helper
def _transpose(rows: np.ndarray, columns: np.ndarray) -> None:
    for i in range(QUERIES):
        for j in range(len(columns)):
            rows[i, j] = columns[j, i]


@_helper
def _clear_from(heads: np.ndarray, b: int, head: int, first: int) -> None:
    for i in range(first, heads.shape[2]):
        for j in range(heads.shape[3]):
            heads[b, head, i, j] = 0


def _score(product: np.float32, band: Band, head: int, query: int, key: int) -> tuple[np.float32, np.float32]:
    """The score, which is -inf if the query does not see the key, and its slope."""
    score, slope = scores.adjust(product, head, masks.position_of(band, query), np.int32(key))
    is_seen = (np.int32(key - band.high) <= np.int32(query)) & (np.int32(query) <= np.int32(key - band.low))
    return np.float32(score) if is_seen else np.float32(-np.inf), np.float32(slope)


@cpu_loop_for_views("out", "log_sum_exp")
def forward(
    first_task: int,
    stop_task: int,
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    out: np.ndarray,
    log_sum_exp: np.ndarray,
    lengths: np.ndarray,
    mask: Mask,
) -> None:
    """A task is a query head."""
    _, heads, queries, width = q.shape
    group_size, scale = heads // k.shape[1], np.float32(1 / math.sqrt(width))
    p, columns = np.zeros((k.shape[2], QUERIES), np.float32), np.zeros((width, QUERIES), np.float32)
    row_state = np.zeros((2, QUERIES), np.float32)
    row_max, row_sum = row_state[0], row_state[1]
    for task in range(first_task, stop_task):
        b, h = divmod(task, heads)
        band = masks.band_of(mask, lengths, b, queries, k.shape[2])
        for first in range(0, band.rows, QUERIES):
            count = min(QUERIES, band.rows - first)
            start, stop = masks.columns_seen(band, first, count)
            _load_columns(columns, q, b, h, first, count)
            multiply(p, k[b, h // group_size, start:stop], columns, count, False)
            for i in range(QUERIES):
                row_max[i], row_sum[i] = -np.inf, 0
            for key in range(stop - start):
                for i in range(QUERIES):
                    p[key, i] = _score(p[key, i] * scale, band, h, first + i, start + key)[0]
            for key in range(stop - start):
                for i in range(QUERIES):
                    row_max[i] = p[key, i] if p[key, i] > row_max[i] else row_max[i]
            for key in range(stop - start):
                for i in range(QUERIES):
                    weight = exp(p[key, i] - row_max[i])
                    p[key, i] = weight
                    row_sum[i] += weight
            multiply(columns, v[b, h // group_size, start:stop].T, p, count, False)
            for i in range(count):
                log_sum_exp[b, h, first + i] = row_max[i] + math.log(row_sum[i])
                inverse = np.float32(1) / row_sum[i]
                for j in range(width):
                    out[b, h, first + i, j] = columns[j, i] * inverse
        _clear_from(out, b, h, band.rows)
        for query in range(band.rows, queries):
            log_sum_exp[b, h, query] = 0


@cpu_loop_for_views("dq", "dk", "dv")
def backward(
    first_task: int,
    stop_task: int,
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
    mask: Mask,
) -> None:
    """A task is a key/value head, with the query heads that share it."""
    _, groups, keys, width = k.shape
    group_size, scale, padded = q.shape[1] // groups, np.float32(1 / math.sqrt(width)), round_up(width, BLOCK_COLUMNS)
    p, ds = np.zeros((keys, QUERIES), np.float32), np.zeros((keys, QUERIES), np.float32)
    q_rows, columns = np.zeros((QUERIES, padded), np.float32), np.zeros((width, QUERIES), np.float32)
    d_out_rows, row_state = np.zeros((QUERIES, padded), np.float32), np.zeros((2, QUERIES), np.float32)
    shift, delta = row_state[0], row_state[1]
    for task in range(first_task, stop_task):
        b, g = divmod(task, groups)
        band = masks.band_of(mask, lengths, b, q.shape[2], keys)
        dk_sums, dv_sums = np.zeros((keys, padded), np.float32), np.zeros((keys, padded), np.float32)
        for h in range(g * group_size, (g + 1) * group_size):
            for first in range(0, band.rows, QUERIES):
                count = min(QUERIES, band.rows - first)
                start, stop = masks.columns_seen(band, first, count)
                for i in range(count):
                    dot = 0.0
                    for j in range(width):
                        dot += d_out[b, h, first + i, j] * out[b, h, first + i, j]
                    shift[i], delta[i] = log_sum_exp[b, h, first + i], dot
                _load_columns(columns, q, b, h, first, count)
                _transpose(q_rows, columns)
                multiply(p, k[b, g, start:stop], columns, count, False)
                _load_columns(columns, d_out, b, h, first, count)
                _transpose(d_out_rows, columns)
                multiply(ds, v[b, g, start:stop], columns, count, False)
                for key in range(stop - start):
                    for i in range(QUERIES):
                        score, slope = _score(p[key, i] * scale, band, h, first + i, start + key)
                        weight = exp(score - shift[i])
                        p[key, i] = weight
                        ds[key, i] = weight * (ds[key, i] - delta[i]) * slope
                multiply(dv_sums[start:], p[: stop - start, :count], d_out_rows, width, True)
                multiply(dk_sums[start:], ds[: stop - start, :count], q_rows, width, True)
                multiply(columns, k[b, g, start:stop].T, ds, count, False)
                for i in range(count):
                    for j in range(width):
                        dq[b, h, first + i, j] = columns[j, i] * scale
            _clear_from(dq, b, h, band.rows)
        for key in range(keys):
            for j in range(width):
                dk[b, g, key, j], dv[b, g, key, j] = dk_sums[key, j] * scale, dv_sums[key, j]
