"""Running an operation on PyTorch's tensors: uncopied, on its current stream, and with scratch from its allocator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from workbench import _extras, device
from workbench._runtime import arrays, streams
from workbench.tensor._dtypes import ALIGNMENT, Array
from workbench.tensor._repeating.recipes import PLAIN_TYPES, Recipes
from workbench.tensor.storage import as_dtype

torch = _extras.require("torch", "torch")
Tensor = Any

_SMALL_BYTES, _MAX_VIEWS = 1 << 20, 4096
TENSOR_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})
_address = torch.Tensor.data_ptr
_dtype_of = functools.cache(as_dtype)
_stream_address = streams.pytorch_stream_query()


def run(operation: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
    """Call an operation with an array in place of each tensor. The largest argument decides the device."""
    _run(lambda arguments, keywords: operation(*arguments, **keywords), arguments, keywords)


def repeat(recipes: Recipes, arguments: tuple[Any, ...], out: Any) -> None:
    """Like `run`, for a remembered operation, whose repeats need only addresses.

    `out` is a new tensor or a tuple of them, whose layouts follow from the arguments'.
    """
    results = out if type(out) is tuple else (out,)
    if (gpu := results[0].get_device()) < 0:
        _run(functools.partial(recipes.learn, None), arguments, {"out": out})
        return
    key: list[Any] = []
    addresses: list[int] = []
    layout = tuple(key) if _describe(arguments, key, addresses) else None
    addresses += map(_address, results)
    stream = streams.as_stream(torch.cuda.current_stream(gpu)) if _stream_address(gpu) else _default_stream()
    if (recipe := recipes.find(layout, addresses, stream)) is None:
        _run(functools.partial(recipes.learn, layout), arguments, {"out": out})
        return
    if recipe.allocated_bytes:
        # PyTorch reuses this memory in the order of the stream, so it is needed only until the launches are queued.
        scratch = [torch.empty(size, dtype=torch.uint8, device=gpu) for size in recipe.allocated_bytes]
        addresses += map(_address, scratch)
    recipe.launch(stream, addresses, None)


def _describe(values: Sequence[Any], key: list[Any], addresses: list[int]) -> bool:
    """Add to the two lists, and say whether the key holds all that a check could look at."""
    for value in values:
        kind = type(value)
        if kind in TENSOR_TYPES and not value.is_neg():
            addresses.append(address := value.data_ptr())
            key += value.shape, value.stride(), value.dtype, value.get_device(), address % ALIGNMENT
        elif kind is float:
            key.append(value.hex())  # 0.0 is not -0.0
        elif kind in PLAIN_TYPES:
            key.append((kind, value))
        else:
            return False
    return True


@functools.cache
def _default_stream() -> Any:
    return streams.cupy().cuda.Stream.null


def _run(call: Callable[[Any, Any], Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    def with_arrays() -> None:
        resolved = [_each_tensor(torch.Tensor.resolve_neg, each) for each in arguments]
        call(
            tuple([_each_tensor(_borrowed, each) for each in resolved]),
            {name: _each_tensor(_borrowed, each) for name, each in keywords.items()},
        )

    leader = max((each for each in arguments if isinstance(each, torch.Tensor)), key=lambda each: each.nbytes)
    if not leader.is_cuda:
        with_arrays()
        return
    gpu, cuda = leader.get_device(), streams.cupy().cuda
    is_default_stream = not (_stream_address(gpu) or cuda.get_current_stream().ptr)
    # The default stream cannot be recording, and a small call's scratch is not worth a change of allocator.
    if is_default_stream and streams.is_current(gpu) and leader.nbytes < _SMALL_BYTES:
        with_arrays()
        return
    with cuda.Device(gpu), streams.as_stream(torch.cuda.current_stream(gpu)), cuda.using_allocator(_allocator(gpu)):
        with_arrays()


def _each_tensor(convert: Callable[[Tensor], Any], value: Any) -> Any:
    if type(value) is tuple:
        return tuple([_each_tensor(convert, each) for each in value])
    return convert(value) if isinstance(value, torch.Tensor) else value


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
