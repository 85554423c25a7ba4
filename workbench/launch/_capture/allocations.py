"""Telling which NumPy arrays were allocated during a block of code.

NumPy remembers the allocator of each array. Ours is its default one under another name, so it costs nothing.

`tracemalloc` could tell too. But before Python 3.12.9, stopping it crashes the process if another thread is allocating
without the GIL, as the compiled loops of a running experiment do.
"""

import contextlib
import ctypes
import itertools
from collections.abc import Iterator
from ctypes import PYFUNCTYPE, c_char, c_char_p, c_uint8, c_void_p, py_object

import numpy as np
from numpy._core import _multiarray_umath, multiarray  # type: ignore[attr-defined]

_CAPSULE_NAME = b"mem_handler"
# Their places in the table of NumPy's C interface, which never change.
_SET_HANDLER, _DEFAULT_HANDLER = 304, 306

_numbers = itertools.count()
_open_capsule = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_new_capsule = PYFUNCTYPE(py_object, c_void_p, c_void_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
_allocate_for_good = PYFUNCTYPE(c_void_p, ctypes.c_size_t)(("PyMem_RawMalloc", ctypes.pythonapi))


class _Handler(ctypes.Structure):
    """NumPy's PyDataMem_Handler, followed by room for the name of its capsule."""

    _fields_ = (("name", c_char * 127), ("version", c_uint8), ("allocator", c_void_p * 5), ("kind", c_char * 16))


@contextlib.contextmanager
def marking() -> Iterator[None]:
    """Mark the arrays that this thread allocates."""
    table = ctypes.cast(_open_capsule(_multiarray_umath._ARRAY_API, None), ctypes.POINTER(c_void_p))
    set_handler = PYFUNCTYPE(py_object, py_object)(table[_SET_HANDLER])
    default = _Handler.from_address(_open_capsule(py_object.from_address(table[_DEFAULT_HANDLER]), _CAPSULE_NAME))
    # An array asks its handler to free it, which may be while Python shuts down, so the handler is never freed.
    ours = _Handler.from_address(_allocate_for_good(ctypes.sizeof(_Handler)))
    ours.name, ours.kind = f"workbench capture {next(_numbers)}".encode(), _CAPSULE_NAME
    ours.version, ours.allocator = default.version, default.allocator
    before = set_handler(_new_capsule(ctypes.addressof(ours), ctypes.addressof(ours) + _Handler.kind.offset, None))
    try:
        yield
    finally:
        set_handler(before)


def is_marked(owner: np.ndarray) -> bool:
    """Whether an array that owns its memory was allocated in the block that this thread is in."""
    return bool(multiarray.get_handler_name(owner) == multiarray.get_handler_name())
