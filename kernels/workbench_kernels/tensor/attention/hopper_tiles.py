"""What a consumer does with a tile: the two kinds of product, and storing its rows. `quads` has the sums' layout."""

import numpy as np
from numba import cuda

from workbench_kernels import hopper, ptx
from workbench_kernels.hopper import BOX_ROW_BYTES
from workbench_kernels.params import Float32, Index, Registers, SharedAddress
from workbench_kernels.tensor.attention import quads
from workbench_kernels.tensor.attention.heads import Heads, row_start
from workbench_kernels.tensor.attention.hopper_pipeline import CONSUMER_ROWS, Job, Tiling, owned_rows


def thread_rows(job: Job) -> tuple[Index, Index]:
    return quads.thread_rows(job.first_row + 16 * (cuda.threadIdx.x >> 5) - CONSUMER_ROWS)


def adjust_and_mask(
    t: Tiling, products: Registers, slopes: Registers, job: Job, head: Index, first_column: Index, scale: Float32
) -> None:
    tile = quads.Tile(job.band, (head, head), thread_rows(job), first_column, t.step)
    for i in ptx.unrolled(slopes.size):
        slopes[i] = 1
    if t.adjusts:
        quads.adjust(products, slopes, tile, scale, t.owns_keys)
    quads.hide_masked(products, tile)


def start_dot_products(t: Tiling, sums: Registers, owned: SharedAddress, streamed: SharedAddress, like: Heads) -> None:
    """Start sums = owned @ streamed.T, as one group. `owned` is the address of the consumer's own first row."""
    left, right = hopper.descriptor(owned), hopper.descriptor(streamed)
    hopper.wgmma_fence()
    for i in ptx.unrolled(t.width // 16):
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


def store_rows(t: Tiling, sums: Registers, factors: tuple[Float32, Float32], array: Heads, job: Job) -> None:
    """Write each half's sums times its factor."""
    for half in ptx.unrolled(2):
        row = thread_rows(job)[half]
        start = row_start(array, job.b, job.head, row) + 4 * quads.first_column()
        for part in ptx.unrolled(t.width // 32):
            words = quads.gather_pack(sums, part, half, factors[half], array)
            if row >= 0:
                ptx.store_words(array, start + 32 * part, words)
