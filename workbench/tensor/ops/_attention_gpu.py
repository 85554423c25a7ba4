"""Choosing and launching the attention kernels. Arrays here are checked, not empty, and [B, heads, T, d]."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from workbench.launch import kernel
from workbench.launch.kernels import Kernel
from workbench.tensor._operation import BF16, F32, Operation
from workbench.tensor.ops.rope import queue_rotation
from workbench_kernels.collectives import WARP
from workbench_kernels.tensor import attention, attention_backward, attention_general
from workbench_kernels.tensor.attention_general import THREADS, TILE
from workbench_kernels.tensor.attention_tiles import MAX_WIDTH, Tiling, owned_rows

_WARPS = 4


class Tuning(NamedTuple):
    blocks: int  # on a multiprocessor at once, which limits their registers
    tiling: tuple[int, int, int, bool]  # the last four fields of a Tiling
    allowed: tuple[str, ...] = ()  # lints


class TunedKernel:
    """A tensor-core kernel, with one tuning for heads up to 64 wide and another for wider ones."""

    def __init__(
        self, function: Callable[..., None], shared_bytes: Callable[[Tiling], int], narrow: Tuning, wide: Tuning
    ) -> None:
        self._shared_bytes, self._tunings = shared_bytes, (narrow, wide)
        self._kernels = [
            kernel(
                function, max_threads=_WARPS * WARP, min_blocks=each.blocks, lints=dict.fromkeys(each.allowed, "allow")
            )
            for each in self._tunings
        ]

    def variant(self, like: Any) -> tuple[Kernel, int, Tiling]:
        """The kernel for an array's type and head width, and its last two arguments."""
        width = like.shape[-1]
        tiling = Tiling(like.dtype == BF16, width, _WARPS, *self._tunings[width > 64].tiling)
        return self._kernels[width > 64], self._shared_bytes(tiling), tiling

    def launch(self, owned: Any, *arguments: Any) -> None:
        chosen, shared_bytes, tiling = self.variant(owned)
        shape: dict[str, Any] = {"grid": _blocks(owned, owned_rows(tiling)), "block": _WARPS * WARP}
        chosen.launch_async(*arguments, shared_bytes, tiling, **shape, allow_aliasing=True)


# On an H100, three or four narrow blocks at once take up to a tenth less time than two at 256 positions.
attend = TunedKernel(
    attention.attend, attention.shared_bytes, Tuning(4, (1, 64, 64, False)), Tuning(2, (1, 64, 64, True))
)
query_gradient = TunedKernel(
    attention_backward.query_gradient,
    attention_backward.shared_bytes,
    Tuning(3, (1, 64, 32, True)),
    Tuning(2, (1, 32, 32, True)),
)
key_value_gradients = TunedKernel(
    attention_backward.key_value_gradients,
    attention_backward.shared_bytes,
    Tuning(3, (1, 64, 32, True)),
    # For sm_80, though not sm_90, 8 of the 128 sums spill. A pass each for dk and dv would repeat a whole product.
    Tuning(2, (1, 32, 32, False), ("register-spills", "local-memory")),
)
general_attend = kernel(attention_general.attend, max_threads=THREADS, min_blocks=2)
general_query_gradient = kernel(attention_general.query_gradient, max_threads=THREADS, min_blocks=1)
general_key_value_gradients = kernel(attention_general.key_value_gradients, max_threads=THREADS, min_blocks=1)


def forward(op: Operation, q: Any, k: Any, v: Any, out: Any, log_sum_exp: Any) -> None:
    saved = op.empty((0, 0, 0), F32) if log_sum_exp is None else log_sum_exp
    arguments = q, k, v, out, saved, 1 / math.sqrt(q.shape[-1])
    if _fits_tensor_cores(q):
        attend.launch(q, *arguments)
    else:
        _launch_general(general_attend, q, *arguments)


def backward(
    op: Operation, inputs: tuple[Any, ...], log_sum_exp: Any, workspace: Any, gradients: list[Any], table: Any
) -> None:
    (d_out, q, k, v, out), (dq, dk, dv) = inputs, gradients
    scale = 1 / math.sqrt(q.shape[-1])
    for_queries = d_out, q, k, v, out, log_sum_exp, workspace, dq
    for_keys = d_out, q, k, v, log_sum_exp, workspace, dk, dv
    if _fits_tensor_cores(q):
        table = op.empty((0, 0, 0), F32) if table is None else table
        query_gradient.launch(q, *for_queries, table, scale)
        key_value_gradients.launch(k, *for_keys, table, scale)
        return
    _launch_general(general_query_gradient, q, *for_queries, scale)
    _launch_general(general_key_value_gradients, k, *for_keys, scale)
    if table is not None:
        queue_rotation(op, dq, dq, table, k.shape[2] - q.shape[2], -1)
        queue_rotation(op, dk, dk, table, 0, -1)


def _fits_tensor_cores(q: Any) -> bool:
    return bool(q.dtype != F32 and q.shape[-1] % 16 == 0 and q.shape[-1] <= MAX_WIDTH)


def _blocks(owned: Any, rows: int) -> int:
    batch, heads, length, _ = owned.shape
    return int(batch * heads * -(-length // rows))


def _launch_general(chosen: Kernel, owned: Any, *arguments: Any) -> None:
    grid = _blocks(owned, TILE), -(-owned.shape[-1] // TILE)
    chosen.launch_async(*arguments, grid=grid, block=THREADS, allow_aliasing=True)
