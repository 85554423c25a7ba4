"""A tile of scores on tensor cores, between the product and the softmax: `score_mod`, and every kind of mask.

The mma and the Hopper kernels share all of this. `quads` has the layout.
"""

from typing import NamedTuple

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.params import Count, Float32, Index, Registers, Word64
from workbench_kernels.tensor.attention import masks, variants
from workbench_kernels.tensor.attention.masks import Band, Document
from workbench_kernels.tensor.attention.quads import LOG2_E, any_in_warp, column_offset, first_column, half_of
from workbench_kernels.tensor.attention.variants import Arguments, Place, Variant
from workbench_kernels.tensor.attention.watched import watched

_ALL_BITS = np.uint64(2**64 - 1)


class Rows(NamedTuple):
    """A thread's two rows of a sequence's band."""

    band: Band
    b: Index
    numbers: tuple[Index, Index]
    documents: tuple[Document, Document]


class Tile(NamedTuple):
    """Where a thread's scores lie."""

    rows: Rows
    heads: tuple[Index, Index]  # the query head of each half
    start: Index  # the tile's first column
    columns: Count  # a constant
    is_cut: bool  # by `mask_mod`
    owns_keys: bool  # a constant: whether the rows are keys


def rows_of(variant: Variant, band: Band, b: Index, numbers: tuple[Index, Index]) -> Rows:
    upper = masks.document_of(variant.documents, band, b, numbers[0])
    return Rows(band, b, numbers, (upper, masks.document_of(variant.documents, band, b, numbers[1])))


def softmax_scale(variant: Variant, scale: Float32) -> Float32:
    """Products stay unscaled, as the scale costs nothing inside the exponential, unless a `score_mod` needs them."""
    return np.float32(1) if variants.has_score_mod(variant) else scale


def shift_of(variant: Variant, log_sum_exp: Float32) -> Float32:
    return log_sum_exp if variants.has_score_mod(variant) else log_sum_exp * LOG2_E


def weight(variant: Variant, score: Float32, scale: Float32, shift: Float32) -> Float32:
    """The backward pass's p. One multiply-add would be too coarse for a `score_mod` that adds -1e30."""
    return ptx.exp2((score - shift) * LOG2_E if variants.has_score_mod(variant) else score * (scale * LOG2_E) - shift)


def set_to_one(slopes: Registers, columns: Count) -> None:
    for i in ptx.unrolled(columns // 2):
        slopes[i] = 1


def modify_and_mask(products: Registers, ds: Registers | None, tile: Tile, variant: Variant, scale: Float32) -> None:
    """Apply `score_mod`, multiply `ds` (or ones, to collect them) by its slopes, and set what is masked to -inf."""
    allowed = _allowed_bits(tile, variant.mask_args) if tile.is_cut else _ALL_BITS
    if variants.has_score_mod(variant):
        _modify(products, ds, tile, allowed, variant.score_args, scale)
        return
    _hide_outside_band(products, tile)
    if tile.is_cut:
        for i in ptx.unrolled(tile.columns // 2):
            products[i] = products[i] if _has_bit(allowed, i) else np.float32(-np.inf)


def _allowed_bits(tile: Tile, mask_args: Arguments) -> Word64:
    """Bit i says whether `mask_mod` allows the thread's score i."""
    if mask_args is None:  # Numba then leaves out the rest
        return _ALL_BITS
    # Its bad indices have been reported while the tiles were listed.
    allowed, arguments = np.uint64(0), watched(mask_args, cuda.local.array(1, np.int32))
    for n in ptx.rolled(tile.columns // 8):
        for i in ptx.unrolled(4):
            b, head, query, key = _nearest_place(tile, half_of(i), np.int32(_column(tile, i) + 8 * n))
            allowed |= np.uint64(variants.mask_mod(b, head, query, key, arguments)) << np.uint64(4 * n + i)
    return allowed


def _has_bit(bits: Word64, i: Index) -> bool:
    return bool(bits >> np.uint64(i) & np.uint64(1))


def _modify(
    products: Registers, ds: Registers | None, tile: Tile, allowed: Word64, score_args: Arguments, scale: Float32
) -> None:
    """A tile that nothing masks has a loop of its own, with no work but the user's."""
    if score_args is None:
        return
    is_bad = cuda.local.array(1, np.int32)
    is_bad[0], arguments = 0, watched(score_args, is_bad)
    rows, first, last = tile.rows.numbers, _first_seen(tile.rows), _last_seen(tile.rows)
    is_inside = 0 <= rows[0] < tile.rows.band.rows, 0 <= rows[1] < tile.rows.band.rows
    is_whole = tile.start >= max(first) and np.int32(tile.start + tile.columns - 1) <= min(last)
    if any_in_warp(tile.is_cut or not (is_whole and is_inside[0] and is_inside[1])):
        for i in ptx.unrolled(tile.columns // 2):
            half, column = half_of(i), _column(tile, i)
            is_seen = is_inside[half] & (first[half] <= column) & (column <= last[half]) & _has_bit(allowed, i)
            b, head, query, key = _nearest_place(tile, half, column)
            score, slope = variants.score_mod(products[i] * scale, b, head, query, key, arguments)
            products[i] = score if is_seen else np.float32(-np.inf)
            if ds is not None:
                # A masked score's slope may be NaN. With `ds[i] *=` here too, every slope would be kept in a register.
                ds[i] = ds[i] * slope if is_seen else ds[i]
    else:
        for i in ptx.unrolled(tile.columns // 2):
            b, head, query, key = _place(tile, half_of(i), rows[half_of(i)], _column(tile, i))
            products[i], slope = variants.score_mod(products[i] * scale, b, head, query, key, arguments)
            if ds is not None:
                ds[i] *= slope
    if is_bad[0]:
        variants.refuse_index()


def _nearest_place(tile: Tile, half: Index, column: Index) -> Place:
    """A user's function is never asked about a place outside the band, and a branch round it would be slow."""
    row, column = masks.nearest_seen(tile.rows.band, tile.rows.numbers[half], column)
    return _place(tile, half, row, column)


def _column(tile: Tile, i: Index) -> Index:
    return np.int32(tile.start + first_column() + column_offset(i))


def _place(tile: Tile, half: Index, row: Index, column: Index) -> Place:
    """As the user's functions know it: a sequence, a head, and the positions of a query and a key."""
    band, head = tile.rows.band, tile.heads[half]
    if tile.owns_keys:
        return tile.rows.b, head, masks.position_of(masks.transposed(band), column), row
    return tile.rows.b, head, masks.position_of(band, row), column


def _hide_outside_band(products: Registers, tile: Tile) -> None:
    """Most tiles lie wholly inside the band, and skip both loops."""
    column = np.int32(tile.start + first_column())
    last, also_last = _last_seen(tile.rows)
    if any_in_warp(np.int32(tile.start + tile.columns - 1) > min(last, also_last)):
        for i in ptx.unrolled(tile.columns // 2):
            if np.int32(column_offset(i)) > np.int32((also_last if half_of(i) else last) - column):
                products[i] = -np.inf
    first, also_first = _first_seen(tile.rows)
    if any_in_warp(tile.start < max(first, also_first)):
        for i in ptx.unrolled(tile.columns // 2):
            if np.int32(column_offset(i)) < np.int32((also_first if half_of(i) else first) - column):
                products[i] = -np.inf


def _first_seen(rows: Rows) -> tuple[Index, Index]:
    band, _, numbers, documents = rows
    return masks.first_seen(band, numbers[0], documents[0]), masks.first_seen(band, numbers[1], documents[1])


def _last_seen(rows: Rows) -> tuple[Index, Index]:
    band, _, numbers, documents = rows
    return masks.last_seen(band, numbers[0], documents[0]), masks.last_seen(band, numbers[1], documents[1])
