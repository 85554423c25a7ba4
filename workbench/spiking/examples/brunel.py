"""The sparse network of Brunel (2000), model A, whose regime depends on its inhibition and its input.

`g` is an inhibitory weight over an excitatory one, and `eta` the rate of the external input over the rate that would
bring a neuron to its threshold. The trials of one batch each get their own pair.
"""

import math
from collections.abc import Iterable

import numpy as np

from workbench import _checks as checks
from workbench.device import DeviceLike
from workbench.spiking.distributions import Uniform
from workbench.spiking.network import Network
from workbench.spiking.rules import FixedInDegree
from workbench.spiking.simulator import Simulator
from workbench_kernels.spiking.model import State, neuron_model

# The points (g, eta) of the paper's figure 8.
REGIMES = {
    "synchronous regular": (3.0, 2.0),
    "synchronous irregular, fast": (6.0, 4.0),
    "asynchronous irregular": (5.0, 2.0),
    "synchronous irregular, slow": (4.5, 0.9),
}
J_MV, DELAY_MS, C_E, C_I = 0.1, 1.5, 1000, 250


@neuron_model
class Neuron:
    """A leaky integrator whose potential jumps at each input. It is in mV above rest, and times are in ms."""

    g: float = 5.0
    tau: float = 20.0
    theta: float = 20.0
    V_r: float = 10.0
    tau_rp: float = 2.0
    v: State = 0.0
    held: State = 0.0

    def prepare(self, dt: float) -> None:
        """Work out the constants of a step of `dt` ms."""
        self.decay, self.refractory_steps = math.exp(-dt / self.tau), round(self.tau_rp / dt)

    def step(self, excitation: float, inhibition: float, dt: float) -> bool:
        """Take a step of `dt` ms, in which the `excitation` and g times the `inhibition` arrive."""
        if self.held > 0:
            self.held -= 1
            return False
        self.v = self.decay * self.v + excitation + self.g * inhibition
        if self.v >= self.theta:
            self.v, self.held = self.V_r, self.refractory_steps
            return True
        return False


def simulator(
    points: Iterable[tuple[float, float]] = tuple(REGIMES.values()),
    neurons: int = 12_500,
    *,
    seed: int = 0,
    device: DeviceLike = "auto",
) -> Simulator:
    """A batch with a trial for each of the `points` (g, eta), of so many `neurons`, 80% in "e" and 20% in "i"."""
    neurons, (g, eta) = checks.integer("neurons", neurons, C_E + C_I), np.array(list(points), float).T[..., None]
    net, sizes = Network(dt_ms=0.1, seed=seed), {"e": neurons - neurons // 5, "i": neurons // 5}
    for name, size in sizes.items():
        net.population(name, size, model=Neuron, v=Uniform(0, Neuron.theta))
        net.background(name, rate_hz=0, weight=J_MV, name=f"onto {name}")
    for name in sizes:
        net.connect("e", name, rule=FixedInDegree(C_E), weights=J_MV, delays_ms=DELAY_MS)
        net.connect("i", name, rule=FixedInDegree(C_I), weights=-J_MV, delays_ms=DELAY_MS)
    sim, threshold_hz = Simulator(net, device, batch=len(g)), 1000 * Neuron.theta / (J_MV * Neuron.tau)
    for name in sizes:
        sim.set_state(name, g=g)
        sim.set_state(f"onto {name}", rate_hz=eta * threshold_hz)
    return sim
