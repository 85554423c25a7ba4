"""Timing a call: with device events on a GPU, and by the clock on the CPU."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from workbench._runtime import memory, streams
from workbench.device import Device, DeviceLike, resolve

# Calls are timed in runs at least this long, so that the timer's own cost does not show.
_RUN_S = 2e-3
_MAX_CALLS = 1000


@dataclass(frozen=True)
class Timing:
    """Seconds a call, one sample for each timed run of calls."""

    samples_s: tuple[float, ...]
    device: Device

    @property
    def median_s(self) -> float:
        return statistics.median(self.samples_s)

    @property
    def spread_s(self) -> float:
        return interquartile_range(self.samples_s)

    def __repr__(self) -> str:
        return f"{self.median_s * 1e6:,.2f} µs (spread {self.spread_s * 1e6:,.2f} µs) on {self.device}"


def interquartile_range(samples: Sequence[float]) -> float:
    if len(samples) < 2:
        return 0.0
    low, _, high = statistics.quantiles(samples, method="inclusive")
    return high - low


def measure(call: Callable[[], Any], *, repeats: int = 15, warmup: int = 3, device: DeviceLike = "auto") -> Timing:
    """Time `call`, which queues its work on the current stream. The warm-up keeps compiling out of the figure."""
    return measure_interleaved({"": call}, repeats=repeats, warmup=warmup, device=device)[""]


def measure_interleaved(
    calls: Mapping[str, Callable[[], Any]], *, repeats: int = 15, warmup: int = 3, device: DeviceLike = "auto"
) -> dict[str, Timing]:
    """Time several calls in turns, so that a drift in clocks or load touches all alike."""
    for name, value, least in (("repeats", repeats, 1), ("warmup", warmup, 0)):
        if not isinstance(value, int) or value < least:
            raise ValueError(f"{name} must be an integer of {least} or more, got {value!r}")
    chosen = resolve(device)
    counts = {}
    for name, call in calls.items():
        for _ in range(warmup):
            call()
        counts[name] = max(1, min(_MAX_CALLS, int(_RUN_S / max(_time_run(call, 1, chosen), 1e-9))))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(repeats):
        for name, call in calls.items():
            samples[name].append(_time_run(call, counts[name], chosen))
    return {name: Timing(tuple(each), chosen) for name, each in samples.items()}


def _time_run(call: Callable[[], Any], count: int, device: Device) -> float:
    if not device.is_gpu:
        started = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - started) / count
    cuda = streams.cupy().cuda
    with streams.using(device.index) as stream:
        start, end = cuda.Event(), cuda.Event()
        # With one call already under way, the first timed one does not wait for the host.
        if count > 1:
            call()
        start.record(stream)
        for _ in range(count):
            call()
        end.record(stream)
        memory.synchronize()
        end.synchronize()
        return float(cuda.get_elapsed_time(start, end)) / 1e3 / count
