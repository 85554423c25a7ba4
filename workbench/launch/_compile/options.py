"""The keyword arguments of `@kernel`."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from workbench._checks import flag

F = TypeVar("F", bound=Callable[..., Any])

LINTS = ("double-precision", "local-memory", "register-spills", "dynamic-stack", "serialized-wgmma")
LEVELS = ("allow", "warn", "deny")


@dataclass(frozen=True)
class Options:
    lints: Mapping[str, str] = field(default_factory=dict)
    configure: Callable[[Any], None] | None = None
    max_variants: int = 64
    fastmath: bool = False
    max_threads: int | None = None
    min_blocks: int | None = None
    max_registers: int | None = None
    cooperative: bool = False
    cluster: int | None = None
    early_start: bool = False
    arch: str | None = None
    literals: Any = None
    boundscheck: bool = True
    racecheck: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.lints, Mapping):
            raise TypeError(f'lints must be a dict such as {{"double-precision": "deny"}}, got {self.lints!r}')
        for lint, level in self.lints.items():
            if lint not in LINTS:
                raise ValueError(f"lints names {lint!r}; the lints are {', '.join(LINTS)}")
            if level not in LEVELS:
                raise ValueError(f"lints sets {lint} to {level!r}; the levels are {', '.join(LEVELS)}")
        for name in ("max_variants", "max_threads", "min_blocks", "max_registers", "cluster"):
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < 1):
                raise ValueError(f"{name} must be a positive integer, got {value!r}")
        if self.arch is not None and not (isinstance(self.arch, str) and re.fullmatch(r"sm_[0-9]{2,3}a", self.arch)):
            raise ValueError(f'arch must name one architecture\'s own target, such as "sm_90a", got {self.arch!r}')
        if self.literals not in (None, "data", np.float32, np.float64):
            raise ValueError(f'literals must be "data", np.float32 or np.float64, got {self.literals!r}')
        flag("boundscheck", self.boundscheck)
        flag("racecheck", self.racecheck)
        if self.min_blocks and not self.max_threads:
            raise ValueError("min_blocks needs max_threads")
        if self.configure is not None and not callable(self.configure):
            raise TypeError(f"configure must be a function of the loaded variant, got {self.configure!r}")

    @property
    def only_capability(self) -> int | None:
        """90 for a kernel that only sm_90 can run."""
        return int(self.arch[3:-1]) if self.arch else None

    @property
    def launch_bounds(self) -> tuple[int, ...] | None:
        return tuple(each for each in (self.max_threads, self.min_blocks) if each) or None


def spelled_out(function: F) -> F:
    """Let help and Shift-Tab show each option and its default, in place of the function's `**options`."""
    signature = inspect.signature(function)
    own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    defaults = Options()
    options = [
        each.replace(kind=each.KEYWORD_ONLY, default=getattr(defaults, each.name))
        for each in inspect.signature(Options).parameters.values()
    ]
    setattr(function, "__signature__", signature.replace(parameters=own + options))  # noqa: B010
    return function
