"""The simulator's one entry point: it refuses a launch, or compiles it through the caches."""

import contextlib
import functools
import hashlib
import math
import struct
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable
from pathlib import Path
from unittest import mock

import cachetools
import llvmlite
import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numpy.lib.array_utils import byte_bounds

from workbench import device
from workbench._compile_notice import compiling
from workbench.launch._call.checks import Call
from workbench.launch._call.geometry import Geometry
from workbench.launch._call.signature import ARRAYS, WRITTEN
from workbench.launch._compile import compiler, failures, instrumentation, lowering_hooks
from workbench.launch._compile.compiler import PythonSource
from workbench.launch._compile.external import PtxSource
from workbench.launch._compile.failures import NEEDS_A_GPU
from workbench.launch._compile.variants import refuse_excess_shared
from workbench.launch._simulator import advice, interpreter, translation
from workbench.launch._simulator.execution import Launch, Program
from workbench.launch._simulator.state import MAX_SHARED_BYTES
from workbench.launch._simulator.translation import Translation
from workbench.launch._simulator.watch import Span, Watch
from workbench.launch.errors import SimulatorError
from workbench_kernels import ptx
from workbench_kernels.compiling import compat, disk_cache
from workbench_kernels.interrupts import uninterrupted
from workbench_kernels.params import Kind

_MAX_PROGRAMS = 256
_MAX_WATCHED_LAUNCHES = 1024  # that one kernel remembers
_WIDEST_ACCESS_BYTES = 16
_lock = threading.RLock()
# For each kernel, the kinds of launch that have been watched and had no race.
_watched: weakref.WeakKeyDictionary[PythonSource, set[Hashable]] = weakref.WeakKeyDictionary()

advice.add_alternatives()


def prepare(
    source: PythonSource | PtxSource, call: Call, shape: Geometry, *, debug: bool, allow_aliasing: bool
) -> Callable[[], None]:
    """Compile or refuse this launch now, and give a function that runs it."""
    name = source.signature.kernel
    if not isinstance(source, PythonSource):
        raise SimulatorError(f"{name} is PTX, which the simulator cannot run. {NEEDS_A_GPU}")
    # Blocks run one after another, so they cannot wait for each other.
    options = ["arch", "cluster", "cooperative"] if math.prod(shape.grid) > 1 else ["arch"]
    needs = [f"{option}=" for option in options if getattr(source.options, option)]
    if any(each.parameter.is_tensor_map for each in call.arguments):
        needs.append("a tensor map")
    if needs:
        raise SimulatorError(f"{name} uses {', '.join(needs)}, which the simulator cannot run. {NEEDS_A_GPU}")
    refuse_excess_shared(name, call.shared_bytes, MAX_SHARED_BYTES)
    if problem := device.simulator_problem():
        _announce_interpreter(problem)
        return interpreter.prepare(source, call, shape)
    program = _program(source, call)
    refuse_excess_shared(name, program.translated.static_shared_bytes + call.shared_bytes, MAX_SHARED_BYTES)
    watched, kind = _watched.setdefault(source, set()), (program.number, shape, call.shared_bytes, allow_aliasing)

    def run() -> None:
        is_watched = debug or (source.options.racecheck and kind not in watched)
        _run(name, program, call, shape, is_watched=is_watched, debug=debug)
        if is_watched:
            if len(watched) >= _MAX_WATCHED_LAUNCHES:
                watched.clear()
            watched.add(kind)

    return run


@functools.cache
def _announce_interpreter(problem: str) -> None:
    warnings.warn(
        f"Kernels run in the slow simulator here, because {problem}. It takes at most {interpreter.MAX_THREADS:,} "
        "threads, has NumPy's arithmetic, and has no warp functions, intrinsics or search for races",
        RuntimeWarning,
        stacklevel=2,
    )


def _name(source: PythonSource, call: Call) -> str:
    return disk_cache.name_for((source.key(call.arguments), source.snapshot.locations, _toolchain()))


@cachetools.cached(cachetools.LRUCache(_MAX_PROGRAMS), key=_name, lock=threading.Lock())
def _program(source: PythonSource, call: Call) -> Program:
    name = _name(source, call)
    with _lock, uninterrupted():
        if (stored := disk_cache.read(name)) is not None:
            translated = Translation.from_bytes(stored)
        else:
            with compiling():
                lowered = _lowered(source, call)
                with global_compiler_lock:  # LLVM takes one thread at a time
                    translated = translation.translate(lowered)
            disk_cache.write(name, translated.to_bytes())
        with global_compiler_lock:
            return Program(translated)


def _lowered(source: PythonSource, call: Call) -> compat.Lowered:
    from numba.cuda.cudadrv.nvvm import NVVM

    # Numba-CUDA's front end needs CUDA's libraries only to stamp each module with a version, which nothing here reads.
    has_libraries = compat.compiler_problem() is None
    with (
        contextlib.nullcontext() if has_libraries else mock.patch.object(NVVM, "get_ir_version", lambda _: (2, 0, 3, 1))
    ):
        return source.lowered(call.arguments, ptx.SIMULATOR, checks=instrumentation.Checks.ALL)


@functools.cache
def _toolchain() -> str:
    import numba_cuda

    shaping = [Path(str(module.__file__)) for module in (compat, compiler, instrumentation, lowering_hooks, failures)]
    shaping += sorted(Path(ptx.__file__).parent.glob("*.py"))
    shaping += [Path(__file__).with_name(f"{name}.py") for name in ("library", "runtime", "state", "translation")]
    versions = [module.__version__ for module in (llvmlite, numba, numba_cuda, np)]
    described = repr((versions, sys.version_info[:2], translation.host())).encode()
    return hashlib.sha256(b"".join([described, *map(Path.read_bytes, shaping)])).hexdigest()


def _run(name: str, program: Program, call: Call, shape: Geometry, *, is_watched: bool, debug: bool) -> None:
    # On its way to a GPU a host array is copied to aligned memory, which wide accesses rely on.
    copies = {}
    for _, info in call.arrays if program.translated.has_wide_accesses else ():
        if info.pointer % _WIDEST_ACCESS_BYTES and info.array.flags.c_contiguous:
            copies[info.pointer, info.array.nbytes] = _aligned_copy(info.array)
    watch = Watch(name, shape, _written_spans(call, copies), debug=debug) if is_watched else None
    Launch(name, program, shape, _packed(call, copies), call.shared_bytes).run(watch)
    for parameter, info in call.arrays:
        if parameter.kind in WRITTEN and (copy := copies.get((info.pointer, info.array.nbytes))) is not None:
            info.array[...] = copy.view(info.dtype).reshape(info.shape)


def _written_spans(call: Call, copies: dict[tuple[int, int], np.ndarray]) -> list[Span]:
    return [
        Span(parameter.name, *byte_bounds(copies.get((info.pointer, info.array.nbytes), info.array)))
        for parameter, info in call.arrays
        if parameter.kind in WRITTEN
    ]


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    room = np.empty(array.nbytes + _WIDEST_ACCESS_BYTES, np.uint8)
    copy = room[-room.ctypes.data % _WIDEST_ACCESS_BYTES :][: array.nbytes]
    copy[:] = array.reshape(-1).view(np.uint8)
    return copy


def _packed(call: Call, copies: dict[tuple[int, int], np.ndarray]) -> bytes:
    """The kernel's parameters as Numba flattens them, in eight bytes each."""
    parts = []
    for parameter, value in call.arguments:
        if parameter.kind in ARRAYS:
            copy = copies.get((value.pointer, value.array.nbytes))
            data = value.pointer if copy is None else copy.ctypes.data
            words = 0, 0, math.prod(value.shape), value.dtype.itemsize, data, *value.shape, *value.strides
            parts.append(struct.pack(f"{len(words)}q", *words))
        elif parameter.kind is Kind.SHARED:
            parts.append(struct.pack("2q", value.offset, value.length))
        elif parameter.kind is Kind.VALUE:
            number = parameter.dtype.type(value)
            parts += [
                struct.pack("8s", each.tobytes())
                for each in ((number.real, number.imag) if parameter.dtype.kind == "c" else (number,))
            ]
    return b"".join(parts)
