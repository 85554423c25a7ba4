"""Running an operation on PyTorch's tensors: uncopied, on its current stream, and with scratch from its allocator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from workbench import _extras, device
from workbench._runtime import arrays, streams
from workbench.tensor._dtypes import Array
from workbench.tensor.storage import as_dtype

torch = _extras.require("torch", "torch")
Tensor = Any

_SMALL_BYTES, _MAX_VIEWS = 1 << 20, 4096
_dtype_of = functools.cache(as_dtype)
# Asking for the Stream object takes longer than a launch, and its address does not.
_stream_address = getattr(torch._C, "_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream)


def run(function: Callable[..., Any], *tensors: Tensor) -> None:
    """Call `function` with an array for each of the tensors, of which the first decides the device."""
    leader = tensors[0]
    if not leader.is_cuda:
        function(*(each.detach() for each in tensors))
        return
    gpu, cuda = leader.get_device(), streams.cupy().cuda
    is_default_stream = not (_stream_address(gpu) or cuda.get_current_stream().ptr)
    # The default stream cannot be recording, and a small call's scratch is not worth a change of allocator.
    if is_default_stream and streams.is_current(gpu) and leader.nbytes < _SMALL_BYTES:
        function(*map(_borrowed, tensors))
        return
    with cuda.Device(gpu), streams.as_stream(torch.cuda.current_stream(gpu)), cuda.using_allocator(_allocator(gpu)):
        function(*map(_borrowed, tensors))


@functools.cache
def _allocator(gpu: int) -> Callable[[int], Any]:
    device.gpu(gpu)  # raises if the card cannot be used
    cuda, place = streams.cupy().cuda, torch.device("cuda", gpu)

    def allocate(size: int) -> Any:
        owner = torch.empty(size, dtype=torch.uint8, device=place)
        return cuda.MemoryPointer(cuda.UnownedMemory(owner.data_ptr(), size, owner, gpu), 0)

    return allocate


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
    cupy, dtype = streams.cupy(), _dtype_of(torch_dtype)
    strides = tuple(step * dtype.itemsize for step in steps)
    _, size = arrays.byte_span(0, tuple(shape), strides, dtype.itemsize)
    memory = cupy.cuda.UnownedMemory(address, size, None, gpu)
    return cupy.ndarray(tuple(shape), dtype, cupy.cuda.MemoryPointer(memory, 0), strides)
