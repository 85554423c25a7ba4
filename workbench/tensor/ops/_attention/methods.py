"""The table that chooses a method of attention for a device and a shape: the first row that suits is used."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from workbench.device import Device
from workbench.launch import kernel
from workbench.tensor._dtypes import Array
from workbench.tensor.ops._attention import general, hopper, mma, on_cpu, padding, split_keys
from workbench.tensor.ops._attention.call import Call, Gradients
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.tensor.attention import masks


class Method(NamedTuple):
    name: str
    suits: Callable[[Device, Array, Array], bool]  # given q and k
    forward: Callable[[Call], None]
    backward: Callable[[Call, Gradients], None] | None
    clears_padding: bool = False  # whether it writes the zeros past a sequence's end itself


METHODS = [
    Method("cpu", lambda device, q, k: not device.is_gpu, on_cpu.forward, on_cpu.backward, clears_padding=True),
    Method("split keys", split_keys.suits, split_keys.forward, None, clears_padding=True),
    Method("split keys, general", split_keys.general_suits, split_keys.general_forward, None, clears_padding=True),
    Method("hopper", hopper.suits, hopper.forward, hopper.backward),
    Method("mma", lambda device, q, k: mma.suits_width(device, q.dtype, q.shape[-1]), mma.forward, mma.backward),
    Method(
        "padded",
        padding.suits,
        lambda call: padding.forward(call, forward),
        lambda call, gradients: padding.backward(call, gradients, backward),
        clears_padding=True,
    ),
    Method("general", lambda device, q, k: True, general.forward, general.backward),
]

clear_padding = kernel(masks.clear_padding, boundscheck=False)
_CLEARING_BLOCK, _ROWS_PER_CLEARING_BLOCK, _MOST_CLEARING_BLOCKS = (32, 8), 128, 64


def forward(call: Call) -> None:
    method = next(each for each in METHODS if each.suits(call.op.device, call.q, call.k))
    with _explaining(call):
        method.forward(call)
    if call.lengths.size and not method.clears_padding:
        _clear_padding(call, call.out, of_keys=False)
        _clear_padding(call, call.log_sum_exp[..., None], of_keys=False)


def backward(call: Call, gradients: Gradients) -> None:
    method = next(each for each in METHODS if each.backward and each.suits(call.op.device, call.q, call.k))
    assert method.backward is not None
    with _explaining(call):
        method.backward(call, gradients)
    if call.lengths.size and not method.clears_padding:
        _clear_padding(call, gradients.dq, of_keys=False)
        _clear_padding(call, gradients.dk, of_keys=True)
        _clear_padding(call, gradients.dv, of_keys=True)


def _explaining(call: Call) -> AbstractContextManager[None]:
    return call.mods.explaining() if call.mods else nullcontext()


def _clear_padding(call: Call, array: Array, *, of_keys: bool) -> None:
    if array.size:
        batch, heads, length, _ = array.shape
        grid = batch * heads, min(ceil_div(length, _ROWS_PER_CLEARING_BLOCK), _MOST_CLEARING_BLOCKS)
        arguments = array, call.lengths, call.mask, call.q.shape[2], call.k.shape[2], of_keys
        clear_padding.launch_async(*arguments, grid=grid, block=_CLEARING_BLOCK)
