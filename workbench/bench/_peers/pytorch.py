"""PyTorch as a peer: finding it, sharing arrays with it, and keeping its launch costs out of a timing."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

from workbench import launch
from workbench.device import Device


def torch(device: Device) -> Any:
    """The module, or None if it is not installed or cannot use this device."""
    if importlib.util.find_spec("torch") is None:
        return None
    module = importlib.import_module("torch")
    return module if not device.is_gpu or module.cuda.is_available() else None


def as_torch(array: Any) -> Any:
    """A tensor on the same memory."""
    module = importlib.import_module("torch")
    launch.synchronize(array)
    if array.dtype.name == "bfloat16":
        return module.from_dlpack(array.view("int16")).view(module.bfloat16)
    return module.from_dlpack(array)


def graphed(call: Callable[[], Any], device: Device) -> Callable[[], Any]:
    """PyTorch's `call` as the replay of a CUDA graph; on the CPU, `call` itself."""
    if not device.is_gpu:
        return call
    cuda = importlib.import_module("torch").cuda
    graph, stream = cuda.CUDAGraph(), cuda.Stream(device.index)
    cuda.synchronize(device.index)
    with cuda.stream(stream):
        call()
    with cuda.graph(graph, stream=stream):
        call()
    return graph.replay  # type: ignore[no-any-return]
