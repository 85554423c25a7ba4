"""`workbench doctor`: what is installed, which devices work, and what to do about one that does not."""

import contextlib
import importlib.metadata
import os
import platform

from workbench import _driver, device
from workbench.device import Device, DeviceError

_PACKAGES = ("gpu-workbench", "numpy", "numba", "numba-cuda", "cupy-cuda12x", "cupy-cuda13x", "cupy", "jupyterlab")
_PEERS = ("torch", "transformers", "onnxruntime", "onnxruntime-gpu", "distributed")


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in (*_PACKAGES, *_PEERS):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def main() -> int:
    """Fails if a device that should work does not. A machine with no GPU is healthy."""
    from workbench_kernels.compiling import compat, disk_cache

    print("Versions: ", ", ".join(f"{name} {version}" for name, version in versions().items()))
    try:
        print("Driver:    supports CUDA {}.{}".format(*_driver.version()))
    except (OSError, DeviceError):
        print("Driver:    none")
    if problem := compat.compiler_problem():
        print(f"Compiler:  {problem}. {device.compiler_advice()}")
    else:
        print("Compiler: ", compat.compiler_version())
    problem = device.simulator_problem()
    print("Simulator:", f"slow, because {problem}" if problem else "compiled")
    print("Cache:    ", disk_cache.folder(), end="\n\n")
    healthy = [_examine(each) for each in device.devices()]
    for index in range(max(1, device.gpu_count())):
        if problem := device.gpu_problem(index):
            print(f"cuda:{index} cannot be used: {problem}" if device.gpu_count() else f"No GPU: {problem}")
            healthy.append(not device.gpu_count())
    try:
        setting = os.environ.get("WORKBENCH_DEVICE")
        print(f'\ndevice="auto" means {device.resolve().name}' + (" (set by WORKBENCH_DEVICE)" if setting else ""))
    except (DeviceError, ValueError) as error:
        print(f'\ndevice="auto" fails: {error}')
        return 1
    return int(not all(healthy))


def _examine(chosen: Device) -> bool:
    units = (
        f"{chosen.processors} multiprocessors, sm_{chosen.capability}"
        if chosen.is_gpu
        else f"{chosen.processors} cores"
    )
    print(f"{chosen}: {units}, {chosen.memory_bytes / 2**30:.0f} GiB")
    try:
        _test_launch(chosen)
    except Exception as error:
        print(f"  test launch FAILED: {type(error).__name__}: {error}")
        return False
    print("  test launch: correct" + ("" if chosen.is_gpu else " (on the simulator)"))
    return True


def _test_launch(chosen: Device) -> None:
    import numpy as np
    from numba import cuda

    from workbench.launch import Out, kernel

    @kernel
    def squares(out: Out[np.int64]) -> None:
        i = cuda.grid(1)
        if i < out.size:
            out[i] = i * i

    out = np.zeros(100, np.int64)
    squares.launch(out, over=out.size, device=chosen)
    if not np.array_equal(out, np.arange(out.size) ** 2):
        raise DeviceError("the kernel ran, but its output is wrong")
