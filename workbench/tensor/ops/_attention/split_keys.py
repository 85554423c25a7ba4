"""Launching the forward pass for few queries, with each sequence's keys shared out among blocks."""

import numpy as np

from workbench.device import Device
from workbench.launch import kernel
from workbench.tensor._dtypes import ALIGNMENT, BF16, F32, Array
from workbench.tensor.ops._attention import mma
from workbench.tensor.ops._attention.call import Call
from workbench.tensor.ops._attention.mods import KernelTemplate
from workbench.tensor.ops._attention.variants import with_lists
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.collectives import WARP
from workbench_kernels.tensor.attention import split_keys, split_keys_general
from workbench_kernels.tensor.attention.mma_tiles import WARP_ROWS, Tiling
from workbench_kernels.tensor.attention.split_keys import MERGE_THREADS, PART_EXTRA
from workbench_kernels.tensor.attention.split_keys_general import WARP_COLUMNS

_MOST_QUERIES, _MOST_ROWS = 16, 128  # every 16 of a group's rows read its keys again
_STEP_ROWS = 16
_COLUMNS_PER_PROCESSOR = 128  # one block with heads this wide has enough bytes on their way to fill the memory bus
_STAGES = 3
_LEAST_SHARE = 256  # keys; fewer take less time than merging them would
_MOST_GENERAL_QUERIES, _GENERAL_BLOCKS_PER_PROCESSOR, _LEAST_GENERAL_SHARE = 8, 8, 64

general_attend = KernelTemplate(split_keys_general.attend, max_threads=split_keys_general.WARPS * WARP)
attend = KernelTemplate(
    split_keys.attend, max_threads=mma.WARPS * WARP, min_blocks=2, lints=mma.MAY_SPILL, early_start=True
)
merge = kernel(split_keys.merge, max_threads=MERGE_THREADS, early_start=True, boundscheck=False)


def tiling(dtype: np.dtype, width: int, max_shared_bytes: int) -> tuple[int, Tiling, int]:
    """The kernel's last three arguments. Each warp takes one step of a tile."""
    rows, holds_rows = mma.WARPS * _STEP_ROWS, width <= 128
    t = Tiling(dtype == BF16, width, mma.WARPS, rows, _STEP_ROWS, holds_rows, is_memory_bound=True)
    stages = _STAGES if split_keys.shared_bytes(t, _STAGES) <= max_shared_bytes else 2
    while split_keys.shared_bytes(t, stages) > max_shared_bytes:
        t = t._replace(warps=t.warps // 2, tile_rows=t.tile_rows // 2)
    return split_keys.shared_bytes(t, stages), t, stages


def suits(device: Device, q: Array, k: Array) -> bool:
    queries, group_size = q.shape[2], q.shape[1] // k.shape[1]
    are_few = queries == 1 or (queries <= _MOST_QUERIES and queries * group_size <= _MOST_ROWS)
    return are_few and mma.takes(device, q.dtype, q.shape[-1])


def forward(call: Call) -> None:
    (batch, heads, queries, width), groups, device = call.q.shape, call.k.shape[1], call.op.device
    shared_bytes, t, stages = tiling(call.q.dtype, width, device.max_shared_bytes)
    blocks = batch * groups * ceil_div(heads // groups * queries, WARP_ROWS)
    shares = _shares(call, blocks, ceil_div(_COLUMNS_PER_PROCESSOR, width), _LEAST_SHARE)
    parts = call.op.empty((batch, heads, queries, shares if shares > 1 else 0, width + PART_EXTRA), F32)
    results, visible = (
        (call.out, call.log_sum_exp),
        (call.lengths, call.mask, with_lists(call, groups, queries, t.tile_rows)),
    )
    arguments = call.q, call.k, call.v, *results, parts, *visible, call.scale, shared_bytes, t, stages
    attend.of(call.mods).launch_async(*arguments, grid=(blocks, shares), block=t.warps * WARP, allow_aliasing=True)
    if shares > 1:
        _merge(call, parts)


def general_suits(device: Device, q: Array, k: Array) -> bool:
    width, most = q.shape[-1], split_keys_general.MAX_PACKS * WARP_COLUMNS
    return bool(q.shape[2] <= _MOST_GENERAL_QUERIES and width * q.itemsize % ALIGNMENT == 0 and width <= most)


def general_forward(call: Call) -> None:
    (batch, heads, queries, width), warps = call.q.shape, split_keys_general.WARPS
    rows = batch * heads * queries
    blocks = _shares(call, rows, _GENERAL_BLOCKS_PER_PROCESSOR, _LEAST_GENERAL_SHARE)
    parts = call.op.empty((batch, heads, queries, blocks * warps, width + PART_EXTRA), F32)
    arguments = call.q, call.k, call.v, parts, call.lengths, call.mask, call.variant, call.scale
    chosen, packs = general_attend.of(call.mods), ceil_div(width, WARP_COLUMNS)
    chosen.launch_async(*arguments, packs, grid=(rows, blocks), block=(WARP, warps), allow_aliasing=True)
    _merge(call, parts)


def _shares(call: Call, blocks: int, blocks_per_processor: int, least_keys: int) -> int:
    """Into how many shares to split the keys, if each share takes `blocks` blocks."""
    seen = min(call.k.shape[2], int(call.mask.behind) + int(call.mask.ahead) + call.q.shape[2])
    return int(max(1, min(round(blocks_per_processor * call.op.device.processors / blocks), seen // least_keys)))


def _merge(call: Call, parts: Array) -> None:
    batch, heads, queries, shares, part_length = parts.shape
    row_threads = call.q.shape[-1] // 4
    height = min(MERGE_THREADS // row_threads, shares)
    arguments = parts, call.out, call.log_sum_exp, call.lengths, call.mask, call.k.shape[2], height * part_length
    merge.launch_async(*arguments, grid=batch * heads * queries, block=(row_threads, height), allow_aliasing=True)
