"""What a run records about itself before its first row."""

import functools
import importlib.metadata
import os
import platform
import sys
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from workbench import device
from workbench.lab._storage import identity, layout, values
from workbench.lab.definition import Experiment, labels_of, module_of, name_of

_LIBRARIES = ("workbench", "numpy", "numba", "numba_cuda", "cupy", "scipy", "pandas", "matplotlib", "torch")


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

    def first_record(self) -> layout.Record:
        """The contents of run.json, but for the device, which only the machine that does the work can tell."""
        params = {name: values.plain(value) for name, value in self.params.items()}
        return {
            "format": layout.FORMAT,
            "version": layout.VERSION,
            "experiment": name_of(self.function),
            "module": module_of(self.function),
            "key": self.key,
            "inputs": self.inputs,
            "status": "running",
            "started": datetime.now(UTC).isoformat(timespec="microseconds"),
            "params": params,
            "param_forms": values.forms(self.function, self.params),
            "labels": dict(labels_of(self.function)),
            "seed": params.get("seed"),
            "versions": _versions(),
        }


def place(chosen_device: Any) -> dict[str, Any]:
    """Where this process runs an experiment with that `device` parameter; with None, on what "auto" means."""
    facts = {"host": platform.node(), "cuda_visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES")}
    try:
        chosen = device.resolve(chosen_device or "auto")
    except (device.DeviceError, ValueError, TypeError):  # the experiment's to refuse: it may mean another library's
        return facts
    return {"device": chosen.name, "device_model": chosen.model, **facts}


@functools.cache
def _installed_version(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        if version := getattr(sys.modules.get(name), "__version__", None) or _installed_version(name):
            versions[name] = str(version)
    return versions
