"""Spiking networks, through the public API and by the wall clock, copying of recorded spikes to the host included.

The integer networks, of up to a billion synapses, must give a known spike count and checksum in their first 1,000
steps. The networks of neuron models must fire at the published rates, once they have settled for 500 ms.
"""

import functools
import time
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from workbench import launch, spiking
from workbench._runtime import memory, pieces, streams
from workbench.bench._areas import synapses
from workbench.bench._peers import brian, nest
from workbench.bench._results import NO_SLOWER, Result, h200_target, require
from workbench.device import Device
from workbench.spiking.examples import balanced, microcircuit, plastic

WINDOW_STEPS = 1000
_WINDOWS = 7
_BILLION = 10**9
# The arrays that are handed over, and the simulator beside them.
_NEEDED_BYTES_PER_SYNAPSE = 20
_SECOND_STEPS = round(1000 / microcircuit.DT_MS)
_SETTLING_STEPS = round(microcircuit.SETTLING_MS / microcircuit.DT_MS)
_MICROCIRCUIT_BYTES = 4 << 30
_PLASTIC_RATE_HZ = 10.6  # in GeNN 5.4.0, whose integrator differs slightly


class Workload(NamedTuple):
    name: str
    neurons: int
    fan_out: int
    drive: int
    threshold: int
    spikes: int
    checksum: int
    genn_us: float  # GeNN 5.4.0 on an H200, at the best of the settings tried
    target_us: float


WORKLOADS = (
    Workload("small-busy", 10_000, 100, 4, 150, 95_025, 233_134_382_586, 22.9, 5.0),
    Workload("small-quiet", 10_000, 100, 1, 200, 18_767, 43_015_216_352, 20.7, 5.0),
    Workload("mid-busy", 100_000, 1000, 55, 450, 1_019_129, 25_046_830_869_271, 26.5, 17),
    Workload("mid-quiet", 100_000, 1000, 5, 450, 102_235, 2_367_263_678_216, 22.4, 10),
    Workload("large-busy", 1_000_000, 1000, 55, 450, 10_297_038, 2_527_659_778_190_370, 225, 150),
    Workload("large-quiet", 1_000_000, 1000, 5, 450, 1_025_135, 237_193_275_280_255, 86.4, 43),
)


def check(workload: Workload, steps: Any, neurons: Any) -> None:
    found = len(steps), int(np.dot(np.asarray(steps, np.int64) + 1, np.asarray(neurons, np.int64) + 1))
    wanted = workload.spikes, workload.checksum
    require(found == wanted, f"{workload.name} gave the spike count and checksum {found}, not {wanted}")


def check_microcircuit(rates_hz: np.ndarray, scale: float) -> None:
    if scale == 1:
        wanted = microcircuit.FULL_SCALE_RATES_HZ
        allowed = wanted * [0.15 if name in ("L23E", "L5E") else 0.12 for name in microcircuit.POPULATIONS]
    else:
        wanted = microcircuit.TENTH_SCALE_RATES_HZ
        allowed = np.maximum(0.15 * wanted, 4 * microcircuit.TENTH_SCALE_DEVIATIONS_HZ)
    require((abs(rates_hz - wanted) <= allowed).all(), f"the rates are {rates_hz.round(2)} Hz, and not near {wanted}")


def settled_rates_hz(sim: spiking.Simulator, seconds: int = 1) -> np.ndarray:
    sim.run(_SETTLING_STEPS, record=None)
    recording = sim.run(seconds * _SECOND_STEPS, record="counts")
    return np.array([recording.counts(name).mean() / seconds for name in sim.network.populations])


def _timed(calls: dict[str, Callable[[], Any]], device: Device, repeats: int = _WINDOWS) -> dict[str, launch.Timing]:
    return launch.measure_interleaved(calls, repeats=repeats, warmup=0, device=device, clock="host")


def _per_step(name: str, timing: launch.Timing, steps: int, **more: Any) -> Result:
    return Result(name, timing.median_s / steps * 1e6, "µs per step", spread=timing.spread_s / steps * 1e6, **more)


def _integer_window(workload: Workload, sim: spiking.Simulator, columns: dict[str, Any] | None = None) -> Result:
    """With `columns`, beside Brian2."""
    spikes = sim.run(WINDOW_STEPS).spikes(balanced.POPULATION)
    check(workload, spikes["step"], spikes["neuron"])
    window, baseline, note = functools.partial(sim.run, WINDOW_STEPS), h200_target(sim.device, workload.target_us), ""
    if sim.device.is_gpu:
        note = f"; GeNN 5.4 on an H200: {workload.genn_us} µs"
    elif columns is not None and (problem := brian.problem()):
        note = f"; {problem}"
    elif columns is not None:
        peer, peer_us = brian.Peer(workload.neurons, workload.drive, workload.threshold, columns), []
        check(workload, *peer.spikes(WINDOW_STEPS))
        timing = _timed({"ours": window, "peer": lambda: peer_us.append(peer.step_us(WINDOW_STEPS))}, sim.device)[
            "ours"
        ]
        baseline = {"baseline_name": "Brian2, Cython", "baseline": float(np.median(peer_us)), "bar": NO_SLOWER}
    if "Brian2" not in baseline.get("baseline_name", ""):
        timing = _timed({"ours": window}, sim.device)["ours"]
    events = sim.run(WINDOW_STEPS, record="counts").counts(balanced.POPULATION).sum() * workload.fan_out
    note = f"{events / timing.median_s / 1e9:.3g} G events/s{note}"
    return _per_step(workload.name, timing, WINDOW_STEPS, note=note, **baseline)


def _integer(busy: Workload, quiet: Workload, device: Device) -> Iterator[Result]:
    count, size = busy.neurons * busy.fan_out, busy.name.partition("-")[0]
    if count * _NEEDED_BYTES_PER_SYNAPSE > device.memory_bytes > 0 or not (device.is_gpu or size == "small"):
        return
    spiking.Simulator(balanced.network(100, 4, 150, balanced.synapses(100, 10, device=device)), device).run(50)
    bytes_before = _bytes_held(device)
    columns = balanced.synapses(busy.neurons, busy.fan_out, device=device)
    started = time.perf_counter()
    network = balanced.network(busy.neurons, busy.drive, busy.threshold, columns)
    sim = spiking.Simulator(network, device)
    building_s = time.perf_counter() - started
    yield Result(f"{size}: building", building_s, "s", **(h200_target(device, 30) if count == _BILLION else {}))
    for_peer = None if device.is_gpu else columns
    del columns
    yield _integer_window(busy, sim, for_peer)
    if count == _BILLION:
        held = (_bytes_held(device) - bytes_before) / count
        yield Result(f"{size}: device memory", held, "bytes per synapse", baseline_name="target", baseline=6, bar=1)
    del sim
    network.update(balanced.POPULATION, **balanced.parameters(quiet.neurons, quiet.drive, quiet.threshold))
    yield _integer_window(quiet, spiking.Simulator(network, device))


def _bytes_held(device: Device) -> int:
    if not device.is_gpu:
        return 0
    memory.release_cached(device.index)
    with streams.using(device.index):
        return int(streams.cupy().get_default_memory_pool().total_bytes())


def closed_loop(device: Device) -> Iterator[Result]:
    """One step of small-busy with one input spike, and reading the counts."""
    workload = WORKLOADS[0]
    columns = balanced.synapses(workload.neurons, workload.fan_out)
    network = balanced.network(workload.neurons, workload.drive, workload.threshold, columns)
    network.input("sensor", 100)
    network.connect("sensor", balanced.POPULATION, rule=spiking.FixedOutDegree(100), weights=10)
    sim, whole = spiking.Simulator(network, device), spiking.Simulator(network, device)

    def step() -> np.ndarray:
        return sim.run(1, {"sensor": [[sim.step, sim.step % 100]]}, record="counts").counts(balanced.POPULATION)

    wanted = whole.run(100, {"sensor": [[i, i] for i in range(100)]}).counts(balanced.POPULATION)
    require(np.array_equal(sum(step() for _ in range(100)), wanted), "single steps differ from one long run")
    yield _per_step("closed loop", _timed({"ours": step}, device, 15)["ours"], 1, **h200_target(device, 350))


def full_microcircuit(device: Device) -> Iterator[Result]:
    if not device.is_gpu or device.memory_bytes < _MICROCIRCUIT_BYTES:
        return
    spiking.Simulator(microcircuit.network(0.02), device).run(1)
    tracemalloc.start()
    started = time.perf_counter()
    sim = spiking.Simulator(microcircuit.network(drive="dc"), device)
    building_s, host_bytes = time.perf_counter() - started, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    yield Result("microcircuit: building", building_s, "s", **h200_target(device, 10))
    note = "the peak of Python's and NumPy's allocations"
    yield Result("microcircuit: host memory to build", host_bytes / 1e9, "GB", note=note, **h200_target(device, 2))
    yield _real_time("microcircuit, DC drive, not recorded", sim, None, 0.08, genn=0.250)
    del sim
    sim = spiking.Simulator(microcircuit.network(drive="poisson"), device)
    yield _real_time("microcircuit, Poisson drive, all spikes recorded", sim, "spikes", 0.10, genn=0.259)


def _real_time(name: str, sim: spiking.Simulator, record: str | None, target: float, genn: float) -> Result:
    """Ten seconds of model time at a go, as the published figures are taken."""
    check_microcircuit(settled_rates_hz(sim, 2), 1)
    timing = _timed({"ours": lambda: sim.run(10 * _SECOND_STEPS, record=record)}, sim.device, 3)["ours"].per(10)
    note, bar = f"GeNN 5.4 on an H200: {genn:.3f}", h200_target(sim.device, target)
    return Result(name, timing.median_s, "× real time", spread=timing.spread_s, note=note, **bar)


def tenth_microcircuit(device: Device) -> Iterator[Result]:
    """With Poisson drive and every spike recorded. On the CPU, NEST gets as many threads as we may use."""
    sim, steps, threads = (
        spiking.Simulator(microcircuit.network(0.1), device),
        _SECOND_STEPS // 10,
        pieces.thread_count(),
    )
    check_microcircuit(settled_rates_hz(sim), 0.1)
    calls, note = {"ours": lambda: sim.run(steps)}, "" if device.is_gpu else nest.problem() or f"{threads} threads each"
    if not device.is_gpu and nest.problem() is None:
        peer = nest.Peer(0.1, threads)
        peer.run(microcircuit.SETTLING_MS)
        check_microcircuit(peer.rates_hz(1000), 0.1)
        calls["NEST"] = lambda: peer.run(steps * microcircuit.DT_MS)  # type: ignore[assignment, return-value]
        note += "; NEST works in float64"
    timings = {name: each.per(steps / _SECOND_STEPS) for name, each in _timed(dict(calls), device, 3).items()}
    bar: dict[str, Any] = (
        {"baseline_name": "NEST", "baseline": timings["NEST"].median_s, "bar": 2} if "NEST" in calls else {}
    )
    ours = timings["ours"]
    yield Result("a tenth of the microcircuit", ours.median_s, "× real time", spread=ours.spread_s, note=note, **bar)


def plastic_networks(device: Device) -> Iterator[Result]:
    for neurons, target_us, genn_us in ((10**4, 12, 23), (10**5, 40, 168))[: 2 if device.is_gpu else 1]:
        sim = spiking.Simulator(plastic.network(neurons), device)
        rate_hz = float(settled_rates_hz(sim) @ [0.8, 0.2])
        require(abs(rate_hz / _PLASTIC_RATE_HZ - 1) < 0.1, f"the plastic network fires at {rate_hz:.1f} Hz")
        steps = _SECOND_STEPS if device.is_gpu else WINDOW_STEPS
        timing = _timed({"ours": functools.partial(sim.run, steps)}, device, 3)["ours"]
        note = f"{rate_hz:.1f} Hz; GeNN 5.4 on an H200: {genn_us} µs"
        yield _per_step(f"STDP, {neurons:,} neurons", timing, steps, note=note, **h200_target(device, target_us))


CASES = {
    "small": functools.partial(_integer, *WORKLOADS[0:2]),
    "mid": functools.partial(_integer, *WORKLOADS[2:4]),
    "large": functools.partial(_integer, *WORKLOADS[4:6]),
    "closed-loop": closed_loop,
    "microcircuit": full_microcircuit,
    "microcircuit-tenth": tenth_microcircuit,
    "plastic": plastic_networks,
    **synapses.CASES,
}
