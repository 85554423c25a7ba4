"""From a Python function and one call's types to a cubin, through the disk cache."""

import functools
import hashlib
import re
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
from numba import cuda

from workbench._compile_notice import compiling
from workbench.device import assembled_for, compiler_advice
from workbench.launch._call.checks import SHARED_ALIGNMENT, Argument
from workbench.launch._call.map_encoding import MAP_ALIGNMENT, MAP_BYTES
from workbench.launch._call.signature import ARRAYS, Group, Signature
from workbench.launch._compile import diagnosis, doubles, failures, gpu_checks, instrumentation, lowering_hooks, ptxas
from workbench.launch._compile.binary import Binary
from workbench.launch._compile.instrumentation import Checks
from workbench.launch._compile.options import Options
from workbench.launch.errors import CompileError
from workbench_kernels import ptx
from workbench_kernels.compiling import compat, dependencies, disk_cache, literals, subscripts
from workbench_kernels.compiling.dependencies import Helper, Snapshot
from workbench_kernels.interrupts import uninterrupted
from workbench_kernels.params import Kind

_MAX_HELPERS = 1024
_FIRST_TENSOR_MAP_CAPABILITY = 90
_lock = threading.RLock()
# Typed helpers are shared between kernels, for each (architecture, fastmath, precision of literals).
_helpers: dict[tuple[int, bool, str | None], dict[str, Any]] = {}


class PythonSource:
    """A kernel written in Python."""

    passes_whole_arrays = True

    def __init__(self, function: FunctionType, signature: Signature, options: Options) -> None:
        self.function, self.signature, self.options = function, signature, options
        self.compiles = 0
        self._snapshot: Snapshot | None = None

    def currency(self) -> Callable[[], bool]:
        """A function that tells whether the code is still as it is now."""
        return self.snapshot.is_current

    @property
    def snapshot(self) -> Snapshot:
        if self._snapshot is None or not self._snapshot.is_current():
            self._snapshot = Snapshot(self.function)
        return self._snapshot

    @property
    def place(self) -> str:
        return place_of(self.function)

    @property
    def digest(self) -> str:
        """Checks name their lines, so moving those changes it too."""
        snapshot = self.snapshot
        return snapshot.root.digest + (snapshot.locations if self._checks(False, False) else "")

    def key(self, arguments: Sequence[Argument]) -> tuple[Any, ...]:
        """Everything about this kernel and these arguments that shapes the compiled code."""
        options = self.options
        layout = self.signature.rebuild(
            [each.key for each in arguments], lambda group, items: (getattr(group.named, "_fields", ()), items)
        )
        precision = self._precision(arguments)
        settings = (
            options.fastmath,
            options.launch_bounds,
            options.max_registers,
            precision and literals.MARKS[precision],
        )
        return self.snapshot.root.digest, layout, settings

    def _precision(self, arguments: Sequence[Argument]) -> str | None:
        """That of the literals, if the kernel asks for one."""
        if (wanted := self.options.literals) == "data":
            return "float64" if any(each.declares_double for each in arguments) else "float32"
        return None if wanted is None else literals.precision_name(wanted)

    def binary(
        self, arguments: Sequence[Argument], capability: int, *, lineinfo: bool = False, debug: bool = False
    ) -> Binary:
        checks = self._checks(lineinfo, debug)
        key = self._binary_key(arguments, lineinfo, checks)
        return cached(self, key, capability, lambda: self._compile(arguments, capability, lineinfo, checks))

    def _checks(self, lineinfo: bool, debug: bool) -> Checks | None:
        """A variant with line numbers is only read, to say where a lint comes from."""
        if debug:
            return Checks.ALL
        if lineinfo:
            return None
        if self.options.boundscheck:
            return Checks.OUTSIDE_SHARED_MEMORY
        return Checks.MARKED_FUNCTIONS if self.snapshot.has_checked_helpers else None

    def _binary_key(self, arguments: Sequence[Argument], lineinfo: bool, checks: Checks | None) -> Hashable:
        return self.key(arguments), (lineinfo or checks) and (self.snapshot.locations, lineinfo, checks, _checkers())

    def work_to_compile(self, arguments: Sequence[Argument], capability: int) -> int:
        """A rough measure, in bytes of Python's code; 0 if the disk cache has the variant, or cannot have it."""
        name = _cache_name(self._binary_key(arguments, False, self._checks(False, False)), capability, self.options)
        if not self.snapshot.is_cacheable or disk_cache.read(name) is not None:
            return 0
        return sum(len(helper.function.__code__.co_code) for helper in self.snapshot.helpers.values())

    def lowered(
        self, arguments: Sequence[Argument], capability: int, *, lineinfo: bool = False, checks: Checks | None = None
    ) -> compat.Lowered:
        """The kernel as LLVM IR."""
        snapshot, options, precision = self.snapshot, self.options, self._precision(arguments)

        def wrap(helper: Helper, copy: FunctionType) -> Any:
            if precision:
                literals.mark(copy, precision)
            return compat.device_function(copy, inline=helper.inline, fastmath=options.fastmath, lineinfo=lineinfo)

        settings = capability, options.fastmath, precision
        diagnosis.refuse_random_numbers(self.signature.kernel, snapshot)
        plain = doubles.tracing() if lineinfo else nullcontext(_helpers.setdefault(settings, {}))
        with (
            uninterrupted(),
            _lock,
            lowering_hooks.checking(snapshot, settings, checks) if checks else plain as copies,
        ):
            if len(copies) > _MAX_HELPERS:
                copies.clear()
            try:
                body = dependencies.private_copy(snapshot.root, copies, wrap)
                entry, types = _entry(self.signature, arguments, body, precision, options)
                return compat.lower_entry(
                    entry,
                    types,
                    capability,
                    helpers=[copies[each.digest] for each in snapshot.helpers.values() if each.digest in copies],
                    finish_module=ptx.finish_module,
                    fastmath=options.fastmath,
                    lineinfo=lineinfo,
                    launch_bounds=options.launch_bounds,
                )
            except Exception as error:
                # A copy that stayed would carry its line numbers into the next error.
                copies.clear()
                raise diagnosis.explain(self.signature.kernel, error, arguments, snapshot) from None

    def _compile(self, arguments: Sequence[Argument], capability: int, lineinfo: bool, checks: Checks | None) -> Binary:
        name, options = self.signature.kernel, self.options
        tensor_maps = sum(each.parameter.is_tensor_map for each in arguments)
        if tensor_maps and capability < _FIRST_TENSOR_MAP_CAPABILITY:
            raise CompileError(f"{name} takes a tensor map, which needs sm_90 or newer, not sm_{capability}")
        lowered = self.lowered(arguments, capability, lineinfo=lineinfo, checks=checks)
        if checks:
            gpu_checks.define_checks(lowered.modules)
        try:
            code, *more = compat.to_ptx(lowered, capability, fastmath=options.fastmath, lineinfo=lineinfo)
        except Exception as error:
            raise diagnosis.explain(name, error, arguments, self.snapshot) from None
        # Profilers then show the kernel's own name, and ours tells its variants apart by the rest.
        plain = re.sub(r"\W", "_", name, flags=re.ASCII) + "_kernel_" + disk_cache.name_for(self.key(arguments))[:8]
        code = _with_maps_by_value(code.replace(lowered.symbol, plain), plain, tensor_maps)
        binary = assemble(name, plain, [code, *more], capability, options)
        return binary._replace(log=binary.log + doubles.as_log(lowered.modules))


def place_of(function: Any) -> str:
    code = function.__code__
    is_cell = re.search(r"ipykernel_\d+|<ipython-input", code.co_filename)
    return f"a cell, line {code.co_firstlineno}" if is_cell else f"{code.co_filename}:{code.co_firstlineno}"


def cached(source: Any, key: Any, capability: int, build: Callable[[], Binary]) -> Binary:
    if problem := compat.compiler_problem():
        raise ModuleNotFoundError(f"cannot compile for a GPU: {problem}. {compiler_advice()}")
    name = _cache_name(key, capability, source.options)
    if (stored := disk_cache.read(name)) is not None:
        return Binary.from_bytes(stored)
    # The compiler runs Python inside callbacks and finalisers, which would swallow a KeyboardInterrupt.
    with uninterrupted(), compiling(), compat.without_collections():
        binary = build()
        source.compiles += 1
        disk_cache.write(name, binary.to_bytes())
    return binary


def _cache_name(key: Any, capability: int, options: Options) -> str:
    target = capability, assembled_for(capability), options.arch and (options.arch, ptxas.version())
    return disk_cache.name_for((key, target, _toolchain()))


def assemble(name: str, symbol: str, files: Sequence[str], capability: int, options: Options) -> Binary:
    if options.only_capability not in (None, capability):
        raise CompileError(f'{name} has arch="{options.arch}", so it cannot be compiled for sm_{capability}')
    try:
        if options.arch:
            cubin, log = ptxas.assemble(files[0], options.arch, options.max_registers)
        else:
            cubin, log = compat.assemble(files, assembled_for(capability), options.max_registers)
    except ValueError as error:
        raise CompileError(f"{name} does not assemble for sm_{capability}:\n{error}") from None
    return Binary(symbol, files[0], log, cubin)


def _with_maps_by_value(code: str, symbol: str, count: int) -> str:
    """Turn the first parameters, which Numba knows as addresses, into CUDA's `__grid_constant__` tensor maps."""
    for name in (f"{symbol}_param_{position}" for position in range(count)):
        code = re.sub(rf"\.param \.[ub]64 {name}\b", f".param .align {MAP_ALIGNMENT} .b8 {name}[{MAP_BYTES}]", code)
        load = rf"ld\.param\.[ub]64\s+(%\w+), \[{name}\];"
        code = re.sub(load, rf"mov.b64 \1, {name}; cvta.param.u64 \1, \1;", code)
        if re.search(rf"\[{name}\b", code):
            raise CompileError(f"{symbol} uses part of a tensor map's address; pass all 64 bits to an instruction")
    return code


@functools.cache
def _checkers() -> str:
    modules = gpu_checks, doubles, failures, instrumentation, lowering_hooks, subscripts
    texts = [Path(str(module.__file__)).read_bytes() for module in modules]
    return hashlib.sha256(b"".join(texts)).hexdigest()


@functools.cache
def _toolchain() -> tuple[Any, ...]:
    paths = *sorted(Path(ptx.__file__).parent.glob("*.py")), compat.__file__, __file__
    texts = b"".join(Path(str(path)).read_bytes() for path in paths)
    return compat.compiler_version(), sys.version_info[:2], np.__version__, hashlib.sha256(texts).hexdigest()


def _entry(
    signature: Signature, arguments: Sequence[Argument], body: Any, precision: str | None, options: Options
) -> tuple[FunctionType, list[Any]]:
    """The real kernel: it supplies the constants, cuts up the shared memory, rebuilds tuples and calls the body."""
    scope = {"__name__": __name__, "body": body, "cuda": cuda, "view": ptx.view, "byte": np.uint8}
    types: dict[str, Any] = {}
    maps: dict[str, Any] = {}
    expressions = []
    alignments = [each.parameter.alignment for each in arguments if each.parameter.kind is Kind.SHARED]
    is_padded = not options.arch and any(each > SHARED_ALIGNMENT for each in alignments)  # see Call.after_static_shared
    for position, (parameter, value) in enumerate(arguments):
        name = expression = f"argument{position}"
        if parameter.kind is Kind.CONST:
            scope[name] = literals.rounded(value, precision) if precision and parameter.is_like_literal else value
        elif parameter.kind is Kind.SHARED:
            scope[name] = compat.element_type(parameter.dtype)
            types |= {f"{name}_offset": compat.types.uint32, f"{name}_length": compat.types.uint32}
            # Saying that the first array starts at zero lets the compiler fold its addresses.
            is_first = not any(each.parameter.kind is Kind.SHARED for each in arguments[:position])
            expression = f"view(shared, {0 if is_first and not is_padded else name + '_offset'}, {name}_length, {name})"
        elif parameter.is_tensor_map:
            maps[name] = compat.types.uint64
        elif parameter.kind in ARRAYS:
            readonly = parameter.kind is Kind.IN
            types[name] = compat.array_type(
                parameter.dtype, len(value.shape), strided=parameter.strided, readonly=readonly
            )
        else:
            types[name] = compat.element_type(parameter.dtype)
        expressions.append(expression)

    def group(group: Group, items: list[str]) -> str:
        maker = ""
        if group.named:
            maker = f"record{len(scope)}"
            scope[maker] = group.named
        return f"{maker}({''.join(f'{item}, ' for item in items)})"

    types = maps | types
    prologue = ""
    if alignments:
        prologue = f"shared = cuda.shared.array(0, byte, alignment={max(SHARED_ALIGNMENT, *alignments)}); "
    text = f"def entry({', '.join(types)}): {prologue}return body({', '.join(signature.rebuild(expressions, group))})"
    # Numba gives an inlined body the entry's file name, so the entry claims the body's first line.
    place = body.py_func.__code__
    exec(compile("\n" * (place.co_firstlineno - 1) + text, place.co_filename, "exec"), scope)
    return scope["entry"], list(types.values())
