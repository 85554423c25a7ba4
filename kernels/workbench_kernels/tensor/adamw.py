"""AdamW on flat arrays, in place.

    m = b1 * m + (1 - b1) * g
    v = b2 * v + (1 - b2) * g * g
    w = w * (1 - lr * weight_decay) - lr * (m / (1 - b1**t)) / (np.sqrt(v / (1 - b2**t)) + eps)

A thread owns `vector` neighbouring elements of each array.

The step and the learning rate may be in device memory, so each thread works the bias corrections out for itself. It
takes 1 - b^t as -expm1(t log b), with log b from the host's float64: 1 - 0.999^t in float32 would keep four digits.
"""

import math
from typing import NamedTuple, TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.params import Array, Const, Float32, In, InOut, Out
from workbench_kernels.tensor.clipping import clip_factor
from workbench_kernels.tensor.cpu_math import copy, cpu_loop

G = TypeVar("G")
P = TypeVar("P")
Step = TypeVar("Step")

Factors = tuple[Float32, ...]

_ONE = np.float32(1)


class Decay(NamedTuple):
    """A beta in the forms that need float64 to work out."""

    kept: np.float32  # b
    added: np.float32  # 1 - b
    logarithm: np.float32


class Settings(NamedTuple):
    first: Decay
    second: Decay
    eps: np.float32
    weight_growth: np.float32  # minus the weight decay
    grad_scale: np.float32
    limit: np.float32


def _factors(settings: Settings, step: Float32, lr: Float32, norm: Array | np.ndarray | None) -> Factors:
    """What multiplies the gradient, the weight, m and v.

    They carry their signs, so that no product is subtracted. The assembler fuses such a pair in some forms of the
    kernel and not in others, and a recorded step would then differ from a plain one in its last bit.
    """
    of_gradient = settings.grad_scale
    if norm is not None:
        of_gradient *= clip_factor(norm[0] * settings.grad_scale, settings.limit)
    of_m = lr / math.expm1(step * settings.first.logarithm)
    of_v = _ONE / -math.expm1(step * settings.second.logarithm)
    return of_gradient, _ONE + lr * settings.weight_growth, of_m, of_v


def _updated(
    w: Float32, g: Float32, m: Float32, v: Float32, settings: Settings, factors: Factors
) -> tuple[Float32, ...]:
    of_gradient, of_weight, of_m, of_v = factors
    g *= of_gradient
    m = settings.first.kept * m + settings.first.added * g
    v = settings.second.kept * v + settings.second.added * g * g
    return w * of_weight + of_m * m / (math.sqrt(v * of_v) + settings.eps), m, v


def is_allowed(step: Float32, lr: Float32) -> bool:
    return step >= _ONE and lr >= np.float32(0)


def current(live: Array | np.ndarray | None, fixed: Float32) -> Float32:
    if live is None:
        return fixed
    return np.float32(live[0])


def adamw(
    w: InOut[np.float32],
    grad: In[G],
    m: InOut[np.float32],
    v: InOut[np.float32],
    rounded: Out[P] | None,
    live_step: In[Step] | None,
    live_lr: In[np.float32] | None,
    norm: In[np.float32] | None,
    flag: Out[np.int32] | None,
    fixed_step: np.float32,
    fixed_lr: np.float32,
    settings: Settings,
    vector: Const[int],
) -> None:
    """`rounded` gets a 16-bit copy of w. Given the gradient's `norm`, this clips, or stops if that is not finite."""
    position = (cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x) * vector
    if position >= w.size:
        return
    ws, gs = ptx.load_floats(w, position, vector), ptx.load_floats(grad, position, vector)
    ms, vs = ptx.load_floats(m, position, vector), ptx.load_floats(v, position, vector)
    step, lr = current(live_step, fixed_step), current(live_lr, fixed_lr)
    factors = _factors(settings, step, lr, norm)
    results = cuda.local.array((3, vector), np.float32)
    for i in ptx.unrolled(vector):
        results[0, i], results[1, i], results[2, i] = _updated(ws[i], gs[i], ms[i], vs[i], settings, factors)
    if not is_allowed(step, lr):
        if flag is not None:
            flag[0] = 1
    elif math.isfinite(current(norm, _ONE)):
        ptx.store_floats(w, position, ptx.take(results[0], 0, vector))
        ptx.store_floats(m, position, ptx.take(results[1], 0, vector))
        ptx.store_floats(v, position, ptx.take(results[2], 0, vector))
        if rounded is not None:
            ptx.store_floats(rounded, position, ptx.take(results[0], 0, vector))


@cpu_loop
def adamw_on_cpu(
    w: np.ndarray,
    grad: np.ndarray,
    m: np.ndarray,
    v: np.ndarray,
    rounded: np.ndarray | None,
    live_step: np.ndarray | None,
    live_lr: np.ndarray | None,
    norm: np.ndarray | None,
    flag: np.ndarray | None,
    fixed_step: np.float32,
    fixed_lr: np.float32,
    settings: Settings,
) -> None:
    step, lr = current(live_step, fixed_step), current(live_lr, fixed_lr)
    if not is_allowed(step, lr):
        if flag is not None:
            flag[0] = 1
    elif math.isfinite(current(norm, _ONE)):
        factors = _factors(settings, step, lr, norm)
        for j in range(len(w)):
            w[j], m[j], v[j] = _updated(w[j], grad[j], m[j], v[j], settings, factors)
        if rounded is not None:
            copy(w, rounded)
