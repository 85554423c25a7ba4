"""What an operator can learn about a node while the model loads, and the runtime's log."""

import functools
import logging
import sys
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench import _checks
from workbench.device import Device
from workbench.operators import _attributes, _memory, _types
from workbench.operators._native.api import Owned, api, check, fetch, fetch_text, to_c_text
from workbench.operators.declaration import Declaration

_REQUIRED: Any = object()
_PYTHON_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)
_VERBOSE, _INFO, _WARNING, _ERROR, _FATAL = range(5)


class Logger:
    """The log of a session or a run, which goes to the process's standard error, and not through `logging`.

    If it is kept for longer than that session or run lasts, it writes to `logging` instead.
    """

    def __init__(self, handle: int, is_alive: Callable[[], object]) -> None:
        self._handle, self._is_alive = handle, is_alive

    @property
    def level(self) -> int:
        """The least severity that is shown, as in `log_severity_level`: 0 is verbose and 4 is fatal."""
        return fetch(c_int, api.Logger_GetLoggingSeverityLevel, self._handle) if self._is_alive() else _WARNING

    def verbose(self, message: object) -> None:
        self._write(_VERBOSE, message)

    def info(self, message: object) -> None:
        self._write(_INFO, message)

    def warning(self, message: object) -> None:
        self._write(_WARNING, message)

    def error(self, message: object) -> None:
        self._write(_ERROR, message)

    def fatal(self, message: object) -> None:
        """Only writes; raise an exception to fail the run."""
        self._write(_FATAL, message)

    def _write(self, level: int, message: object) -> None:
        caller = sys._getframe(2)
        text, file, function = map(to_c_text, (str(message), caller.f_code.co_filename, caller.f_code.co_name))
        if self._is_alive():
            check(api.Logger_LogMessage(self._handle, level, text, file, caller.f_lineno, function))
        else:
            logging.getLogger(__package__).log(_PYTHON_LEVELS[level], "%s", message, stacklevel=3)


@dataclass(frozen=True)
class Description:
    """An input or output as the model declares it.

    Each axis of `shape` is a number, a symbol's name, or None if it is unknown; `shape` is None if even the rank is.
    `dtype` is None for strings and other values that operators do not handle.
    """

    name: str
    dtype: np.dtype | None
    shape: tuple[int | str | None, ...] | None
    _code: int = field(default=_types.ANY, repr=False, compare=False)


class Node:
    """One use of an operator in a model. What it hands out is a copy, and stays valid after creation.

    `inputs` and `outputs` hold a `Description` for each, or None for one that is omitted. `device` is where it runs.
    """

    def __init__(self, declaration: Declaration, info: int, is_alive: Callable[[], object]) -> None:
        self._info: int | None = info
        self._memory = _memory.Memory(info)
        self.name: str = fetch_text(api.KernelInfo_GetNodeName, info)
        self.device: Device = self._memory.device
        self.inputs, self.outputs = _describe_all(info, "Input"), _describe_all(info, "Output")
        self.logger = Logger(fetch(c_void_p, api.KernelInfo_GetLogger, info), is_alive)
        # A node need not list the optional arguments that it omits at the end.
        self._padded = {
            "input": self.inputs + (None,) * (len(declaration.inputs) - len(self.inputs)),
            "output": self.outputs + (None,) * (len(declaration.outputs) - len(self.outputs)),
        }

    def __repr__(self) -> str:
        return f"<node {self.name!r} on {self.device.name}>"

    def attribute(self, name: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """The attribute as `kind`: float, int, str, list[float], list[int], list[str] or np.ndarray.

        One that is absent gives `default`, or else a ValueError. One of another type is always a TypeError.
        """
        info = self._open_info()
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, got {name!r}")
        if not any(kind is each or (type(kind) is type(each) and kind == each) for each in _attributes.KINDS):
            raise TypeError(f"kind must be one of {', '.join(_attributes.KINDS.values())}; got {kind!r}")
        if _attributes.is_present(info, to_c_text(name)):
            return _attributes.read(info, to_c_text(name), kind, functools.partial(self._copy, f"attribute {name!r}"))
        if default is _REQUIRED:
            raise ValueError(f"the node has no attribute {name!r}, and no default was given")
        return default

    def constant(self, index: int) -> Any:
        """A copy of an input that no run can change, on the device where compute gets it; otherwise None."""
        info = self._open_info()
        if self._description("input", index) is None:
            return None
        is_constant = c_int()
        value = fetch(c_void_p, api.KernelInfoGetConstantInput_tensor, info, int(index), byref(is_constant))
        return self._copy(f"input {index}", c_void_p(value)) if is_constant else None

    def allocate(self, shape: Any, dtype: Any) -> Any:
        """An uninitialised array from the runtime's allocator, on the node's device. It lasts while it is in use."""
        return self._memory.allocate(shape, dtype)[0]

    def _open_info(self) -> int:
        if self._info is None:
            raise RuntimeError("attributes and constants can be read only during creation: read them before compute")
        return self._info

    def _description(self, side: str, index: Any) -> Description | None:
        if type(index) is not int:
            index = _checks.integer("index", index)
        descriptions = self._padded[side]
        if not 0 <= index < len(descriptions):
            raise IndexError(f"{side} {index} is out of range: this node has {len(descriptions)}, counted from 0")
        return descriptions[index]

    def _copy(self, what: str, value: c_void_p | Owned) -> Any:
        code, shape = _memory.layout(value)
        if code not in _types.DTYPES:
            raise _types.unsupported(what, code)
        return self._memory.view(value, shape, _types.DTYPES[code], False)[0].copy()


def _describe_all(info: int, side: str) -> tuple[Description | None, ...]:
    count = fetch(c_size_t, getattr(api, f"KernelInfo_Get{side}Count"), info)
    return tuple(_describe(info, side, index) for index in range(count))


def _describe(info: int, side: str, index: int) -> Description | None:
    if not (name := fetch_text(getattr(api, f"KernelInfo_Get{side}Name"), info, index)):
        return None
    type_info = Owned(api.ReleaseTypeInfo, getattr(api, f"KernelInfo_Get{side}TypeInfo"), info, index)
    if not (tensor := fetch(c_void_p, api.CastTypeInfoToTensorInfo, type_info)):
        return Description(name, None, None)
    code, extents = _memory.read_layout(tensor)
    symbols = (c_char_p * len(extents))()
    check(api.GetSymbolicDimensions(tensor, symbols, len(symbols)))
    axes = zip(extents, symbols, strict=True)
    shape = tuple(extent if extent >= 0 else symbol.decode() or None for extent, symbol in axes)
    # Before 1.24 a scalar cannot be told from a value of unknown rank, so neither is given a shape.
    has_shape = shape or (api.TensorTypeAndShape_HasShape and api.TensorTypeAndShape_HasShape(tensor))
    return Description(name, _types.DTYPES.get(code), shape if has_shape else None, code)
