"""What a call may add to plain attention: its own `score_mod` and `mask_mod`, and documents.

The kernels call the two functions below, which change nothing. A call that brings functions of its own gets a copy of
each kernel with those in their place. Whatever a call does not use is None, and leaves no trace in the compiled code.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from workbench_kernels.params import Array, Const, Count, Float32, In, Index
from workbench_kernels.tensor.attention import masks
from workbench_kernels.tensor.attention.masks import Band

Arguments: TypeAlias = tuple[Any, ...] | None
Place: TypeAlias = tuple[Index, Index, Index, Index]  # a sequence, a head, a row and a column
TileList: TypeAlias = Array[np.int32] | None  # how many tiles, and then 2 * first column + is_cut for each


class Variant(NamedTuple):
    documents: In[np.int32] | None = None  # [B, Tk, 2]: the first and last positions of each position's document
    tile_lists: In[np.int32] | None = None  # [B, heads or 1, tiles of owned rows, TileList], from `tile_lists.py`
    score_args: Const[Arguments] = None  # a kernel's copy annotates these two with the call's own types
    mask_args: Const[Arguments] = None


def score_mod(
    score: Float32, batch: Index, head: Index, query: Index, key: Index, arguments: Arguments
) -> tuple[Float32, Float32]:
    """The new score, and its slope."""
    return score, np.float32(1)


def mask_mod(batch: Index, head: Index, query: Index, key: Index, arguments: Arguments) -> bool:
    return True


def refuse_index() -> None:
    """For `score_tiles`. A copy of a kernel raises an IndexError here."""


def has_score_mod(variant: Variant) -> bool:
    return variant.score_args is not None


def has_mask_mod(variant: Variant) -> bool:
    return variant.mask_args is not None


def has_mods(variant: Variant) -> bool:
    return has_score_mod(variant) or has_mask_mod(variant)


# For the methods that take one score at a time. `band` has a row for each query.


def score_of(variant: Variant, band: Band, place: Place, is_cut: bool, score: Float32) -> Float32:
    """A scaled score as the softmax takes it, which is -inf if it is masked."""
    return modified(variant, band, place, score)[0] if sees(variant, band, place, is_cut) else np.float32(-np.inf)


def modified(variant: Variant, band: Band, place: Place, score: Float32) -> tuple[Float32, Float32]:
    b, head, query, key = place
    return score_mod(score, b, head, masks.position_of(band, query), key, variant.score_args)


def sees(variant: Variant, band: Band, place: Place, is_cut: bool) -> bool:
    b, head, query, key = place
    first, last = masks.document_of(variant.documents, band, b, query)
    if not (masks.sees(band, query, key) and first <= key <= last):
        return False
    return not is_cut or mask_mod(b, head, masks.position_of(band, query), key, variant.mask_args)


def finished_row(variant: Variant, row_max: Float32, row_sum: Float32) -> tuple[Float32, Float32]:
    """For a query that sees no key, these make the result and log_sum_exp 0, and so every later weight 0."""
    if has_mods(variant) and row_sum == 0:
        return np.float32(0), np.float32(1)
    return row_max, row_sum


# A kernel steps through the columns that its rows see. With a list, it steps in the same way through as many columns
# as the listed tiles have between them, and `tile_at` says which tile each step stands for.


def list_for(tile_lists: Array[np.int32] | None, b: Index, head: Index, first_row: Index, rows: Count) -> TileList:
    """That of the `rows` owned rows from `first_row`, which may be negative in a sequence's first tile."""
    if tile_lists is None:
        return None
    return tile_lists[b, min(head, tile_lists.shape[1] - 1), np.uint32(first_row + rows - 1) // np.uint32(rows)]


def steps_between(tile_list: TileList, start: Index, stop: Index, step: Count) -> tuple[Index, Index]:
    """Where the steps start and stop, given the columns that are seen."""
    if tile_list is None:
        return start, stop
    return np.int32(0), np.int32(tile_list[0] * step)


def tile_at(tile_list: TileList, column: Index, step: Count) -> tuple[Index, bool]:
    """The tile's real first column, and whether `mask_mod` may hide some of it."""
    if tile_list is None:
        return column, False
    entry = tile_list[1 + np.uint32(column) // np.uint32(step)]
    return np.int32(entry >> 1), entry & 1 != 0
