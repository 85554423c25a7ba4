"""Attention on the CPU, in float32, for arrays with any strides. The package's docstring has the formulas.

A thread owns a head, and goes through it QUERIES queries at a time. Scores are held as [key, query], so that the
softmax works down columns, a query to a SIMD lane, and k and v are read where they lie.
"""

import math
from typing import TypeAlias

import numpy as np

from workbench_kernels import cpu
from workbench_kernels.arithmetic import round_up
from workbench_kernels.cpu_memory import aligned_zeros
from workbench_kernels.tensor.attention import masks, variants
from workbench_kernels.tensor.attention.masks import Band, Mask
from workbench_kernels.tensor.attention.variants import Place, TileList, Variant
from workbench_kernels.tensor.cpu_blocks import BLOCK_COLUMNS
from workbench_kernels.tensor.cpu_gemm import copy, multiply
from workbench_kernels.tensor.cpu_math import exp

Scratch: TypeAlias = tuple[np.ndarray, ...]

QUERIES, LISTED_KEYS = 32, 64
_LOWEST = np.finfo(np.float32).min  # a row's first maximum is finite, so that scores of -inf give weights of 0
# LLVM optimises a helper again in each of its callers, so the two loops are long functions with only small helpers.
_helper = cpu.compiled(fastmath={"contract"}, allocates=False, boundscheck=False)


@_helper
def _clear_from(heads: np.ndarray, b: int, head: int, first: int) -> None:
    for i in range(first, heads.shape[2]):
        for j in range(heads.shape[3]):
            heads[b, head, i, j] = 0


def _steps(variant: Variant, band: Band, b: int, head: int, first: int) -> tuple[TileList, range, int]:
    """The list and the steps of QUERIES queries, and where their keys stop. With no list, one step takes them all."""
    start, stop = masks.columns_visited(variant.documents, band, b, first, QUERIES)
    tile_list = variants.list_for(variant.tile_lists, b, head, first, QUERIES)
    start_at, stop_at = variants.steps_between(tile_list, start, stop, LISTED_KEYS)
    return tile_list, range(start_at, stop_at, LISTED_KEYS if variants.has_mask_mod(variant) else stop - start), stop


def _masked(score: np.float32, band: Band, query: int, key: int) -> np.float32:
    is_seen = (np.int32(key - band.high) <= np.int32(query)) & (np.int32(query) <= np.int32(key - band.low))
    return score if is_seen else np.float32(-np.inf)


def _modify_and_mask(
    p: np.ndarray, slopes: np.ndarray, variant: Variant, band: Band, place: Place, is_cut: bool, scale: np.float32
) -> None:
    """Turn a key's products with QUERIES queries into scores. The queries that may see it are next to each other."""
    b, h, first, key = place
    by_key = masks.transposed(band)
    document = masks.document_of(variant.documents, by_key, b, key)
    start = min(max(masks.first_seen(by_key, key, document) - first, 0), QUERIES)
    stop = max(min(masks.last_seen(by_key, key, document) + 1 - first, QUERIES), start)
    for i in range(np.uint64(start), np.uint64(stop)):
        p[i], slopes[i] = variants.modified(variant, band, (b, h, first + np.int64(i), key), p[i] * scale)
    for i in range(QUERIES):
        p[i], slopes[i] = (p[i], slopes[i]) if start <= i < stop else (np.float32(-np.inf), np.float32(1))
    for i in range(start, stop if is_cut else start):
        if not variants.mask_mod(b, h, masks.position_of(band, first + i), key, variant.mask_args):
            p[i], slopes[i] = -np.inf, 1


def _is_plain(variant: Variant) -> bool:
    return not variants.has_mods(variant) and variant.documents is None


def forward_scratch(keys: int, width: int) -> Scratch:
    """For one thread. The loops allocate nothing, since counting references to a variant's arrays would be slow."""
    return _zeros((keys, QUERIES), (width, QUERIES), *[(QUERIES,)] * 3)


def backward_scratch(keys: int, width: int) -> Scratch:
    padded = round_up(width, BLOCK_COLUMNS)
    by_query = *[(keys, QUERIES)] * 2, *[(width, QUERIES)] * 3
    return _zeros(*by_query, *[(QUERIES, padded)] * 2, *[(keys, padded)] * 2, *[(QUERIES,)] * 3)


def _zeros(*shapes: tuple[int, ...]) -> Scratch:
    return tuple(aligned_zeros(shape, np.float32) for shape in shapes)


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
    variant: Variant,
    scale: np.float32,
    scratch: Scratch,
) -> None:
    """A task is a query head."""
    _, heads, queries, width = q.shape
    group_size, (p, columns, row_max, row_sum, unused_slopes) = heads // k.shape[1], scratch
    for task in range(first_task, stop_task):
        b, h = divmod(task, heads)
        band = masks.band_of(mask, lengths, b, queries, k.shape[2])
        for first in range(0, band.rows, QUERIES):
            count = min(QUERIES, band.rows - first)
            tile_list, steps, last_stop = _steps(variant, band, b, h, first)
            copy(columns, q[b, h, first : first + count].T)
            for i in range(QUERIES):
                row_max[i], row_sum[i] = _LOWEST, 0
            for at in steps:
                start, is_cut = variants.tile_at(tile_list, at, LISTED_KEYS)
                keys, scores = min(steps.step, last_stop - start), p[at - steps.start :]
                multiply(scores, k[b, h // group_size, start : start + keys], columns, count, False)
                for key in range(keys):
                    if _is_plain(variant):
                        for i in range(QUERIES):
                            scores[key, i] = _masked(scores[key, i] * scale, band, first + i, start + key)
                    else:
                        place = b, h, first, start + key
                        _modify_and_mask(scores[key], unused_slopes, variant, band, place, is_cut, scale)
                for key in range(keys):
                    for i in range(QUERIES):
                        row_max[i] = scores[key, i] if scores[key, i] > row_max[i] else row_max[i]
            for at in steps:
                start, _ = variants.tile_at(tile_list, at, LISTED_KEYS)
                keys, scores = min(steps.step, last_stop - start), p[at - steps.start :]
                for key in range(keys):
                    for i in range(QUERIES):
                        weight = exp(scores[key, i] - row_max[i])
                        scores[key, i] = weight
                        row_sum[i] += weight
                multiply(columns, v[b, h // group_size, start : start + keys].T, scores, count, at > steps.start)
            for i in range(count):
                shift, whole = variants.finished_row(variant, row_max[i], row_sum[i])
                log_sum_exp[b, h, first + i], row_sum[i] = shift + math.log(whole), np.float32(1) / whole
            for j in range(width):
                for i in range(QUERIES):
                    columns[j, i] *= row_sum[i]
            copy(out[b, h, first:], columns.T[:count])
        _clear_from(out, b, h, band.rows)
        for query in range(band.rows, queries):
            log_sum_exp[b, h, query] = 0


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
    variant: Variant,
    scale: np.float32,
    scratch: Scratch,
) -> None:
    """A task is a key/value head, with the query heads that share it."""
    _, groups, all_keys, width = k.shape
    group_size = q.shape[1] // groups
    p, ds, q_columns, d_out_columns, dq_columns, q_rows, d_out_rows, dk_sums, dv_sums, shift, delta, slopes = scratch
    for task in range(first_task, stop_task):
        b, g = divmod(task, groups)
        band = masks.band_of(mask, lengths, b, q.shape[2], all_keys)
        for h in range(g * group_size, (g + 1) * group_size):
            for first in range(0, band.rows, QUERIES):
                count = min(QUERIES, band.rows - first)
                for i in range(count):
                    dot = 0.0
                    for j in range(width):
                        dot += d_out[b, h, first + i, j] * out[b, h, first + i, j]
                    shift[i], delta[i] = log_sum_exp[b, h, first + i], dot
                own_q, own_d_out = q[b, h, first : first + count], d_out[b, h, first : first + count]
                copy(q_columns, own_q.T)
                copy(q_rows, own_q)
                copy(d_out_columns, own_d_out.T)
                copy(d_out_rows, own_d_out)
                tile_list, steps, last_stop = _steps(variant, band, b, h, first)
                for at in steps:
                    start, is_cut = variants.tile_at(tile_list, at, LISTED_KEYS)
                    keys = min(steps.step, last_stop - start)
                    multiply(p, k[b, g, start : start + keys], q_columns, count, False)
                    multiply(ds, v[b, g, start : start + keys], d_out_columns, count, False)
                    for key in range(keys):
                        if not _is_plain(variant):
                            _modify_and_mask(p[key], slopes, variant, band, (b, h, first, start + key), is_cut, scale)
                        for i in range(QUERIES):
                            score, slope = p[key, i], slopes[i]
                            if _is_plain(variant):
                                score, slope = _masked(score * scale, band, first + i, start + key), np.float32(1)
                            weight = exp(score - shift[i])
                            p[key, i] = weight
                            ds[key, i] = weight * (ds[key, i] - delta[i]) * slope
                    multiply(dv_sums[start:], p[:keys, :count], d_out_rows, width, True)
                    multiply(dk_sums[start:], ds[:keys, :count], q_rows, width, True)
                    multiply(dq_columns, k[b, g, start : start + keys].T, ds, count, at > steps.start)
                for j in range(width):
                    for i in range(QUERIES):
                        dq_columns[j, i] *= scale
                copy(dq[b, h, first:], dq_columns.T[:count])
            _clear_from(dq, b, h, band.rows)
        for key in range(all_keys):
            for j in range(width):
                dk_sums[key, j] *= scale
        for gradient, sums in (dk, dk_sums), (dv, dv_sums):
            copy(gradient[b, g], sums[:, :width])
            for key in range(all_keys):
                for j in range(width):
                    sums[key, j] = 0
