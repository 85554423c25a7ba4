"""Launching the mma.sync kernels, with tiles that fit the card's shared memory."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from workbench.device import Device
from workbench.tensor._dtypes import BF16, F16, Array
from workbench.tensor.ops._attention.call import Call, Gradients, tile_count
from workbench.tensor.ops._attention.mods import KernelTemplate
from workbench.tensor.ops._attention.variants import with_lists
from workbench_kernels.collectives import WARP
from workbench_kernels.tensor.attention import mma_backward, mma_forward
from workbench_kernels.tensor.attention.mma_tiles import MAX_WIDTH, Tiling, owned_rows

WARPS, WIDTH_UNIT = 4, 16
_LEAST_TILE_ROWS = 16
# For some cards and widths a few registers spill, which costs less than a smaller step or fewer blocks would.
MAY_SPILL = {"register-spills": "allow", "local-memory": "allow"}


class Tuning(NamedTuple):
    blocks: int  # on a multiprocessor at once, which limits their registers
    tile_rows: int
    step_rows: int
    holds_rows: bool


class TunedKernel:
    """A kernel with a tuning for heads up to each of some widths."""

    def __init__(
        self, function: Callable[..., None], shared_bytes: Callable[[Tiling], int], tunings: dict[int, Tuning]
    ) -> None:
        self._shared_bytes, self._tunings = shared_bytes, tunings
        self._kernels = {
            width: KernelTemplate(function, max_threads=WARPS * WARP, min_blocks=tuning.blocks, lints=MAY_SPILL)
            for width, tuning in tunings.items()
        }

    def variant(self, dtype: np.dtype, width: int, max_shared_bytes: int) -> tuple[KernelTemplate, int, Tiling]:
        """The kernel and its last two arguments. The tiles shrink until they fit, or can shrink no more."""
        widest = min(each for each in self._tunings if each >= width)
        _, tile_rows, step_rows, holds_rows = self._tunings[widest]
        t = Tiling(dtype == BF16, width, WARPS, tile_rows, step_rows, holds_rows)
        while self._shared_bytes(t) > max_shared_bytes and t.tile_rows > _LEAST_TILE_ROWS:
            t = t._replace(tile_rows=t.tile_rows // 2, step_rows=min(t.step_rows, t.tile_rows // 2))
        if self._shared_bytes(t) > max_shared_bytes:
            t = t._replace(warps=WARPS // 2)
        return self._kernels[widest], self._shared_bytes(t), t

    def fits(self, device: Device, dtype: np.dtype, width: int) -> bool:
        return self.variant(dtype, width, device.max_shared_bytes)[1] <= device.max_shared_bytes

    def launch(self, call: Call, owned: Array, arrays: list[Array], *makes: bool) -> None:
        """Only the kernel that owns keys is told which gradients it `makes`."""
        template, shared_bytes, t = self.variant(owned.dtype, owned.shape[-1], call.op.device.max_shared_bytes)
        variant = with_lists(call, owned.shape[1], owned_rows(t), t.tile_rows, owns_keys=bool(makes))
        arguments = *arrays, call.lengths, call.mask, variant, call.scale, *makes, shared_bytes, t
        grid = tile_count(owned, owned_rows(t))
        template.of(call.mods).launch_async(*arguments, grid=grid, block=t.warps * WARP, allow_aliasing=True)


attend = TunedKernel(
    mma_forward.attend,
    mma_forward.shared_bytes,
    {
        64: Tuning(blocks=3, tile_rows=64, step_rows=64, holds_rows=False),
        128: Tuning(blocks=2, tile_rows=64, step_rows=64, holds_rows=True),
        256: Tuning(blocks=2, tile_rows=32, step_rows=32, holds_rows=False),
    },
)
query_gradient = TunedKernel(
    mma_backward.query_gradient,
    mma_backward.shared_bytes,
    {
        64: Tuning(blocks=2, tile_rows=64, step_rows=32, holds_rows=True),
        128: Tuning(blocks=2, tile_rows=32, step_rows=32, holds_rows=True),
        256: Tuning(blocks=2, tile_rows=16, step_rows=16, holds_rows=False),
    },
)
key_value_gradients = TunedKernel(
    mma_backward.key_value_gradients,
    mma_backward.shared_bytes,
    {
        64: Tuning(blocks=2, tile_rows=64, step_rows=32, holds_rows=True),
        128: Tuning(blocks=2, tile_rows=32, step_rows=32, holds_rows=False),
        256: Tuning(blocks=2, tile_rows=16, step_rows=16, holds_rows=False),
    },
)


def takes(device: Device, dtype: np.dtype, width: int) -> bool:
    """Whether the card's tensor cores take this type and width."""
    has_type = dtype == F16 or (dtype == BF16 and device.capability >= 80)
    return bool(has_type and width % WIDTH_UNIT == 0 and width <= MAX_WIDTH)


def suits_width(device: Device, dtype: np.dtype, width: int) -> bool:
    return takes(device, dtype, width) and all(each.fits(device, dtype, width) for each in (attend, query_gradient))


def key_passes(width: int) -> list[tuple[bool, bool]]:
    """Whether each launch makes dk, and dv. A thread has registers for the sums of 256 columns in all."""
    return [(True, True)] if width <= 128 else [(True, False), (False, True)]


def forward(call: Call) -> None:
    attend.launch(call, call.q, [call.q, call.k, call.v, call.out, call.log_sum_exp])


def backward(call: Call, gradients: Gradients) -> None:
    inputs, row_values = (gradients.d_out, call.q, call.k, call.v), (call.log_sum_exp, gradients.workspace)
    dq, dk, dv, table = gradients.dq, gradients.dk, gradients.dv, gradients.rope_table
    query_gradient.launch(call, call.q, [*inputs, call.out, *row_values, dq, table])
    for makes in key_passes(call.q.shape[-1]):
        key_value_gradients.launch(call, call.k, [*inputs, *row_values, dk, dv, table], *makes)
