"""The one decorator for compiled CPU code.

    @cpu.compiled(fastmath={"contract"})
    def scale(factor, x, y):
        for i in range(len(x)):
            y[i] = rounded(factor * x[i])      # a helper is any plain Python function

Numba's own cache watches only the file that defines a function, so it would miss an edit to a helper or a constant.
This one is keyed on a snapshot of all the code and values that the function reaches, which also lets closures and
notebook functions be cached. A compiled function releases the GIL, so callers bring their own threads. Division by
zero gives what NumPy gives. A bad index or endless recursion raises, and Ctrl-C ends a loop (see `cpu_checks`).
"""

import contextlib
import functools
import hashlib
import pickle
import sys
from collections.abc import Callable, Set
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple, overload

import llvmlite
import numba
import numpy as np
from numba.core import caching, compiler, serialize, sigutils
from numba.core.compiler_lock import global_compiler_lock

from workbench_kernels.compiling import compat, cpu_checks, dependencies, disk_cache, subscripts
from workbench_kernels.compiling.dependencies import Helper, Snapshot
from workbench_kernels.interrupts import uninterrupted

_MAX_HELPERS = 1024


class Options(NamedTuple):
    fastmath: tuple[str, ...]
    allocates: bool
    inline: bool
    boundscheck: bool


# Typed helpers are shared between the functions that have the same options.
_helpers: dict[Options, dict[str, Any]] = {}


class Compiled:
    """A function that is compiled at its first call, and again after anything that it refers to has been redefined."""

    def __init__(self, function: FunctionType, options: Options) -> None:
        functools.update_wrapper(self, function)
        self.py_func, self.cpu_options = function, options
        self._latest: tuple[Snapshot, Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        return self.dispatcher(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.py_func, self.cpu_options)

    @property
    def dispatcher(self) -> Any:
        """Numba's dispatcher for the code as it stands now. Later redefinitions do not reach this one."""
        return self.latest()[1]

    def latest(self) -> tuple[Snapshot, Callable[..., Any]]:
        """The dispatcher, after the snapshot that tells when it is out of date."""
        latest = self._latest
        if latest is None or not latest[0].is_current():
            with global_compiler_lock:
                snapshot = Snapshot(self.py_func)
                is_unchanged = latest is not None and latest[0].root.digest == snapshot.root.digest
                dispatcher = latest[1] if latest and is_unchanged else _build(snapshot, self.cpu_options)
                latest = self._latest = snapshot, dispatcher
        return latest


@overload
def compiled(function: Callable[..., Any], /) -> Compiled: ...
@overload
def compiled(
    *, fastmath: Set[str] = ..., allocates: bool = ..., inline: bool = ..., boundscheck: bool = ...
) -> Callable[[Callable[..., Any]], Compiled]: ...
def compiled(
    function: Any = None,
    /,
    *,
    fastmath: Set[str] = frozenset(),
    allocates: bool = True,
    inline: bool = False,
    boundscheck: bool = True,
) -> Any:
    """Compile a function for the CPU. It takes positional arguments only.

    Plain helpers are inlined, and take the options of the function that Python called. A helper that is itself
    `compiled` keeps its own.

    Args:
        fastmath: LLVM's flags, such as {"contract"}, or {"contract", "reassoc"} to let a sum use SIMD.
        allocates: False turns off reference counting, which is costly where many arrays are passed around in an
            inner loop. The function can then neither make nor return arrays.
        inline: Whether to inline this function where it is a helper.
        boundscheck: Whether a bad index or endless recursion raises, and Ctrl-C ends a loop. False is quicker, and
            lets a loop use SIMD, but a mistake can then kill Python.
    """
    options = Options(tuple(sorted(fastmath)), allocates, inline, boundscheck)
    return functools.partial(Compiled, options=options) if function is None else Compiled(function, options)


def _build(snapshot: Snapshot, options: Options) -> Any:
    inherited = options._replace(inline=True)
    # Checks name their lines, which a digest does not cover, so checked helpers are not shared.
    has_checks = options.boundscheck or any(
        each.options and each.options.boundscheck for each in snapshot.helpers.values()
    )
    places = snapshot.locations if has_checks else ""

    def wrap(helper: Helper, copy: FunctionType) -> Any:
        is_entry = helper is snapshot.root
        own = options if is_entry else helper.options or inherited
        # Symbols are named after the function. Cached code from two processes must not give one name two meanings.
        copy.__qualname__ = f"{copy.__name__}_{disk_cache.name_for((helper.digest, own, inherited, places))[:12]}"
        is_checked = own.boundscheck or dependencies.is_checked(copy)
        return numba.njit(
            copy,
            nogil=True,
            error_model="numpy",
            fastmath=set(own.fastmath) or False,
            forceinline=own.inline and not is_entry,
            inline="always" if helper.inline and not is_entry else "never",
            no_cpython_wrapper=not is_entry,
            no_cfunc_wrapper=True,
            _nrt=own.allocates,
            boundscheck=is_checked,  # for an index that is itself an array
            pipeline_class=cpu_checks.Pipeline if is_checked else compiler.Compiler,
        )

    copies = {} if has_checks else _helpers.setdefault(inherited, {})
    if len(copies) > _MAX_HELPERS:
        copies.clear()
    dispatcher = dependencies.private_copy(snapshot.root, copies, wrap)
    del copies[snapshot.root.digest]  # as a helper it would need other options
    if not numba.config.DISABLE_JIT:
        dispatcher.compile = uninterrupted()(compat.without_collections()(dispatcher.compile))
        if snapshot.is_cacheable:
            dispatcher._cache = _DiskCache((snapshot.root.digest, options, places))
    return dispatcher


class _DiskCache(caching.NullCache):
    """The dispatcher asks it before compiling, and tells it afterwards."""

    def __init__(self, code: Any) -> None:
        self._code = code

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        if (data := disk_cache.read(self._name(signature, context.codegen()))) is None:
            return None
        try:
            result = compiler.CompileResult._rebuild(context, *pickle.loads(data))
        except Exception:  # for example, a module that it names is gone
            return None
        # A named tuple that a notebook defined comes back as another class.
        return result if result.signature.args == tuple(sigutils.normalize_signature(signature)[0]) else None

    def save_overload(self, signature: Any, result: Any) -> None:
        # Addresses, such as those of a function given as an argument, mean nothing in another process.
        if result.library.has_dynamic_globals or " at 0x" in repr(signature):
            return
        with contextlib.suppress(Exception):
            disk_cache.write(self._name(signature, result.codegen), serialize.dumps(result._reduce()))

    def _name(self, signature: Any, codegen: Any) -> str:
        types = [_describe_type(each) for each in sigutils.normalize_signature(signature)[0]]
        settings = numba.config.BOUNDSCHECK, repr(numba.config.OPT), numba.config.LOOP_VECTORIZE
        return disk_cache.name_for((self._code, repr(signature), types, codegen.magic_tuple(), settings, _toolchain()))


def _describe_type(kind: Any) -> Any:
    """What a type's name leaves out: the fields of a named tuple."""
    if isinstance(kind, numba.types.BaseTuple):
        return getattr(kind, "fields", ()), [_describe_type(each) for each in kind]
    return None


@functools.cache
def _toolchain() -> tuple[str, ...]:
    paths = __file__, cpu_checks.__file__, dependencies.__file__, subscripts.__file__
    text = b"".join(Path(each).read_bytes() for each in paths)
    return numba.__version__, llvmlite.__version__, np.__version__, sys.version, hashlib.sha256(text).hexdigest()
