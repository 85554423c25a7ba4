"""One call's arrays, as every method gets them: checked, not empty, and with the axes [B, heads, T, d]."""

from typing import NamedTuple

from workbench.tensor._dtypes import Array
from workbench.tensor.operation import Operation
from workbench.tensor.ops._attention.mods import Mods
from workbench.tensor.ops.rope import queue_rotation
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.tensor.attention.masks import Mask
from workbench_kernels.tensor.attention.variants import Variant


class Call(NamedTuple):
    op: Operation
    q: Array
    k: Array
    v: Array
    out: Array
    log_sum_exp: Array  # [B, H, Tq]; on a GPU it is empty when nobody wants it
    lengths: Array  # [B], or empty
    mask: Mask
    scale: float
    variant: Variant  # with no lists yet, since those depend on the kernel
    mods: Mods | None


class Gradients(NamedTuple):
    """What the backward pass adds to a call."""

    d_out: Array
    dq: Array
    dk: Array
    dv: Array
    workspace: Array  # like log_sum_exp
    rope_table: Array  # or empty


def tile_count(owned: Array, rows: int) -> int:
    """How many tiles of `rows` rows the heads of an array have between them."""
    batch, heads, length, _ = owned.shape
    return int(batch * heads * ceil_div(length, rows))


def rotate_back(call: Call, gradients: Gradients) -> None:
    """RoPE's backward pass, for the methods that do not make it part of their own kernels."""
    op, table = call.op, gradients.rope_table
    if table.size:
        first_position = call.k.shape[2] - call.q.shape[2]
        queue_rotation(op, gradients.dq, gradients.dq, table, first_position, -1)
        queue_rotation(op, gradients.dk, gradients.dk, table, 0, -1)
