"""Launching the wgmma kernels of sm_90."""

from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.device import Device
from workbench.launch import tensor_map
from workbench.tensor._copying import copy, fill_zeros
from workbench.tensor._dtypes import F32, I32, Array
from workbench.tensor.ops._attention.call import Call, Gradients, tile_count
from workbench.tensor.ops._attention.mma import key_passes
from workbench.tensor.ops._attention.mods import KernelTemplate
from workbench.tensor.ops._attention.variants import with_lists
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.hopper import WARPGROUP
from workbench_kernels.tensor.attention import hopper_backward, hopper_forward
from workbench_kernels.tensor.attention.hopper_pipeline import BOX_COLUMNS, Problem, Tiling, owned_rows, shared_bytes

_WIDTHS, _MOST_SLOPES = (64, 128, 256), 64
_CACHED_BYTES = 32 * 2**20  # of the L2 cache's 50 MB; smaller sections start their longest jobs too late
_LEAST_SECTION_GROUPS = 16  # with so few, the blocks that run together share enough of their reads in any case


class TunedKernel:
    """A kernel with its tilings. Each is given with the fewest positions at which it beats those before it."""

    def __init__(self, function: Callable[..., None], *tilings: tuple[int, Tiling]) -> None:
        self.tilings = tilings
        self._kernels = {
            consumers: KernelTemplate(
                function,
                arch="sm_90a",
                max_threads=(1 + consumers) * WARPGROUP,
                min_blocks=1,
                early_start=True,
            )
            for consumers in {t.consumers for _, t in tilings}
        }

    def variant(self, width: int, positions: int) -> tuple[KernelTemplate, Tiling]:
        t = next(t for least, t in reversed(self.tilings) if t.width == width and least <= positions)
        return self._kernels[t.consumers], t

    def launch(
        self, call: Call, owned: list[Array], streamed: list[Array], arrays: list[Array], *constants: bool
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
        taken_jobs = call.op.empty((0,), I32)
        # Clearing a counter takes a microsecond or two, so jobs that come in order of length are dealt without one.
        is_uneven = call.lengths.size or variant.documents is not None or variant.tile_lists is not None
        if jobs > processors and (section_groups < batch * groups or is_uneven):
            taken_jobs = call.op.empty((1,), I32)
            fill_zeros(taken_jobs)
        work, layout = (call.lengths, variant, taken_jobs, problem, call.scale), (shared_bytes(t), t.width, t.step, t)
        grid, block = min(jobs, processors), (1 + t.consumers) * WARPGROUP
        arguments = *maps, *arrays, *work, *constants, *layout
        template.of(call.mods).launch_async(*arguments, grid=grid, block=block, allow_aliasing=True)


attend = TunedKernel(
    hopper_forward.attend,
    (0, Tiling(width=64, step=128, consumers=2, owned_slots=2, streamed_slots=8)),
    # Narrow heads are bound by the softmax. On an H200 a third consumer saves a tenth at 4,096 positions.
    (1536, Tiling(width=64, step=128, consumers=3, owned_slots=2, streamed_slots=8)),
    (0, Tiling(width=128, step=128, consumers=2, owned_slots=2, streamed_slots=4)),
    (0, Tiling(width=256, step=64, consumers=2, owned_slots=1, streamed_slots=4)),
)
query_gradient = TunedKernel(
    hopper_backward.query_gradient,
    (0, Tiling(width=64, step=128, consumers=2, owned_slots=2, streamed_slots=8, owned_arrays=2)),
    (0, Tiling(width=128, step=64, consumers=2, owned_slots=2, streamed_slots=6, owned_arrays=2)),
    (0, Tiling(width=256, step=32, consumers=2, owned_slots=1, streamed_slots=6, owned_arrays=2)),
)
key_value_gradients = TunedKernel(
    hopper_backward.key_value_gradients,
    (0, Tiling(width=64, step=128, consumers=2, owned_slots=2, streamed_slots=8, owned_arrays=2, owns_keys=True)),
    (0, Tiling(width=128, step=64, consumers=2, owned_slots=2, streamed_slots=6, owned_arrays=2, owns_keys=True)),
    (0, Tiling(width=256, step=32, consumers=2, owned_slots=1, streamed_slots=6, owned_arrays=2, owns_keys=True)),
)


def suits(device: Device, q: Array, k: Array) -> bool:
    width = q.shape[-1]
    return bool(q.dtype != F32 and width in _WIDTHS and attend.variant(width, 0)[0].plain.runs_on(device))


def forward(call: Call) -> None:
    attend.launch(call, [call.q], [call.k, call.v], [call.out, call.log_sum_exp])


def backward(call: Call, gradients: Gradients) -> None:
    d_out, dq, dk, dv, deltas, table = gradients
    query_rows, key_rows = [call.q, d_out], [call.k, call.v]
    query_gradient.launch(call, query_rows, key_rows, [d_out, call.out, call.log_sum_exp, deltas, dq, table])
    for makes in key_passes(call.q.shape[-1]):
        key_value_gradients.launch(call, key_rows, query_rows, [call.log_sum_exp, deltas, dk, dv, table], *makes)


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
