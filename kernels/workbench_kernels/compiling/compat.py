"""Every numba-cuda workaround and private name, so that another compiler can replace it in one place.

This module also imports where only Numba's own `numba.cuda` exists, which is enough for the simulator.
"""

import contextlib
import functools
import gc
import importlib.util
import operator
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir as llvm

# numba-cuda 0.30.4 registers np.row_stack, which NumPy 2.5 removed, and then compiles nothing.
if not hasattr(np, "row_stack"):
    setattr(np, "row_stack", np.vstack)  # noqa: B010

from numba import cuda, types
from numba.core.errors import NumbaError
from numba.cuda.extending import intrinsic

from workbench_kernels.interrupts import uninterrupted

__all__ = ["NumbaError", "intrinsic", "types"]

_target = threading.local()
_type_sizes: dict[str, int] = {}


@functools.cache
def compiler_problem() -> str | None:
    """Why kernels cannot be compiled for a GPU here, or None."""
    if importlib.util.find_spec("numba_cuda") is None:
        return "numba-cuda is not installed"
    try:
        compiler_version()
    except Exception as error:
        return f"the CUDA compiler's libraries do not load ({type(error).__name__}: {str(error).splitlines()[0]})"
    return None


@functools.cache
@uninterrupted()  # an import can swallow Ctrl-C
def compiler_version() -> str:
    import numba
    import numba_cuda
    from cuda.bindings import nvjitlink
    from numba.cuda.cudadrv import nvvm

    versions = numba.__version__, numba_cuda.__version__, nvvm.NVVM().get_version(), nvjitlink.version()
    return "numba {}, numba-cuda {}, NVVM {}, nvJitLink {}".format(*versions)


def cuda_major() -> int:
    """The CUDA version of the compiler's libraries: 12 or 13."""
    from cuda.bindings import nvjitlink

    return int(nvjitlink.version()[0])


def target_capability() -> int:
    """The architecture being compiled for: 90 for sm_90."""
    return int(getattr(_target, "capability", 90))


def element_type(dtype: np.dtype) -> Any:
    from numba.cuda.np.numpy_support import from_dtype

    return from_dtype(dtype)


def array_type(dtype: np.dtype, rank: int, *, strided: bool, readonly: bool) -> Any:
    return types.Array(element_type(dtype), rank, "A" if strided else "C", readonly=readonly)


def float_format(element: Any) -> str | None:
    return {"float32": "f32", "float16": "f16", "__nv_bfloat16": "bf16"}.get(element.name)


def unwrap(value: Any) -> tuple[FunctionType, bool] | None:
    """The Python function inside a jitted or plain helper, and whether Numba is to inline it before typing."""
    if isinstance(value, FunctionType):
        return None if extension_sources(value) else (value, getattr(value, "inline_before_typing", False))
    if hasattr(type(value), "targetdescr") and isinstance(getattr(value, "py_func", None), FunctionType):
        return value.py_func, value.targetoptions.get("inline") in ("always", True)
    return None


def extension_sources(value: Any) -> list[FunctionType]:
    """The functions that generate the code of an `@intrinsic`, or of a function with `@overload`s."""
    if type(value).__name__ == "_Intrinsic":
        return [value._defn]
    from numba.core.typing.templates import builtin_registry

    registered = list(builtin_registry.globals)
    if importlib.util.find_spec("numba_cuda") is not None:
        from numba.cuda.typing.templates import builtin_registry as cuda_registry

        registered += cuda_registry.globals
    templates = [template for key, kind in registered if key is value for template in getattr(kind, "templates", ())]
    sources = [template._overload_func for template in templates if hasattr(template, "_overload_func")]
    # register_jitable's overload only hands back the function, which is then an ordinary helper.
    return [source for source in sources if source.__name__ != "ov_wrap"]


class FrontEnd(NamedTuple):
    """What it takes to rewrite a function's IR. numba-cuda has a copy of Numba's front end, with its own classes."""

    ir: Any
    rewrites: Any
    extending: Any
    intrinsic: Any
    build_definitions: Any
    is_cuda: bool


def front_ends() -> list[FrontEnd]:
    found = []
    for package in ("numba", "numba.cuda") if importlib.util.find_spec("numba_cuda") else ("numba",):
        ir, rewrites, extending, utilities = (
            importlib.import_module(f"{package}.{name}")
            for name in ("core.ir", "core.rewrites", "extending", "core.ir_utils")
        )
        found.append(
            FrontEnd(ir, rewrites, extending, extending.intrinsic, utilities.build_definitions, package != "numba")
        )
    return found


def device_function(function: FunctionType, *, inline: bool, fastmath: bool, lineinfo: bool) -> Any:
    options = {"inline": "always"} if inline else {"forceinline": True}
    return cuda.jit(function, device=True, fastmath=fastmath, lineinfo=lineinfo, **options)


class Lowered(NamedTuple):
    """A kernel as LLVM IR, before any compiler for a device has seen it."""

    symbol: str
    modules: list[Any]  # of llvmlite.ir
    linking_files: list[Any]


def lower_entry(
    entry: FunctionType,
    argument_types: Sequence[Any],
    capability: int,
    *,
    helpers: Iterable[Any],
    finish_module: Callable[[Any], None],
    fastmath: bool,
    lineinfo: bool,
    launch_bounds: tuple[int, ...] | None,
) -> Lowered:
    """Type a kernel and lower it, without a GPU. A capability of 0 stands for the simulator."""
    from numba.cuda import compiler
    from numba.cuda.core.compiler_lock import global_compiler_lock
    from numba.cuda.cudadrv import nvvm

    cc = divmod(capability or 99, 10)  # Numba keeps overloads by this, and the simulator's must be its own
    options: dict[str, Any] = {"fastmath": fastmath, "opt": 3}
    with global_compiler_lock, warnings.catch_warnings(), without_collections():
        warnings.filterwarnings("ignore", ".*Could not find source for function")  # it may begin with a colour
        _target.capability = capability
        with _workarounds(cc):
            result = compiler.compile_cuda(
                entry, None, tuple(argument_types), lineinfo=lineinfo, fastmath=fastmath, nvvm_options=options, cc=cc
            )
        if result.signature.return_type != types.none:
            raise NumbaError("a kernel cannot return a value; store it in an Out array")
        _refuse_atomics_on_readonly([result, *(each for helper in helpers for each in helper.overloads.values())])
        symbol = result.fndesc.llvm_func_name
        function = result.library.get_function(symbol)
        compiler.kernel_fixup(function, False)
        nvvm.set_launch_bounds(function, launch_bounds)
        # numba-cuda lists a helper's module once for every path that reaches it.
        modules = list({id(module): module for module in result.library.modules}.values())
        for module in modules:
            finish_module(module)
    return Lowered(symbol, modules, list(result.library._linking_files))


def compiler_lock() -> Any:
    """While a thread holds it, no other is compiling."""
    from numba.cuda.core.compiler_lock import global_compiler_lock

    return global_compiler_lock


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """The compiler makes millions of objects, and Python's collector would spend a sixth of the time on them."""
    if not gc.isenabled():  # the user's choice, or another thread's, which may enable it at any moment
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()


@contextlib.contextmanager
def _workarounds(cc: tuple[int, int]) -> Iterator[None]:
    """Changes to numba-cuda for the length of one compilation. Only `reshape` changes the code that it makes."""
    from numba.cuda import cudaimpl, dispatcher, lowering
    from numba.cuda.core import base, inline_closurecall, ir, targetconfig

    find_line, inline, measure, allocate = (
        lowering.get_func_def_lineno,
        inline_closurecall.InlineWorker.inline_function,
        base.BaseContext.get_abi_sizeof,
        cudaimpl._generic_array,
    )

    find_function, type_call = base.BaseContext.get_function, types.Function.get_call_type
    operator_types: dict[Any, Any] = {}

    def type_operators_once(function: Any, context: Any, arguments: Any, keywords: Any) -> Any:
        """Each use of an operator tries all of NumPy's rules for it, in every round of typing and again in lowering."""
        is_operator = getattr(function.typing_key, "__module__", None) == operator.add.__module__
        if keywords or not (is_operator and all(isinstance(each, types.Number) for each in arguments)):
            return type_call(function, context, arguments, keywords)
        if (key := (function, context, *arguments)) not in operator_types:
            operator_types[key] = type_call(function, context, arguments, keywords)
        return operator_types[key]

    def function_for(context: Any, function: Any, signature: Any, *more: Any, **keywords: Any) -> Any:
        key = getattr(function, "typing_key", None)
        if key is np.ravel or key in ("array.reshape", "array.ravel"):
            return lambda builder, values, loc=None: _reshape(context, builder, signature.as_function(), values)
        return find_function(context, function, signature, *more, **keywords)

    def line_of(function: FunctionType) -> Any:
        try:
            return find_line(function)
        except SyntaxError:  # a lambda's source may be half of a statement
            return function.__code__.co_firstlineno

    def inline_uncopied(*arguments: Any, **keywords: Any) -> Any:
        """The IR was made for this one call, yet each block is copied twice, with all of the function's variables."""
        with _replaced(ir.Block, "__deepcopy__", lambda block, memo: block):
            return inline(*arguments, **keywords)

    def size_of(context: Any, kind: Any) -> int:
        """Each measurement parses a module of LLVM IR."""
        if "%" in (text := str(kind)):  # a name, which another module may define otherwise
            return int(measure(context, kind))
        if text not in _type_sizes:
            _type_sizes[text] = measure(context, kind)
        return _type_sizes[text]

    def allocate_bfloat16_too(*arguments: Any, **keywords: Any) -> Any:
        """The list of the types that a shared or a local array may have lacks bfloat16."""
        with _replaced(cuda.types, "number_domain", cuda.types.number_domain | {cuda.types.bfloat16}):
            return allocate(*arguments, **keywords)

    with (
        # Device functions ask for the current device even when the architecture is given.
        _replaced(dispatcher, "get_current_device", lambda: SimpleNamespace(compute_capability=cc)),
        _replaced(lowering, "get_func_def_lineno", line_of),
        _replaced(inline_closurecall.InlineWorker, "inline_function", inline_uncopied),
        _replaced(base.BaseContext, "get_abi_sizeof", size_of),
        _replaced(base.BaseContext, "get_function", function_for),
        _replaced(types.Function, "get_call_type", type_operators_once),
        _replaced(cudaimpl, "_generic_array", allocate_bfloat16_too),
        # Every look-up of an overload compares the compiler's flags, property by property.
        _replaced(targetconfig.TargetConfig, "values", lambda flags: _default_flags(flags.__class__) | flags._values),
    ):
        yield


def _reshape(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
    """Numba's `reshape` and `ravel` call C++ that only cuda.jit links, and pass it the shapes in local memory."""
    from numba.cuda import cgutils

    if signature.args[0].layout != "C":
        raise NumbaError("a kernel can reshape or ravel only a C-contiguous array, as any other would need a copy")
    array = context.make_array(signature.args[0])(context, builder, values[0])
    given = list(zip(values[1:], signature.args[1:], strict=True)) or [(array.nitems, types.int64)]
    if isinstance(given[0][1], types.BaseTuple):
        given = list(zip(cgutils.unpack_tuple(builder, given[0][0]), given[0][1], strict=True))
    lengths = [context.cast(builder, value, kind, types.int64) for value, kind in given]
    zero, one = llvm.IntType(64)(0), llvm.IntType(64)(1)

    # A negative length stands for what the others leave. Two of them are an error.
    are_open = [builder.icmp_signed("<", each, zero) for each in lengths]
    open_axes, known = zero, one
    for length, is_open in zip(lengths, are_open, strict=True):
        open_axes = builder.add(open_axes, builder.zext(is_open, zero.type))
        known = builder.mul(known, builder.select(is_open, one, length))
    left = builder.udiv(array.nitems, builder.select(builder.icmp_signed("==", known, zero), one, known))
    shape = [builder.select(is_open, left, length) for length, is_open in zip(lengths, are_open, strict=True)]
    is_resized = builder.icmp_signed("!=", functools.reduce(builder.mul, shape, one), array.nitems)
    with builder.if_then(builder.or_(is_resized, builder.icmp_signed(">", open_axes, one)), likely=False):
        message = "reshape needs a shape with as many elements as the array, in which at most one length is -1"
        context.fndesc.call_conv.return_user_exc(builder, ValueError, (message,))

    strides = [functools.reduce(builder.mul, shape[axis + 1 :], array.itemsize) for axis in range(len(shape))]
    result = context.make_array(signature.return_type)(context, builder)
    context.populate_array(result, data=array.data, shape=shape, strides=strides, itemsize=array.itemsize, meminfo=None)
    return result._getvalue()


@functools.cache
def _default_flags(kind: Any) -> dict[str, Any]:
    return {name: option.default for name, option in kind.options.items()}


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is None:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def to_ptx(lowered: Lowered, capability: int, *, fastmath: bool, lineinfo: bool) -> list[str]:
    """The kernel's PTX, followed by any PTX that it needs."""
    from numba.cuda.core.compiler_lock import global_compiler_lock
    from numba.cuda.cudadrv import nvrtc, nvvm
    from numba.cuda.cudadrv.linkable_code import LinkableCode

    with global_compiler_lock:  # kernels share their helpers' modules
        texts = [str(module) for module in lowered.modules]
    cc = divmod(capability, 10)
    options = {"fastmath": fastmath, "opt": 3, "arch": f"compute_{capability}"}
    linked = [LinkableCode.from_path_or_obj(each) for each in lowered.linking_files]
    codes = [each.data for each in linked if each.kind != "cu"]
    if sources := [each for each in linked if each.kind == "cu"]:
        # 16-bit arithmetic is in C++ that numba-cuda ships; only link-time optimisation inlines it. That
        # refuses modules whose flags differ, and NVRTC marks this one as strict.
        texts = [text.replace('i32 2, !"Debug Info Version"', 'i32 1, !"Debug Info Version"') for text in texts]
        parts = [nvvm.compile_ir(texts, **options, **{"gen-lto": None})]
        parts += [nvrtc.compile(each.data, each.name, cc, ltoir=True)[0].code for each in sources]
        flags = [f"-arch=sm_{capability}", "-lto", "-ptx", *(["-lineinfo"] if lineinfo else [])]
        codes.insert(0, _link(parts, "LTOIR", flags)[0])
    else:
        codes.insert(0, nvvm.compile_ir(texts, **options))
    return [(code.decode() if isinstance(code, bytes) else code).strip("\0") for code in codes]


def _refuse_atomics_on_readonly(results: Iterable[Any]) -> None:
    """Numba refuses stores to a read-only array, but lets atomics through."""
    from numba.core.errors import TypingError

    for result in results:
        for call, signature in result.fndesc.calltypes.items():
            if getattr(call, "op", None) != "call" or signature is None or not signature.args:
                continue
            callee = getattr(result.fndesc.typemap.get(call.func.name), "typing_key", None)
            is_atomic = getattr(callee, "__qualname__", "").startswith("atomic.")
            if is_atomic and not getattr(signature.args[0], "mutable", True):
                raise TypingError("an atomic operation writes to a readonly array", loc=call.loc)


def assemble(ptx_files: Sequence[str], capability: int, max_registers: int | None) -> tuple[bytes, str]:
    """The cubin and the assembler's verbose log. The compiler's wheels bring nvJitLink but no ptxas."""
    # A hit in nvJitLink's own cache would leave the log empty.
    options = [f"-arch=sm_{capability}", "-verbose", "-no-cache", "-Xptxas=-v"]
    if max_registers is not None:
        options.append(f"-maxrregcount={max_registers}")
    return _link([ptx.encode() + b"\0" for ptx in ptx_files], "PTX", options)


def _link(inputs: Sequence[bytes], kind: str, options: list[str]) -> tuple[bytes, str]:
    from cuda.bindings import nvjitlink

    linker = nvjitlink.create(len(options), options)

    def read(what: str) -> bytes:
        buffer = bytearray(getattr(nvjitlink, f"get_{what}_size")(linker))
        if buffer:
            getattr(nvjitlink, f"get_{what}")(linker, buffer)
        return bytes(buffer)

    def log() -> str:
        return (read("error_log") + read("info_log")).replace(b"\0", b"\n").decode(errors="replace")

    try:
        for data in inputs:
            nvjitlink.add_data(linker, getattr(nvjitlink.InputType, kind), data, len(data), "kernel")
        nvjitlink.complete(linker)
        return read("linked_ptx" if "-ptx" in options else "linked_cubin"), log()
    except nvjitlink.nvJitLinkError as error:
        raise ValueError(log().strip() or str(error)) from None
    finally:
        nvjitlink.destroy(linker)


def simulated_cuda(grid: tuple[int, ...], block: tuple[int, ...]) -> Any:
    """What stands for the `cuda` module during one simulated launch."""
    from numba.cuda.simulator.kernelapi import FakeCUDAModule

    return FakeCUDAModule(grid, block, 0)


def simulate_block(body: Callable[[], None], simulated: Any, position: tuple[int, ...]) -> None:
    from numba.cuda.simulator.kernel import BlockManager

    simulated.shared._allocations.clear()
    BlockManager(body, tuple(simulated.gridDim), tuple(simulated.blockDim), False).run(position)
