"""Attention's forward pass on Hopper, for float16 and bfloat16. The package's docstring has the formula.

A consumer owns 64 queries, and keeps a running maximum, sum of weights and sum of values for each (the online softmax):

    for k_tile, v_tile in tiles:
        scores = q @ k_tile.T
        rescale = exp(row_max - new_max)                   # new_max = maximum(row_max, scores.max(axis=1))
        weights = exp(scores - new_max)
        row_sum = rescale * row_sum + weights.sum(axis=1)
        sums = rescale * sums + weights @ v_tile
    out = sums / row_sum

The tensor cores work while the threads take exponentials, in the two ways of FlashAttention-3 (Shah et al., 2024):
the product with a tile of values runs during the next tile's softmax, and the consumers take turns to start theirs.
"""

import math

import numpy as np
from numba import cuda

from workbench_kernels import hopper, ptx, rings
from workbench_kernels.hopper import BOX_ROW_BYTES, WARPGROUP
from workbench_kernels.params import Atomic, Const, Float32, In, Index, Out, Registers
from workbench_kernels.tensor.attention import hopper_pipeline as pipeline
from workbench_kernels.tensor.attention import hopper_tiles as tiles
from workbench_kernels.tensor.attention import quads, score_tiles, variants
from workbench_kernels.tensor.attention.heads import HeadsOut, T
from workbench_kernels.tensor.attention.hopper_pipeline import (
    CONSUMER_ROWS,
    NO_FLOATS,
    HeadsMap,
    Problem,
    Tiles,
    Tiling,
)
from workbench_kernels.tensor.attention.quads import LOG2_E, LOWEST
from workbench_kernels.tensor.attention.variants import Variant

# Up to here, rounding an exponent's shift changes a weight by less than 16 bits can show.
_LARGEST_SHIFT = np.float32(2048)
# row_max may lag the true maximum, which spares most tiles from rescaling the sums. Weights stay under 2^6.
_MOST_EXCESS = np.float32(6)


def _await_turn(consumer: Index) -> None:
    hopper.barrier_sync(1 + consumer, 2 * WARPGROUP)


def _pass_turn(t: Tiling, consumer: Index) -> None:
    hopper.barrier_arrive(1 if consumer == t.consumers - 1 else 2 + consumer, 2 * WARPGROUP)


def _softmax_step(
    scores: Registers, row_max: Registers, row_sum: Registers, rescale: Registers, scale: Float32
) -> None:
    """Turn a tile's scores into weights, in place, and find the factor that rescales the earlier sums."""
    factor, shift = scale * LOG2_E, cuda.local.array(2, np.float32)
    for half in ptx.unrolled(2):
        new_max = row_max[half]
        for n in ptx.unrolled(scores.size // 4):
            new_max = ptx.maximum(new_max, ptx.maximum(scores[4 * n + 2 * half], scores[4 * n + 2 * half + 1]))
        new_max = quads.maximum(new_max)
        new_max = new_max if (new_max - row_max[half]) * factor > _MOST_EXCESS else row_max[half]
        rescale[half] = ptx.exp2((row_max[half] - new_max) * factor)
        row_max[half], shift[half] = new_max, new_max * factor
        row_sum[half] *= rescale[half]
    # One multiply-add scales and shifts a score. For huge scores that is too coarse, so they are shifted first.
    if quads.any_in_warp(ptx.maximum(abs(shift[0]), abs(shift[1])) > _LARGEST_SHIFT):
        for i in ptx.unrolled(scores.size):
            scores[i] -= row_max[quads.half_of(i)]
        shift[0], shift[1] = 0, 0
    for i in ptx.unrolled(scores.size):
        scores[i] = ptx.exp2(scores[i] * factor - shift[quads.half_of(i)])
        row_sum[quads.half_of(i)] += scores[i]


def attend(
    q: HeadsMap,
    k: HeadsMap,
    v: HeadsMap,
    out: HeadsOut[T],
    log_sum_exp: Out[np.float32],
    lengths: In[np.int32],
    variant: Variant,
    taken_jobs: Atomic[np.int32],
    problem: Problem,
    scale: np.float32,
    shared: Tiles,
    width: Const[int],
    step: Const[int],
    t: Const[Tiling],
) -> None:
    """`width` and `step` repeat the tiling's, as the literals that registers need. An empty log_sum_exp is skipped."""
    owned, streamed = pipeline.make_rings(t, shared)
    consumer = pipeline.consumer_number()
    if consumer < 0:
        pipeline.produce(t, problem, lengths, variant, taken_jobs, (owned, streamed), (q,), (k, v), NO_FLOATS, None)
        return
    pipeline.become_consumer(t)
    sums, scores, weights = hopper.accumulator(width), hopper.accumulator(step), hopper.fragments(step)
    softmax_scale = score_tiles.softmax_scale(variant, scale)
    row_max, row_sum, rescale = (
        cuda.local.array(2, np.float32),
        cuda.local.array(2, np.float32),
        cuda.local.array(2, np.float32),
    )
    if consumer == t.consumers - 1:
        _pass_turn(t, consumer)

    jobs, n = np.int32(0), np.int32(0)  # streamed item n is a tile of keys, and n + 1 has their values
    while True:
        job = pipeline.await_job(owned, jobs)
        if job.b < 0:
            break
        queries = rings.tile_of(owned, jobs) + consumer * CONSUMER_ROWS * BOX_ROW_BYTES
        key, steps, tile_list = pipeline.streamed_steps(t, job, variant)
        rows, last_n = tiles.own_rows(t, job, variant), np.int32(n + 2 * (steps - 1))

        # The first tile's scores, with no earlier product to overlap.
        tiles.start_dot_products(t, scores, queries, rings.await_tile(streamed, n), out)
        tile = tiles.tile_at(t, rows, job.head, tile_list, key)
        quads.clear(sums, width)
        row_max[0], row_max[1], row_sum[0], row_sum[1] = LOWEST, LOWEST, 0, 0
        hopper.wgmma_wait(0)
        hopper.pin(scores)
        rings.release(streamed, n)
        score_tiles.modify_and_mask(scores, None, tile, variant, scale)
        _softmax_step(scores, row_max, row_sum, rescale, softmax_scale)
        tiles.round_to_weights(weights, scores, out)

        # Each turn starts the next scores and the last tile's values, and takes the softmax while the values run.
        while n != last_n:
            key, n = np.int32(key - t.step), np.int32(n + 2)
            tile = tiles.tile_at(t, rows, job.head, tile_list, key)
            keys = rings.await_tile(streamed, n)
            _await_turn(consumer)
            tiles.start_dot_products(t, scores, queries, keys, out)
            tiles.start_weighted_rows(t, sums, weights, rings.await_tile(streamed, n - 1), out)
            _pass_turn(t, consumer)
            hopper.wgmma_wait(1)
            hopper.pin(scores)
            rings.release(streamed, n)
            score_tiles.modify_and_mask(scores, None, tile, variant, scale)
            _softmax_step(scores, row_max, row_sum, rescale, softmax_scale)
            hopper.wgmma_wait(0)
            hopper.pin(sums)
            rings.release(streamed, n - 1)
            tiles.round_to_weights(weights, scores, out)
            if quads.any_in_warp((rescale[0] != 1) | (rescale[1] != 1)):
                for i in ptx.unrolled(sums.size):
                    sums[i] *= rescale[quads.half_of(i)]

        # The last tile's values, and the results.
        tiles.start_weighted_rows(t, sums, weights, rings.await_tile(streamed, n + 1), out)
        rings.release_as_thread(owned, jobs)
        for half in ptx.unrolled(2):
            shift, row_sum[half] = variants.finished_row(variant, row_max[half], quads.total(row_sum[half]))
            query = tiles.thread_rows(job)[half]
            if log_sum_exp.size and query >= 0 and quads.first_column() == 0:
                index = (job.b * problem.heads + job.head) * problem.queries + query
                ptx.store_floats(log_sum_exp, index, (shift * softmax_scale + math.log(row_sum[half]),))
        hopper.wgmma_wait(0)
        hopper.pin(sums)
        rings.release(streamed, n + 1)
        tiles.store_rows(sums, (ptx.reciprocal(row_sum[0]), ptx.reciprocal(row_sum[1])), out, tiles.place_of(job))
        jobs, n = np.int32(jobs + 1), np.int32(n + 2)

    if consumer == 0:
        _await_turn(consumer)  # takes the turn that was passed last, so that no barrier is left half full
