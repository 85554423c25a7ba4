"""Typed, checked launches of Numba-CUDA kernels."""

from workbench.launch import intrinsics
from workbench.launch.errors import (
    AliasingError,
    CompileError,
    DeviceFault,
    LintError,
    LintWarning,
    RecompileWarning,
    SimulatorError,
)
from workbench.launch.graph import capture
from workbench.launch.kernels import Kernel, kernel, load_ptx
from workbench.launch.memory import move, synchronize
from workbench.launch.timing import measure
from workbench_kernels.params import Atomic, Const, In, InOut, Out, Rank, Shared, Strided

__all__ = [
    "AliasingError",
    "Atomic",
    "CompileError",
    "Const",
    "DeviceFault",
    "In",
    "InOut",
    "Kernel",
    "LintError",
    "LintWarning",
    "Out",
    "Rank",
    "RecompileWarning",
    "Shared",
    "SimulatorError",
    "Strided",
    "capture",
    "intrinsics",
    "kernel",
    "load_ptx",
    "measure",
    "move",
    "synchronize",
]
