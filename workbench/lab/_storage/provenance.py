"""What a run records about itself before its first row."""

import contextlib
import enum
import importlib.metadata
import os
import platform
import reprlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from workbench import device
from workbench.lab._storage import identity, layout
from workbench.lab.definition import Experiment, name_of, underlying

_LIBRARIES = ("workbench", "numpy", "numba", "numba_cuda", "cupy", "scipy", "pandas", "matplotlib", "torch")
_LONGEST_STORED_LIST = 1000


@dataclass(frozen=True)
class Request:
    """An experiment with all its checked parameters. Equal keys mean the same function and parameters."""

    function: Experiment
    params: dict[str, Any]
    key: str
    inputs: dict[str, str]
    stand_ins: dict[str, Path] = field(default_factory=dict)  # a worker's copies of files that `params` name

    @classmethod
    def of(cls, function: Experiment, *points: dict[str, Any]) -> list["Request"]:
        """A request for each dict of parameters."""
        code, inputs = identity.function_digests(function)
        return [
            cls(function, each, f"{code}-{identity.point_digest(function, each)}", inputs | identity.file_digests(each))
            for each in points
        ]

    def first_record(self) -> dict[str, Any]:
        """The contents of run.json, but for the device, which only the machine that does the work can tell."""
        params = {name: plain(value) for name, value in self.params.items()}
        return {
            "format": layout.FORMAT,
            "version": layout.VERSION,
            "experiment": name_of(self.function),
            "module": getattr(underlying(self.function), "__module__", None),
            "key": self.key,
            "inputs": self.inputs,
            "status": "running",
            "started": datetime.now(UTC).isoformat(timespec="microseconds"),
            "params": params,
            "seed": params.get("seed"),
            "versions": _versions(),
        }

    def place(self) -> dict[str, Any]:
        """Where this process runs the request: on its `device` parameter or, without one, on what "auto" means."""
        facts = {"host": platform.node(), "cuda_visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES")}
        try:
            chosen = device.resolve(self.params.get("device") or "auto")
        except (device.DeviceError, ValueError, TypeError):  # the experiment's to refuse: it may mean another library's
            return facts
        return {"device": chosen.name, "device_model": chosen.model, **facts}


def plain(value: Any) -> Any:
    """A parameter as JSON can hold it; what JSON cannot is kept as a short description."""
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, list | tuple) and len(value) <= _LONGEST_STORED_LIST:
        return [plain(item) for item in value]
    if isinstance(value, Mapping) and len(value) <= _LONGEST_STORED_LIST:
        return {str(key): plain(item) for key, item in value.items()}
    if type(value).__module__ == "numpy" and getattr(value, "size", float("inf")) <= _LONGEST_STORED_LIST:
        return plain(value.tolist())
    return getattr(value, "__qualname__", None) or reprlib.repr(value)


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            loaded = getattr(sys.modules.get(name), "__version__", None)
            versions[name] = str(loaded or importlib.metadata.version(name))
    return versions
