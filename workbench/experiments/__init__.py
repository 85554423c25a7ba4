"""The built-in experiments. Each is a generator function for `lab.panel`, `lab.run` and `lab.sweep`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workbench.experiments.balanced_network import spiking
    from workbench.experiments.cortex import microcircuit
    from workbench.experiments.hash_search import mining
    from workbench.experiments.language_model import train

__all__ = ["microcircuit", "mining", "spiking", "train"]

_MODULES = {"spiking": "balanced_network", "train": "language_model", "mining": "hash_search", "microcircuit": "cortex"}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}; the experiments are {', '.join(_MODULES)}")


def __dir__() -> list[str]:
    return __all__
