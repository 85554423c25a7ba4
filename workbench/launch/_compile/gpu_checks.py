"""What the checks of `instrumentation` do on a GPU, and how a failure reaches the host.

The first thread to fail fills in a record in the kernel's own module, and sets a flag in the host's memory, which a
wait can read at no cost. The access is skipped and the thread goes on. Nothing faults, and so the GPU stays usable.
"""

import ctypes
import struct
from collections.abc import Iterable
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import Any

import numpy as np
from llvmlite import ir

from workbench import _driver
from workbench._runtime import memory, streams
from workbench.launch._compile.failures import Failure, Site, error_for, position

_RECORD = "check_failure"
# The time of the first failure, the flag's address, check.fail's arguments, and the thread's and the block's places.
_LAYOUT = struct.Struct("QQ5q6I")
_I64 = ir.IntType(64)
_GLOBAL_SPACE = 1
_NOT_FOUND = 500  # CUDA_ERROR_NOT_FOUND
# A search such as `while x[i] == 0` would read zeros for ever, so a thread that fails this long after the first ends.
_PATIENCE_NS = 2 * 10**9
_PLACES = [f"%{name}.{axis}" for name in ("tid", "ctaid") for axis in "xyz"]
# The branches and the volatile stores keep the assembler from spending registers on code that should never run.
_REPORT = " ".join(
    [
        "{ .reg .pred p; .reg .u64 since, now, flag; .reg .u32 place;",
        "mov.u64 now, %globaltimer; ld.volatile.global.u64 since, [$0]; setp.ne.u64 p, since, 0; @p bra LATER;",
        "atom.global.cas.b64 since, [$0], 0, now; setp.ne.u64 p, since, 0; @p bra DONE;",
        *(f"st.volatile.global.u64 [$0 + {16 + 8 * i}], ${1 + i};" for i in range(5)),
        *(
            f"mov.u32 place, {name}; st.volatile.global.u32 [$0 + {56 + 4 * i}], place;"
            for i, name in enumerate(_PLACES)
        ),
        "ld.global.u64 flag, [$0 + 8]; st.volatile.global.u32 [flag], 1; bra DONE;",
        "LATER: DONE: }",
    ]
)
_FAIL = _REPORT.replace("LATER:", f"LATER: sub.s64 now, now, since; setp.gt.s64 p, now, {_PATIENCE_NS}; @p exit;")
# With debug=True, the other threads end at their next loop, so that none waits for a failed one for ever.
_POLL = "{ .reg .pred p; .reg .u64 since; ld.volatile.global.u64 since, [$0]; setp.ne.u64 p, since, 0; @p exit; }"
# Every thread's stack has the same addresses, and grows downwards from the highest that any recursion has met.
_STACK_TOP = "check_stack_top"
_RECURSION_BYTES, _SPARE_STACK_BYTES = 3072, 1024  # a GPU sets a stack aside for each thread that it can hold
_STACK_SIZE = 0  # CU_LIMIT_STACK_SIZE
_IS_DEEP = (
    "{ .reg .pred p; .reg .u64 top; ld.volatile.global.u64 top, [$1]; setp.gt.u64 p, $2, top;"
    f" @p red.global.max.u64 [$1], $2; sub.s64 top, top, $2; setp.gt.s64 p, top, {_RECURSION_BYTES};"
    " selp.u32 $0, 1, 0, p; }"
)


def define_checks(modules: Iterable[Any]) -> None:
    """Give a body to the `check.*` functions that these LLVM modules call."""
    for module in modules:
        record = _variable(module, _RECORD, _LAYOUT.size)
        for name, text in ("fail", _FAIL), ("report", _REPORT), ("poll", _POLL), ("is_deep", _IS_DEEP):
            if (function := module.globals.get(f"check.{name}")) is None:
                continue
            # Numba exports a helper's functions for each kernel that shares it, and NVVM refuses to export this name.
            function.linkage = "internal"
            if not function.is_declaration:
                continue
            function.attributes.add("alwaysinline")
            builder = ir.IRBuilder(function.append_basic_block())
            if name == "is_deep":
                values = [builder.ptrtoint(_variable(module, _STACK_TOP, 8), _I64), *function.args]
                kind = ir.FunctionType(ir.IntType(32), [_I64] * 2)
                builder.ret(builder.trunc(builder.asm(kind, text, "=r,l,l", values, side_effect=True), ir.IntType(1)))
            else:
                values = [builder.ptrtoint(record, _I64), *function.args]
                kind = ir.FunctionType(ir.VoidType(), [_I64] * len(values))
                builder.asm(kind, text, ",".join("l" * len(values)), values, side_effect=True)
                builder.ret_void()


def _variable(module: Any, name: str, size: int) -> Any:
    """One that all of a kernel's modules share."""
    if name not in module.globals:
        made = ir.GlobalVariable(module, ir.ArrayType(_I64, size // 8), name, _GLOBAL_SPACE)
        made.linkage, made.initializer, made.align = "weak", ir.Constant(made.value_type, None), 8
    return module.globals[name]


def _address_in(module: int, name: str) -> int | None:
    address, size = c_uint64(), c_size_t()
    status = _driver.library().cuModuleGetGlobal_v2(byref(address), byref(size), c_void_p(module), name.encode())
    return None if status == _NOT_FOUND else address.value


def reserve_stack(module: int, frame_bytes: int) -> None:
    """The driver cannot know how much stack a recursion needs, and by default gives a thread 1 KB."""
    if _address_in(module, _STACK_TOP) is not None:
        limit, needed = c_size_t(), _RECURSION_BYTES + _SPARE_STACK_BYTES + 2 * frame_bytes
        _driver.call("cuCtxGetLimit", byref(limit), _STACK_SIZE)
        if limit.value < needed:
            _driver.call("cuCtxSetLimit", _STACK_SIZE, c_size_t(needed))


class FailureRecord:
    """The host's side of one loaded variant's record."""

    def __init__(self, kernel: str, device: int, address: int) -> None:
        self._kernel, self._device, self._address = kernel, device, address
        self._flag = memory.pinned_empty((1,), np.uint32)
        self._clear()

    @classmethod
    def of(cls, kernel: str, device: int, module: int) -> "FailureRecord | None":
        """None for a kernel that has nothing to check."""
        address = _address_in(module, _RECORD)
        return None if address is None else cls(kernel, device, address)

    def has_failed(self) -> bool:
        return bool(self._flag[0])

    def take_error(self) -> Exception:
        _driver.activate(self._device)
        _, _, kind, site, *words = _LAYOUT.unpack(_read(self._address, _LAYOUT.size))
        self._clear()
        who = f"thread {position(words[3:6])} of block {position(words[6:])}"
        return error_for(self._kernel, Failure(kind), Site.at(site, _read), words[:3], who)

    def _clear(self) -> None:
        """On a stream of its own, it neither waits for other work nor becomes part of a capture."""
        self._flag[0] = 0
        blank = _LAYOUT.pack(0, self._flag.ctypes.data, *[0] * 11)
        with streams.using(self._device):
            stream = streams.cupy().cuda.Stream(non_blocking=True)
            _driver.call(
                "cuMemcpyHtoDAsync_v2", c_uint64(self._address), blank, c_size_t(len(blank)), c_void_p(stream.ptr)
            )
            stream.synchronize()


def _read(address: int, size: int) -> bytes:
    buffer = ctypes.create_string_buffer(size)
    _driver.call("cuMemcpyDtoH_v2", buffer, c_uint64(address), c_size_t(size))
    return buffer.raw
