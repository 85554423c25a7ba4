"""Stored runs, sweeps, live panels and plots for any experiment: a generator function that yields dicts."""

import importlib
from typing import TYPE_CHECKING, Any

from workbench.lab.definition import Artifact, Checkpoint, experiment, last_checkpoint, status
from workbench.lab.parameters import Range
from workbench.lab.running import run
from workbench.lab.stored import Run, latest, load, runs
from workbench.lab.sweeps import sweep
from workbench.lab.terminal import describe, main

if TYPE_CHECKING:
    from workbench.lab import plots
    from workbench.lab._widgets.browser import browser
    from workbench.lab._widgets.panel import panel

__all__ = [
    "Artifact",
    "Checkpoint",
    "Range",
    "Run",
    "browser",
    "describe",
    "experiment",
    "last_checkpoint",
    "latest",
    "load",
    "main",
    "panel",
    "plots",
    "run",
    "runs",
    "status",
    "sweep",
]

# Widgets and Matplotlib take a second to import, which scripts and the command line need not pay up front.
_WIDGET_MODULES = ("browser", "panel")


def __getattr__(name: str) -> Any:
    if name == "plots":
        return importlib.import_module(f"{__name__}.plots")
    if name in _WIDGET_MODULES:
        return getattr(importlib.import_module(f"{__name__}._widgets.{name}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
