"""Readable Python GPU kernels, and a live laboratory around them. Subpackages load on first use."""

import importlib
from types import ModuleType

from workbench.device import Device, DeviceError, devices

__version__ = "0.2.0"
__all__ = ["Device", "DeviceError", "devices"]

_SUBPACKAGES = ("experiments", "lab", "launch", "lm", "mining", "operators", "spiking", "tensor")


def __getattr__(name: str) -> ModuleType:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES]
