"""The network of Wang (2002), which decides between two stimuli, and remembers the choice once they are gone.

The populations "a" and "b" each prefer one stimulus, excite themselves through slow NMDA synapses, and compete through
the inhibitory population "i". The other excitatory neurons are in "rest". Units are ms, mV, nS and pF.

Every neuron of a population has the same NMDA weights. So one `Sum` adds up the population's gating variables and
sends the total on, which takes a few thousand graded synapses in place of three million. The paper also redraws
the stimuli's rates every 50 ms, with a deviation of 4 Hz, while here they are steady.
"""

import math
from typing import Any

from workbench import _checks as checks
from workbench.spiking.distributions import Uniform
from workbench.spiking.network import Network
from workbench.spiking.rules import AllToAll
from workbench.spiking.simulator import Simulator
from workbench_kernels.spiking.model import State, neuron_model

SELECTIVE_SHARE, EXTERNAL_HZ, STIMULUS_HZ, DELAY_MS, DT_MS = 0.15, 2400, 40, 0.5, 0.1
PYRAMIDAL, INTERNEURON = {"C_m": 500, "g_L": 25, "t_ref": 2}, {"C_m": 200, "g_L": 20, "t_ref": 1}
# Onto each kind, in a network of 2,000: external AMPA, recurrent AMPA, NMDA and GABA.
ONTO_PYRAMIDAL, ONTO_INTERNEURON = (2.1, 0.05, 0.165, 1.3), (1.62, 0.04, 0.13, 1.0)


@neuron_model
class Neuron:
    """`s` is the open fraction of the NMDA channels in the synapses that this neuron makes, and `x` drives it."""

    C_m: float
    g_L: float
    t_ref: float
    v: State = -70.0
    g_ampa: State = 0.0
    g_gaba: State = 0.0
    x: State = 0.0
    s: State = 0.0
    held_ms: State = 0.0

    def step(self, ampa: float, nmda: float, gaba: float, dt: float) -> bool:
        """Take a step of `dt` ms. `ampa` and `gaba` are jumps of conductances, and `nmda` is a whole one."""
        self.g_ampa, self.g_gaba = self.g_ampa + ampa, self.g_gaba + gaba
        if self.held_ms > dt / 2:
            self.held_ms -= dt
        else:
            excitatory = self.g_ampa + nmda / (1 + math.exp(-0.062 * self.v) / 3.57)
            self.v -= dt * ((self.g_L + self.g_gaba) * (self.v + 70) + excitatory * self.v) / self.C_m
        self.g_ampa -= dt * self.g_ampa / 2
        self.g_gaba -= dt * self.g_gaba / 5
        self.s += dt * (0.5 * self.x * (1 - self.s) - self.s / 100)
        self.x -= dt * self.x / 2
        if self.v > -50:
            self.v, self.held_ms, self.x = -55, self.t_ref, self.x + 1
            return True
        return False


@neuron_model
class Sum:
    """Its `s` is what it gets."""

    s: State = 0.0

    def step(self, total: float, dt: float) -> None:
        """Keep the `total`, whatever `dt` is."""
        self.s = total


def network(neurons: int = 2000, *, w_plus: float = 1.7, seed: int = 0) -> Network:
    """So many `neurons`. `w_plus` is the relative weight within "a" and within "b"."""
    net, scale = Network(dt_ms=DT_MS, seed=seed), 2000 / checks.integer("neurons", neurons, 100)
    selective, inhibitory = round(0.8 * SELECTIVE_SHARE * neurons), neurons // 5
    excitatory = {"a": selective, "b": selective, "rest": neurons - inhibitory - 2 * selective}
    w_minus = 1 - SELECTIVE_SHARE * (w_plus - 1) / (1 - SELECTIVE_SHARE)
    for name, size in (excitatory | {"i": inhibitory}).items():
        net.population(name, size, model=Neuron, v=Uniform(-60, -50), **INTERNEURON if name == "i" else PYRAMIDAL)
    for name in excitatory:
        net.population(f"sum of {name}", 1, model=Sum)
        net.connect(name, f"sum of {name}", rule=AllToAll(), weights=1, sends="s", limit=1)
    every: dict[str, Any] = {"rule": AllToAll(), "delays_ms": DELAY_MS}
    after_sum: dict[str, Any] = every | {"delays_ms": DELAY_MS - DT_MS}  # the way to the sum has taken one step
    for post in (*excitatory, "i"):
        external, ampa, nmda, gaba = ONTO_INTERNEURON if post == "i" else ONTO_PYRAMIDAL
        net.background(post, rate_hz=EXTERNAL_HZ, weight=external, to="ampa", name=f"onto {post}")
        net.connect("i", post, weights=scale * gaba, to="gaba", **every)
        for pre, size in excitatory.items():
            w = scale * (1 if post in ("rest", "i") else w_plus if pre == post else w_minus)
            net.connect(pre, post, weights=w * ampa, to="ampa", **every)
            net.connect(f"sum of {pre}", post, weights=w * nmda, sends="s", limit=size, to="nmda", **after_sum)
    return net


def stimulate(sim: Simulator, coherence: float | None) -> None:
    """Give `sim` a stimulus whose `coherence` is from -1 (all for "b") to 1 (all for "a"), or with None end it."""
    for name, sign in ("a", 1), ("b", -1):
        extra_hz = 0 if coherence is None else STIMULUS_HZ * (1 + sign * checks.real("coherence", coherence, -1, 1))
        sim.set_state(f"onto {name}", rate_hz=EXTERNAL_HZ + extra_hz)
