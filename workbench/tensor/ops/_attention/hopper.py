"""Launching the wgmma kernels of sm_90."""

from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.device import Device
from workbench.launch import Kernel, kernel, tensor_map
from workbench.tensor._dtypes import F32, Array
from workbench.tensor.ops._attention.call import Call, Gradients, adjusts_scores, tile_count
from workbench.tensor.ops._attention.mma import key_passes
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.hopper import WARPGROUP
from workbench_kernels.tensor.attention import hopper_backward, hopper_forward
from workbench_kernels.tensor.attention.hopper_pipeline import BOX_COLUMNS, Problem, Tiling, owned_rows, shared_bytes

_CACHED_BYTES = 32 * 2**20  # of the L2 cache's 50 MB
_LEAST_SECTION_GROUPS = 16  # with so few, the blocks that run together share enough of their reads in any case


class TunedKernel:
    """A kernel with a tiling for each width of head."""

    def __init__(self, function: Callable[..., None], *tilings: Tiling) -> None:
        self.tilings = {each.width: each for each in tilings}
        self._kernels = {
            consumers: kernel(function, arch="sm_90a", max_threads=(1 + consumers) * WARPGROUP, min_blocks=1)
            for consumers in (2, 3)
        }

    def variant(self, width: int) -> tuple[Kernel, Tiling]:
        t = self.tilings[width]
        if adjusts_scores():  # half a step leaves registers for the slopes
            t = t._replace(adjusts=True, step=max(t.step // 2, 32))
        return self._kernels[t.consumers], t

    def launch(
        self, call: Call, owned: list[Array], streamed: list[Array], arrays: list[Array], *constants: bool
    ) -> None:
        chosen, t = self.variant(call.q.shape[-1])
        maps = [_mapped(call, each, owned_rows(t)) for each in owned] + [
            _mapped(call, each, t.step) for each in streamed
        ]
        (batch, heads, queries, _), (_, groups, keys, _) = call.q.shape, call.k.shape
        problem = Problem(batch, heads, groups, queries, keys, _section(owned[0], streamed[0], groups), call.mask)
        arguments = *maps, *arrays, call.lengths, problem, call.scale, *constants, shared_bytes(t), t.width, t.step, t
        blocks = min(tile_count(owned[0], owned_rows(t)), call.op.device.processors)
        chosen.launch_async(*arguments, grid=blocks, block=(1 + t.consumers) * WARPGROUP, allow_aliasing=True)


attend = TunedKernel(
    hopper_forward.attend,
    Tiling(width=64, step=128, consumers=2, owned_slots=2, streamed_slots=8),
    Tiling(width=128, step=128, consumers=2, owned_slots=2, streamed_slots=4),
    Tiling(width=256, step=64, consumers=2, owned_slots=1, streamed_slots=4),
)
query_gradient = TunedKernel(
    hopper_backward.query_gradient,
    Tiling(width=64, step=128, consumers=2, owned_slots=2, streamed_slots=8, owned_arrays=2),
    Tiling(width=128, step=128, consumers=2, owned_slots=1, streamed_slots=5, owned_arrays=2),
    Tiling(width=256, step=32, consumers=2, owned_slots=1, streamed_slots=6, owned_arrays=2),
)
key_value_gradients = TunedKernel(
    hopper_backward.key_value_gradients,
    Tiling(width=64, step=128, consumers=2, owned_slots=2, streamed_slots=8, owned_arrays=2, owns_keys=True),
    Tiling(width=128, step=64, consumers=2, owned_slots=1, streamed_slots=8, owned_arrays=2, owns_keys=True),
    Tiling(width=256, step=32, consumers=2, owned_slots=1, streamed_slots=6, owned_arrays=2, owns_keys=True),
)


def suits(device: Device, q: Array, k: Array) -> bool:
    width = q.shape[-1]
    return bool(q.dtype != F32 and width in attend.tilings and attend.variant(width)[0].runs_on(device))


def forward(call: Call) -> None:
    attend.launch(call, [call.q], [call.k, call.v], [call.out, call.log_sum_exp])


def backward(call: Call, gradients: Gradients) -> None:
    d_out, dq, dk, dv, deltas, table = gradients
    query_rows, key_rows = [call.q, d_out], [call.k, call.v]
    query_gradient.launch(call, query_rows, key_rows, [d_out, call.out, call.log_sum_exp, deltas, dq, table])
    for makes in key_passes(call.q.shape[-1]):
        key_value_gradients.launch(call, key_rows, query_rows, [call.log_sum_exp, deltas, dk, dv, table], *makes)


def _mapped(call: Call, heads: Array, rows: int) -> Any:
    """The copy engine takes no reversed or broadcast axis."""
    if any(stride <= 0 and extent > 1 for stride, extent in zip(heads.strides, heads.shape, strict=True)):
        heads = call.op.copy_of(heads)
    return tensor_map(heads, (1, 1, rows, BOX_COLUMNS), swizzle=128)


def _section(owned: Array, streamed: Array, groups: int) -> np.int32:
    """How many of `owned`'s heads to work on at a time. The sections are whole groups, and about equal."""
    all_groups = len(owned) * groups
    sections = min(ceil_div(2 * streamed.nbytes, _CACHED_BYTES), ceil_div(all_groups, _LEAST_SECTION_GROUPS))
    return np.int32(ceil_div(all_groups, sections) * (owned.shape[1] // groups))
