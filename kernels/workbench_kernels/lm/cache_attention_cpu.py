"""RoPE, the cache's update and attention for one new position of each sequence, on the CPU in float32.

The formula is that of `cache_attention`. qkv is [B, H + 2 G, d] and out is [B, H, d]. keys and values are
[B, G, capacity, d], with d padded by zeros to a multiple of BLOCK_COLUMNS. A task is one key/value head of one
sequence, and the query heads that share it are the rows of two small products.
"""

import math

import numpy as np

from workbench_kernels.cpu_memory import CACHE_LINE, prefetch
from workbench_kernels.tensor import cpu_blocks, cpu_math
from workbench_kernels.tensor.cpu_blocks import BLOCK_COLUMNS, BLOCK_ROWS, DOT_COLUMNS, DOT_ROWS, FLOAT32
from workbench_kernels.tensor.cpu_math import cpu_loop, cpu_sum


def _rotate(x: np.ndarray, angles: np.ndarray, out: np.ndarray) -> None:
    half = len(x) // 2
    for j in range(half):
        low, high, cos, sin = x[j], x[half + j], angles[0, j], angles[1, j]
        out[j], out[half + j] = low * cos - high * sin, high * cos + low * sin


@cpu_sum
def _softmax(scores: np.ndarray, scale: np.float32) -> None:
    row_max, row_sum = cpu_math.largest(scores), np.float32(0)
    for t in range(len(scores)):
        scores[t] = cpu_math.exp((scores[t] - row_max) * scale)
        row_sum += scores[t]
    for t in range(len(scores)):
        scores[t] /= row_sum


@cpu_loop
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
    (_, heads, width), (_, groups, capacity, padded) = out.shape, keys.shape
    group_size, scale = heads // groups, np.float32(1 / math.sqrt(width))
    queries, results = np.zeros((group_size, padded), np.float32), np.empty((group_size, padded), np.float32)
    scores = np.empty((group_size, capacity), np.float32)
    for task in range(first_task, stop_task):
        b, g = divmod(task, groups)
        position = positions[b]
        _rotate(qkv[b, heads + g], rotations[position], keys[b, g, position])
        cpu_math.copy(qkv[b, heads + groups + g], values[b, g, position, :width])
        for i in range(group_size):
            _rotate(qkv[b, g * group_size + i], rotations[position], queries[i])

        first, stop = max(0, position + 1 - window), position + 1
        seen_keys, seen_values, weights = keys[b, g, first:stop], values[b, g, first:stop], scores[:, : stop - first]
        for key in range(0, stop - first, DOT_COLUMNS):
            for j in range(0, DOT_COLUMNS * padded, CACHE_LINE // 4):  # the second product reads out of order
                prefetch(seen_values, key * padded + j)
            for i in range(0, group_size, DOT_ROWS):
                cpu_blocks.dot_block(weights, queries, seen_keys, FLOAT32, i, key, False)
        for i in range(group_size):
            _softmax(scores[i, : stop - first], scale)
        for i in range(0, group_size, BLOCK_ROWS):
            for j in range(0, padded, BLOCK_COLUMNS):
                cpu_blocks.multiply_block(results, weights, seen_values, i, j, False)
        for i in range(group_size):
            cpu_math.copy(results[i], out[b, g * group_size + i])
