"""Models with named inputs, noise, time, float64 and the target's state, and the order of a step in plain Python."""

import collections
import math
import types

import numpy as np

from workbench import spiking
from workbench_kernels.spiking import model


@spiking.neuron_model
class Cell:
    drive: float = 0.0
    sigma: float = 0.0
    theta: float = 0.25  # only synapses read it
    v: spiking.State = 0.0
    s: spiking.State = 0.0
    slow_input: spiking.State = 0.0
    xi: spiking.Noise = spiking.Normal(0, 1)

    def step(self, fast, slow, shunt, dt):
        self.slow_input = slow
        self.v += dt * (self.drive + slow - self.v * (0.1 + abs(shunt))) + fast + self.sigma * self.xi
        self.s *= 0.9
        if self.v > 1:
            self.v, self.s = 0, self.s + 0.5 * (1 - self.s)
            return True
        return False


@spiking.neuron_model(dtype="float64")
class Precise:
    tau: float = 1e9
    v: spiking.State = 1.0
    clock: spiking.State = 0.0
    drawn: spiking.State = 0.0
    bounded: spiking.State = 0.0
    t: spiking.Time
    even: spiking.Noise = spiking.Uniform(2, 4)
    cut: spiking.Noise = spiking.Normal(1, 2, low=0)

    def prepare(self, dt):
        self.decay = math.exp(-dt / self.tau)

    def step(self, total, dt):
        self.v = self.v * self.decay + total
        self.clock, self.drawn, self.bounded = self.t, self.even, self.cut


@spiking.synapse_model
class Gated:
    rate: float = 0.01
    tau: float = 3.0
    weight: spiking.State
    trace: spiking.State = 0.0

    def prepare(self, dt):
        self.speed = 1 / self.tau

    def advance(self, elapsed):
        self.trace *= math.exp(-elapsed * self.speed)
        self.weight *= math.exp(-elapsed / 500)

    def on_pre(self, post):
        self.trace += 1
        self.weight -= self.rate * (post.v - post.theta)
        return self.weight

    def on_post(self, post):
        self.weight += self.rate * self.trace * post.s


@spiking.synapse_model(dtype="float64")
class Unreliable:
    chance: float = 0.5
    weight: spiking.State
    released: spiking.State = 0.0
    last: spiking.State = -1.0
    draw: spiking.Noise = spiking.Uniform(0, 1)
    t: spiking.Time

    def on_pre(self, post):
        self.last = self.t
        if self.draw < self.chance:
            self.released += 1
            return self.weight
        return 0


OWN = Cell, Precise, Gated, Unreliable
TRIPLET = spiking.TripletSTDP(w_max=0.3, A2_plus=0.004, A3_plus=0.002, A2_minus=0.003, A3_minus=0.001)
RULES = Gated(), Unreliable(), spiking.TsodyksMarkram(), spiking.InhibitorySTDP(0.01, -0.5), TRIPLET


def network(seed=0):
    """With a part of every kind that does nothing, so that all tests share one compiled loop."""
    net = spiking.Network(dt_ms=0.25, seed=seed)
    net.population("idle", 1, model=Cell)
    net.population("no Precise", 0, model=Precise)
    net.connect("idle", "idle", sources=0, targets=0, weights=0, sends="s", to="slow", limit=1)
    for rule in RULES:
        net.connect("idle", "idle", sources=[], targets=[], weights=0, plasticity=rule, to="fast")
    return net


def mixed(size=12, shortest=1):
    """Every kind of synapse, and no noise."""
    random, net = np.random.default_rng(size), network()
    net.input("in", 5)
    net.population(
        "p", size, model=Cell, drive=random.uniform(0.1, 0.4, size), s=random.random(size), theta=random.random(size)
    )
    dynamic = spiking.TsodyksMarkram(U=spiking.Uniform(0.1, 0.6), tau_rec=5, tau_facil=lambda i, j: i % 2 * 9, x=0.5)
    for name, pre, (low, high), more in [
        ("plain", "in", (-0.05, 0.1), {"to": "fast"}),
        ("shunting", "p", (0, 0.3), {"to": "shunt"}),
        ("gated", "p", (-0.1, 0.1), {"to": "fast", "plasticity": Gated(tau=random.uniform(1, 5, 3 * size))}),
        ("gated lines", "in", (0, 0.1), {"to": "slow", "plasticity": Gated(rate=0.002, trace=1)}),
        ("dynamic", "in", (0, 0.3), {"to": "fast", "plasticity": dynamic}),
        ("inhibitory", "p", (-0.1, 0), {"to": "fast", "plasticity": RULES[3]}),
        ("triplet", "p", (0, 0.1), {"to": "fast", "plasticity": TRIPLET}),
        ("graded", "p", (0, 0.1), {"to": "slow", "sends": "s", "limit": 1}),
        ("gap", "p", (-0.05, 0.05), {"to": "slow", "sends": "v", "limit": 50}),
    ]:
        drawn = {"weights": spiking.Uniform(low, high), "delays": spiking.Uniform(shortest, shortest + 6)}
        net.connect(pre, "p", rule=spiking.FixedTotal(3 * size), name=name, **drawn, **more)
    return net


def _elements(cls, columns, size, dt):
    elements = [types.SimpleNamespace(**{key: float(each[i]) for key, each in columns.items()}) for i in range(size)]
    for each in elements if hasattr(cls, "prepare") else ():
        cls.prepare(each, dt)
    return elements


def expected(start, steps, given, learn=True):
    """The spikes of "p", its neurons, and each named projection's synapses, for a new simulator of `mixed`."""
    net, dt, inputs = start.network, start.network.dt_ms, model.input_names(Cell)
    cells = _elements(Cell, net.populations["p"].parameters, net.populations["p"].size, dt)
    projections, synapses = [each for each in net.projections if each.name], {}
    for each in projections:
        columns = {key: start.state(each.name, key) for key in each.values}
        columns |= {"source": each.sources, "target": each.targets, "delay": each.delays, "last": np.zeros(len(each))}
        synapses[each.name] = _elements(type(each.plasticity), columns, len(each), dt)
    sent = collections.Counter(("in", step, line) for step, line in given.tolist())
    past = {-1: [dict(vars(each)) for each in cells]}

    def event(cls, method, synapse, step):
        weight = synapse.weight
        for name, argument in ("advance", (step - synapse.last) * dt), (method, cells[int(synapse.target)]):
            result = getattr(cls, name)(synapse, argument)
            synapse.weight, synapse.last = synapse.weight if learn else weight, step
        return result

    for step in range(steps):
        sums = np.zeros((len(cells), len(inputs)))
        for each in projections:
            for synapse in synapses[each.name]:
                then, place = step - int(synapse.delay), (int(synapse.target), inputs.index(each.to))
                if each.sends:
                    sums[place] += synapse.weight * past[max(then, -1)][int(synapse.source)][each.sends]
                for _ in range(0 if each.sends else sent[each.pre, then, synapse.source]):
                    sums[place] += (
                        event(type(each.plasticity), "on_pre", synapse, step) if each.plasticity else synapse.weight
                    )
        for i, cell in enumerate(cells):
            cell.xi = 0
            sent["p", step, i] = Cell.step(cell, *sums[i], dt)
        for each in (each for each in projections if hasattr(each.plasticity, "on_post")):
            for synapse in (one for one in synapses[each.name] if sent["p", step, one.target]):
                event(type(each.plasticity), "on_post", synapse, step)
        past[step] = [dict(vars(each)) for each in cells]
    return [[step, i] for (pre, step, i), count in sent.items() if pre == "p" and count], cells, synapses
