"""Neuron models as users write them, and a network of `Counter` neurons worked out in plain NumPy."""

import math

import numpy as np

from workbench import spiking

RULE = spiking.STDP(tau_pre=2, tau_post=3, a_pre=0.31, a_post=-0.27, w_min=-6, w_max=4)


@spiking.neuron_model
class Counter:
    """Its arithmetic is exact in float32 for whole numbers, so every device must give the same spikes."""

    threshold: float = 20.0
    I_e: float = 0.0
    v: spiking.State = 0.0
    excited: spiking.State = 0.0
    inhibited: spiking.State = 0.0

    def step(self, excitation, inhibition, dt):
        self.excited, self.inhibited = excitation, inhibition
        self.v = max(self.v + self.I_e + excitation + inhibition, -self.threshold)
        if self.v >= self.threshold:
            self.v = 0
            return True
        return False


@spiking.neuron_model
class Song:
    tau_m: float = 10.0
    tau_ex: float = 5.0
    E_ex: float = 0.0
    E_L: float = -74.0
    V_th: float = -54.0
    V_reset: float = -60.0
    v: spiking.State = -60.0
    g: spiking.State = 0.0

    def step(self, excitation, inhibition, dt):
        self.v += dt * (self.g * (self.E_ex - self.v) + self.E_L - self.v) / self.tau_m
        self.g -= dt * self.g / self.tau_ex
        self.g += excitation
        if self.v > self.V_th:
            self.v = self.V_reset
            return True


def relax(gate, opening, closing, dt):
    return gate + dt * (opening * (1 - gate) - closing * gate)


@spiking.neuron_model
class HodgkinHuxley:
    I_e: float = 0.0
    g_Na: float = 120.0
    v: spiking.State = -65.0
    m: spiking.State = 0.053
    h: spiking.State = 0.596
    n: spiking.State = 0.318

    def prepare(self, dt):
        self.sodium = max(0, self.g_Na)

    def step(self, excitation, inhibition, dt):
        before = self.v
        for _ in range(10):
            v, tick = self.v, dt / 10
            ionic = self.sodium * self.m**3 * self.h * (v - 50) + 36 * self.n**4 * (v + 77) + 0.3 * (v + 54.387)
            self.m = relax(self.m, 0.1 * (v + 40) / -math.expm1(-(v + 40) / 10), 4 * math.exp(-(v + 65) / 18), tick)
            self.h = relax(self.h, 0.07 * math.exp(-(v + 65) / 20), 1 / (1 + math.exp(-(v + 35) / 10)), tick)
            self.n = relax(self.n, 0.01 * (v + 55) / -math.expm1(-(v + 55) / 10), math.exp(-(v + 65) / 80) / 8, tick)
            self.v += tick * (self.I_e - ionic)
        self.v += excitation + inhibition
        return before < 0 <= self.v


OWN = Counter, Song, HodgkinHuxley
ALL = *OWN, spiking.LIF, spiking.ConductanceLIF, spiking.Izhikevich, spiking.AdEx


def network(dt_ms=0.1, seed=0):
    """With an empty population of every model, so that all tests share one compiled loop."""
    net = spiking.Network(dt_ms=dt_ms, seed=seed)
    for model in ALL:
        net.population(f"no {model.__name__}", 0, model=model)
    return net


def counters(seed=0, size=60, longest=40, shortest=1, fan_in=12, plasticity=None, lines=5):
    random, net = np.random.default_rng(seed), network()
    net.input("in", lines)
    net.population("p", size, model=Counter, I_e=random.integers(0, 4, size), v=random.integers(0, 20, size))
    for name, pre, senders, rule in [
        ("pp", "p", size, None),
        ("ip", "in", lines, None),
        ("lp", "p", size, plasticity),
        ("li", "in", lines, plasticity),
    ]:
        count = size * (fan_in if pre == "p" else 1)
        net.connect(
            pre,
            "p",
            sources=random.integers(senders, size=count),
            targets=random.integers(size, size=count),
            weights=random.integers(-6, 5, count),
            delays=random.integers(shortest, longest + 1, count),
            plasticity=rule,
            name=name,
        )
    return net


def given_spikes(steps, seed=0, lines=5):
    """Some repeat within a step."""
    random = np.random.default_rng(seed)
    return np.column_stack([random.integers(steps, size=2 * steps), random.integers(lines, size=2 * steps)])


def expected(net, steps, given):
    """The spikes and the last potentials of `counters`, and each projection's last weights."""
    parameters, size = net.populations["p"].parameters, net.populations["p"].size
    sent = {"p": np.zeros((steps, size), int), "in": np.zeros((steps, net.inputs["in"]), int)}
    np.add.at(sent["in"], tuple(given.T), 1)
    v, synapses = parameters["v"].copy(), {each.name: each for each in net.projections}
    w = {name: each.weights.astype(float) for name, each in synapses.items()}
    x, y = ({name: np.zeros(len(each)) for name, each in synapses.items()} for _ in range(2))
    for step in range(steps):
        v += parameters["I_e"]
        for name, each in synapses.items():
            rule, arrivals = (
                each.plasticity,
                (step >= each.delays) * sent[each.pre][(step - each.delays.astype(int)) % steps, each.sources],
            )
            if rule:
                x[name] *= math.exp(-net.dt_ms / rule.tau_pre)
                y[name] *= math.exp(-net.dt_ms / rule.tau_post)
            for repeat in range(arrivals.max()):
                arrives = arrivals > repeat
                np.add.at(v, each.targets[arrives], w[name][arrives])
                if rule:
                    x[name] += rule.a_pre * arrives
                    w[name] = np.where(arrives, np.clip(w[name] + y[name], rule.w_min, rule.w_max), w[name])
        sent["p"][step] = fires = v >= parameters["threshold"]
        v = np.where(fires, 0, np.maximum(v, -parameters["threshold"]))
        for name, each in synapses.items():
            if rule := each.plasticity:
                y[name] += rule.a_post * fires[each.targets]
                w[name] = np.where(fires[each.targets], np.clip(w[name] + x[name], rule.w_min, rule.w_max), w[name])
    return np.argwhere(sent["p"]), v, w
