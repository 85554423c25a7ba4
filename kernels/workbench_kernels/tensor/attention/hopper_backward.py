"""Attention's backward pass on Hopper, for float16 and bfloat16. The package's docstring has the formulas.

In `query_gradient` a consumer owns 64 queries, and keys and values stream past. In `key_value_gradients` it owns 64
keys, the queries of every head that shares them stream past, and all its matrices are the formulas' transposes.
For long sequences the second kernel makes dq too, in place of the first; hopper_dq_sums.py has that part.
"""

import numpy as np
from numba import cuda

from workbench_kernels import hopper, ptx, rings
from workbench_kernels.hopper import BOX_ROW_BYTES
from workbench_kernels.params import Atomic, Const, In, Index, Out, Registers
from workbench_kernels.rings import Ring
from workbench_kernels.tensor.attention import hopper_dq_sums as dq_sums
from workbench_kernels.tensor.attention import hopper_pipeline as pipeline
from workbench_kernels.tensor.attention import hopper_tiles as tiles
from workbench_kernels.tensor.attention import masks, quads, score_tiles, variants
from workbench_kernels.tensor.attention.heads import HeadsIn, HeadsOut, T, quotient
from workbench_kernels.tensor.attention.hopper_pipeline import (
    CONSUMER_ROWS,
    NO_FLOATS,
    HeadsMap,
    Problem,
    Tiles,
    Tiling,
)
from workbench_kernels.tensor.attention.variants import Variant


def query_gradient(
    q: HeadsMap,
    d_out_map: HeadsMap,
    k: HeadsMap,
    v: HeadsMap,
    d_out: HeadsIn[T],
    out: HeadsIn[T],
    log_sum_exp: In[np.float32],
    deltas: Out[np.float32],
    dq: HeadsOut[T],
    rope_table: In[np.float32],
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
    """Also leaves `deltas` [B, H, Tq] for the other kernel. An empty `rope_table` rotates nothing."""
    owned, streamed = pipeline.make_rings(t, shared)
    consumer = pipeline.consumer_number()
    if consumer < 0:
        owned_maps, also_read = (q, d_out_map), (out, log_sum_exp)
        pipeline.produce(
            t, problem, lengths, variant, taken_jobs, (owned, streamed), owned_maps, (k, v), NO_FLOATS, also_read
        )
        return
    pipeline.become_consumer(t)
    sums, weights = hopper.accumulator(width), hopper.fragments(step)
    p, ds, slopes = hopper.accumulator(step), hopper.accumulator(step), hopper.accumulator(step)
    shift, delta = cuda.local.array(2, np.float32), cuda.local.array(2, np.float32)

    jobs, n = np.int32(0), np.int32(0)  # streamed item n is a tile of keys, and n + 1 has their values
    while True:
        job = pipeline.await_job(owned, jobs)
        if job.b < 0:
            break
        queries = rings.tile_of(owned, jobs) + consumer * CONSUMER_ROWS * BOX_ROW_BYTES
        head_start = (job.b * problem.heads + job.head) * problem.queries
        for half in ptx.unrolled(2):
            query = max(tiles.thread_rows(job)[half], 0)
            shift[half] = score_tiles.shift_of(variant, ptx.load_floats(log_sum_exp, head_start + query, 1)[0])
            delta[half] = quads.row_dot(t.width, d_out, out, job.b, job.head, query)
        for half in ptx.unrolled(2):
            if tiles.thread_rows(job)[half] >= 0 and quads.first_column() == 0:
                ptx.store_floats(deltas, head_start + tiles.thread_rows(job)[half], (delta[half],))
        quads.clear(sums, width)

        key, steps, tile_list = pipeline.streamed_steps(t, job, variant)
        rows, last_n = tiles.own_rows(t, job, variant), np.int32(n + 2 * steps)
        while n != last_n:
            tile = tiles.tile_at(t, rows, job.head, tile_list, key)
            keys = rings.await_tile(streamed, n)
            tiles.start_dot_products(t, p, queries, keys, dq)
            tiles.start_dot_products(t, ds, queries + pipeline.owned_bytes(t), rings.await_tile(streamed, n + 1), dq)
            hopper.wgmma_wait(1)
            hopper.pin(p)
            score_tiles.set_to_one(slopes, t.step)
            score_tiles.modify_and_mask(p, slopes, tile, variant, scale)
            for i in ptx.unrolled(p.size):
                p[i] = score_tiles.weight(variant, p[i], scale, shift[quads.half_of(i)]) * slopes[i]
            hopper.wgmma_wait(0)
            hopper.pin(ds)
            rings.release(streamed, n + 1)
            for i in ptx.unrolled(p.size):
                p[i] *= ds[i] - delta[quads.half_of(i)]
            tiles.round_to_weights(weights, p, dq)
            tiles.start_weighted_rows(t, sums, weights, keys, dq)
            hopper.wgmma_wait(0)
            hopper.pin(sums)
            rings.release(streamed, n)
            key, n = np.int32(key - t.step), np.int32(n + 2)

        rings.release_as_thread(owned, jobs)
        tiles.store_gradient(sums, scale, dq, tiles.place_of(job), rope_table, masks.position_of(job.band, 0))
        jobs = np.int32(jobs + 1)


def _finish_ds(ds: Registers, streamed: Ring, n: Index) -> None:
    hopper.wgmma_wait(0)
    hopper.pin(ds)
    for i in ptx.unrolled(ds.size // 4):
        delta = quads.load_shared_pair(rings.notes_of(streamed, n + 1) + 4 * (8 * i + quads.first_column()))
        for e in ptx.unrolled(4):
            ds[4 * i + e] -= delta[e & 1]


def _release_step(streamed: Ring, n: Index) -> None:
    rings.release_as_thread(streamed, n)
    rings.release_as_thread(streamed, n + 1)


def key_value_gradients(
    k: HeadsMap,
    v: HeadsMap,
    q: HeadsMap,
    d_out: HeadsMap,
    log_sum_exp: In[np.float32],
    deltas: In[np.float32],
    dk: HeadsOut[T],
    dv: HeadsOut[T],
    dq: dq_sums.Sums,
    rope_table: In[np.float32],
    lengths: In[np.int32],
    variant: Variant,
    taken_jobs: Atomic[np.int32],
    problem: Problem,
    scale: np.float32,
    makes_dq: Const[bool],
    makes_dk: Const[bool],
    makes_dv: Const[bool],
    shared: Tiles,
    width: Const[int],
    step: Const[int],
    t: Const[Tiling],
) -> None:
    """With heads over 128 a thread has registers for only one of dk and dv, so this is launched for each.

    `makes_dq` repeats the tiling's, as a literal that spares the compiler the code that it turns off.
    """
    if makes_dq:
        ds_tiles, shares = dq_sums.make_rings(t, shared)
    owned, streamed = pipeline.make_rings(t, shared[dq_sums.tile_bytes(t) :])
    consumer = pipeline.consumer_number()
    if consumer < 0:
        floats = ptx.address(log_sum_exp, 0), ptx.address(deltas, 0)
        pipeline.produce(t, problem, lengths, variant, taken_jobs, (owned, streamed), (k, v), (q, d_out), floats, None)
        if makes_dq:
            dq_sums.add_shares(t, shares, dq, problem, lengths)
        return
    pipeline.become_consumer(t)
    dk_sums, dv_sums, dq_square = hopper.accumulator(width), hopper.accumulator(width), hopper.accumulator(64)
    p, ds, slopes = hopper.accumulator(step), hopper.accumulator(step), hopper.accumulator(step)
    p_weights, ds_weights = hopper.fragments(step), hopper.fragments(step)
    group_size = np.int32(quotient(problem.heads, problem.groups))
    # With two wide gradients no registers are left for slopes, so ds is finished first, and they go straight into it.
    is_ds_first = variants.has_score_mod(variant) and makes_dk and makes_dv and t.width > 64

    jobs, n = np.int32(0), np.int32(0)  # item n is queries with their log_sum_exp, and n + 1 their d_out and deltas
    while True:
        job = pipeline.await_job(owned, jobs)
        if job.b < 0:
            break
        keys = rings.tile_of(owned, jobs) + consumer * CONSUMER_ROWS * BOX_ROW_BYTES
        quads.clear(dk_sums, width)
        quads.clear(dv_sums, width)

        query, steps, tile_list = pipeline.streamed_steps(t, job, variant)
        rows = tiles.own_rows(t, job, variant)
        head, last_n = np.int32(job.head * group_size), np.int32(n + 2 * steps * group_size)
        while n != last_n:
            tile = tiles.tile_at(t, rows, head, tile_list, query)
            queries = rings.await_tile(streamed, n)
            tiles.start_dot_products(t, p, keys, queries, dk)
            d_outs = rings.await_tile(streamed, n + 1)
            if makes_dk:
                tiles.start_dot_products(t, ds, keys + pipeline.owned_bytes(t), d_outs, dk)
                hopper.wgmma_wait(1)
            else:
                hopper.wgmma_wait(0)
            hopper.pin(p)
            score_tiles.set_to_one(slopes, t.step)
            if is_ds_first:
                _finish_ds(ds, streamed, n)
                score_tiles.modify_and_mask(p, ds, tile, variant, scale)
            else:
                score_tiles.modify_and_mask(p, slopes, tile, variant, scale)
            for i in ptx.unrolled(p.size // 4):
                shifts = quads.load_shared_pair(rings.notes_of(streamed, n) + 4 * (8 * i + quads.first_column()))
                for e in ptx.unrolled(4):
                    shift = score_tiles.shift_of(variant, shifts[e & 1])
                    p[4 * i + e] = score_tiles.weight(variant, p[4 * i + e], scale, shift)
            if makes_dk:
                if not is_ds_first:
                    _finish_ds(ds, streamed, n)
                for i in ptx.unrolled(p.size):
                    ds[i] = p[i] * slopes[i] * ds[i]
                tiles.round_to_weights(ds_weights, ds, dk)
            if makes_dv:
                tiles.round_to_weights(p_weights, p, dk)
                tiles.start_weighted_rows(t, dv_sums, p_weights, d_outs, dk)
            if makes_dq:
                number = np.uint32(n) >> 1
                dq_sums.put_ds(t, ds_tiles, number, ds_weights)
                if t.width <= 64:  # either order of the last two products is a twentieth slower at the other widths
                    tiles.start_weighted_rows(t, dk_sums, ds_weights, queries, dk)
                    dq_sums.start_square(t, dq_square, ds_tiles, number, rings.tile_of(owned, jobs), consumer, dk)
                    hopper.wgmma_wait(1)
                    _release_step(streamed, n)
                    hopper.wgmma_wait(0)
                    dq_sums.put_square(shares, number, dq_square, job, head, query)
                else:
                    dq_sums.start_square(t, dq_square, ds_tiles, number, rings.tile_of(owned, jobs), consumer, dk)
                    tiles.start_weighted_rows(t, dk_sums, ds_weights, queries, dk)
                    hopper.wgmma_wait(1)
                    dq_sums.put_square(shares, number, dq_square, job, head, query)
                    hopper.wgmma_wait(0)
                    _release_step(streamed, n)
            else:
                if makes_dk:
                    tiles.start_weighted_rows(t, dk_sums, ds_weights, queries, dk)
                hopper.wgmma_wait(0)
                _release_step(streamed, n)
            if makes_dv:
                hopper.pin(dv_sums)
            if makes_dk:
                hopper.pin(dk_sums)
            head, query = pipeline.next_step(t, head, query, np.int32(job.head * group_size), group_size)
            n = np.int32(n + 2)

        rings.release_as_thread(owned, jobs)
        if makes_dv:
            tiles.store_rows(dv_sums, (np.float32(1), np.float32(1)), dv, tiles.place_of(job))
        if makes_dk:
            tiles.store_gradient(dk_sums, scale, dk, tiles.place_of(job), rope_table, 0)
        jobs = np.int32(jobs + 1)

    if makes_dq:
        dq_sums.dismiss_adders(shares, np.uint32(n) >> 1)
