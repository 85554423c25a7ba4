"""Assembling for a target such as sm_90a, whose instructions only one architecture has.

NVVM passes inline PTX through, so only the assembler needs to know such a target. It must be ptxas: nvJitLink makes
relocatable code, for which it ignores `setmaxnreg`, and a `wgmma` kernel then spills and is serialised.
"""

import functools
import importlib.util
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from workbench_kernels.compiling import compat


@functools.cache
def find() -> str | None:
    """The program from NVIDIA's wheel for the compiler's CUDA version, or else one on the PATH."""
    wheels = importlib.util.find_spec("nvidia")
    folder = "cuda_nvcc" if compat.cuda_major() == 12 else f"cu{compat.cuda_major()}"
    for root in (wheels and wheels.submodule_search_locations) or ():
        if found := shutil.which("ptxas", path=Path(root, folder, "bin")):
            return found
    return shutil.which("ptxas")


@functools.cache
def version() -> str:
    return _run("--version").stdout


def assemble(ptx: str, target: str, max_registers: int | None) -> tuple[bytes, str]:
    """The cubin and the verbose log. Raises ValueError with the log."""
    ptx = re.sub(r"^\.target sm_\w+", f".target {target}", ptx, count=1, flags=re.MULTILINE)
    options = [f"-arch={target}", "-v", *([f"-maxrregcount={max_registers}"] if max_registers else [])]
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx, "utf-8")
        done = _run(*options, str(source), "-o", str(cubin))
        # A toolkit's ptxas may be older than the wheel's NVVM, which names its own version whatever it uses.
        if known := re.search(r"Unsupported \.version .*current version is '([\d.]+)'", done.stderr):
            source.write_text(re.sub(r"^\.version .*", f".version {known[1]}", ptx, flags=re.MULTILINE), "utf-8")
            done = _run(*options, str(source), "-o", str(cubin))
        log = (done.stdout + done.stderr).replace(str(source), source.name)
        if done.returncode:
            raise ValueError(log.strip())
        return cubin.read_bytes(), log


def _run(*arguments: str) -> "subprocess.CompletedProcess[str]":
    if (program := find()) is None:
        wheel = "nvidia-cuda-nvcc-cu12" if compat.cuda_major() == 12 else "nvidia-cuda-nvcc"
        raise ModuleNotFoundError(f"this kernel's arch needs NVIDIA's ptxas. Install it with: pip install {wheel}")
    return subprocess.run([program, *arguments], capture_output=True, text=True, errors="replace", check=False)
