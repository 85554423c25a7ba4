"""Reaching the C API of the runtime that is behind `onnxruntime.InferenceSession`.

`SessionOptions.register_custom_ops_library(path)` loads a shared library and calls its
`RegisterCustomOps(options, api_base)`. Nothing else reveals those two pointers: the libonnxruntime.so in the wheel is a
second, separate runtime. A library needs no code of its own to be called, so we write a tiny ELF file in memory whose
one symbol is an absolute address. The function there only notes its arguments, and Python does the rest afterwards,
where an interrupt can do no harm.
"""

import ctypes
import functools
import os
import platform
import struct
import sys
from ctypes import c_size_t
from typing import Any

from workbench.operators._native.api import api
from workbench.operators._native.llvm import compile_ir

_OLDEST_GLIBC = (2, 28)  # older loaders move an absolute symbol along with its library
_CLOSE_ON_EXEC = 1

_ENTRY = """
@seen_options = global ptr null
@seen_api_base = global ptr null

define ptr @note_arguments(ptr %options, ptr %api_base) {
  store ptr %options, ptr @seen_options
  store ptr %api_base, ptr @seen_api_base
  ret ptr null
}
"""


def native_options(options: Any) -> int:
    """The address of the runtime's own object behind `options`. Connects `api` too. One thread at a time."""
    engine, path = _library()
    try:
        options.register_custom_ops_library(path)
    except Exception as error:
        raise RuntimeError(f"onnxruntime could not load the operators from {path}; is /proc mounted? {error}") from None
    address, api_base = (
        c_size_t.from_address(engine.get_global_value_address(name)).value for name in ("seen_options", "seen_api_base")
    )
    if not hasattr(api, "release"):
        api.connect(api_base)
    return address


def require_known_platform() -> None:
    system, machine, (libc, version) = platform.system(), platform.machine(), platform.libc_ver()
    is_known = (system, machine, libc) == ("Linux", "x86_64", "glibc") and sys.maxsize > 2**32
    if not is_known or tuple(map(int, version.split(".")[:2])) < _OLDEST_GLIBC:
        found = f"{system} on {machine}" + (f" with {libc or 'another C library'} {version}" * (system == "Linux"))
        raise RuntimeError(
            "ONNX Runtime operators are known to work only in 64-bit Python on x86-64 Linux with glibc 2.28 or newer, "
            f"and this is {found.strip()}. Use such a machine or container; on Windows, WSL is one"
        )


@functools.cache
def _library() -> tuple[Any, str]:
    engine = compile_ir(_ENTRY)
    # Never closed: the loader remembers libraries by path, so whoever got this number next would be given ours.
    # Pythons built for old systems, conda's among them, lack os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"workbench-operators", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"operators need a file in memory: {os.strerror(ctypes.get_errno())}")
    os.write(descriptor, elf_library("RegisterCustomOps", engine.get_function_address("note_arguments")))
    return engine, f"/proc/self/fd/{descriptor}"


def elf_library(symbol: str, address: int) -> bytes:
    """An x86-64 shared library with no code, in which `symbol` is the function at `address` of this process."""
    header, segment, entry, record = (struct.Struct(each) for each in ("<16sHHIQQQIHHHHHH", "<II6Q", "<qQ", "<IBBHQQ"))
    names = b"\0" + symbol.encode() + b"\0"
    global_function, absolute = 0x12, 0xFFF1
    symbols = bytes(record.size) + record.pack(1, global_function, 0, absolute, address, 0)
    hashes = struct.pack("<5I", 1, 2, 1, 0, 0)  # one bucket, which leads to symbol 1

    dynamic_at, dynamic_size = header.size + 3 * segment.size, 6 * entry.size
    symbols_at = dynamic_at + dynamic_size
    hashes_at = symbols_at + len(symbols)
    names_at = hashes_at + len(hashes)
    size = names_at + len(names)

    shared_object, x86_64, read_write = 3, 62, 6
    identity = b"\x7fELF\x02\x01\x01"  # 64-bit, little-endian, version 1
    parts = [
        header.pack(identity, shared_object, x86_64, 1, 0, header.size, 0, 0, header.size, segment.size, 3, 0, 0, 0),
        segment.pack(1, read_write, 0, 0, 0, size, size, 4096),  # PT_LOAD: the whole file
        segment.pack(2, read_write, dynamic_at, dynamic_at, dynamic_at, dynamic_size, dynamic_size, 8),  # PT_DYNAMIC
        segment.pack(0x6474E551, read_write, 0, 0, 0, 0, 0, 16),  # PT_GNU_STACK: the stack stays non-executable
        entry.pack(4, hashes_at),  # DT_HASH
        entry.pack(5, names_at),  # DT_STRTAB
        entry.pack(6, symbols_at),  # DT_SYMTAB
        entry.pack(10, len(names)),  # DT_STRSZ
        entry.pack(11, record.size),  # DT_SYMENT
        entry.pack(0, 0),  # DT_NULL
    ]
    return b"".join([*parts, symbols, hashes, names])
