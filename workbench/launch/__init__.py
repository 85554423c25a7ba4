"""Typed, checked launches of Numba-CUDA kernels."""

from workbench._driver import DeviceFault
from workbench._runtime.memory import move, synchronize
from workbench.launch import intrinsics
from workbench.launch.errors import (
    AliasingError,
    CaptureError,
    CompileError,
    LintError,
    LintWarning,
    RecompileWarning,
    SimulatorError,
)
from workbench.launch.graph import Graph, capture, compile_ahead, record
from workbench.launch.kernels import Kernel, kernel, load_ptx
from workbench.launch.profiling import dry_run, profile
from workbench.launch.report import Report
from workbench.launch.tensor_maps import tensor_map
from workbench.launch.timing import Timing, measure, measure_interleaved
from workbench_kernels.params import Aligned, Atomic, Const, In, InOut, Out, Rank, Shared, Strided, TensorMap

__all__ = [
    "AliasingError",
    "Aligned",
    "Atomic",
    "CaptureError",
    "CompileError",
    "Const",
    "DeviceFault",
    "Graph",
    "In",
    "InOut",
    "Kernel",
    "LintError",
    "LintWarning",
    "Out",
    "Rank",
    "RecompileWarning",
    "Report",
    "Shared",
    "SimulatorError",
    "Strided",
    "TensorMap",
    "Timing",
    "capture",
    "compile_ahead",
    "dry_run",
    "intrinsics",
    "kernel",
    "load_ptx",
    "measure",
    "measure_interleaved",
    "move",
    "profile",
    "record",
    "synchronize",
    "tensor_map",
]
