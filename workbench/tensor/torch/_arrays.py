"""Running an operation on PyTorch's tensors: uncopied, on its current stream, and with scratch from its allocator."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from workbench import _extras, device
from workbench._checks import describe
from workbench._runtime import arrays, streams
from workbench._runtime.executors import current
from workbench.tensor._dtypes import Array
from workbench.tensor.storage import as_dtype

torch = _extras.require("torch", "torch")
Tensor = Any

PLAIN_TENSORS = torch.Tensor, torch.nn.Parameter
_FLOATS = torch.float32, torch.float16, torch.bfloat16
_SMALL_BYTES, _MAX_VIEWS = 1 << 20, 4096
_BYTES = operator.attrgetter("nbytes")


def run(operation: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
    """Call an operation with an array in place of each tensor. The largest argument decides the device."""
    leader = max([each for each in arguments if isinstance(each, torch.Tensor)], key=_BYTES)
    given, named = _as_arrays(arguments), dict(zip(keywords, _as_arrays(keywords.values()), strict=True))
    if not leader.is_cuda:
        operation(*given, **named)
        return
    gpu, cuda = leader.get_device(), streams.cupy().cuda
    stream = torch.cuda.current_stream(gpu)
    # The default stream cannot be recording, and a small call's scratch is not worth a change of allocator.
    if leader.nbytes < _SMALL_BYTES and not (stream.cuda_stream or cuda.get_current_stream(gpu).ptr):
        operation(*given, **named)
        return
    device.gpu(gpu)  # raises if the card cannot be used
    with cuda.Device(gpu), streams.as_stream(stream), cuda.using_allocator(functools.partial(_scratch, gpu, [])):
        current.borrows_memory = True
        try:
            operation(*given, **named)
        finally:
            current.borrows_memory = False


def _as_arrays(values: Iterable[Any]) -> list[Any]:
    return [
        _borrowed(each) if isinstance(each, torch.Tensor) else tuple(_as_arrays(each)) if type(each) is tuple else each
        for each in values
    ]


def _scratch(gpu: int, owners: list[Tensor], size: int) -> Any:
    """Memory that is borrowed too. `owners` keeps it until the operation has been queued."""
    cuda = streams.cupy().cuda
    owners.append(owner := torch.empty(size, dtype=torch.uint8, device=gpu))
    return cuda.MemoryPointer(cuda.UnownedMemory(owner.data_ptr(), size, None, gpu), 0)


def _borrowed(given: Tensor) -> Array:
    """A CuPy view that does not keep the memory alive.

    PyTorch reuses memory in the order of its stream, which is the one we launch on. If a launch held the tensor until
    it ended, activations would stay allocated for as long as the GPU lags behind the host.
    """
    if not given.is_cuda:
        return given.detach()
    return _view(given.data_ptr(), given.shape, given.stride(), given.dtype, given.get_device())


# A view owns nothing, so it serves whichever tensor lies there. PyTorch's allocator gives the same addresses again.
@functools.lru_cache(maxsize=_MAX_VIEWS)
def _view(address: int, shape: Sequence[int], steps: Sequence[int], torch_dtype: Any, gpu: int) -> Array:
    cupy, dtype = streams.cupy(), as_dtype(torch_dtype)
    strides = tuple(step * dtype.itemsize for step in steps)
    _, size = arrays.byte_span(0, tuple(shape), strides, dtype.itemsize)
    memory = cupy.cuda.UnownedMemory(address, size, None, gpu)
    return cupy.ndarray(tuple(shape), dtype, cupy.cuda.MemoryPointer(memory, 0), strides)


def check_tensors(**tensors: Any) -> None:
    for name, value in tensors.items():
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {describe(value)}")
        if not (value.is_cuda or value.is_cpu or value.is_meta):
            raise ValueError(f"{name} must be on the CPU or a CUDA device, got {value.device}")


def promoted(tensors: list[Tensor]) -> list[Tensor]:
    """As in PyTorch, a 0-d tensor does not widen the others."""
    if all(each.dtype == tensors[0].dtype for each in tensors):
        return tensors
    deciding = [each for each in tensors if each.ndim] or tensors
    dtype = functools.reduce(torch.promote_types, [each.dtype for each in deciding])
    return [each.to(dtype) for each in tensors]


def is_usable(value: Any) -> bool:
    """Whether this is an ordinary tensor of a type that the kernels take, on a device that they run on."""
    return type(value) in PLAIN_TENSORS and value.dtype in _FLOATS and (value.is_cuda or value.is_cpu)


def autocast(tensors: list[Tensor]) -> list[Tensor]:
    """The operands of a product: in autocast's type if that is on, and otherwise promoted."""
    kind = tensors[0].device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return [each.to(torch.get_autocast_dtype(kind)) for each in tensors]
    return promoted(tensors)
