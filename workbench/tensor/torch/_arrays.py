"""Running an operation on PyTorch's tensors: uncopied, on its current stream, and with scratch from its allocator."""

import functools
from collections.abc import Callable
from typing import Any

from workbench import _extras, device
from workbench._runtime import streams
from workbench.tensor._dtypes import Array
from workbench.tensor.storage import as_dtype

torch = _extras.require("torch", "torch")
Tensor = Any

_dtype_of = functools.cache(as_dtype)
# Asking for the Stream object takes longer than a launch, and its address does not.
_stream_address = getattr(torch._C, "_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream)


def run(function: Callable[..., Any], *tensors: Tensor | None) -> None:
    """Call `function` with an array for each of the tensors, of which the first decides the device."""
    leader: Tensor = tensors[0]
    if not leader.is_cuda:
        function(*(None if each is None else each.detach() for each in tensors))
        return
    gpu, cuda = leader.get_device(), streams.cupy().cuda
    with cuda.using_allocator(_allocator(gpu)):
        if cuda.runtime.getDevice() == gpu and cuda.get_current_stream().ptr == _stream_address(gpu):
            function(*map(_borrowed, tensors))
            return
        with cuda.Device(gpu), streams.as_stream(torch.cuda.current_stream(gpu)):
            function(*map(_borrowed, tensors))


@functools.cache
def _allocator(gpu: int) -> Callable[[int], Any]:
    device.gpu(gpu)  # raises if the card cannot be used
    cuda, place = streams.cupy().cuda, torch.device("cuda", gpu)

    def allocate(size: int) -> Any:
        owner = torch.empty(size, dtype=torch.uint8, device=place)
        return cuda.MemoryPointer(cuda.UnownedMemory(owner.data_ptr(), size, owner, gpu), 0)

    return allocate


def _borrowed(given: Tensor | None) -> Array:
    """A CuPy view that does not keep the memory alive.

    PyTorch reuses memory in the order of its stream, which is the one we launch on. If a launch held the tensor until
    it ended, activations would stay allocated for as long as the GPU lags behind the host.
    """
    if given is None or not given.is_cuda:
        return None if given is None else given.detach()
    cupy, dtype = streams.cupy(), _dtype_of(given.dtype)
    if given.is_contiguous():
        size, strides = given.nbytes, None
    else:
        size, strides = given.untyped_storage().nbytes(), tuple(step * dtype.itemsize for step in given.stride())
    memory = cupy.cuda.UnownedMemory(given.data_ptr(), size, None, given.get_device())
    return cupy.ndarray(tuple(given.shape), dtype, cupy.cuda.MemoryPointer(memory, 0), strides)
