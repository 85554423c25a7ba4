"""Widening heads with zeros until tensor cores take them. The copies cost far less than plain arithmetic would."""

from collections.abc import Callable

from workbench.device import Device
from workbench.tensor._copying import copy, fill_zeros
from workbench.tensor._dtypes import Array
from workbench.tensor.ops._attention import mma
from workbench.tensor.ops._attention.call import Call, Gradients, rotate_back
from workbench_kernels.arithmetic import round_up


def suits(device: Device, q: Array, k: Array) -> bool:
    width = round_up(q.shape[-1], mma.WIDTH_UNIT)
    return width != q.shape[-1] and mma.suits_width(device, q.dtype, width)


def forward(call: Call, run: Callable[[Call], None]) -> None:
    q, k, v = (_padded(call, each) for each in (call.q, call.k, call.v))
    out = call.op.empty(q.shape, q.dtype)
    run(call._replace(q=q, k=k, v=v, out=out))
    copy(out[..., : call.q.shape[-1]], call.out)


def backward(call: Call, gradients: Gradients, run: Callable[[Call, Gradients], None]) -> None:
    q, k, v, out, d_out = (_padded(call, each) for each in (call.q, call.k, call.v, call.out, gradients.d_out))
    dq, dk, dv = (call.op.empty(each.shape, each.dtype) for each in (q, k, v))
    unrotated = Gradients(d_out, dq, dk, dv, gradients.workspace, gradients.rope_table[:0])
    run(call._replace(q=q, k=k, v=v, out=out), unrotated)
    for wide, narrow in (dq, gradients.dq), (dk, gradients.dk), (dv, gradients.dv):
        copy(wide[..., : narrow.shape[-1]], narrow)
    rotate_back(call, gradients)


def _padded(call: Call, heads: Array) -> Array:
    wide = call.op.empty((*heads.shape[:-1], round_up(heads.shape[-1], mma.WIDTH_UNIT)), heads.dtype)
    fill_zeros(wide)
    copy(heads, wide[..., : heads.shape[-1]])
    return wide
