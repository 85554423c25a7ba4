"""Stored runs, sweeps, live panels and plots for any experiment: a generator function that yields dicts."""

import importlib
from typing import TYPE_CHECKING, Any

from workbench.lab.definition import Artifact, experiment, status
from workbench.lab.parameters import Range
from workbench.lab.running import run
from workbench.lab.stored import Run, load, runs
from workbench.lab.sweeps import sweep

if TYPE_CHECKING:
    from workbench.lab import plots
    from workbench.lab.live_panel import panel
    from workbench.lab.run_browser import browser

__all__ = [
    "Artifact",
    "Range",
    "Run",
    "browser",
    "experiment",
    "load",
    "panel",
    "plots",
    "run",
    "runs",
    "status",
    "sweep",
]

# Widgets and Matplotlib take a second to import, which scripts and the command line need not pay up front.
_WIDGET_MODULES = {"panel": "live_panel", "browser": "run_browser"}


def __getattr__(name: str) -> Any:
    if name == "plots":
        return importlib.import_module(f"{__name__}.plots")
    if name in _WIDGET_MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_WIDGET_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
