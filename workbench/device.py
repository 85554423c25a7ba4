"""Finding devices and choosing one."""

import ctypes
import functools
import importlib.util
import os
import platform
import re
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from workbench import _driver
from workbench._driver import DeviceError
from workbench._extras import install_command

__all__ = ["Device", "DeviceError", "devices", "resolve"]

OLDEST_CAPABILITY = 75
OLDEST_CUDA = 12
# WORKBENCH_TEST_ARCH=sm_75 makes a newer card take that one's code paths, within its shared memory for a block.
_TEST_SHARED_BYTES = {"sm_75": 64 * 1024, "sm_80": 163 * 1024, "sm_86": 99 * 1024}


@dataclass(frozen=True)
class Device:
    """The CPU or one GPU. `devices()` lists them, and every `device=` takes one.

    `processors` counts usable cores or multiprocessors. For a GPU, `capability` is 90 for sm_90, and
    `max_shared_bytes` is the most shared memory that one block can have.
    """

    name: str
    model: str
    memory_bytes: int
    processors: int
    capability: int = field(default=0, repr=False)
    max_shared_bytes: int = field(default=0, repr=False)

    @property
    def is_gpu(self) -> bool:
        """False for the CPU."""
        return self.name != "cpu"

    @property
    def index(self) -> int:
        """The N of "cuda:N"; -1 for the CPU."""
        return int(self.name.partition(":")[2] or -1)

    def __str__(self) -> str:
        return f"{self.name} ({self.model})"


DeviceLike = str | Device


def devices() -> list[Device]:
    """The CPU, then every usable GPU. `workbench doctor` says why a GPU is missing."""
    return [_cpu(), *(gpu for gpu in _survey()[0] if gpu_problem(gpu.index) is None)]


def resolve(device: DeviceLike = "auto") -> Device:
    """The device that a `device=` argument means: "auto", "cpu", "cuda", "cuda:N" or a `Device`.

    "auto" is WORKBENCH_DEVICE if that is set, and otherwise the first usable GPU or else the CPU. A GPU that was asked
    for and cannot be used raises `DeviceError` with the cause.
    """
    if isinstance(device, Device):
        device = device.name
    if not isinstance(device, str):
        raise TypeError(f'device must be "auto", "cpu", "cuda", "cuda:N" or a Device, not {device!r}')
    name, origin = device.strip().lower(), "device"
    if name == "auto" and (chosen := os.environ.get("WORKBENCH_DEVICE", "").strip()):
        name, origin, device = chosen.lower(), "WORKBENCH_DEVICE", chosen
    if name == "cpu":
        return _cpu()
    if name in ("auto", "cuda"):
        if usable := devices()[1:]:
            return usable[0]
        if name == "auto":
            return _cpu()
    elif not re.fullmatch(r"cuda:[0-9]+", name):
        raise ValueError(f'{origin} must be "auto", "cpu", "cuda" or "cuda:N", not {device!r}')
    return gpu(int(name.partition(":")[2] or 0))


def gpu(index: int) -> Device:
    if problem := gpu_problem(index):
        raise DeviceError(f"cuda:{index} cannot be used: {problem}")
    return _survey()[0][index]


def gpu_count() -> int:
    """How many GPUs the driver shows, usable or not."""
    return len(_survey()[0])


@functools.cache
def gpu_problem(index: int = 0) -> str | None:
    """Why a GPU cannot be used and what to do about it, or None."""
    gpus, problem = _survey()
    if problem:
        return problem
    if index >= len(gpus):
        return f"this machine shows only {', '.join(each.name for each in gpus)}"
    if gpus[index].capability < OLDEST_CAPABILITY:
        return (
            f"the {gpus[index].model} is sm_{gpus[index].capability}, and the kernels need "
            f'sm_{OLDEST_CAPABILITY} (Turing) or newer. Everything also runs with device="cpu"'
        )
    return _software_problem()


@functools.cache
def _survey() -> tuple[list[Device], str | None]:
    try:
        version = _driver.version()
        found = _driver.describe_gpus()
    except OSError:
        return [], "no NVIDIA driver was found. If this machine has an NVIDIA card, install its driver"
    except DeviceError as error:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        advice = "Check that `nvidia-smi` lists the card" if hidden is None else f"CUDA_VISIBLE_DEVICES is {hidden!r}"
        return [], f"the NVIDIA driver offers no GPU ({error}). {advice}"
    if version[0] < OLDEST_CUDA:
        return (
            [],
            f"the driver supports CUDA {version[0]}.{version[1]}; update it to one for CUDA {OLDEST_CUDA} or later",
        )
    gpus = [_as_tested(Device(f"cuda:{index}", **facts)) for index, facts in enumerate(found)]
    return gpus, None if gpus else "the NVIDIA driver offers no GPU. Check that `nvidia-smi` lists the card"


def _as_tested(card: Device) -> Device:
    arch = os.environ.get("WORKBENCH_TEST_ARCH", "").strip().lower()
    if not arch:
        return card
    if arch not in _TEST_SHARED_BYTES:
        raise ValueError(f"WORKBENCH_TEST_ARCH must be one of {', '.join(_TEST_SHARED_BYTES)}, not {arch!r}")
    capability = int(arch.removeprefix("sm_"))
    if capability > card.capability:
        raise ValueError(f"WORKBENCH_TEST_ARCH is {arch}, which is newer than the {card.model} (sm_{card.capability})")
    shared_bytes = min(card.max_shared_bytes, _TEST_SHARED_BYTES[arch])
    return replace(card, model=f"{card.model} as {arch}", capability=capability, max_shared_bytes=shared_bytes)


@functools.cache
def assembled_for(capability: int) -> int:
    """The architecture to assemble PTX for `capability` for. It differs only under WORKBENCH_TEST_ARCH."""
    if os.environ.get("WORKBENCH_TEST_ARCH"):
        for card in _survey()[0]:
            if card.capability == capability:
                return int(_driver.describe_gpus()[card.index]["capability"])
    return capability


@functools.cache
def _software_problem() -> str | None:
    from workbench_kernels.compiling import compat

    problem = compat.compiler_problem()
    if problem is None and (too_new := _libraries_newer_than(_driver.version()[0])):
        return (
            f"the driver runs CUDA {_driver.version()[0]}, but {too_new}, as happens when PyTorch's usual build is "
            "installed beside it. Update the driver, or make a new environment with torch==2.10.0, the last "
            "whose usual build is for CUDA 12"
        )
    try:
        importlib.import_module("cupy").cuda.runtime.getDeviceCount()
    except Exception as error:  # a broken CuPy raises more than ImportError
        problem = f"CuPy does not start ({type(error).__name__}: {error})"
    return problem and f"{problem}. Install the CUDA extra: {install_command(f'cu{min(_driver.version()[0], 13)}')}"


def _libraries_newer_than(driver_major: int) -> str:
    """Those of the compiler's libraries in use whose output this driver could not load."""
    import cuda.bindings
    from cuda.bindings import nvjitlink
    from cuda.pathfinder import load_nvidia_dynamic_lib

    majors = {"cuda-bindings": int(cuda.bindings.__version__.partition(".")[0]), "nvJitLink": nvjitlink.version()[0]}
    # NVVM does not tell its CUDA version, but the wheels keep it in a folder that is named after it.
    if found := re.search(r"\bcu(\d\d)\b", load_nvidia_dynamic_lib("nvvm").abs_path or ""):
        majors["NVVM"] = int(found[1])
    return " and ".join(f"{name} is from CUDA {major}" for name, major in majors.items() if major > driver_major)


@functools.cache
def simulator_problem() -> str | None:
    """Why kernels cannot be compiled for this machine's CPU, and so run in the slow simulator; or None."""
    from llvmlite import binding

    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "the compiled simulator needs x86-64 Linux"
    if importlib.util.find_spec("numba_cuda") is None:
        return "the compiled simulator needs the numba-cuda package"
    if not binding.get_host_cpu_features().get("f16c"):
        return "the compiled simulator needs a CPU with the F16C instructions"
    return None


def compiler_advice() -> str:
    """How to get the CUDA compiler on this machine."""
    if sys.platform != "linux":
        return "The [compiler] extra, which gives reports and lints with no GPU, exists only for Linux"
    return f"Install it with: {install_command('compiler')}"


@functools.cache
def _cpu() -> Device:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.+)$", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return Device("cpu", named[1] if named else platform.processor() or platform.machine(), _memory_bytes(), cores)


def _memory_bytes() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its own size, and then the total
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
