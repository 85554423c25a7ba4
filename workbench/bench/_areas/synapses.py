"""The `spiking` area's cases for what users write themselves: synapse models, noise and graded synapses."""

import contextlib
import functools
import math
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench import launch, spiking
from workbench._runtime import pieces
from workbench.bench._peers import brian, brian_standalone
from workbench.bench._results import Result, h200_target, require
from workbench.device import Device
from workbench.spiking.examples import plastic, vogels

_SETTLING_STEPS = 5000
_LEARNING_S = 2
# An excitatory neuron's mean number of spikes while it learns and in the second after, from Brian2 2.9 with our wiring.
# The network is chaotic, so rounding alone moves them by up to 1.7% and 5%. A learning rate that is a tenth too low
# moves the first by 6%.
_VOGELS_SPIKES, _VOGELS_TOLERANCES = (95.6, 14.55), (0.03, 0.1)
_lif_step: Any = spiking.LIF.step


@spiking.synapse_model
class OwnSTDP:
    """As a user would write it, without `prepare` or `limit`."""

    tau: float = plastic.RULE.tau_pre
    a_pre: float = plastic.RULE.a_pre
    a_post: float = plastic.RULE.a_post
    w_max: float = plastic.RULE.w_max
    weight: spiking.State
    x: spiking.State = 0.0
    y: spiking.State = 0.0

    def advance(self, elapsed: float) -> None:
        self.x *= math.exp(-elapsed / self.tau)
        self.y *= math.exp(-elapsed / self.tau)

    def on_pre(self, post: Any) -> float:
        delivered = self.weight
        self.x += self.a_pre
        self.weight = min(max(self.weight + self.y, 0), self.w_max)
        return delivered

    def on_post(self, post: Any) -> None:
        self.y += self.a_post
        self.weight = min(max(self.weight + self.x, 0), self.w_max)


@spiking.neuron_model
class NoisyLIF(spiking.LIF):
    sigma: float = 10.0
    xi: spiking.Noise = spiking.Normal(0, 1)

    def step(self, excitation: float, inhibition: float, dt: float) -> bool:
        return _lif_step(self, excitation + self.sigma * self.xi, inhibition, dt)


@spiking.neuron_model
class RateUnit:
    r: spiking.State = 0.0

    def step(self, total: float, dt: float) -> None:
        self.r += dt * (math.tanh(total) - self.r)


def _timed(sims: dict[str, spiking.Simulator], steps: int, device: Device) -> dict[str, launch.Timing]:
    """In millionths of a step, so that its seconds are µs per step."""
    calls: dict[str, Any] = {name: functools.partial(sim.run, steps) for name, sim in sims.items()}
    timings = launch.measure_interleaved(calls, repeats=5, warmup=0, device=device, clock="host")
    return {name: each.per(steps / 1e6) for name, each in timings.items()}


def own_models(device: Device) -> Iterator[Result]:
    """The plastic benchmark with other models. Each must fire about as often, so that the work is the same."""
    # It recovers quickly, so that it delivers nearly its whole weight, as STDP does.
    depressing = spiking.TsodyksMarkram(U=0.99, tau_rec=1, tau_facil=1)
    variants: dict[str, tuple[dict[str, Any], float]] = {
        "a user's STDP": ({"plasticity": OwnSTDP()}, 1.1),
        "TsodyksMarkram": ({"plasticity": depressing}, 1.1),
        "noise in each neuron": ({"model": NoisyLIF}, 1.25),
    }
    for neurons in (10**4, 10**5)[: 2 if device.is_gpu else 1]:
        steps, built_in = 5000 if device.is_gpu else 500, spiking.Simulator(plastic.network(neurons), device)
        wanted = _settled_spikes(built_in)
        for name, (changes, allowed) in variants.items():
            sim = spiking.Simulator(plastic.network(neurons, **changes), device)
            share = _settled_spikes(sim) / wanted
            require(abs(share - 1) < 0.1, f"with {name}, the plastic network fires {share:.2f} times as often")
            ours, baseline = _timed({"ours": sim, "built-in": built_in}, steps, device).values()
            bar: dict[str, Any] = {
                "baseline_name": "built-in STDP",
                "baseline": baseline.median_s,
                "bar": 1 / allowed if device.is_gpu else None,
            }
            yield Result(f"{name}, {neurons:,} neurons", ours.median_s, "µs per step", spread=ours.spread_s, **bar)


def _settled_spikes(sim: spiking.Simulator) -> int:
    sim.run(_SETTLING_STEPS, record=None)
    return int(sim.run(_SETTLING_STEPS, record="counts").counts("e").sum())


def graded(device: Device, neurons: int = 10**4, degree: int = 1000) -> Iterator[Result]:
    """A chaotic network of rate units. One step is checked against NumPy."""
    net = spiking.Network(dt_ms=0.1)
    net.population("p", neurons, model=RateUnit, r=spiking.Uniform(-1, 1))
    weights = spiking.Normal(0, 1.5 / math.sqrt(degree))
    net.connect("p", "p", rule=spiking.FixedInDegree(degree), weights=weights, sends="r", limit=1)
    sim = spiking.Simulator(net, device)
    sim.run(21)
    before, table = sim.state("p", "r"), sim.synapses(0)
    sim.run(1)
    totals = np.bincount(table["target"], table["weight"] * before[table["source"]])
    error = np.abs(sim.state("p", "r") - before - 0.1 * (np.tanh(totals) - before)).max()
    require(error < 1e-6, f"a step of the rate network is {error:.2g} away from NumPy's")
    timing = _timed({"ours": sim}, 2000 if device.is_gpu else 20, device)["ours"]
    name, note = f"{neurons * degree:,} graded synapses", "cuSPARSE's product alone on an H200: 31 µs"
    yield Result(name, timing.median_s, "µs per step", spread=timing.spread_s, note=note, **h200_target(device, 36))


def inhibitory_learning(device: Device) -> Iterator[Result]:
    """Vogels's network, in its third second. Brian2 runs in float32 too, on the faster of one thread and all."""
    net, threads = vogels.network(), pieces.thread_count()
    sim = spiking.Simulator(net, device)

    def ours() -> float:
        sim.reset()
        learning = sim.run(10_000 * _LEARNING_S, record="counts")
        started = time.perf_counter()
        timed = sim.run(10_000, record="counts")
        return _checked("our network", time.perf_counter() - started, [e.counts("e").mean() for e in (learning, timed)])

    note, bar, peer_s = "" if device.is_gpu else brian.problem(), {}, []
    seconds: list[float] = []
    for peer_threads in {1, threads} if note is None else ():
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            stack.callback(brian_standalone.finish)
            peer = brian_standalone.Peer(net, _LEARNING_S, peer_threads, folder)
            own, others = zip(*((ours(), _checked("Brian2's", *peer.run())) for _ in range(3)), strict=True)
        seconds += own
        peer_s.append(np.median(others))
        bar = {"baseline_name": "Brian2, C++ standalone", "baseline": 100 * float(min(peer_s)), "bar": 2}
    low, median, high = 100 * np.percentile(seconds or [ours() for _ in range(3)], [25, 50, 75])
    note = f"{threads} threads" if note is None else note
    yield Result("Vogels et al. (2011)", median, "µs per step", spread=high - low, note=note, **bar)  # type: ignore[arg-type]


def _checked(whose: str, seconds: float, spikes: list[float]) -> float:
    is_near = (np.abs(np.divide(spikes, _VOGELS_SPIKES) - 1) < _VOGELS_TOLERANCES).all()
    require(is_near, f"in {whose}, a neuron has {np.round(spikes, 1)} spikes, and not {_VOGELS_SPIKES}")
    return seconds


CASES = {"own-models": own_models, "graded": graded, "vogels": inhibitory_learning}
