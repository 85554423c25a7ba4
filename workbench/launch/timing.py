"""Timing a call: with device events on a GPU, or by the host's clock."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from workbench._checks import describe, flag, integer
from workbench._runtime import memory, streams
from workbench._tracebacks import short_traceback
from workbench.device import Device, DeviceLike, resolve

Clock = Literal["device", "host"]

# Calls are timed in runs at least this long, so that the timer's own cost does not show.
_RUN_S = {"device": 2e-3, "host": 2e-2}
_MAX_CALLS = 1000
_MAX_FLUSHED_CALLS = 10
_FLUSHED_CACHES = 4  # it takes several times the cache's size to push everything out


@dataclass(frozen=True)
class Timing:
    """The seconds that a call took on `device`, with one sample for each timed run of calls."""

    samples_s: tuple[float, ...]
    device: Device

    @property
    def median_s(self) -> float:
        """The figure to quote."""
        return statistics.median(self.samples_s)

    @property
    def spread_s(self) -> float:
        """The interquartile range."""
        return interquartile_range(self.samples_s)

    def per(self, units: float) -> "Timing":
        """The time of one unit of work, such as a step or a token, where a call does this many."""
        return Timing(tuple(each / units for each in self.samples_s), self.device)

    def __repr__(self) -> str:
        return f"{self.median_s * 1e6:,.2f} µs (spread {self.spread_s * 1e6:,.2f} µs) on {self.device}"


def interquartile_range(samples: Sequence[float]) -> float:
    if len(samples) < 2:
        return 0.0
    low, _, high = statistics.quantiles(samples, method="inclusive")
    return high - low


@short_traceback
def measure(
    call: Callable[[], Any],
    *,
    repeats: int = 15,
    warmup: int = 3,
    device: DeviceLike = "auto",
    clock: Clock = "device",
    flush_l2: bool = False,
) -> Timing:
    """Time `call()`, which queues its work on the current stream. Short calls are timed in runs of many.

    Args:
        call: A function without arguments.
        repeats: How many runs to time.
        warmup: How many calls come first, to keep compiling out of the figure.
        device: Where the work runs.
        clock: "device" reads a GPU's own events. "host" reads the wall clock until the GPU has finished, and so
            counts Python's time too. The CPU has only that one.
        flush_l2: Empties a GPU's L2 cache before each call. Without it, arrays that fit there seem faster than memory.
    """
    timings = measure_interleaved(
        {"": call}, repeats=repeats, warmup=warmup, device=device, clock=clock, flush_l2=flush_l2
    )
    return timings[""]


@short_traceback
def measure_interleaved(
    calls: Mapping[str, Callable[[], Any]],
    *,
    repeats: int = 15,
    warmup: int = 3,
    device: DeviceLike = "auto",
    clock: Clock = "device",
    flush_l2: bool = False,
) -> dict[str, Timing]:
    """Like `measure`, for `calls` by name. They take turns, so that a drift in clocks or load touches all alike."""
    try:
        integer("repeats", repeats, 1), integer("warmup", warmup, 0)
    except TypeError as error:
        raise ValueError(str(error)) from None
    if clock not in _RUN_S:
        raise ValueError(f'clock must be "device" or "host", got {describe(clock)}')
    if flag("flush_l2", flush_l2) and clock == "host":
        raise ValueError('flush_l2 needs clock="device", as the host\'s clock would count the flush too')
    if not isinstance(calls, Mapping) or not all(map(callable, calls.values())):
        raise TypeError("what is timed must be a function without arguments, such as lambda: tensor.softmax(x)")
    chosen = resolve(device)
    time_run, most_calls = _timer(chosen, clock, flush_l2)
    counts = {}
    for name, call in calls.items():
        for _ in range(warmup):
            call()
        counts[name] = max(1, min(most_calls, int(_RUN_S[clock] / max(time_run(call, 1), 1e-9))))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(repeats):
        for name, call in calls.items():
            samples[name].append(time_run(call, counts[name]) / counts[name])
    return {name: Timing(tuple(each), chosen) for name, each in samples.items()}


def _timer(device: Device, clock: Clock, flush_l2: bool) -> tuple[Callable[[Callable[[], Any], int], float], int]:
    """A function that gives the seconds of a run of calls, and the most calls that a run should have."""
    if not device.is_gpu:
        return functools.partial(_by_clock, lambda: None), _MAX_CALLS
    gpu = streams.cupy().cuda.Device(device.index)
    if clock == "host":
        return functools.partial(_by_clock, gpu.synchronize), _MAX_CALLS
    if not flush_l2:
        return functools.partial(_by_events, device.index), _MAX_CALLS
    filler = memory.empty(_FLUSHED_CACHES * gpu.attributes["L2CacheSize"], np.uint8, device.index)
    return functools.partial(_by_events_after_flush, filler), _MAX_FLUSHED_CALLS


def _by_clock(wait: Callable[[], Any], call: Callable[[], Any], count: int) -> float:
    wait()
    started = time.perf_counter()
    for _ in range(count):
        call()
    wait()
    return time.perf_counter() - started


def _by_events(device: int, call: Callable[[], Any], count: int) -> float:
    with streams.using(device) as stream:
        # With one call already under way, the first timed one does not wait for the host.
        if count > 1:
            call()
        return _elapsed_s([_between_events(stream, call, count)])


def _by_events_after_flush(filler: Any, call: Callable[[], Any], count: int) -> float:
    with streams.using(filler.data.device_id) as stream:
        pairs = []
        for _ in range(count):
            filler.data.memset_async(0, filler.nbytes, stream)
            pairs.append(_between_events(stream, call, 1))
        return _elapsed_s(pairs)


def _between_events(stream: Any, call: Callable[[], Any], count: int) -> tuple[Any, Any]:
    start, end = streams.cupy().cuda.Event(), streams.cupy().cuda.Event()
    start.record(stream)
    for _ in range(count):
        call()
    end.record(stream)
    return start, end


def _elapsed_s(pairs: Sequence[tuple[Any, Any]]) -> float:
    memory.synchronize()
    pairs[-1][1].synchronize()
    return float(sum(streams.cupy().cuda.get_elapsed_time(*pair) for pair in pairs)) / 1e3
