"""The native functions through which the runtime enters Python, made so that no exception can get past them.

A ctypes callback will not do, whatever `try` it holds. Python raises a pending Ctrl-C on entering a function, before
its first statement; ctypes then returns garbage, which the runtime takes for a status, and crashes or carries on with
outputs that nobody wrote. These trampolines call Python through its C API, where an exception is just a null result.
They turn it into a failure status, and arrange for an interrupt to be raised again once the runtime has unwound.

- `create` calls `creator(info)`, and gives the runtime the callable that it returns as the node's state.
- `compute` calls that with the context, and `destroy` lets go of it.
- `step` runs one index of a Python `par_for`, unless an earlier one has raised.
"""

import ctypes
import functools
from ctypes import c_size_t, py_object
from typing import Any

from workbench.operators._native import failures
from workbench.operators._native.api import address_of, api, keep_for_ever
from workbench.operators._native.llvm import compile_ir


class Loop(ctypes.Structure):
    """What `step` is given: it calls `body(index)`, and appends exceptions to the list `errors`."""

    _fields_ = (("body", py_object), ("errors", py_object), ("has_failed", c_size_t))


_TRAMPOLINES = r"""
%Loop = type { ptr, ptr, i64 }

@create_status = global ptr null
@explain = global ptr null
; Not the symbol PyExc_KeyboardInterrupt, to which Numba gives another meaning in this process's LLVM.
@interrupt_class = global ptr null
@one_integer = constant [2 x i8] c"n\00"
@one_object = constant [4 x i8] c"(O)\00"
@interrupted = constant [12 x i8] c"interrupted\00"

declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare void @Py_DecRef(ptr)
declare i32 @PyErr_ExceptionMatches(ptr)
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare void @PyErr_NormalizeException(ptr, ptr, ptr)
declare i32 @PyException_SetTraceback(ptr, ptr)
declare void @PyErr_Clear()
declare ptr @PyBytes_AsString(ptr)
declare i32 @PyList_Append(ptr, ptr)
declare ptr @PyEval_GetFrame()
declare i64 @PyThread_get_thread_ident()
declare i32 @PyThreadState_SetAsyncExc(i64, ptr)

; Clears the exception that is being raised, and returns it with its traceback attached.
define internal ptr @take_exception() {
  %type_at = alloca ptr
  %error_at = alloca ptr
  %trace_at = alloca ptr
  call void @PyErr_Fetch(ptr %type_at, ptr %error_at, ptr %trace_at)
  call void @PyErr_NormalizeException(ptr %type_at, ptr %error_at, ptr %trace_at)
  %type = load ptr, ptr %type_at
  %error = load ptr, ptr %error_at
  %trace = load ptr, ptr %trace_at
  %has_trace = icmp ne ptr %trace, null
  br i1 %has_trace, label %attach, label %done
attach:
  call i32 @PyException_SetTraceback(ptr %error, ptr %trace)
  call void @Py_DecRef(ptr %trace)
  br label %done
done:
  call void @Py_DecRef(ptr %type)
  ret ptr %error
}

; Turns the exception that is being raised into a status. Explaining it runs Python, which can be interrupted in turn.
define internal ptr @failure_status() {
start:
  %interrupt = load ptr, ptr @interrupt_class
  %first_was_interrupt = call i32 @PyErr_ExceptionMatches(ptr %interrupt)
  %error = call ptr @take_exception()
  %explain = load ptr, ptr @explain
  %bytes = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %explain, ptr @one_object, ptr %error)
  %is_explained = icmp ne ptr %bytes, null
  br i1 %is_explained, label %explained, label %unexplained
explained:
  %explanation = call ptr @PyBytes_AsString(ptr %bytes)
  br label %report
unexplained:
  %second_was_interrupt = call i32 @PyErr_ExceptionMatches(ptr %interrupt)
  %either_was_interrupt = or i32 %first_was_interrupt, %second_was_interrupt
  call void @PyErr_Clear()
  br label %report
report:
  %text = phi ptr [%explanation, %explained], [@interrupted, %unexplained]
  %was_interrupt = phi i32 [%first_was_interrupt, %explained], [%either_was_interrupt, %unexplained]
  %create_status = load ptr, ptr @create_status
  %status = call ptr %create_status(i32 1, ptr %text)
  call void @Py_DecRef(ptr %bytes)
  call void @Py_DecRef(ptr %error)
  ; One of the runtime's own threads has no Python caller to raise it in.
  %caller = call ptr @PyEval_GetFrame()
  %has_caller = icmp ne ptr %caller, null
  %is_interrupt = icmp ne i32 %was_interrupt, 0
  %is_passed_on = and i1 %is_interrupt, %has_caller
  br i1 %is_passed_on, label %pass_on, label %done
pass_on:
  %thread = call i64 @PyThread_get_thread_ident()
  call i32 @PyThreadState_SetAsyncExc(i64 %thread, ptr %interrupt)
  br label %done
done:
  ret ptr %status
}

; Calls callable(argument) and returns a status. The result is stored at `result_at`, or dropped if that is null.
define internal ptr @enter(ptr %callable, i64 %argument, ptr %result_at) {
  %gil = call i32 @PyGILState_Ensure()
  %result = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %callable, ptr @one_integer, i64 %argument)
  %has_raised = icmp eq ptr %result, null
  br i1 %has_raised, label %raised, label %returned
raised:
  %status = call ptr @failure_status()
  call void @PyGILState_Release(i32 %gil)
  ret ptr %status
returned:
  %is_wanted = icmp ne ptr %result_at, null
  br i1 %is_wanted, label %keep, label %drop
keep:
  store ptr %result, ptr %result_at
  br label %done
drop:
  call void @Py_DecRef(ptr %result)
  br label %done
done:
  call void @PyGILState_Release(i32 %gil)
  ret ptr null
}

; The creator is stored just before the operator's struct.
define ptr @create(ptr %operator, ptr %api, i64 %info, ptr %state_at) {
  %creator_at = getelementptr ptr, ptr %operator, i64 -1
  %creator = load ptr, ptr %creator_at
  %status = call ptr @enter(ptr %creator, i64 %info, ptr %state_at)
  ret ptr %status
}

define ptr @compute(ptr %state, i64 %context) {
  %status = call ptr @enter(ptr %state, i64 %context, ptr null)
  ret ptr %status
}

define void @destroy(ptr %state) {
  %gil = call i32 @PyGILState_Ensure()
  call void @Py_DecRef(ptr %state)
  call void @PyGILState_Release(i32 %gil)
  ret void
}

define void @step(ptr %loop, i64 %index) {
  %errors_at = getelementptr %Loop, ptr %loop, i32 0, i32 1
  %has_failed_at = getelementptr %Loop, ptr %loop, i32 0, i32 2
  %failed = load atomic i64, ptr %has_failed_at monotonic, align 8
  %is_skipped = icmp ne i64 %failed, 0
  br i1 %is_skipped, label %skip, label %run
skip:
  ret void
run:
  %gil = call i32 @PyGILState_Ensure()
  %body = load ptr, ptr %loop
  %result = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %body, ptr @one_integer, i64 %index)
  %has_raised = icmp eq ptr %result, null
  br i1 %has_raised, label %raised, label %done
raised:
  store atomic i64 1, ptr %has_failed_at monotonic, align 8
  %error = call ptr @take_exception()
  %errors = load ptr, ptr %errors_at
  call i32 @PyList_Append(ptr %errors, ptr %error)
  call void @Py_DecRef(ptr %error)
  br label %done
done:
  call void @Py_DecRef(ptr %result)
  call void @PyGILState_Release(i32 %gil)
  ret void
}
"""


@functools.cache
def trampolines() -> dict[str, int]:
    """The address of each trampoline. `api` must be connected."""
    engine = compile_ir(_TRAMPOLINES)
    keep_for_ever(failures.explain)
    addresses = {
        "create_status": address_of(api.CreateStatus),
        "explain": id(failures.explain),
        "interrupt_class": id(KeyboardInterrupt),
    }
    for name, address in addresses.items():
        c_size_t.from_address(engine.get_global_value_address(name)).value = address
    return {name: engine.get_function_address(name) for name in ("create", "compute", "destroy", "step")}


def let_interrupts_overtake(*error_classes: Any) -> None:
    """Make a run that was interrupted raise KeyboardInterrupt, and not the runtime's error with an interrupt to follow.

    Python raises a waiting interrupt only when it next calls a function, which would be after the caller's
    `except KeyboardInterrupt` had been passed over. A constructor written in Python is such a call, and comes in time.
    """

    def construct(error: Exception, *arguments: object) -> None:
        Exception.__init__(error, *arguments)

    for each in error_classes:
        if "__init__" not in vars(each):
            each.__init__ = construct
