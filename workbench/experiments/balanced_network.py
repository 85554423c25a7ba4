"""The `spiking` experiment: a balanced network of integer neurons, with a live raster and population rate."""

import time
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import numpy as np

from workbench import lab
from workbench.device import resolve
from workbench_kernels.arithmetic import ceil_div

_STEP_MS = 1.0
# Each neuron's number of synapses and its threshold, in small networks and from _LARGE neurons on.
_SMALL_WIRING, _LARGE_WIRING, _LARGE = (100, 150), (1000, 450), 50_000
_DRIVE_UNIT = {_SMALL_WIRING: 4, _LARGE_WIRING: 55}  # the leak with which about 1% of the neurons fire in a step
_MOST_NEURONS = 1_000_000
_SHOWN_NEURONS, _SHOWN_STEPS = 250, 1000
_ROW_S, _FIRST_ROW_STEPS, _ROW_SPIKES = 0.1, 50, 2_000_000
_SPIKES_IN_A_ROW, _ZOOMED_NEURONS, _FEWEST_SHOWN_MS = 15, 42, 40
_FEWEST_INTERVALS = 4  # five spikes
_LABELS = {
    "time_ms": "model time (ms)",
    "rate_hz": "rate now (Hz)",
    "mean_rate_hz": "mean rate (Hz)",
    "cv": "irregularity (CV)",
    "us_per_step": "time per step (µs)",
}


class View(NamedTuple):
    """The last second, for the figure."""

    spikes: np.ndarray  # rows of [step, shown neuron]
    rates_hz: np.ndarray
    shown: int
    excitatory: int  # of those shown
    neurons: int


def draw(figure: Any, metrics: Any, latest_row: dict[str, Any]) -> None:
    figure.set_figheight(4.6)
    axes = figure.subplot_mosaic([["raster", "raster"], ["now", "run"]], height_ratios=[2.2, 1])
    spikes, rates_hz, shown, excitatory, size = latest_row["view"]
    # Fast firing would fill the picture, so it shows a shorter time and fewer neurons, in which rows can be followed.
    span_ms = len(rates_hz) * _STEP_MS
    zoomed_ms = max(_FEWEST_SHOWN_MS, 1000 * _SPIKES_IN_A_ROW / max(latest_row["rate_hz"], 1))
    every = ceil_div(shown, _ZOOMED_NEURONS) if zoomed_ms < span_ms / 2 else 1
    span_ms = min(span_ms, zoomed_ms)
    times_ms, rows = (spikes[:, 0] + 1) * _STEP_MS - latest_row["time_ms"], spikes[:, 1]
    is_shown = (times_ms > -span_ms) & (rows % every == 0)
    for chosen, color in ((is_shown & (rows < excitatory), "C0"), (is_shown & (rows >= excitatory), "C3")):
        dots = {"color": color, "markersize": 3 if every == 1 else 4.5, "markeredgewidth": 0}
        axes["raster"].plot(times_ms[chosen], rows[chosen] // every, ".", **dots)
    shown = ceil_div(shown, every)
    axes["raster"].set(xlim=(-span_ms, 0), ylim=(-1, shown), xlabel="time before now (ms)", ylabel="neuron")
    axes["raster"].grid(False)
    title = f"{shown} of {size:,} neurons: excitatory in blue, inhibitory in red"
    axes["raster"].set_title(title, loc="left", fontsize=10)

    axes["now"].plot(np.arange(1 - len(rates_hz), 1) * _STEP_MS, rates_hz, linewidth=0.7, color="0.3")
    axes["now"].set(xlim=(-span_ms, 0), xlabel="time before now (ms)", ylabel="population rate (Hz)")
    lab.plots.curve(axes["run"], metrics["time_ms"] / 1000, metrics["rate_hz"], color="0.3")
    axes["run"].set(xlabel="time (s), whole run", ylabel="mean rate (Hz)")
    for name, highest in (("now", rates_hz.max()), ("run", metrics["rate_hz"].max())):
        axes[name].set_ylim(0, 1.2 * highest or 1)


@lab.experiment(figure=draw, labels=_LABELS)
def spiking(
    neurons: Annotated[int | None, "100 to 1,000,000; auto is 10,000 on a CPU and 100,000 on a GPU"] = None,
    drive: Annotated[float, lab.Range(0, 4, step=0.25), "constant input; 1 gives about 10 Hz"] = 1.0,
    inhibition: Annotated[float, lab.Range(0, 16, step=0.5), "inhibitory weight / excitatory; 4 balances"] = 8.0,
    duration_s: Annotated[float, "simulated time, at 1 ms per step"] = 120.0,
    seed: int = 0,
    device: str = "auto",
) -> Iterator[dict[str, Any]]:
    """A random network, 80% excitatory, in which inhibition turns a constant drive into irregular spiking.

    Each integer neuron has 100 synapses, or 1,000 from 50,000 neurons on.
    """
    from workbench.spiking import Simulator
    from workbench.spiking.examples import balanced

    chosen = resolve(device)
    size = (100_000 if chosen.is_gpu else 10_000) if neurons is None else neurons
    limits = {"neurons": (size, 100, _MOST_NEURONS), "drive": (drive, 0, 100), "inhibition": (inhibition, 0, 1000)}
    for name, (value, low, high) in (limits | {"duration_s": (duration_s, 0.001, 1e6)}).items():
        if not low <= value <= high:
            raise ValueError(f"{name} must be from {low:,} to {high:,}, got {value:,}")
    fan_out, threshold = wiring = _LARGE_WIRING if size >= _LARGE else _SMALL_WIRING
    for place, bytes_per_synapse in {resolve("cpu"): 16, chosen: 20 if chosen.is_gpu else 32}.items():
        if (needed := size * fan_out * bytes_per_synapse) > place.memory_bytes > 0:
            raise ValueError(f"neurons={size:,} needs {needed / 2**30:.0f} GiB while building, more than {place} has")
    lab.status(f"building {size * fan_out:,} synapses")
    columns = balanced.synapses(size, fan_out, inhibition=inhibition, seed=seed, device=chosen)
    sim = Simulator(balanced.network(size, round(drive * _DRIVE_UNIT[wiring]), threshold, columns), chosen)
    del columns

    sample = _Sample(size, balanced.excitatory_count(size))
    total_steps, steps, spikes_so_far = round(duration_s * 1000 / _STEP_MS), _FIRST_ROW_STEPS, 0
    sim.run(1)  # compiles, so that the first row's speed is true
    sim.reset()
    while (done := sim.step) < total_steps:
        started = time.perf_counter()
        recording = sim.run(min(steps, total_steps - done))
        step_s = (time.perf_counter() - started) / len(recording.steps)
        spikes = recording.spikes(balanced.POPULATION)
        sample.add(recording.steps, spikes["step"].to_numpy(), spikes["neuron"].to_numpy())
        spikes_so_far += len(spikes)
        hz_per_spike = 1000 / _STEP_MS / size
        yield {
            "time_ms": recording.steps.stop * _STEP_MS,
            "rate_hz": len(spikes) / len(recording.steps) * hz_per_spike,
            "mean_rate_hz": spikes_so_far / recording.steps.stop * hz_per_spike,
            "cv": sample.mean_cv(),
            "us_per_step": step_s * 1e6,
            "progress": recording.steps.stop / total_steps,
            "view": View(sample.window, sample.totals * hz_per_spike, sample.size, sample.excitatory, size),
        }
        affordable = min(_ROW_S / step_s, _ROW_SPIKES * len(recording.steps) / (len(spikes) + 1))
        steps = max(1, int(min(affordable, 2 * steps, _SHOWN_STEPS)))


class _Sample:
    """Evenly spaced neurons: their recent spikes, and running sums of all their inter-spike intervals."""

    def __init__(self, neurons: int, excitatory: int) -> None:
        self.size = min(neurons, _SHOWN_NEURONS)
        chosen = np.arange(self.size) * neurons // self.size
        self.excitatory = int((chosen < excitatory).sum())
        self._rows = np.full(neurons, -1)
        self._rows[chosen] = np.arange(self.size)
        self.window = np.empty((0, 2), np.int64)  # [step, row]
        self.totals = np.empty(0, np.int64)  # the whole population's spikes in each recent step
        self._last_step, self._moments = np.full(self.size, -1), np.zeros((3, self.size))

    def add(self, span: range, steps: np.ndarray, neurons: np.ndarray) -> None:
        totals = np.diff(steps.searchsorted(np.arange(span.start, span.stop + 1)))
        self.totals = np.concatenate([self.totals, totals])[-_SHOWN_STEPS:]
        rows = self._rows[neurons]
        steps, rows = steps[rows >= 0], rows[rows >= 0]
        window = np.concatenate([self.window, np.column_stack([steps, rows])])
        self.window = window[window[:, 0] >= span.stop - _SHOWN_STEPS]

        order = rows.argsort(kind="stable")
        steps, rows = steps[order], rows[order]
        before = np.where(np.diff(rows, prepend=-1) == 0, np.roll(steps, 1), self._last_step[rows])
        gaps = (steps - before)[before >= 0].astype(float)
        self._moments += [np.bincount(rows[before >= 0], gaps**power, self.size) for power in range(3)]
        np.maximum.at(self._last_step, rows, steps)

    def mean_cv(self) -> float:
        """The mean of std / mean of each neuron's intervals: 0 for a clock, 1 for a Poisson process."""
        count, total, squares = self._moments[:, self._moments[0] >= _FEWEST_INTERVALS]
        return float(np.sqrt(np.maximum(count * squares / total**2 - 1, 0)).mean()) if count.size else np.nan
