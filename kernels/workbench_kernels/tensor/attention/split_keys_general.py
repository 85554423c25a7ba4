"""The first half of `split_keys` in plain float32 arithmetic, for the types and widths that tensor cores do not take.

A warp owns one query and one share of its keys, and a lane four columns in every 128. It leaves its part for
`split_keys.merge`.
"""

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.collectives import WARP, warp_sum
from workbench_kernels.params import Const, In, Out
from workbench_kernels.tensor.attention import masks, variants
from workbench_kernels.tensor.attention.heads import HeadsIn, T, quotient, row_start
from workbench_kernels.tensor.attention.masks import Mask
from workbench_kernels.tensor.attention.quads import LOG2_E, LOWEST
from workbench_kernels.tensor.attention.variants import Variant

WARPS, WARP_COLUMNS, MAX_PACKS = 4, 4 * WARP, 4
_STEP_KEYS = 4  # loaded together, so that their latencies overlap


def attend(
    q: HeadsIn[T],
    k: HeadsIn[T],
    v: HeadsIn[T],
    parts: Out[np.float32],
    lengths: In[np.int32],
    mask: Mask,
    variant: Variant,
    scale: np.float32,
    packs: Const[int],
) -> None:
    """Writes `parts` [B, H, Tq, shares, d + 4]. The block is (32, WARPS), and `packs` is d / 128, rounded up."""
    _, heads, queries, width = q.shape
    head = quotient(cuda.blockIdx.x, queries)
    b, query = quotient(head, heads), cuda.blockIdx.x - head * queries
    h, share, shares = head - b * heads, cuda.blockIdx.y * WARPS + cuda.threadIdx.y, parts.shape[3]
    group, band = quotient(h, quotient(heads, k.shape[1])), masks.band_of(mask, lengths, b, queries, k.shape[2])
    start, stop = masks.columns_visited(variant.documents, band, b, query, 1)
    share_keys = quotient(max(stop - start, 0) + shares - 1, shares)
    first_key, last_key = start + share * share_keys, min(stop, start + (share + 1) * share_keys) - 1

    own, sums = cuda.local.array((packs, 4), np.float32), cuda.local.array((packs, 4), np.float32)
    columns, step_scores = cuda.local.array(packs, np.int64), cuda.local.array(_STEP_KEYS, np.float32)
    for pack in ptx.unrolled(packs):
        # Lanes past the row's end repeat its last columns, and add nothing to the scores.
        column = WARP_COLUMNS * pack + 4 * cuda.threadIdx.x
        columns[pack] = min(column, width - 4)
        values = ptx.load_floats(q, row_start(q, b, h, query) + columns[pack], 4)
        for c in ptx.unrolled(4):
            own[pack, c], sums[pack, c] = values[c], 0
    shift, row_sum = LOWEST, np.float32(0)
    is_seen, position = cuda.local.array(_STEP_KEYS, np.bool_), masks.position_of(band, query)
    for key in range(first_key, last_key + 1, _STEP_KEYS):
        sees_any = False
        for i in ptx.unrolled(_STEP_KEYS):
            is_seen[i] = key + i <= last_key and variants.mask_mod(b, h, position, key + i, variant.mask_args)
            sees_any |= is_seen[i]
        if variants.has_mask_mod(variant) and not sees_any:
            continue
        new_max = shift
        for i in ptx.unrolled(_STEP_KEYS):
            dot, row = np.float32(0), row_start(k, b, group, min(key + i, last_key))
            for pack in ptx.unrolled(packs):
                values = ptx.load_floats(k, row + columns[pack], 4)
                if WARP_COLUMNS * pack + 4 * cuda.threadIdx.x < width:
                    for c in ptx.unrolled(4):
                        dot += own[pack, c] * values[c]
            score, _ = variants.modified(variant, band, (b, h, query, min(key + i, last_key)), warp_sum(dot) * scale)
            step_scores[i] = score if is_seen[i] else np.float32(-np.inf)
            new_max = ptx.maximum(new_max, step_scores[i])
        rescale, shift = ptx.exp2((shift - new_max) * LOG2_E), new_max
        row_sum *= rescale
        for pack in ptx.unrolled(packs):
            for c in ptx.unrolled(4):
                sums[pack, c] *= rescale
        for i in ptx.unrolled(_STEP_KEYS):
            weight, row = ptx.exp2((step_scores[i] - shift) * LOG2_E), row_start(v, b, group, min(key + i, last_key))
            row_sum += weight
            for pack in ptx.unrolled(packs):
                values = ptx.load_floats(v, row + columns[pack], 4)
                for c in ptx.unrolled(4):
                    sums[pack, c] += weight * values[c]

    part = (cuda.blockIdx.x * shares + share) * parts.shape[4]
    for pack in ptx.unrolled(packs):
        if WARP_COLUMNS * pack + 4 * cuda.threadIdx.x < width:
            ptx.store_floats(parts, part + columns[pack], ptx.take(sums, 4 * pack, 4))
    if cuda.threadIdx.x == 0:
        ptx.store_floats(parts, part + width, (shift, row_sum))
