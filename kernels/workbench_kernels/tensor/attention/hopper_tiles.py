"""What a consumer does with a tile: the two kinds of product, and storing its rows. `quads` has the sums' layout."""

from typing import TypeAlias

import numpy as np
from numba import cuda

from workbench_kernels import hopper, ptx
from workbench_kernels.hopper import BOX_ROW_BYTES
from workbench_kernels.params import Array, Float32, Index, Registers, SharedAddress
from workbench_kernels.tensor.attention import quads, score_tiles, variants
from workbench_kernels.tensor.attention.heads import Heads, row_start
from workbench_kernels.tensor.attention.hopper_pipeline import CONSUMER_ROWS, Job, Tiling, owned_rows
from workbench_kernels.tensor.attention.variants import TileList, Variant

RowsPlace: TypeAlias = tuple[Index, Index, tuple[Index, Index]]  # a sequence, a head and a thread's two rows


def thread_rows(job: Job) -> tuple[Index, Index]:
    return quads.thread_rows(job.first_row + 16 * (cuda.threadIdx.x >> 5) - CONSUMER_ROWS)


def place_of(job: Job) -> RowsPlace:
    return job.b, job.head, thread_rows(job)


def own_rows(t: Tiling, job: Job, variant: Variant) -> score_tiles.Rows:
    upper, lower = thread_rows(job)
    if t.makes_dq:  # a key that the sequence lacks could add inf * 0 to dq, so it moves to where it sees nothing
        unseen = np.int32(job.band.columns - job.band.low)
        upper, lower = unseen if upper < 0 else upper, unseen if lower < 0 else lower
    return score_tiles.rows_of(variant, job.band, job.b, (upper, lower))


def tile_at(t: Tiling, rows: score_tiles.Rows, head: Index, tile_list: TileList, column: Index) -> score_tiles.Tile:
    """Call this before waiting for the tile's products, which then hides the time that the list takes to read."""
    start, is_cut = variants.tile_at(tile_list, column, t.step)
    return score_tiles.Tile(rows, (head, head), start, t.step, is_cut, t.owns_keys)


def start_dot_products(t: Tiling, sums: Registers, owned: SharedAddress, streamed: SharedAddress, like: Heads) -> None:
    """Start sums = owned @ streamed.T, as one group. `owned` is the address of the consumer's own first row."""
    left, right = hopper.descriptor(owned), hopper.descriptor(streamed)
    hopper.wgmma_fence()
    for i in ptx.unrolled((t.width + 15) // 16):
        box, column_bytes = i >> 2, 32 * (i & 3)
        left_bytes = box * owned_rows(t) * BOX_ROW_BYTES + column_bytes
        right_bytes = box * t.step * BOX_ROW_BYTES + column_bytes
        hopper.wgmma(sums, left + np.uint64(left_bytes >> 4), right + np.uint64(right_bytes >> 4), like, i > 0)
    hopper.wgmma_commit()


def start_weighted_rows(t: Tiling, sums: Registers, weights: Registers, streamed: SharedAddress, like: Heads) -> None:
    """Start sums += weights @ streamed, as one group."""
    right = hopper.descriptor(streamed, t.step * BOX_ROW_BYTES)
    hopper.pin(sums)
    hopper.pin(weights)
    hopper.wgmma_fence()
    for i in ptx.unrolled(t.step // 16):
        left = ptx.take(weights, 4 * i, 4)
        hopper.wgmma_transposed(sums, left, right + np.uint64(16 * i * BOX_ROW_BYTES >> 4), like, True)
    hopper.wgmma_commit()


def round_to_weights(weights: Registers, sums: Registers, like: Heads) -> None:
    for i in ptx.unrolled(weights.size):
        weights[i] = ptx.pack(like, (sums[2 * i], sums[2 * i + 1]))[0]


def store_rows(sums: Registers, factors: tuple[Float32, Float32], array: Heads, place: RowsPlace) -> None:
    """Write each half's sums times its factor."""
    (b, head, rows), width = place, 2 * sums.size
    for half in ptx.unrolled(2):
        start = row_start(array, b, head, rows[half]) + 4 * quads.first_column()
        for part in ptx.unrolled((width + 31) // 32):
            words = quads.gather_pack(sums, part, half, factors[half], array)
            if rows[half] >= 0 and 32 * part + 4 * quads.first_column() < width:
                ptx.store_words(array, start + 32 * part, words)


def store_gradient(
    sums: Registers, scale: Float32, array: Heads, place: RowsPlace, rope_table: Array[np.float32], start: Index
) -> None:
    """Write dq or dk, whose row 0 has position `start`. An empty `rope_table` rotates nothing."""
    if rope_table.size:
        for half in ptx.unrolled(2):
            quads.rotate_back(2 * sums.size, sums, half, rope_table, start + max(place[2][half], 0))
    store_rows(sums, (scale, scale), array, place)
