"""ONNX Runtime's C API, called through ctypes.

The Python package does not wrap the calls that an operator needs, and does not export them either. The one way in is
the table of function pointers that a custom-operator library is handed (see `loader`). That table only ever grows, so
a function is known by its position, which is `offsetof(OrtApi, Name) / sizeof(void*)` in onnxruntime_c_api.h.
"""

import ctypes
import functools
import operator
from collections.abc import Callable
from ctypes import CFUNCTYPE, PYFUNCTYPE, byref, c_bool, c_char_p, c_int, c_size_t, c_uint32, c_void_p
from typing import Any, NamedTuple

# ONNX Runtime 1.N has version N of the API. This is the oldest that has all we cannot do without.
VERSION = 18

_ARGUMENTS: dict[str, Any] = {"p": c_void_p, "n": c_size_t, "i": c_int}


class _Function(NamedTuple):
    position: int
    # A letter of _ARGUMENTS for each. None is for the calls of every run, which take half the time when they are
    # given ctypes objects with nothing to convert. Those must never be given a plain integer.
    arguments: str | None
    result: Any = c_void_p  # a status, which is null on success
    since: int = VERSION
    # Most calls take less time than handing over the GIL does. Those that can wait for Python must hand it over.
    releases_gil: bool = False


_TABLE = {
    "CreateStatus": _Function(0, "ip"),
    "GetErrorMessage": _Function(2, "p", c_char_p),
    "CreateCustomOpDomain": _Function(26, "pp"),
    "CustomOpDomain_Add": _Function(27, "pp"),
    "AddCustomOpDomain": _Function(28, "pp"),
    "GetTensorMutableData": _Function(51, None),
    "CastTypeInfoToTensorInfo": _Function(55, "pp"),
    "GetTensorElementType": _Function(60, "pp"),
    "GetDimensionsCount": _Function(61, "pp"),
    "GetDimensions": _Function(62, "ppn"),
    "GetSymbolicDimensions": _Function(63, "ppn"),
    "GetTensorTypeAndShape": _Function(65, "pp"),
    "MemoryInfoGetName": _Function(71, "pp"),
    "MemoryInfoGetId": _Function(72, "pp"),
    "AllocatorAlloc": _Function(75, "pnp"),
    "AllocatorFree": _Function(76, "pp"),
    "AllocatorGetInfo": _Function(77, "pp"),
    "GetAllocatorWithDefaultOptions": _Function(78, "p"),
    "KernelInfoGetAttribute_float": _Function(85, "ppp"),
    "KernelInfoGetAttribute_int64": _Function(86, "ppp"),
    "KernelInfoGetAttribute_string": _Function(87, "pppp"),
    "KernelContext_GetInput": _Function(90, None),
    "KernelContext_GetOutput": _Function(91, None),
    "ReleaseStatus": _Function(93, "p", None),
    "ReleaseValue": _Function(96, "p", None),
    "ReleaseTypeInfo": _Function(98, "p", None),
    "ReleaseTensorTypeAndShapeInfo": _Function(99, "p", None),
    "ReleaseAllocator": _Function(132, "p", None),
    "KernelInfoGetAttributeArray_float": _Function(162, "pppp"),
    "KernelInfoGetAttributeArray_int64": _Function(163, "pppp"),
    "KernelContext_GetGPUComputeStream": _Function(193, "pp"),
    "GetTensorMemoryInfo": _Function(194, "pp"),
    "KernelInfo_GetInputCount": _Function(230, "pp"),
    "KernelInfo_GetOutputCount": _Function(231, "pp"),
    "KernelInfo_GetInputName": _Function(232, "pnpp"),
    "KernelInfo_GetOutputName": _Function(233, "pnpp"),
    "KernelInfo_GetInputTypeInfo": _Function(234, "pnp"),
    "KernelInfo_GetOutputTypeInfo": _Function(235, "pnp"),
    "KernelInfoGetAttribute_tensor": _Function(236, "pppp"),
    "KernelInfo_GetNodeName": _Function(244, "ppp"),
    "KernelInfo_GetLogger": _Function(245, "pp"),
    "KernelContext_GetLogger": _Function(246, "pp"),
    "Logger_LogMessage": _Function(247, "pippip", releases_gil=True),
    "Logger_GetLoggingSeverityLevel": _Function(248, "pp"),
    "KernelInfoGetConstantInput_tensor": _Function(249, "pnpp"),
    "KernelContext_GetResource": _Function(265, "piip"),
    "KernelContext_ParallelFor": _Function(274, "ppnnp", releases_gil=True),
    "KernelInfoGetAllocator": _Function(278, "pip"),
    "TensorTypeAndShape_HasShape": _Function(390, "p", c_bool, since=24),
    "GetTensorElementTypeAndShapeDataReference": _Function(414, None, since=24),
    "KernelInfoGetAttributeArray_string": _Function(417, "ppppp", since=25),
}


class ApiError(RuntimeError):
    """A call into ONNX Runtime failed."""


class _Api:
    """Once connected, it has an attribute for each function of the table: None where this runtime is too old."""

    def connect(self, base: int) -> None:
        get_api, get_version = (c_size_t * 2).from_address(base)
        release = PYFUNCTYPE(c_char_p)(get_version)().decode()
        version = int(release.split(".")[1]) if release.startswith("1.") else float("inf")
        if version < VERSION or not (table := PYFUNCTYPE(c_void_p, c_uint32)(get_api)(VERSION)):
            raise RuntimeError(f"operators need onnxruntime 1.{VERSION} or newer, and this is {release}")
        for name, function in _TABLE.items():
            # An older table ends sooner, so its missing entries must not even be read.
            setattr(self, name, _bind(table, function) if function.since <= version else None)
        self.release = release


def _bind(table: int, function: _Function) -> Any:
    convention = CFUNCTYPE if function.releases_gil else PYFUNCTYPE
    bound = convention(function.result)(
        c_size_t.from_address(table + ctypes.sizeof(c_void_p) * function.position).value
    )
    if function.arguments is not None:
        bound.argtypes = [_ARGUMENTS[letter] for letter in function.arguments]
    return bound


api: Any = _Api()


def check(status: int | None) -> None:
    if status:
        message = api.GetErrorMessage(status).decode(errors="replace")
        api.ReleaseStatus(status)
        raise ApiError(message)


def fetch(kind: Any, function: Callable[..., int], *arguments: Any) -> Any:
    """Call a function whose last argument points at its result."""
    result = kind()
    check(function(*arguments, byref(result)))
    return result.value


def fetch_list(kind: Any, function: Callable[..., int], *arguments: Any) -> Any:
    """Call a function that ends in `buffer, &size`: once for the size, and once for the contents."""
    size = c_size_t()
    check(function(*arguments, None, byref(size)))
    buffer = (kind * size.value)()
    check(function(*arguments, buffer, byref(size)))
    return buffer[:]


def fetch_text(function: Callable[..., int], *arguments: Any) -> str:
    return str(fetch_list(ctypes.c_char, function, *arguments)[:-1], "utf-8")


def to_c_text(text: str) -> bytes:
    """Valid UTF-8 with no zero byte, which is all that survives the way through the runtime and back to Python."""
    return text.replace("\0", "\\0").encode(errors="backslashreplace")


def address_of(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


def keep_for_ever(*objects: object) -> None:
    """For what the runtime holds raw pointers to. A global is not enough: sessions outlive modules at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


class Owned:
    """The result of `acquire(*arguments, &result)`, given back by `release(result)` when this object goes."""

    # Python discards an interrupt that lands in a finaliser, so this one runs no bytecode.
    __del__ = property(operator.attrgetter("_release"))

    def __init__(self, release: Callable[..., Any], acquire: Callable[..., int], *arguments: Any) -> None:
        self._as_parameter_ = result = c_void_p()
        self._release = functools.partial(release, result)
        check(acquire(*arguments, byref(result)))

    @property
    def address(self) -> int:
        return self._as_parameter_.value or 0
