"""The CUDA driver calls that CuPy lacks or makes slowly.

Most go through NVIDIA's cuda-bindings, by `request`. Two jobs use ctypes and the driver's own numbers: discovery, which
must work before any CUDA package is installed, and the launch itself, where the bindings cost microseconds.
"""

import ctypes
import functools
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

INVALID_CONTEXT = 201
NOT_READY = 600
_FAULTS = (
    "ASSERT",
    "ECC_UNCORRECTABLE",
    "HARDWARE_STACK_ERROR",
    "ILLEGAL_ADDRESS",
    "ILLEGAL_INSTRUCTION",
    "INVALID_ADDRESS_SPACE",
    "INVALID_PC",
    "LAUNCH_FAILED",
    "LAUNCH_TIMEOUT",
    "MISALIGNED_ADDRESS",
)
# Of CUdevice_attribute.
_MULTIPROCESSORS, _CAPABILITY_MAJOR, _CAPABILITY_MINOR, _SHARED_BYTES_WITH_OPT_IN = 16, 75, 76, 97
_IDLE_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry idle() { ret; }\0"


class DeviceError(RuntimeError):
    """A GPU cannot be used, or has failed."""


class DeviceFault(DeviceError):
    """A kernel faulted. The GPU is unusable until the process restarts."""


class DriverError(DeviceError):
    def __init__(self, status: int, action: str) -> None:
        name, text = c_char_p(), c_char_p()
        library().cuGetErrorName(status, byref(name))
        library().cuGetErrorString(status, byref(text))
        super().__init__(f"{action}: {(text.value or b'unknown error').decode()} ({(name.value or b'?').decode()})")
        self.status = status

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return DeviceError, (str(self),)


class LaunchAttribute(ctypes.Structure):
    CLUSTER, COOPERATIVE, EARLY_START = 4, 2, 6
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


@functools.cache
def library() -> Any:
    """Raises OSError where there is no NVIDIA driver."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise DriverError(status, name)


def fetch(kind: Any, name: str, *arguments: Any) -> Any:
    """Call a function whose first argument receives its result."""
    result = kind()
    call(name, byref(result), *arguments)
    return result.value


def bindings() -> Any:
    from cuda.bindings import driver

    return driver


def request(name: str, *arguments: Any) -> Any:
    """Call a function of the bindings, and give its first result, if it has one."""
    status, *results = getattr(bindings(), name)(*arguments)
    if status != bindings().CUresult.CUDA_SUCCESS:
        raise DriverError(int(status), name)
    return results[0] if results else None


def is_fault(status: int) -> bool:
    """Whether this error ruins the context."""
    return any(status == int(getattr(bindings().CUresult, f"CUDA_ERROR_{name}")) for name in _FAULTS)


def version() -> tuple[int, int]:
    """The newest CUDA version that the driver supports."""
    major, rest = divmod(fetch(c_int, "cuDriverGetVersion"), 1000)
    return major, rest // 10


def describe_gpus() -> list[dict[str, Any]]:
    call("cuInit", 0)
    found = []
    for index in range(fetch(c_int, "cuDeviceGetCount")):
        model = ctypes.create_string_buffer(256)
        call("cuDeviceGetName", model, len(model), index)
        attribute = functools.partial(fetch, c_int, "cuDeviceGetAttribute")
        found.append(
            {
                "model": model.value.decode(),
                "memory_bytes": fetch(c_size_t, "cuDeviceTotalMem_v2", index),
                "processors": attribute(_MULTIPROCESSORS, index),
                "capability": 10 * attribute(_CAPABILITY_MAJOR, index) + attribute(_CAPABILITY_MINOR, index),
                "max_shared_bytes": attribute(_SHARED_BYTES_WITH_OPT_IN, index),
            }
        )
    return found


@functools.cache
def _primary_context(index: int) -> Any:
    return request("cuDevicePrimaryCtxRetain", index)


def activate(index: int) -> None:
    """Give this thread the device's primary context, the one that CuPy and PyTorch use."""
    request("cuCtxSetCurrent", _primary_context(index))


@functools.cache
def largest_cluster(index: int, threads: int, shared_bytes: int) -> int:
    """The most blocks of this size that a cluster can have. Small cards and MIG slices allow fewer than eight."""
    activate(index)
    module = request("cuModuleLoadData", _IDLE_KERNEL)
    try:
        function, config = request("cuModuleGetFunction", module, b"idle"), bindings().CUlaunchConfig()
        opt_in = bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        request("cuFuncSetAttribute", function, opt_in, shared_bytes)
        config.gridDimX, config.gridDimY, config.gridDimZ = 1024, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ, config.sharedMemBytes = threads, 1, 1, shared_bytes
        return int(request("cuOccupancyMaxPotentialClusterSize", function, config))
    finally:
        request("cuModuleUnload", module)
