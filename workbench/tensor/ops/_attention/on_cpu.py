"""Running attention on the CPU's threads."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench._runtime.pieces import threaded
from workbench.tensor._dtypes import Array
from workbench.tensor.ops._attention.call import Call, Gradients, rotate_back
from workbench.tensor.ops._attention.mods import cpu_loop
from workbench.tensor.ops._attention.variants import with_lists
from workbench_kernels.tensor.attention import on_cpu


def forward(call: Call) -> None:
    arrays = call.q, call.k, call.v, call.out, call.log_sum_exp
    _run(on_cpu.forward, on_cpu.forward_scratch, ("out", "log_sum_exp"), call, call.q, *arrays)


def backward(call: Call, gradients: Gradients) -> None:
    inputs = gradients.d_out, call.q, call.k, call.v, call.out, call.log_sum_exp
    outputs = gradients.dq, gradients.dk, gradients.dv
    _run(on_cpu.backward, on_cpu.backward_scratch, ("dq", "dk", "dv"), call, call.k, *inputs, *outputs)
    rotate_back(call, gradients)


def _run(
    function: Callable[..., None],
    scratch: Callable[[int, int], on_cpu.Scratch],
    outputs: tuple[str, ...],
    call: Call,
    owned: Array,
    *arrays: Array,
) -> None:
    """A task is one of `owned`'s heads, and costs about as much as its scores."""
    tasks, (keys, width) = math.prod(owned.shape[:2]), call.k.shape[2:]
    scores = math.prod(call.q.shape[:2]) * max(call.q.shape[2], on_cpu.QUERIES) * keys
    variant = with_lists(call, call.q.shape[1], on_cpu.QUERIES, on_cpu.LISTED_KEYS)
    loop = cpu_loop(function, outputs, call.mods, variant)

    def with_scratch(*arguments: Any) -> None:
        loop(*arguments, scratch(keys, width))

    setattr(with_scratch, "py_func", function)  # noqa: B010  (for profiles)
    settings = call.lengths, call.mask, variant, np.float32(call.scale)
    call.op.on_cpu(threaded(with_scratch, tasks, scores // tasks), *arrays, *settings)
