"""Between the times in spike files and steps.

KNP stamps a spike with the start of its step, and SONATA and NEST with the end; their first step includes time 0. A
time that misses a step's boundary only by rounding counts as lying on it.
"""

import numpy as np

from workbench.spiking._limits import MAX_STEP

MS_PER_UNIT = {
    name: ms
    for names, ms in {
        "s sec secs second seconds": 1000.0,
        "ms msec msecs millisecond milliseconds": 1.0,
        "us µs μs usec microsecond microseconds": 0.001,
    }.items()
    for name in names.split()
}

# Times that were summed step by step have drifted by far more than one rounding.
_FLOAT64_DRIFT = 1e-11
_FLOAT32_ROUNDING = 2 * float(np.finfo(np.float32).eps)


def required(time_per_step: float | None) -> float:
    if time_per_step is None:
        raise ValueError("the file holds times, so give the length of your step as time_per_step, such as 0.1 (ms)")
    return time_per_step


def refuse_for_steps(time_per_step: float | None) -> None:
    if time_per_step not in (None, 1):
        raise ValueError("time_per_step is for files that hold times, and this one holds steps")


def steps_starting_at(times: np.ndarray, time_per_step: float) -> np.ndarray:
    return np.floor(_in_steps(times, time_per_step, 0)).astype(np.int64)


def steps_ending_at(times: np.ndarray, time_per_step: float, printed_error: float = 0) -> np.ndarray:
    """`printed_error` is how far a time may have moved when it was rounded to a few decimals."""
    return np.maximum(np.ceil(_in_steps(times, time_per_step, printed_error)).astype(np.int64) - 1, 0)


def knp_timestamps(steps: np.ndarray, time_per_step: float) -> np.ndarray:
    """KNP's reader divides in float32 and truncates, so a timestamp must not round to below its step."""
    times = (steps * time_per_step).astype(np.float32)
    for _ in range(2):
        is_short = times / np.float32(time_per_step) < steps
        times[is_short] = np.nextafter(times[is_short], np.float32(np.inf))
    for read in (times / np.float32(time_per_step)).astype(np.int64), steps_starting_at(times, time_per_step):
        if (lost := steps[read != steps]).size:
            raise ValueError(f"KNP's float32 timestamps cannot hold step {lost[0]:,}; write a .json or .csv file")
    return times


def _in_steps(times: np.ndarray, time_per_step: float, printed_error: float) -> np.ndarray:
    if times.dtype.kind not in "iuf":
        raise ValueError(f"timestamps must be numbers, got {times.dtype}")
    ratios = times.astype(float) / time_per_step
    if not (is_valid := (ratios >= 0) & (ratios <= MAX_STEP)).all():
        raise ValueError(f"timestamps must be finite and not negative, got {times[~is_valid][0]}")
    nearest = np.rint(ratios)
    # Values that float32 holds exactly have probably been through it, whatever their type now.
    rounding = _FLOAT32_ROUNDING if np.array_equal(times, times.astype(np.float32)) else _FLOAT64_DRIFT
    is_on_boundary = np.abs(ratios - nearest) <= nearest * rounding + printed_error / time_per_step
    return np.where(is_on_boundary, nearest, ratios)
