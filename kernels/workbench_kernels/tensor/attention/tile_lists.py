"""What is worked out before attention itself: where each document lies, and which tiles `mask_mod` leaves visible.

Each tile of owned rows gets a list of the streamed tiles that it has to visit. A listed tile is *cut* if `mask_mod`
hides some of its scores, and only then does attention call that function again. No list is empty, since the kernels
take their first step unasked: where nothing is visible, it has one cut tile.
"""

from typing import NamedTuple

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.collectives import WARP
from workbench_kernels.params import Array, Count, In, Index, Out
from workbench_kernels.tensor.attention import masks, variants
from workbench_kernels.tensor.attention.heads import T
from workbench_kernels.tensor.attention.masks import Band, Lengths, Mask
from workbench_kernels.tensor.attention.variants import Place, Variant
from workbench_kernels.tensor.attention.watched import watched

WARPS = 16


class Tiles(NamedTuple):
    """How a method cuts up the scores."""

    queries: int
    keys: int
    heads: int  # how many query heads share a list
    rows: int  # owned at a time
    step: int  # streamed at a time
    owns_keys: bool
    from_end: bool  # whether tiles are counted back from the end, as on Hopper


def widen(narrow: In[T], wide: Out[np.float32]) -> None:
    """For a user's array of 16-bit floats."""
    if cuda.grid(1) < wide.size:
        wide[cuda.grid(1)] = ptx.load_floats(narrow, cuda.grid(1), 1)[0]


def _find_document(ids: Array[np.int32], lengths: Lengths, documents: Array[np.int32], b: Index, at: Index) -> None:
    """Two binary searches. Whatever the ids are, the document that they find has its own position in it."""
    length = min(lengths[b], ids.shape[1]) if lengths.size else ids.shape[1]
    first, last, before, after = at, at, -1, length
    while first - before > 1:
        middle = (first + before) >> 1
        first, before = (middle, before) if ids[b, middle] == ids[b, at] else (first, middle)
    while after - last > 1:
        middle = (last + after) >> 1
        last, after = (middle, after) if ids[b, middle] == ids[b, at] else (last, middle)
    documents[b, at, 0], documents[b, at, 1] = first, last
    if 0 < at < length and ids[b, at] < ids[b, at - 1]:
        raise ValueError("attention's documents must never fall along a sequence")


def find_documents(ids: In[np.int32], lengths: In[np.int32], documents: Out[np.int32]) -> None:
    """A thread for each position."""
    if cuda.grid(1) < ids.size:
        b, at = divmod(cuda.grid(1), ids.shape[1])
        _find_document(ids, lengths, documents, b, at)


def find_documents_on_cpu(ids: Array[np.int32], lengths: Lengths, documents: Array[np.int32]) -> None:
    for b in range(len(ids)):
        for at in range(ids.shape[1]):
            _find_document(ids, lengths, documents, b, at)


def _extent(t: Tiles, variant: Variant, band: Band, b: Index, number: Index) -> tuple[Index, Index, Count]:
    """For a tile of owned rows: its first row, the first column of its first step, and how many steps it has."""
    own = masks.transposed(band) if t.owns_keys else band
    first_row = number * t.rows - (-own.rows % t.rows if t.from_end else 0)
    start, stop = masks.columns_visited(variant.documents, own, b, first_row, t.rows)
    steps = max(ceil_div(stop - start, t.step), 1)
    return first_row, stop - steps * t.step if t.from_end else start, steps


def _survey(t: Tiles, variant: Variant, band: Band, place: Place, lane: Index, lanes: Count) -> tuple[bool, bool]:
    """Whether `mask_mod` allows any of a lane's share of a tile's queries, and whether it hides any."""
    b, owner, row, column = place
    first_query, queries, first_key, keys = (
        (column, t.step, row, t.rows) if t.owns_keys else (row, t.rows, column, t.step)
    )
    surveyed, allowed = 0, np.int32(0)
    for head in range(owner * t.heads, (owner + 1) * t.heads):
        for query in range(max(first_query, 0) + lane, min(first_query + queries, band.rows), lanes):
            document, position = masks.document_of(variant.documents, band, b, query), masks.position_of(band, query)
            key = np.int32(max(first_key, masks.first_seen(band, query, document)))
            stop = np.int32(min(first_key + keys, masks.last_seen(band, query, document) + 1))
            surveyed += max(int(stop - key), 0)
            while key < stop:
                allowed = np.int32(allowed + variants.mask_mod(b, head, position, key, variant.mask_args))
                key = np.int32(key + 1)
    return bool(allowed > 0), bool(allowed < surveyed)


def list_tiles(lists: Out[np.int32], lengths: In[np.int32], mask: Mask, variant: Variant, t: Tiles) -> None:
    """A block of (WARP, WARPS) makes one list, and each of its warps surveys one tile at a time."""
    head, number = divmod(cuda.blockIdx.x, lists.shape[2])
    b, owner = divmod(head, lists.shape[1])
    band, lane, warp = masks.band_of(mask, lengths, b, t.queries, t.keys), cuda.threadIdx.x, cuda.threadIdx.y
    first_row, first_column, steps = _extent(t, variant, band, b, number)
    is_bad = cuda.local.array(1, np.int32)
    is_bad[0], quick = 0, Variant(variant.documents, None, None, watched(variant.mask_args, is_bad))
    is_listed, count = cuda.shared.array(WARPS, np.bool_), 0
    for first_step in range(0, steps, WARPS):
        column, allows, hides = first_column + (first_step + warp) * t.step, False, False
        if first_step + warp < steps:
            allows, hides = _survey(t, quick, band, (b, owner, first_row, column), lane, WARP)
            if is_bad[0]:  # the ordinary checks then say where
                _survey(t, variant, band, (b, owner, first_row, column), lane, WARP)
        allows, hides = cuda.ballot_sync(ptx.FULL_WARP, allows) != 0, cuda.ballot_sync(ptx.FULL_WARP, hides) != 0
        if lane == 0:
            is_listed[warp] = allows
        cuda.syncthreads()
        listed = np.uint32(cuda.ballot_sync(ptx.FULL_WARP, lane < WARPS and is_listed[lane]))
        if lane == 0 and allows:
            lists[b, owner, number, 1 + count + cuda.popc(np.uint32(listed & ((1 << warp) - 1)))] = 2 * column + hides
        count += cuda.popc(listed)
        cuda.syncthreads()
    if lane == 0 and warp == 0:
        _finish(lists[b, owner, number], count, first_column)


def list_tiles_on_cpu(
    first_task: int, stop_task: int, lists: np.ndarray, lengths: np.ndarray, mask: Mask, variant: Variant, t: Tiles
) -> None:
    """A task is a list."""
    for task in range(first_task, stop_task):
        head, number = divmod(task, lists.shape[2])
        b, owner = divmod(head, lists.shape[1])
        band, count = masks.band_of(mask, lengths, b, t.queries, t.keys), 0
        first_row, first_column, steps = _extent(t, variant, band, b, number)
        for column in range(first_column, first_column + steps * t.step, t.step):
            allows, hides = _survey(t, variant, band, (b, owner, first_row, column), 0, 1)
            if allows:
                count += 1
                lists[b, owner, number, count] = 2 * column + hides
        _finish(lists[b, owner, number], count, first_column)


def _finish(tile_list: Array[np.int32], count: Count, first_column: Index) -> None:
    tile_list[0] = max(count, 1)
    if count == 0:
        tile_list[1] = 2 * first_column + 1
