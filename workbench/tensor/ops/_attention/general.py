"""Launching the kernels in plain float32 arithmetic, which serve every card, type and width."""

from typing import Any

from workbench.launch import Kernel, kernel
from workbench.tensor._dtypes import Array
from workbench.tensor.ops._attention.call import Call, Gradients, rotate_back, tile_count
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.tensor.attention import general
from workbench_kernels.tensor.attention.general import THREADS, TILE

attend = kernel(general.attend, max_threads=THREADS, min_blocks=2, boundscheck=False)
query_gradient = kernel(general.query_gradient, max_threads=THREADS, min_blocks=1, boundscheck=False)
key_value_gradients = kernel(general.key_value_gradients, max_threads=THREADS, min_blocks=1, boundscheck=False)


def forward(call: Call) -> None:
    _launch(attend, call, call.q, call.q, call.k, call.v, call.out, call.log_sum_exp)


def backward(call: Call, gradients: Gradients) -> None:
    inputs, row_values = (gradients.d_out, call.q, call.k, call.v), (call.log_sum_exp, gradients.workspace)
    _launch(query_gradient, call, call.q, *inputs, call.out, *row_values, gradients.dq)
    _launch(key_value_gradients, call, call.k, *inputs, *row_values, gradients.dk, gradients.dv)
    rotate_back(call, gradients)


def _launch(chosen: Kernel, call: Call, owned: Array, *arrays: Any) -> None:
    grid = tile_count(owned, TILE), ceil_div(owned.shape[-1], TILE)
    chosen.launch_async(*arrays, call.lengths, call.mask, call.scale, grid=grid, block=THREADS, allow_aliasing=True)
