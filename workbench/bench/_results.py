"""One line of the benchmark table."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from workbench.device import Device

if TYPE_CHECKING:
    from workbench.launch import Timing

# "No slower than" allows this much, which is about the noise between two runs.
NO_SLOWER = 1 / 1.03
_IN_A_SECOND = {"s": 1, "ms": 1e3, "µs": 1e6}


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


def timed(name: str, unit: str, timings: "dict[str, Timing]", per: float = 1, **fields: Any) -> Result:
    """The first timing is ours, and a second is its baseline. Each is divided among `per` steps."""
    (_, ours), *peers = timings.items()
    scale = _IN_A_SECOND[unit] / per
    for peer, timing in peers:
        fields |= {"baseline_name": peer, "baseline": timing.median_s * scale}
    return Result(name, ours.median_s * scale, unit, "lower", ours.spread_s * scale, **fields)


def h200_target(device: Device, target: float | None) -> dict[str, Any]:
    """The keywords of a Result that is judged against a fixed figure. Such a figure says nothing about other cards."""
    return {"baseline_name": "target", "baseline": target, "bar": 1.0} if target and "H200" in device.model else {}


class WrongResult(AssertionError):
    """A benchmark's output failed its check, so it was not timed."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise WrongResult(what)
