"""Balanced networks of up to a billion synapses, through the public API and with every spike recorded.

Steps 0 to 999 must give the known spike count and checksum. Then windows of 1,000 steps are timed by the wall clock,
copying of the spikes to the host included.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from workbench import spiking
from workbench._runtime import memory, streams
from workbench.bench._peers import brian
from workbench.bench._results import NO_SLOWER, Result, require
from workbench.device import Device
from workbench.launch.timing import interquartile_range
from workbench.spiking.examples import balanced

WINDOW_STEPS = 1000
_WINDOWS = 7
_BILLION = 10**9
# The arrays that are handed over, and the simulator beside them.
_NEEDED_BYTES_A_SYNAPSE = 20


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


def run(device: Device) -> Iterator[Result]:
    started = time.perf_counter()
    spiking.Simulator(balanced.network(100, 4, 150, balanced.synapses(100, 10)), device).run(50)
    yield Result("compiling, or loading from the cache", time.perf_counter() - started, "s")
    for busy, quiet in zip(WORKLOADS[::2], WORKLOADS[1::2], strict=True):
        if not device.is_gpu:
            yield from _on_cpu(busy, quiet)
            return
        if busy.neurons * busy.fan_out * _NEEDED_BYTES_A_SYNAPSE < device.memory_bytes:
            with streams.using(device.index):
                yield from _on_gpu(busy, quiet, device)


def check(workload: Workload, steps: Any, neurons: Any) -> None:
    found = len(steps), int(np.dot(np.asarray(steps, np.int64) + 1, np.asarray(neurons, np.int64) + 1))
    wanted = workload.spikes, workload.checksum
    require(found == wanted, f"{workload.name} gave the spike count and checksum {found}, not {wanted}")


def checked_window(workload: Workload, sim: spiking.Simulator) -> Callable[[], float]:
    """Checks the first window, and returns a function that gives the µs a step of another."""
    spikes = sim.run(WINDOW_STEPS).spikes(balanced.POPULATION)
    check(workload, spikes["step"], spikes["neuron"])

    def window() -> float:
        started = time.perf_counter()
        sim.run(WINDOW_STEPS)
        return (time.perf_counter() - started) / WINDOW_STEPS * 1e6

    return window


def _result(
    workload: Workload, sim: spiking.Simulator, samples_us: list[float], note: str = "", **baseline: Any
) -> Result:
    median = statistics.median(samples_us)
    events = sim.run(WINDOW_STEPS, record="counts").counts(balanced.POPULATION).sum() * workload.fan_out / WINDOW_STEPS
    note = f"{events / median / 1e3:.3g} G events/s{note}"
    return Result(workload.name, median, "µs a step", spread=interquartile_range(samples_us), note=note, **baseline)


def _on_gpu(busy: Workload, quiet: Workload, device: Device) -> Iterator[Result]:
    cupy, synapses = streams.cupy(), busy.neurons * busy.fan_out
    memory.release_cached(device.index)
    bytes_before = cupy.get_default_memory_pool().total_bytes()
    columns = balanced.synapses(busy.neurons, busy.fan_out, device=device)
    started = time.perf_counter()
    network = balanced.network(busy.neurons, busy.drive, busy.threshold, columns)
    sim = spiking.Simulator(network, device)
    build_s = time.perf_counter() - started
    del columns
    memory.release_cached(device.index)

    size = busy.name.partition("-")[0]
    is_billion = synapses == _BILLION
    yield Result(f"{size}: building from CuPy arrays", build_s, "s", **_target(30) if is_billion else {})
    yield _time_on_gpu(busy, sim)
    if is_billion:
        held = cupy.get_default_memory_pool().total_bytes() - bytes_before
        yield Result(f"{size}: device memory", held / synapses, "bytes a synapse", **_target(6))
    del sim
    network.update(balanced.POPULATION, **balanced.parameters(quiet.neurons, quiet.drive, quiet.threshold))
    yield _time_on_gpu(quiet, spiking.Simulator(network, device))


def _target(value: float) -> dict[str, Any]:
    return {"baseline_name": "target", "baseline": value, "bar": 1}


def _time_on_gpu(workload: Workload, sim: spiking.Simulator) -> Result:
    window = checked_window(workload, sim)
    samples, note = [window() for _ in range(_WINDOWS)], f"; GeNN 5.4 on an H200: {workload.genn_us} µs"
    return _result(workload, sim, samples, note, **_target(workload.target_us))


def _on_cpu(busy: Workload, quiet: Workload) -> Iterator[Result]:
    columns = balanced.synapses(busy.neurons, busy.fan_out)
    for workload in (busy, quiet):
        started = time.perf_counter()
        sim = spiking.Simulator(balanced.network(workload.neurons, workload.drive, workload.threshold, columns), "cpu")
        if workload is busy:
            yield Result("small: building", time.perf_counter() - started, "s")
        window = checked_window(workload, sim)
        if workload is busy and (problem := brian.problem()) is None:
            peer = brian.Peer(workload.neurons, workload.drive, workload.threshold, columns)
            check(workload, *peer.spikes(WINDOW_STEPS))
            ours, theirs = zip(*((window(), peer.step_us(WINDOW_STEPS)) for _ in range(_WINDOWS)), strict=True)
            baseline = {"baseline_name": "Brian2, Cython", "baseline": statistics.median(theirs), "bar": NO_SLOWER}
            yield _result(workload, sim, list(ours), **baseline)  # type: ignore[arg-type]
        else:
            yield _result(workload, sim, [window() for _ in range(_WINDOWS)], f"; {problem}" * (workload is busy))


CASES = {"all": run}
