"""`debug=True` on a GPU: what the checks of `instrumentation` do there, and how a failure reaches the host.

The first thread to fail fills in a record in device memory, and ends instead of making its access. The other threads
end at their next loop, so that none waits for it for ever. Nothing faults, and so the GPU stays usable.
"""

import ctypes
from collections.abc import Iterable
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import Any

from llvmlite import ir

from workbench import _driver
from workbench.launch._compile.failures import Failure, Site, error_for, position

_RECORD = "check_failure"
_REGISTERS = [f"{name}.{axis}" for name in ("tid", "ctaid") for axis in "xyz"]
_WORDS = 5 + len(_REGISTERS)  # check.fail's arguments come first
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_GLOBAL_SPACE = 1
_NOT_FOUND = 500  # CUDA_ERROR_NOT_FOUND


def define_checks(modules: Iterable[Any]) -> None:
    """Give a body to the `check.*` functions that these LLVM modules call."""
    for module in modules:
        if _RECORD not in module.globals:
            record = ir.GlobalVariable(module, ir.ArrayType(_I64, _WORDS), _RECORD, _GLOBAL_SPACE)
            record.linkage, record.initializer, record.align = "weak", ir.Constant(record.value_type, None), 8
        for name, define in (("check.fail", _define_fail), ("check.poll", _define_poll)):
            if (function := module.globals.get(name)) is not None and function.is_declaration:
                function.linkage = "internal"
                builder = ir.IRBuilder(function.append_basic_block())
                define(builder, builder.gep(module.globals[_RECORD], [_I32(0), _I32(0)]))
                builder.ret_void()


def _define_fail(builder: Any, record: Any) -> None:
    kind, *details = builder.function.args
    is_first = builder.extract_value(builder.cmpxchg(record, _I64(0), kind, "monotonic", "monotonic"), 1)
    with builder.if_then(is_first):
        places = [builder.zext(_assembly(builder, _I32, f"mov.u32 $0, %{name};", "=r"), _I64) for name in _REGISTERS]
        for number, word in enumerate([*details, *places], 1):
            builder.atomic_rmw("xchg", builder.gep(record, [_I32(number)]), word, "monotonic")
    _assembly(builder, ir.VoidType(), "exit;", "~{memory}")


def _define_poll(builder: Any, record: Any) -> None:
    kind = _assembly(builder, _I64, "ld.volatile.global.u64 $0, [$1];", "=l,l", builder.ptrtoint(record, _I64))
    with builder.if_then(builder.icmp_unsigned("!=", kind, _I64(0)), likely=False):
        _assembly(builder, ir.VoidType(), "exit;", "~{memory}")


def _assembly(builder: Any, result: Any, text: str, constraints: str, *values: Any) -> Any:
    return builder.asm(ir.FunctionType(result, [each.type for each in values]), text, constraints, values, True)


def raise_if_failed(kernel: str, function: c_void_p, device: int) -> None:
    """After a checked kernel has ended, raise the error that it recorded, if any. The record is then clear again."""
    _driver.activate(device)
    module = c_void_p(_driver.fetch(c_void_p, "cuFuncGetModule", function))
    address, size = c_uint64(), c_size_t()
    # The linker drops the record from a kernel that has nothing to check.
    if _driver.library().cuModuleGetGlobal_v2(byref(address), byref(size), module, _RECORD.encode()) == _NOT_FOUND:
        return
    kind, site, *words = memoryview(_read(address.value, 8 * _WORDS)).cast("q")
    if kind:
        _driver.call("cuMemsetD8_v2", address, 0, size)
        _driver.call("cuCtxSynchronize")
        who = f"thread {position(words[3:6])} of block {position(words[6:])}"
        raise error_for(kernel, Failure(kind), Site.at(site, _read), words[:3], who)


def _read(address: int, size: int) -> bytes:
    buffer = ctypes.create_string_buffer(size)
    _driver.call("cuMemcpyDtoH_v2", buffer, c_uint64(address), c_size_t(size))
    return buffer.raw
