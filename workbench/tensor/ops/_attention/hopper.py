"""Launching the wgmma kernels of sm_90."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.device import Device
from workbench.launch import kernel, tensor_map
from workbench.tensor._copying import copy, fill_zeros
from workbench.tensor._dtypes import F32, I32, Array
from workbench.tensor.ops._attention.call import Call, Gradients, rotate_back, tile_count
from workbench.tensor.ops._attention.mma import MAY_SPILL, key_passes
from workbench.tensor.ops._attention.mods import KernelTemplate
from workbench.tensor.ops._attention.variants import with_lists
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.hopper import WARPGROUP
from workbench_kernels.tensor.attention import hopper_backward, hopper_dq_sums, hopper_forward, hopper_pipeline
from workbench_kernels.tensor.attention.hopper_dq_sums import SQUARE, Sums
from workbench_kernels.tensor.attention.hopper_pipeline import BOX_COLUMNS, CONSUMER_ROWS, Problem, Tiling, owned_rows

_WIDTHS, _MOST_SLOPES = range(40, 257, 8), 64
_LEAST_QUERIES_FOR_SUMS = 1024  # with fewer, the passes before and after cost more than the two products that they save
_CACHED_BYTES = 32 * 2**20  # of the L2 cache's 50 MB; smaller sections start their longest jobs too late
_LEAST_SECTION_GROUPS = 16  # with so few, the blocks that run together share enough of their reads in any case


class TunedKernel:
    """A kernel with its tilings. Each is given with the fewest positions at which it beats those before it.

    A tiling also serves the narrower heads that need as many boxes.
    """

    def __init__(self, function: Callable[..., None], *tilings: tuple[int, Tiling]) -> None:
        self.tilings = tilings
        self._kernels = {
            consumers: KernelTemplate(
                function,
                arch="sm_90a",
                max_threads=(1 + consumers) * WARPGROUP,
                min_blocks=1,
                early_start=True,
                lints=MAY_SPILL,
            )
            for consumers in {t.consumers for _, t in tilings}
        }

    def variant(self, width: int, positions: int) -> tuple[KernelTemplate, Tiling]:
        t = next(t for least, t in reversed(self.tilings) if 0 <= t.width - width < BOX_COLUMNS and least <= positions)
        return self._kernels[t.consumers], t._replace(width=width)

    def launch(
        self,
        call: Call,
        owned: list[Array],
        streamed: list[Array],
        arrays: list[Any],
        *constants: bool,
        taken_jobs: Array | None = None,
    ) -> None:
        (batch, heads, queries, width), (_, groups, keys, _) = call.q.shape, call.k.shape
        template, t = self.variant(width, queries)
        if call.variant.score_args is not None and t.owned_arrays == 2:  # the backward pass needs registers for slopes
            t = t._replace(step=min(t.step, _MOST_SLOPES))
        variant = with_lists(call, owned[0].shape[1], owned_rows(t), t.step, t.owns_keys, from_end=True)
        maps = [_mapped(call, each, owned_rows(t)) for each in owned]
        maps += [_mapped(call, each, t.step) for each in streamed]
        section_groups = _section_groups(streamed[0], batch * groups)
        section = np.int32(section_groups * owned[0].shape[1] // groups)
        problem = Problem(batch, heads, groups, queries, keys, section, call.mask)
        jobs, processors = tile_count(owned[0], owned_rows(t)), call.op.device.processors
        if taken_jobs is None:
            # Clearing a counter takes a microsecond or two, so jobs that come in order of length are dealt without one.
            is_uneven = call.lengths.size or variant.documents is not None or variant.tile_lists is not None
            needs_counter = jobs > processors and (section_groups < batch * groups or is_uneven)
            taken_jobs = call.op.empty((1 if needs_counter else 0,), I32)
            fill_zeros(taken_jobs)
        shared_bytes = hopper_pipeline.shared_bytes(t) + hopper_dq_sums.shared_bytes(t)
        work, layout = (call.lengths, variant, taken_jobs, problem, call.scale), (shared_bytes, t.width, t.step, t)
        grid, block = min(jobs, processors), (1 + t.consumers) * WARPGROUP
        arguments = *maps, *arrays, *work, *constants, *layout
        template.of(call.mods).launch_async(*arguments, grid=grid, block=block, allow_aliasing=True)


attend = TunedKernel(
    hopper_forward.attend,
    (0, Tiling(width=64, step=128, consumers=2, owned_slots=2, streamed_slots=8)),
    # Narrow heads are bound by the softmax. On an H200 a third consumer saves a tenth at 4,096 positions.
    (1536, Tiling(width=64, step=128, consumers=3, owned_slots=2, streamed_slots=8)),
    (0, Tiling(width=128, step=128, consumers=2, owned_slots=2, streamed_slots=4)),
    (0, Tiling(width=192, step=96, consumers=2, owned_slots=1, streamed_slots=4)),
    (0, Tiling(width=256, step=64, consumers=2, owned_slots=1, streamed_slots=4)),
)
query_gradient = TunedKernel(
    hopper_backward.query_gradient,
    (0, Tiling(width=64, step=128, consumers=2, owned_slots=2, streamed_slots=8, owned_arrays=2)),
    (0, Tiling(width=128, step=64, consumers=2, owned_slots=2, streamed_slots=6, owned_arrays=2)),
    (0, Tiling(width=192, step=64, consumers=2, owned_slots=1, streamed_slots=5, owned_arrays=2)),
    (0, Tiling(width=256, step=32, consumers=2, owned_slots=1, streamed_slots=6, owned_arrays=2)),
)
key_value_gradients = TunedKernel(
    hopper_backward.key_value_gradients,
    (0, Tiling(width=64, step=128, consumers=2, owned_slots=2, streamed_slots=8, owned_arrays=2, owns_keys=True)),
    (0, Tiling(width=128, step=64, consumers=2, owned_slots=2, streamed_slots=6, owned_arrays=2, owns_keys=True)),
    (0, Tiling(width=192, step=64, consumers=2, owned_slots=1, streamed_slots=5, owned_arrays=2, owns_keys=True)),
    (0, Tiling(width=256, step=32, consumers=2, owned_slots=1, streamed_slots=6, owned_arrays=2, owns_keys=True)),
)
_ALL = Tiling(0, 0, consumers=2, owned_slots=1, streamed_slots=4, owned_arrays=2, owns_keys=True, makes_dq=True)
all_gradients = TunedKernel(
    hopper_backward.key_value_gradients, (0, _ALL._replace(width=64, step=128)), (0, _ALL._replace(width=128, step=64))
)
find_deltas = kernel(hopper_dq_sums.find_deltas, max_threads=4 * CONSUMER_ROWS, early_start=True, boundscheck=False)
round_sums = kernel(hopper_dq_sums.round_sums, max_threads=WARPGROUP, early_start=True, boundscheck=False)


def suits(device: Device, q: Array, k: Array) -> bool:
    width = q.shape[-1]
    return bool(q.dtype != F32 and width in _WIDTHS and attend.variant(width, 0)[0].plain.runs_on(device))


def forward(call: Call) -> None:
    attend.launch(call, [call.q], [call.k, call.v], [call.out, call.log_sum_exp])


def backward(call: Call, gradients: Gradients) -> None:
    d_out, dq, dk, dv, deltas, table = gradients
    if table.size and dq.shape[-1] % 16:  # no thread then holds both elements of a rotated pair
        backward(call, gradients._replace(rope_table=table[:0]))
        rotate_back(call, gradients)
    elif _sums_pay(call):
        _backward_at_once(call, gradients)
    else:
        query_rows, key_rows = [call.q, d_out], [call.k, call.v]
        query_gradient.launch(call, query_rows, key_rows, [d_out, call.out, call.log_sum_exp, deltas, dq, table])
        for makes in key_passes(dq.shape[-1]):
            arrays = [call.log_sum_exp, deltas, dk, dv, Sums(), table]
            key_value_gradients.launch(call, key_rows, query_rows, arrays, False, *makes)


def _sums_pay(call: Call) -> bool:
    """Whether one kernel can make all three gradients, and is faster than two."""
    width, variant = call.q.shape[-1], call.variant
    has_registers = width <= 128 and (variant.score_args is None or width > BOX_COLUMNS)
    # An adder works out its turn from the band alone. With documents whose ids fall, it might wait for ever.
    is_band = variant.mask_args is None and variant.documents is None
    return bool(has_registers and is_band and _is_large(call))


def _is_large(call: Call) -> bool:
    fills_card = all(tile_count(each, 2 * CONSUMER_ROWS) >= call.op.device.processors for each in (call.q, call.k))
    # With a window, blocks come to a tile of sums too long after each other to find it in the L2 cache.
    has_window = call.mask.behind < call.k.shape[2] - 1
    return bool(fills_card and call.q.shape[2] >= _LEAST_QUERIES_FOR_SUMS and not has_window)


def _backward_at_once(call: Call, gradients: Gradients) -> None:
    d_out, dq, dk, dv, deltas, table = gradients
    (batch, heads, queries, width), blocks = dq.shape, tile_count(dq, CONSUMER_ROWS)
    tiles = batch, heads, ceil_div(queries, all_gradients.variant(width, queries)[1].step)
    shares, counters = call.op.empty((*tiles, 2 * SQUARE), F32), call.op.empty((1 + math.prod(tiles),), I32)
    inputs = d_out, call.out, deltas, counters, width
    find_deltas.launch_async(*inputs, grid=blocks, block=4 * CONSUMER_ROWS, allow_aliasing=True)
    arrays = [call.log_sum_exp, deltas, dk, dv, Sums(shares, counters[1:].reshape(tiles)), table]
    all_gradients.launch(call, [call.k, call.v], [call.q, d_out], arrays, True, True, True, taken_jobs=counters[:1])
    arguments = shares, dq, table, call.lengths, call.mask, call.k.shape[2], call.scale, width
    round_sums.launch_async(*arguments, grid=blocks, block=WARPGROUP, allow_aliasing=True)


def _mapped(call: Call, heads: Array, rows: int) -> Any:
    """The TMA takes no reversed or broadcast axis."""
    if any(stride <= 0 and extent > 1 for stride, extent in zip(heads.strides, heads.shape, strict=True)):
        plain = call.op.empty(heads.shape, heads.dtype)
        copy(heads, plain)
        heads = plain
    return tensor_map(heads, (1, 1, rows, BOX_COLUMNS), swizzle=128)


def _section_groups(streamed: Array, groups: int) -> int:
    """On how many of all the sequences' `groups` to work at a time. The sections are about equal."""
    sections = min(ceil_div(2 * streamed.nbytes, _CACHED_BYTES), ceil_div(groups, _LEAST_SECTION_GROUPS))
    return ceil_div(groups, sections)
