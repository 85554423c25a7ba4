"""The AdamW optimiser's step."""

import math
from typing import Any

import numpy as np

from workbench import _checks
from workbench._checks import describe
from workbench._runtime.executors import current
from workbench.launch import kernel
from workbench.tensor import _flat
from workbench.tensor._calls import profiled
from workbench.tensor._dtypes import F32, INTEGERS, Array, Stream
from workbench.tensor.operation import Operation
from workbench.tensor.ops.clipping import checked_limit
from workbench_kernels.tensor import adamw as kernels

_MAX_STEP = 2**63 - 1
_adamw = kernel(kernels.adamw, max_threads=_flat.THREADS, boundscheck=False)


@profiled
def adamw_step(
    param: Array,
    grad: Array,
    m: Array,
    v: Array,
    *,
    step: Array | int,
    lr: Array | float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    master: Array = None,
    stream: Stream = None,
) -> None:
    """One step of `torch.optim.AdamW`, which updates `param`, `m`, `v` and `master` in place.

    Args:
        param: The weights, of any shape and float type.
        grad: Their gradient, of any float type.
        m, v: The float32 moments, which start as zeros.
        step: Counts from 1. Like `lr`, it may be a 0-d array on the device, which a replayed graph reads anew.
        lr, betas, eps, weight_decay: As in PyTorch.
        master: The float32 copy that a 16-bit `param` needs. It is what is updated, and `param` becomes that, rounded.
        stream: The stream to queue the work on.

    >>> param, m, v = tensor.array([1.0]), tensor.zeros(1), tensor.zeros(1)
    >>> tensor.adamw_step(param, tensor.array([0.5]), m, v, step=1, lr=0.1, weight_decay=0)
    >>> tensor.to_numpy(param).round(3)
    array([0.9], dtype=float32)
    """
    settings = _settings(betas, eps, weight_decay, 1.0, math.inf)
    _step(param, grad, m, v, master, step, lr, None, settings, stream)


@profiled
def clipped_adamw_step(
    param: Array,
    grad: Array,
    m: Array,
    v: Array,
    *,
    norm: Array,
    limit: float,
    step: Array | int,
    lr: Array | float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    grad_scale: float = 1.0,
    master: Array = None,
    stream: Stream = None,
) -> None:
    """`adamw_step` and `clip_gradients` in one pass, which leaves `grad` as it is.

    The step uses `grad_scale` * grad, clipped so that `grad_scale` * `norm` would be at most `limit`. `norm` is the 0-d
    `gradient_norm` of all the model's gradients. If it is not finite, nothing is changed.

    >>> param, grad, m, v = tensor.array([1.0]), tensor.array([np.inf]), tensor.zeros(1), tensor.zeros(1)
    >>> settings = dict(step=1, lr=0.1, betas=(0.9, 0.99), eps=1e-8, weight_decay=0.1)
    >>> tensor.clipped_adamw_step(param, grad, m, v, norm=tensor.gradient_norm(grad), limit=1.0, **settings)
    >>> tensor.to_numpy(param)
    array([1.], dtype=float32)
    """
    _step(param, grad, m, v, master, step, lr, norm, _settings(betas, eps, weight_decay, grad_scale, limit), stream)


def _settings(
    betas: tuple[float, float], eps: float, weight_decay: float, grad_scale: float, limit: float
) -> kernels.Settings:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise TypeError(f"betas must be a pair such as (0.9, 0.999), got {describe(betas)}")
    first, second = (_decay(_checks.real(f"betas[{i}]", each, 0, 1, below=True)) for i, each in enumerate(betas))
    named = {"eps": eps, "weight_decay": weight_decay, "grad_scale": grad_scale}
    eps32, decay32, scale32 = (np.float32(_checks.real(name, value, 0)) for name, value in named.items())
    return kernels.Settings(first, second, eps32, -decay32, scale32, checked_limit(limit))


def _decay(beta: float) -> kernels.Decay:
    return kernels.Decay(np.float32(beta), np.float32(1 - beta), np.float32(math.log(beta) if beta else -math.inf))


def _step(
    param: Array,
    grad: Array,
    m: Array,
    v: Array,
    master: Array,
    step: Array | int,
    lr: Array | float,
    norm: Array,
    settings: kernels.Settings,
    stream: Stream,
) -> None:
    with Operation("adamw_step", param, stream) as op:
        given = op.inspect("param", param)
        if (master is None) != (given.dtype == F32):
            rule = "needs master=, its float32 copy" if master is None else "takes no master="
            raise ValueError(f"adamw_step: a {given.dtype} param {rule}")
        grad = op.input("grad", grad, shape=given.shape)
        live_step, step = _live_or_fixed(op, "step", step, INTEGERS)
        live_lr, lr = _live_or_fixed(op, "lr", lr, (F32,))
        step, lr = np.float32(_checks.integer("step", step, 1, _MAX_STEP)), np.float32(_checks.real("lr", lr, 0))
        norm = None if norm is None else op.input("norm", norm, (F32,), ()).reshape(1)
        m, v = op.in_place("m", m, (F32,), given.shape), op.in_place("v", v, (F32,), given.shape)
        w, rounded = op.in_place("param", param), None
        if master is not None:
            w, rounded = op.in_place("master", master, (F32,), given.shape), w
        is_live = live_step is not None or live_lr is not None
        flag = op.error_flag("step must be at least 1 and lr at least 0, and one is not", False) if is_live else None
        shared = live_step, live_lr, norm, flag, step, lr, settings
        if op.on_gpu:
            for arrays, vector, _ in _flat.whole_and_rest(w, grad, m, v, rounded):
                _adamw.launch_async(*arrays, *shared, vector, **_flat.thread_per_pack(arrays[0].size, vector))
        else:
            op.in_pieces(kernels.adamw_on_cpu, _flat.flattened(w, grad, m, v, rounded), *shared)


def _live_or_fixed(op: Operation, name: str, value: Any, dtypes: tuple[np.dtype, ...]) -> tuple[Array, Any]:
    """An array for the kernel to read, and a stand-in; or None and a number that can be checked at once."""
    if isinstance(value, np.ndarray) and value.shape == () and not op.on_gpu and not current.executor.is_capturing:
        return None, value[()]
    live = op.live_scalar(name, value, dtypes)
    return (None, value) if live is None else (live, 1)
