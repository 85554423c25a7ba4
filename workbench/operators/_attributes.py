"""Reading a node's attributes. The C API has a getter for each type, and no way to ask which type one has."""

import functools
from collections.abc import Callable
from ctypes import byref, c_char_p, c_float, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from workbench.operators._native.api import ApiError, Owned, api, check, fetch, fetch_list, fetch_text

KINDS: dict[Any, str] = {
    float: "float",
    int: "int",
    str: "str",
    list[float]: "list[float]",
    list[int]: "list[int]",
    list[str]: "list[str]",
    np.ndarray: "np.ndarray",
}


def is_present(info: int, name: bytes) -> bool:
    try:
        fetch(c_float, api.KernelInfoGetAttribute_float, info, name)
    except ApiError as error:
        # Absence and a wrong type share one error code.
        return not str(error).startswith("No attribute with name")
    return True


def read(info: int, name: bytes, kind: Any, copy_tensor: Callable[[Owned], np.ndarray]) -> Any:
    """The value of an attribute that is present."""
    if kind == list[str] and api.KernelInfoGetAttributeArray_string is None:
        raise RuntimeError(f"a list[str] attribute needs onnxruntime 1.25 or newer, and this is {api.release}")
    value = _try_to_read(info, name, kind)
    # Some releases answer with an empty list when the attribute is of another type.
    if value is None or value == []:
        found = next((each for each in KINDS if _try_to_read(info, name, each) not in (None, [])), None)
        if found is not None or value is None:
            raise TypeError(
                f"attribute {name.decode()!r} was asked for as {KINDS[kind]}, "
                f"but the node has it as {KINDS.get(found, 'another type')}"
            )
    return copy_tensor(value) if kind is np.ndarray else value


def _try_to_read(info: int, name: bytes, kind: Any) -> Any:
    readers: dict[Any, Callable[[int, bytes], Any]] = {
        float: functools.partial(fetch, c_float, api.KernelInfoGetAttribute_float),
        int: functools.partial(fetch, c_int64, api.KernelInfoGetAttribute_int64),
        str: functools.partial(fetch_text, api.KernelInfoGetAttribute_string),
        list[float]: functools.partial(fetch_list, c_float, api.KernelInfoGetAttributeArray_float),
        list[int]: functools.partial(fetch_list, c_int64, api.KernelInfoGetAttributeArray_int64),
        list[str]: _read_strings,
        np.ndarray: _read_tensor,
    }
    try:
        return readers[kind](info, name)
    except ApiError:
        return None


def _read_strings(info: int, name: bytes) -> list[str] | None:
    if api.KernelInfoGetAttributeArray_string is None:
        return None
    allocator, array, count = fetch(c_void_p, api.GetAllocatorWithDefaultOptions), c_void_p(), c_size_t()
    check(api.KernelInfoGetAttributeArray_string(info, name, allocator, byref(array), byref(count)))
    if not array.value:
        return []
    addresses = (c_void_p * count.value).from_address(array.value)[:]
    texts = [c_char_p(each).value or b"" for each in addresses]
    for each in (*addresses, array):
        check(api.AllocatorFree(allocator, each))
    return [text.decode() for text in texts]


def _read_tensor(info: int, name: bytes) -> Owned:
    allocator = fetch(c_void_p, api.GetAllocatorWithDefaultOptions)
    return Owned(api.ReleaseValue, api.KernelInfoGetAttribute_tensor, info, name, allocator)
