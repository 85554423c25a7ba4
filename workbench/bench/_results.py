"""One line of the benchmark table."""

from dataclasses import dataclass
from typing import Any, Literal

from workbench.device import Device

# "No slower than" allows this much, which is about the noise between two runs.
NO_SLOWER = 1 / 1.03


@dataclass(frozen=True)
class Result:
    """A figure of ours, measured after its output was checked, and what it is compared with.

    `advantage` is how many times better `value` is than `baseline`; the bar, if there is one, is the least advantage
    wanted. A fixed target is a baseline named "target" with a bar of 1.
    """

    name: str
    value: float
    unit: str
    better: Literal["lower", "higher"] = "lower"
    spread: float | None = None  # the interquartile range, in `unit`
    baseline_name: str = ""
    baseline: float | None = None
    bar: float | None = None
    note: str = ""

    @property
    def advantage(self) -> float | None:
        if self.baseline is None:
            return None
        return self.baseline / self.value if self.better == "lower" else self.value / self.baseline

    @property
    def meets_bar(self) -> bool | None:
        return None if self.bar is None or self.advantage is None else self.advantage >= self.bar


def h200_target(device: Device, target: float) -> dict[str, Any]:
    """The keywords of a Result that is judged against a fixed figure. Such a figure says nothing about other cards."""
    return {"baseline_name": "target", "baseline": target, "bar": 1.0} if "H200" in device.model else {}


class WrongResult(AssertionError):
    """A benchmark's output failed its check, so it was not timed."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise WrongResult(what)
