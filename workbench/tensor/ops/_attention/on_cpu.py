"""Running attention on the CPU's threads."""

import math
from collections.abc import Callable

from workbench._runtime.pieces import threaded
from workbench.tensor._dtypes import Array
from workbench.tensor.ops._attention.call import Call, Gradients, rotate_back
from workbench_kernels.tensor.attention import on_cpu


def forward(call: Call) -> None:
    _run(on_cpu.forward, call, call.q, call.q, call.k, call.v, call.out, call.log_sum_exp)


def backward(call: Call, gradients: Gradients) -> None:
    inputs = gradients.d_out, call.q, call.k, call.v, call.out, call.log_sum_exp
    _run(on_cpu.backward, call, call.k, *inputs, gradients.dq, gradients.dk, gradients.dv)
    rotate_back(call, gradients)


def _run(loop: Callable[..., None], call: Call, owned: Array, *arrays: Array) -> None:
    """A task is one of `owned`'s heads, and costs about as much as its scores."""
    tasks = math.prod(owned.shape[:2])
    scores = math.prod(call.q.shape[:2]) * max(call.q.shape[2], on_cpu.QUERIES) * call.k.shape[2]
    call.op.on_cpu(threaded(loop, tasks, scores // tasks), *arrays, call.lengths, call.mask)
