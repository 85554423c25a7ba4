"""The checks in a user's compiled CPU code: of each index, of the stack in a recursion, and for Ctrl-C in a loop.

A check that fails takes the GIL and calls a function of this module, whose exception then passes up through the
compiled callers. A loop or a recursion calls `_poll` in the same way, about once a second, which lets Python run its
signal handlers. What a thread has to remember is in Python's thread-specific storage, which needs no GIL.
"""

import collections
import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import callconv, cgutils, compiler, compiler_machinery, lowering, typed_passes

from workbench_kernels import interrupts
from workbench_kernels.compiling import subscripts

_I32, _I64, _POINTER = ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()
_STACK_BYTES = 1 << 20 if sys.platform == "linux" else 1 << 18  # half of the least that a thread has there
# A loop of fewer turns, such as a hash's rounds, is left with no trace of the poll, and so can be unrolled.
_TURNS_BEFORE_POLLS, _TURNS_BETWEEN_POLLS = 256, 64
_POLLED_AT, _STACK_TOP = "workbench_polled_at", "workbench_stack_top"

# A thread that Python did not start loses its exception when it gives up the GIL.
latest_native_error: collections.deque[BaseException] = collections.deque(maxlen=1)


def _make_thread_storage(symbol: str) -> None:
    key = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_tss_alloc", ctypes.pythonapi))()
    ctypes.pythonapi.PyThread_tss_create(ctypes.c_void_p(key))
    binding.add_symbol(symbol, key)


_make_thread_storage(_POLLED_AT)
_make_thread_storage(_STACK_TOP)


def _raise(error: BaseException) -> None:
    if sys._getframe(1).f_back is None:
        latest_native_error.append(error)
    raise error


def _bad_index(path: str, line: int, name: str, axis: int, index: int, length: int) -> None:
    _raise(IndexError(f"{subscripts.out_of_bounds(name, index, length, axis)}\n{subscripts.quote(path, line)}"))


def _too_deep(path: str, line: int) -> None:
    _raise(RecursionError(f"the recursion is too deep, or has no end\n{subscripts.quote(path, line)}"))


def _poll(path: str, line: int) -> None:
    if interrupts.should_stop():
        _raise(interrupts.Stopped(subscripts.quote(path, line)))


class _CheckedLower(lowering.Lower):
    def pre_lower(self) -> None:
        super().pre_lower()
        self._loop_ends = subscripts.loop_ends(self)
        self._turns = cgutils.alloca_once_value(self.builder, _I64(0))

    def lower_function_body(self) -> Any:
        """Numba's own errors, as for an index beyond a tuple, get the user's line too."""
        plainly = callconv.CPUCallConv.return_user_exc

        def with_line(
            convention: Any, builder: Any, kind: Any, exc_args: Any = None, loc: Any = None, **rest: Any
        ) -> None:
            if builder is self.builder and exc_args and loc is None:
                exc_args = (f"{exc_args[0]}\n{subscripts.quote(*self.place)}", *exc_args[1:])
            plainly(convention, builder, kind, exc_args, loc, **rest)

        callconv.CPUCallConv.return_user_exc = with_line
        try:
            return super().lower_function_body()
        finally:
            callconv.CPUCallConv.return_user_exc = plainly

    @property
    def place(self) -> tuple[str, int]:
        return str(self.loc.filename), self.loc.line

    def lower_inst(self, statement: Any) -> None:
        if subscript := subscripts.subscript_in(statement):
            self._check_index(subscript)
        elif isinstance(subscripts.callee_in(self, statement), types.RecursiveCall):
            self._check_stack()
            self._poll()
        elif id(statement) in self._loop_ends:
            self._count_turn()
        elif (is_fraction := subscripts.is_fractional_power(self, statement)) is not None:
            with cgutils.if_unlikely(self.builder, is_fraction):
                self.call_conv.return_user_exc(self.builder, ValueError, (subscripts.FRACTIONAL_POWER,))
        super().lower_inst(statement)

    def _check_index(self, subscript: subscripts.Subscript) -> None:
        for bound in subscripts.bounds(self, subscript):
            name = subscripts.name_of(self, subscript.variable)
            with cgutils.if_unlikely(self.builder, bound.is_outside):
                self._call_python(_bad_index, (name, bound.axis), bound.index, bound.length)
                self.call_conv.return_exc(self.builder)

    def _check_stack(self) -> None:
        """The stack grows downwards from the highest address at which this thread has been seen."""
        builder = self.builder
        here, top = builder.ptrtoint(cgutils.alloca_once(builder, _I64), _I64), self._recall(_STACK_TOP)
        with cgutils.if_unlikely(builder, builder.icmp_unsigned(">", here, top)):
            self._remember(_STACK_TOP, here)
        with cgutils.if_unlikely(builder, builder.icmp_signed(">", builder.sub(top, here), _I64(_STACK_BYTES))):
            self._call_python(_too_deep, ())
            self.call_conv.return_exc(builder)

    def _count_turn(self) -> None:
        builder = self.builder
        builder.store(turns := builder.add(builder.load(self._turns), _I64(1)), self._turns)
        is_long = builder.icmp_unsigned(">=", turns, _I64(_TURNS_BEFORE_POLLS))
        is_due = cgutils.is_null(builder, builder.urem(turns, _I64(_TURNS_BETWEEN_POLLS)))
        with cgutils.if_unlikely(builder, builder.and_(is_long, is_due)):
            self._poll()

    def _poll(self) -> None:
        builder, second = self.builder, self._call("time", _I64, _POINTER(None))
        with cgutils.if_unlikely(builder, builder.icmp_unsigned("!=", second, self._recall(_POLLED_AT))):
            self._remember(_POLLED_AT, second)
            with builder.if_then(self._call_python(_poll, ())):
                self.call_conv.return_exc(builder)

    def _call_python(self, function: Callable[..., None], constants: tuple[Any, ...], *numbers: Any) -> Any:
        """Call `function(path, line, *constants, *numbers)`, and give whether it raised."""
        python = self.context.get_python_api(self.builder)
        state = self._call("PyGILState_Ensure", _I32)
        callee = python.unserialize(python.serialize_object(functools.partial(function, *self.place, *constants)))
        arguments = [python.long_from_longlong(each) for each in numbers]
        result = python.call_function_objargs(callee, arguments)
        for each in callee, result, *arguments:
            python.decref(each)
        self._call("PyGILState_Release", ir.VoidType(), state)
        return cgutils.is_null(self.builder, result)

    def _recall(self, symbol: str) -> Any:
        return self._call("PyThread_tss_get", _I64, self._key(symbol))

    def _remember(self, symbol: str, value: Any) -> None:
        self._call("PyThread_tss_set", _I32, self._key(symbol), value)

    def _key(self, symbol: str) -> Any:
        return self.module.globals.get(symbol) or ir.GlobalVariable(self.module, _POINTER.pointee, symbol)

    def _call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [each.type for each in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.module, kind, name), arguments)


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _CheckedLowering(typed_passes.NativeLowering):
    _name = "workbench_checked_lowering"
    lowering_class = _CheckedLower


class Pipeline(compiler.CompilerBase):
    """For `njit(pipeline_class=...)`."""

    def define_pipelines(self) -> list[Any]:
        manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.passes = [
            (_CheckedLowering if each is typed_passes.NativeLowering else each, text) for each, text in manager.passes
        ]
        manager.finalize()
        return [manager]
