"""What a run records about itself before its first row."""

import contextlib
import functools
import importlib.metadata
import inspect
import json
import os
import platform
import sys
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from workbench import device
from workbench.lab._storage import digests, values
from workbench.lab._storage.record import FORMAT, VERSION, Record
from workbench.lab.definition import Experiment, figure_of, labels_of, module_of, name_of, remember, underlying

_LIBRARIES = ("workbench", "numpy", "numba", "numba_cuda", "cupy", "scipy", "pandas", "matplotlib", "torch")


@dataclass(frozen=True, eq=False)
class Request:
    """An experiment with all its checked parameters, and what a record says about the two."""

    function: Experiment
    params: dict[str, Any]
    record: Record
    stand_ins: dict[str, Path] = field(default_factory=dict)  # a worker's copies of files that `params` name

    @classmethod
    def of(cls, function: Experiment, *points: dict[str, Any]) -> list["Request"]:
        """A request for each dict of parameters."""
        remember(function)
        code = underlying(function)
        if not inspect.isroutine(code):  # an object that can be called
            code = getattr(code, "__wrapped__", type(code).__call__)
        bound = function.args if isinstance(function, functools.partial) else ()
        source, code_digest = digests.source_of(code), digests.of_value([digests.of_code(code), bound])
        # A sweep's points share their values, and a large one is slow to digest.
        distinct = {id(value): value for params in points for value in params.values()}
        forms = {key: values.form_of(value) for key, value in distinct.items()}

        def describe(params: dict[str, Any]) -> Record:
            return Record(
                format=FORMAT,
                version=VERSION,
                experiment=name_of(function),
                module=module_of(function),
                status="running",
                started=datetime.now(UTC),
                params={name: values.plain(value) for name, value in params.items()},
                param_forms={name: forms[id(value)] for name, value in params.items() if forms[id(value)]},
                labels=dict(labels_of(function)),
                has_own_figure=figure_of(function) is not None,
                seed=values.plain(params.get("seed")),
                source=source,
                code_digest=code_digest,
            )

        return [cls(function, params, describe(params)) for params in points]

    def record_here(self) -> Record:
        """The record of a run that starts now, in this process."""
        record = msgspec.structs.replace(
            self.record,
            started=datetime.now(UTC),
            versions=_versions(),
            host=platform.node(),
            cuda_visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
        )
        # An unknown device is the experiment's to refuse: it may mean another library's.
        with contextlib.suppress(device.DeviceError, ValueError, TypeError):
            chosen = device.resolve(self.params.get("device") or "auto")
            record.device, record.device_model = chosen.name, chosen.model
        return record


def point_of(record: Record) -> str:
    """Equal for two runs of the same function with the same parameters."""
    params = {name: record.param_forms.get(name, {}).get("digest", value) for name, value in record.params.items()}
    return json.dumps([record.experiment, record.code_digest, params, record.param_forms], sort_keys=True)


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
