"""RoPE, the cache's update and attention for one new position of each sequence, on the CPU in float32.

The formula is that of `cache_attention`. qkv is [B, H + 2 G, d], keys and values are [B, G, capacity, d], and out is
[B, H, d]. A task is one key/value head of one sequence, with the query heads that share it.
"""

import math

import numpy as np

from workbench_kernels import cpu
from workbench_kernels.tensor.cpu_math import exp


def _rotate(x: np.ndarray, angles: np.ndarray) -> None:
    half = len(x) // 2
    for j in range(half):
        low, high, cos, sin = x[j], x[half + j], angles[0, j], angles[1, j]
        x[j], x[half + j] = low * cos - high * sin, high * cos + low * sin


def _attend(query: np.ndarray, keys: np.ndarray, values: np.ndarray, scores: np.ndarray, out: np.ndarray) -> None:
    scale = np.float32(1 / math.sqrt(len(query)))
    row_max, row_sum = np.float32(-np.inf), np.float32(0)
    for t in range(len(keys)):
        score = np.float32(0)
        for j in range(len(query)):
            score += query[j] * keys[t, j]
        scores[t], row_max = score, max(row_max, score)
    for t in range(len(keys)):
        scores[t] = exp((scores[t] - row_max) * scale)
        row_sum += scores[t]
    out[:] = 0
    for t in range(len(keys)):
        weight = scores[t] / row_sum
        for j in range(len(query)):
            out[j] += weight * values[t, j]


@cpu.compiled(fastmath={"contract", "reassoc", "nsz"}, boundscheck=False)
def extend_and_attend(
    first_task: int,
    stop_task: int,
    qkv: np.ndarray,
    rotations: np.ndarray,
    positions: np.ndarray,
    window: int,
    keys: np.ndarray,
    values: np.ndarray,
    out: np.ndarray,
) -> None:
    heads, groups, scores = out.shape[1], keys.shape[1], np.empty(keys.shape[2], np.float32)
    for task in range(first_task, stop_task):
        b, g = divmod(task, groups)
        position = positions[b]
        first, stop = max(0, position + 1 - window), position + 1
        _rotate(qkv[b, heads + g], rotations[position])
        for j in range(qkv.shape[2]):
            keys[b, g, position, j], values[b, g, position, j] = qkv[b, heads + g, j], qkv[b, heads + groups + g, j]
        for h in range(g * heads // groups, (g + 1) * heads // groups):
            _rotate(qkv[b, h], rotations[position])
            _attend(qkv[b, h], keys[b, g, first:stop], values[b, g, first:stop], scores, out[b, h])
