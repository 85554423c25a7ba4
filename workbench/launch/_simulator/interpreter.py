"""The slow simulator, for machines that the compiled one does not serve. It is Numba's: a Python thread for each."""

import functools
import threading
import traceback
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
from numba import cuda

from workbench.launch._call.checks import Argument, Call
from workbench.launch._call.geometry import Geometry
from workbench.launch._call.signature import ARRAYS
from workbench.launch._compile.compiler import PythonSource
from workbench.launch._compile.failures import NEEDS_A_GPU
from workbench.launch.errors import CompileError, SimulatorError
from workbench_kernels import collectives
from workbench_kernels.compiling import compat, dependencies
from workbench_kernels.compiling.dependencies import Helper, Namespace, Snapshot
from workbench_kernels.params import Kind

MAX_THREADS = 65_536
_lock = threading.Lock()


def prepare(source: PythonSource, call: Call, shape: Geometry) -> Callable[[], None]:
    """Refuse this launch, or give a function that runs the code as it stands now."""
    name = source.signature.kernel
    needs = _gpu_only_names(source.snapshot, compat.simulated_cuda(*shape))
    if needs:
        raise SimulatorError(f"{name} uses {', '.join(needs)}, which the simulator cannot run. {NEEDS_A_GPU}")
    if shape.threads > MAX_THREADS:
        raise SimulatorError(
            f"{name}: {shape.threads:,} threads are more than the simulator's limit of {MAX_THREADS:,}. "
            f"Use a smaller size. {NEEDS_A_GPU}"
        )
    return functools.partial(_simulate, source, source.snapshot, call, shape)


def _gpu_only_names(snapshot: Snapshot, simulated: Any) -> list[str]:
    names = []
    for helper in snapshot.helpers.values():
        if helper.function.__module__ == collectives.__name__ and not helper.function.__name__.startswith("_"):
            names.append(helper.function.__name__)
        for value in helper.names.values():
            if isinstance(value, Namespace) and value.module is cuda:
                names += [f"cuda.{name}" for name in value.names if name not in dir(simulated)]
    return list(dict.fromkeys(names + snapshot.extensions))


def _simulate(source: PythonSource, snapshot: Snapshot, call: Call, shape: Geometry) -> None:
    simulated = compat.simulated_cuda(*shape)

    def substitute(value: Any) -> Any:
        if value is numba:
            return SimpleNamespace(**vars(numba) | {"cuda": simulated})
        name = getattr(value, "__name__", "")
        if value is getattr(cuda, name, None) and name in dir(simulated):  # from numba.cuda import grid
            return getattr(simulated, name)
        return simulated if value is cuda else value

    def unwrapped(helper: Helper, copy: Any) -> Any:
        return copy

    body = dependencies.private_copy(snapshot.root, {}, unwrapped, substitute)

    overflows: set[str] = set()

    def thread(arguments: list[Any]) -> None:
        with np.errstate(all="ignore", over="call", call=lambda kind, flag: overflows.add(kind)):
            body(*arguments)

    with _lock:
        for position in np.ndindex(*shape.grid):
            # All ones, a NaN in every float type, shows up a read of shared memory that nothing wrote.
            shared = np.full(call.shared_bytes, 0xFF, np.uint8)
            arguments = source.signature.rebuild([_as_seen_inside(each, shared) for each in call.arguments])
            try:
                compat.simulate_block(functools.partial(thread, arguments), simulated, position)
            except Exception as error:
                raise _located(source, error) from error
    if overflows and (narrow := [each.name for each, _ in call.arguments if _is_narrow_integer(each.dtype)]):
        raise SimulatorError(
            f"{source.signature.kernel}: arithmetic overflowed in the slow simulator. If it was on "
            f"{' or '.join(narrow)}, a GPU's result would differ, as it widens integers to 64 bits first; write "
            "np.int64(value) to do so on both"
        )


def _is_narrow_integer(dtype: Any) -> bool:
    return dtype is not None and dtype.kind in "iu" and dtype.itemsize < 8


def _as_seen_inside(argument: Argument, shared: np.ndarray) -> Any:
    parameter, value = argument
    if parameter.kind is Kind.SHARED:
        return shared[value.offset : value.offset + value.length * parameter.dtype.itemsize].view(parameter.dtype)
    if parameter.kind in ARRAYS:
        view = value.array.view(np.recarray if value.dtype.names else np.ndarray)
        view.flags.writeable = parameter.kind is not Kind.IN
        return view
    return value if parameter.kind is Kind.CONST else parameter.dtype.type(value)


def _located(source: PythonSource, error: Exception) -> Exception:
    files = {helper.function.__code__.co_filename for helper in source.snapshot.helpers.values()}
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
    where = f'\nFile "{frames[-1].filename}", line {frames[-1].lineno}: {frames[-1].line}' if frames else ""
    name = source.signature.kernel
    if "read-only" in str(error):
        return CompileError(f"{name} writes to an In parameter; annotate it Out, InOut or Atomic.{where}")
    if isinstance(error, NotImplementedError):
        return SimulatorError(f"{name} uses something that the simulator cannot run: {error}. {NEEDS_A_GPU}{where}")
    # What a compiler would have refused keeps the same class of error here.
    kind = CompileError if isinstance(error, NameError | AttributeError | TypeError) else type(error)
    return kind(f"{name} failed in the simulator: {error}{where}")
