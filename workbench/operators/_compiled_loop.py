"""Running a Numba function on the runtime's thread pool, with no Python between the indices.

The pool calls a plain C function, `step(record, index)`. A Numba `cfunc` could be that function, but it takes no
arrays, and it prints and drops exceptions, which would leave an output half written. So `step` is generated for each
body: it takes the body's arguments from a record on the caller's stack, and leaves the first exception there.
"""

import functools
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.ccallback import CFunc
from numba.core.registry import CPUDispatcher
from numba.extending import intrinsic

from workbench.operators._native.api import address_of, api
from workbench_kernels.compiling import cpu_checks, dependencies
from workbench_kernels.compiling.dependencies import Helper, Snapshot

_WORD, _BYTES = ir.IntType(64), ir.IntType(8).as_pointer()
_STEP = ir.FunctionType(ir.VoidType(), [_BYTES, _WORD])
_PARALLEL_FOR = ir.FunctionType(_WORD, [_WORD, _STEP.as_pointer(), _WORD, _WORD, _BYTES])
_CODE, _EXCEPTION, _ARGUMENTS = range(3)  # the record's fields; the code is Numba's, and 0 until a call has raised

_copies: dict[Any, tuple[Snapshot, Any]] = {}


def accepts(body: Any) -> bool:
    return isinstance(body, CPUDispatcher | CFunc)


def run(context: int, total: int, batches: int, body: Any, arguments: tuple[Any, ...]) -> int:
    """Returns the runtime's status. A `cfunc` is `void(data, index)`, and `data` points at its one argument."""
    if isinstance(body, CFunc):
        if len(arguments) > 1 or not all(isinstance(each, np.ndarray) for each in arguments):
            raise TypeError("arguments of a cfunc body must be at most one NumPy array, which it gets a pointer to")
        address = np.uintp(arguments[0].ctypes.data if arguments else 0)
        return int(_run(_parallel_for(), context, total, batches, _with_index_first(body), (address,)))
    # One of Numba's thread pools aborts the process when two threads enter it, and object mode needs the GIL.
    if option := next(filter(body.targetoptions.get, ("parallel", "forceobj")), None):
        raise TypeError(
            f"body cannot be compiled with {option}=True: use a plain @njit, and par_for brings the threads"
        )
    try:
        return int(_run(_parallel_for(), context, total, batches, _current_copy(body), arguments))
    except SystemError:  # which is what Python makes of a failure whose exception was left on another thread
        if not cpu_checks.latest_native_error:
            raise
        raise cpu_checks.latest_native_error[0] from None


def _current_copy(body: Any) -> Any:
    """A copy of the body and its helpers as they now stand, each with its own options and signatures.

    Each gets the checks, unless it or the body opts out.
    """
    if (made := _copies.get(body)) and made[0].is_current():
        return made[1]
    snapshot, declared = Snapshot(body.py_func), []
    snapshot.root.named_as = body

    def wrap(helper: Helper, copy: FunctionType) -> Any:
        given = helper.named_as if isinstance(helper.named_as, CPUDispatcher) else njit(copy)
        if given.targetoptions.get("parallel"):
            return given
        if any(each.targetoptions.get("boundscheck") is False for each in (body, given)):
            dispatcher = CPUDispatcher(copy, given.locals, given.targetoptions)
        else:
            options = given.targetoptions | {"boundscheck": True}
            dispatcher = CPUDispatcher(copy, given.locals, options, cpu_checks.Pipeline)
        if not given._can_compile:
            declared.append((dispatcher, given.nopython_signatures))
        return dispatcher

    root = dependencies.private_copy(snapshot.root, {}, wrap)
    for dispatcher, signatures in reversed(declared):
        for signature in signatures:
            dispatcher.compile(signature)
        dispatcher.disable_compile()
    _copies[body] = snapshot, root
    return root


@functools.cache
def _parallel_for() -> int:
    return address_of(api.KernelContext_ParallelFor)


@functools.cache
def _with_index_first(callback: Any) -> Any:
    parameters = callback._sig.args
    if len(parameters) != 2 or parameters[0] != types.voidptr or not isinstance(parameters[1], types.Integer):
        raise TypeError(f'a cfunc body must have the signature "void(voidptr, uintp)", got {callback._sig}')
    compiled = njit(callback._sig)(callback.__wrapped__)

    @njit
    def body(index: int, data: int) -> None:
        compiled(data, index)

    return body


@njit(nogil=True)
def _run(parallel_for: int, context: int, total: int, batches: int, body: Any, arguments: Any) -> int:
    return _loop(parallel_for, context, total, batches, body, arguments)  # type: ignore[call-arg]


@intrinsic
def _loop(typing: Any, parallel_for: Any, context: Any, total: Any, batches: Any, body: Any, arguments: Any) -> Any:
    signature = body.get_call_type(typing, (types.intp, *arguments), {})

    def generate(target: Any, builder: Any, _: Any, values: Any) -> Any:
        packed = values[-1]
        record_type = ir.LiteralStructType([cgutils.int32_t, _BYTES, packed.type])
        step, exception_type = _define_step(target, builder.module, record_type, body, signature, arguments)
        record = cgutils.alloca_once(builder, record_type)
        builder.store(cgutils.int32_t(0), _field(builder, record, _CODE))
        builder.store(packed, _field(builder, record, _ARGUMENTS))
        function = builder.inttoptr(values[0], _PARALLEL_FOR.as_pointer())
        status = builder.call(function, [values[1], step, values[2], values[3], builder.bitcast(record, _BYTES)])
        code = builder.load(_field(builder, record, _CODE))
        with cgutils.if_unlikely(builder, cgutils.is_true(builder, code)):
            exception = builder.bitcast(builder.load(_field(builder, record, _EXCEPTION)), exception_type)
            target.call_conv.return_status_propagate(builder, SimpleNamespace(code=code, excinfoptr=exception))
        return status

    return types.intp(types.intp, types.intp, types.intp, types.intp, body, arguments), generate


def _define_step(target: Any, module: Any, record_type: Any, body: Any, signature: Any, arguments: Any) -> Any:
    """The function that the pool calls, and LLVM's type for the exception that it may leave."""
    compiled = body.dispatcher.overloads[signature.args]
    target.add_linking_libs([compiled.library])
    step = ir.Function(module, _STEP, module.get_unique_name("step"))
    step.linkage = "internal"
    builder = ir.IRBuilder(step.append_basic_block())
    record = builder.bitcast(step.args[0], record_type.as_pointer())
    code_at = _field(builder, record, _CODE)
    with cgutils.if_unlikely(builder, cgutils.is_true(builder, builder.load_atomic(code_at, "monotonic", 4))):
        builder.ret_void()

    values = [step.args[1], *cgutils.unpack_tuple(builder, builder.load(_field(builder, record, _ARGUMENTS)))]
    given = zip(values, (types.intp, *arguments), signature.args, strict=True)
    converted = [target.cast(builder, *each) for each in given]
    status, result = target.call_internal_no_propagate(builder, compiled.fndesc, signature, converted)
    with builder.if_else(status.is_error, likely=False) as (raised, returned):
        with raised:
            exchange = builder.cmpxchg(code_at, cgutils.int32_t(0), status.code, "monotonic")
            with builder.if_then(builder.extract_value(exchange, 1)):
                builder.store(builder.bitcast(status.excinfoptr, _BYTES), _field(builder, record, _EXCEPTION))
        with returned:
            target.nrt.decref(builder, signature.return_type, result)
    builder.ret_void()
    return step, status.excinfoptr.type


def _field(builder: Any, record: Any, position: int) -> Any:
    return cgutils.gep_inbounds(builder, record, 0, position)
