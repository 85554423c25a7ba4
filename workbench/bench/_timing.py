"""Timing calls in turns, with samples that are long enough on the CPU."""

import functools
import math
import time
from collections.abc import Callable, Mapping

from workbench import launch
from workbench.device import Device

_CPU_SAMPLE_S = 0.1
# PyTorch's threads spin for some milliseconds after its turn, which would slow the next turn by a tenth.
_CPU_REST_S = 0.03


def in_turns(calls: Mapping[str, Callable[[], object]], device: Device, repeats: int) -> dict[str, launch.Timing]:
    if device.is_gpu:
        return launch.measure_interleaved(calls, repeats=repeats, device=device)
    rough = launch.measure_interleaved(calls, repeats=1, warmup=1, device=device)
    counts = {name: math.ceil(_CPU_SAMPLE_S / timing.median_s) for name, timing in rough.items()}

    def sample(name: str) -> None:
        for _ in range(counts[name]):
            calls[name]()

    samples: dict[str, Callable[[], object]] = {}
    for name in calls:
        samples[f"a rest before {name}"] = functools.partial(time.sleep, _CPU_REST_S)
        samples[name] = functools.partial(sample, name)
    timings = launch.measure_interleaved(samples, repeats=repeats, warmup=0, device=device)
    return {name: timings[name].per(counts[name]) for name in calls}
