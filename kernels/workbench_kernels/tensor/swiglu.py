"""SwiGLU, y = x s u with s = 1 / (1 + exp(-x)), forward and backward. SiLU is the same with u = 1.

The formulas become GPU kernels through elementwise.py. The CPU's loops take flat arrays, or the two halves of each row
of a packed [rows, 2 D] array.
"""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from workbench_kernels import ptx
from workbench_kernels.tensor import cpu_math, softmax
from workbench_kernels.tensor.cpu_math import cpu_loop
from workbench_kernels.tensor.elementwise import each_element

_ONE = np.float32(1)


@register_jitable(forceinline=True)
def _gradients(dy: Any, x: Any, u: Any, s: Any) -> Any:
    return dy * u * s * (_ONE + x * (_ONE - s)), dy * (x * s)


def _sigmoid(x: Any) -> Any:
    return ptx.reciprocal(_ONE + softmax.exp(-x))


@each_element
def swiglu(x: Any, u: Any, _: Any) -> Any:
    return x * _sigmoid(x) * u, _


@each_element
def swiglu_backward(dy: Any, x: Any, u: Any) -> Any:
    return _gradients(dy, x, u, _sigmoid(x))


@register_jitable(forceinline=True, error_model="numpy")
def _sigmoid_on_cpu(x: Any) -> Any:
    return _ONE / (_ONE + cpu_math.exp(-x))


@cpu_loop
def swiglu_on_cpu(x: np.ndarray, u: np.ndarray | None, y: np.ndarray) -> None:
    results = np.empty(cpu_math.STRIP, np.float32)
    for start in range(0, len(x), cpu_math.STRIP):
        xs = x[start : start + cpu_math.STRIP]
        for j in range(len(xs)):
            results[j] = xs[j] * _sigmoid_on_cpu(xs[j]) * (_ONE if u is None else u[np.uint64(start + j)])
        cpu_math.copy(results, y[start : start + cpu_math.STRIP])


@cpu_loop
def swiglu_backward_on_cpu(
    dy: np.ndarray, x: np.ndarray, u: np.ndarray | None, dx: np.ndarray, du: np.ndarray | None
) -> None:
    dxs, dus = np.empty(cpu_math.STRIP, np.float32), np.empty(cpu_math.STRIP, np.float32)
    for start in range(0, len(x), cpu_math.STRIP):
        dys, xs = dy[start : start + cpu_math.STRIP], x[start : start + cpu_math.STRIP]
        for j in range(len(xs)):
            up = _ONE if u is None else u[np.uint64(start + j)]
            dxs[j], dus[j] = _gradients(dys[j], xs[j], up, _sigmoid_on_cpu(xs[j]))
        cpu_math.copy(dxs, dx[start : start + cpu_math.STRIP])
        if du is not None:
            cpu_math.copy(dus, du[start : start + cpu_math.STRIP])


@cpu_loop
def packed_swiglu_on_cpu(gate_up: np.ndarray, y: np.ndarray) -> None:
    width = y.shape[1]
    for row in range(len(y)):
        swiglu_on_cpu(gate_up[row, :width], gate_up[row, width:], y[row])


@cpu_loop
def packed_swiglu_backward_on_cpu(dy: np.ndarray, gate_up: np.ndarray, d_gate_up: np.ndarray) -> None:
    width = dy.shape[1]
    for row in range(len(dy)):
        given, found = gate_up[row], d_gate_up[row]
        swiglu_backward_on_cpu(dy[row], given[:width], given[width:], found[:width], found[width:])
