"""Making arrays on a device, after checking that they can fit there."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np

from workbench._runtime import memory, streams
from workbench.device import Device

Array: TypeAlias = Any  # a NumPy array on the CPU, or a CuPy array on a GPU
Allocate = Callable[..., Array]  # empty(shape, dtype)
T = TypeVar("T")

# Asking the driver what is free takes longer than a small request is worth.
_LEAST_BYTES_TO_ASK = 1 << 30


def allocate(device: Device, build: Callable[[Allocate], T], advice: str) -> T:
    """What `build(empty)` makes of `empty(shape, dtype)`, after a dry run has shown that it can fit."""
    require_room(device, bytes_needed(build), advice)
    return build(allocator(device))


def allocator(device: Device) -> Allocate:
    return functools.partial(memory.empty, device=device.index) if device.is_gpu else np.empty


def reusing(device: Device, scratch: dict[tuple[int, int], Any]) -> contextlib.AbstractContextManager[Any]:
    """Give a block of code the GPU memory that the last one with this `scratch` had, allocation by allocation.

    A graph keeps all that is allocated while it is recorded, so it would otherwise hold every layer's scratch.
    """
    if not device.is_gpu:
        return contextlib.nullcontext()
    cuda, numbers = streams.cupy().cuda, itertools.count()
    fresh = cuda.get_allocator()

    def reuse(size: int) -> Any:
        if (key := (next(numbers), size)) not in scratch:
            scratch[key] = fresh(size)
        return scratch[key]

    return cuda.using_allocator(reuse)  # type: ignore[no-any-return]


def bytes_needed(build: Callable[[Allocate], object]) -> int:
    sizes = []
    build(lambda shape, dtype: sizes.append(math.prod(shape) * np.dtype(dtype).itemsize))
    return sum(sizes)


def require_room(device: Device, nbytes: int, advice: str) -> None:
    needs = f"this needs {nbytes / 2**30:,.1f} GiB, and {device} has"
    if 0 < device.memory_bytes < nbytes:
        raise MemoryError(f"{needs} {device.memory_bytes / 2**30:,.1f}; {advice}")
    if device.is_gpu and nbytes >= _LEAST_BYTES_TO_ASK and nbytes > _free_bytes(device):
        memory.release_cached(device.index)
        if nbytes > (free := _free_bytes(device)):
            raise MemoryError(f"{needs} {free / 2**30:,.1f} free; {advice}, or delete other models and trainers")


def _free_bytes(device: Device) -> int:
    cupy = streams.cupy()
    with cupy.cuda.Device(device.index):
        return int(cupy.cuda.runtime.memGetInfo()[0] + cupy.get_default_memory_pool().free_bytes())
