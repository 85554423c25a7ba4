"""The `microcircuit` experiment: a square millimetre of cortex, with its raster, its rates and its speed."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import numpy as np

from workbench import _checks as checks
from workbench import lab
from workbench.device import resolve

if TYPE_CHECKING:
    from workbench.spiking import Recording

_POPULATIONS = "L23E", "L23I", "L4E", "L4I", "L5E", "L5I", "L6E", "L6I"
_SHOWN_NEURONS, _SHOWN_MS = 1500, 400
_ROW_S, _FIRST_ROW_STEPS, _ROW_SPIKES = 0.2, 200, 2_000_000
_FULL_SCALE_BYTES = 4 << 30
_LABELS = {
    "time_s": "model time (s)",
    "real_time_factor": "real-time factor",
    "rate_hz": "mean rate (Hz)",
    "synapses": "synapses",
} | {f"{name}_hz": None for name in _POPULATIONS}


class View(NamedTuple):
    """What the figure needs beyond the metrics."""

    spikes: np.ndarray  # rows of [time in ms, row of the raster]
    first_rows: np.ndarray  # of each population, and the end of the last
    neurons: int
    published_hz: np.ndarray
    published_name: str
    has_settled: bool


def draw(figure: Any, metrics: Any, latest_row: dict[str, Any]) -> None:
    figure.set_figheight(4.8)
    raster, bars = figure.subplots(1, 2, width_ratios=[2, 1])
    view, now_ms = latest_row["view"], latest_row["time_s"] * 1000
    for i, (first, end) in enumerate(zip(view.first_rows, view.first_rows[1:], strict=False)):
        times_ms, rows = view.spikes[(first <= view.spikes[:, 1]) & (view.spikes[:, 1] < end)].T
        raster.plot(times_ms - now_ms, rows, ".", color="C3" if i % 2 else "C0", markersize=2.5, markeredgewidth=0)
    raster.set_yticks((view.first_rows[:-1] + view.first_rows[1:]) / 2, _POPULATIONS)
    raster.set(xlim=(-min(now_ms, _SHOWN_MS), 0), ylim=(view.first_rows[-1], 0), xlabel="time before now (ms)")
    raster.set_title(f"{view.first_rows[-1]:,} of {view.neurons:,} neurons", loc="left", fontsize=10)
    raster.grid(False)

    rates_hz = [latest_row[f"{name}_hz"] for name in _POPULATIONS]
    bars.barh(_POPULATIONS, rates_hz, color=["C0", "C3"] * 4, alpha=0.8)
    bars.plot(view.published_hz, _POPULATIONS, "D", color="0.15", markersize=5, label=view.published_name)
    bars.set(ylim=(7.6, -1.2), xlabel="rate (Hz)")
    bars.set_title("since 0.5 s" if view.has_settled else "still settling", loc="left", fontsize=10)
    bars.grid(False, axis="y")
    lab.plots.legend(bars)


@lab.experiment(figure=draw, labels=_LABELS)
def microcircuit(
    scale: Annotated[float | None, "share of the 77,169 neurons; auto is 1 on a GPU and 0.1 on a CPU"] = None,
    drive: Annotated[Literal["poisson", "dc"], "input from outside; a small circuit needs poisson"] = "poisson",
    inhibition: Annotated[float, lab.Range(2, 10, step=0.25), "inhibitory weight / excitatory"] = 4.0,
    duration_s: Annotated[float | None, "model time; auto is 60 on a GPU and 3 on a CPU"] = None,
    seed: int = 0,
    device: str = "auto",
) -> Iterator[dict[str, Any]]:
    """The cortical microcircuit of Potjans and Diesmann (2014): four layers, each with two populations.

    Each row has the populations' rates since the first 500 ms, and the real-time factor, which is the time spent
    simulating and recording over the model time. `scale` goes from 0.005 to 1, and the synapses go with its square.
    The published rates are for an inhibition of 4.
    """
    from workbench import spiking

    circuit, chosen = spiking.examples.microcircuit, resolve(device)
    if scale is None:
        scale = 1.0 if chosen.is_gpu and chosen.memory_bytes >= _FULL_SCALE_BYTES else 0.1
    duration_s = checks.real(
        "duration_s", (60 if chosen.is_gpu else 3) if duration_s is None else duration_s, 1e-4, 1e6
    )
    network = circuit.network(scale, drive=drive, inhibition=inhibition, seed=seed)
    sizes, synapses = np.array([each.size for each in network.populations.values()]), sum(map(len, network.projections))
    lab.status(f"building {synapses:,} synapses")
    sim = spiking.Simulator(network, chosen)
    sim.run(1)  # compiles, so that the first row's speed is true
    sim.reset()

    first_rows = np.concatenate([[0], np.ceil(sizes * min(1, _SHOWN_NEURONS / sizes.sum())).astype(int).cumsum()])
    if (scale, drive) == (0.1, "poisson"):
        published = circuit.TENTH_SCALE_RATES_HZ, "NEST, inhibition 4"
    else:
        published = circuit.FULL_SCALE_RATES_HZ, "published, scale 1, inhibition 4"
    total, settling = round(duration_s * 1000 / circuit.DT_MS), round(circuit.SETTLING_MS / circuit.DT_MS)
    shown, counts, steps, busy_s = np.empty((0, 2)), np.zeros(len(sizes)), _FIRST_ROW_STEPS, 0.0
    while (done := sim.step) < total:
        started = time.perf_counter()
        recording = sim.run(min(steps, (min(settling, total) if done < settling else total) - done))
        step_s = (time.perf_counter() - started) / len(recording.steps)
        busy_s, now_ms = busy_s + step_s * len(recording.steps), recording.steps.stop * circuit.DT_MS
        new_counts, new_spikes = _sample(recording, first_rows)
        counts = new_counts if done == settling else counts + new_counts
        counted_s = (now_ms - (circuit.SETTLING_MS if done >= settling else 0)) / 1000
        shown = np.concatenate([shown, new_spikes])
        shown = shown[shown[:, 0] > now_ms - _SHOWN_MS]
        yield {
            "time_s": round(now_ms / 1000, 9),
            "real_time_factor": busy_s * 1000 / now_ms,
            "rate_hz": counts.sum() / sizes.sum() / counted_s,
            "synapses": synapses,
            **{f"{name}_hz": rate for name, rate in zip(_POPULATIONS, counts / sizes / counted_s, strict=True)},
            "progress": recording.steps.stop / total,
            "view": View(shown, first_rows, int(sizes.sum()), *published, done >= settling),
        }
        affordable = min(_ROW_S / step_s, _ROW_SPIKES * len(recording.steps) / (new_counts.sum() + 1))
        steps = max(1, int(min(affordable, 4 * steps)))


def _sample(recording: "Recording", first_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each population's number of spikes, and the spikes of its first neurons as rows of the raster."""
    counts, sampled = [], []
    for name, first, end in zip(_POPULATIONS, first_rows, first_rows[1:], strict=False):
        spikes = recording.spikes(name)
        times_ms, rows = spikes["time_ms"].to_numpy(), spikes["neuron"].to_numpy() + first
        counts.append(len(spikes))
        sampled.append(np.column_stack([times_ms[rows < end], rows[rows < end]]))
    return np.array(counts), np.concatenate(sampled)
