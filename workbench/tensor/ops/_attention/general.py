"""Launching the kernels in plain float32 arithmetic, which serve every card, type and width."""

from typing import Any

from workbench.tensor._dtypes import Array
from workbench.tensor.ops._attention.call import Call, Gradients, rotate_back, tile_count
from workbench.tensor.ops._attention.mods import KernelTemplate
from workbench.tensor.ops._attention.variants import with_lists
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.tensor.attention import general
from workbench_kernels.tensor.attention.general import THREADS, TILE

attend = KernelTemplate(general.attend, max_threads=THREADS, min_blocks=2)
query_gradient = KernelTemplate(general.query_gradient, max_threads=THREADS, min_blocks=1)
key_value_gradients = KernelTemplate(general.key_value_gradients, max_threads=THREADS, min_blocks=1)


def forward(call: Call) -> None:
    _launch(attend, call, call.q, call.q, call.k, call.v, call.out, call.log_sum_exp)


def backward(call: Call, gradients: Gradients) -> None:
    inputs, row_values = (gradients.d_out, call.q, call.k, call.v), (call.log_sum_exp, gradients.workspace)
    _launch(query_gradient, call, call.q, *inputs, call.out, *row_values, gradients.dq)
    _launch(key_value_gradients, call, call.k, *inputs, *row_values, gradients.dk, gradients.dv)
    rotate_back(call, gradients)


def _launch(template: KernelTemplate, call: Call, owned: Array, *arrays: Any) -> None:
    grid = tile_count(owned, TILE), ceil_div(owned.shape[-1], TILE)
    variant = with_lists(call, owned.shape[1], TILE, TILE, owns_keys=template is key_value_gradients)
    settings = call.lengths, call.mask, variant, call.scale
    template.of(call.mods).launch_async(*arrays, *settings, grid=grid, block=THREADS, allow_aliasing=True)
