"""A balanced random network whose excitatory synapses learn, after Morrison, Aertsen and Diesmann (2007)."""

from typing import Any

from workbench import _checks as checks
from workbench.spiking.distributions import Uniform
from workbench.spiking.examples.microcircuit import DT_MS, NEURON
from workbench.spiking.network import Network
from workbench.spiking.rules import FixedProbability
from workbench_kernels.spiking.models import LIF, STDP

_SYNAPSES_PER_NEURON = 1000
_WEIGHT_PA, _INHIBITION = 87.8, 8
_BACKGROUND_HZ = 12_800
RULE = STDP(tau_pre=20, tau_post=20, a_pre=0.1, a_post=-0.105, w_min=0, w_max=2 * _WEIGHT_PA)


def network(neurons: int, *, seed: int = 0, model: type = LIF, plasticity: Any = RULE) -> Network:
    """So many `neurons`, 80% in "e" and 20% in "i", with 1,000 synapses onto each. "e to e" has STDP.

    Another synapse model can take its place as `plasticity`, and a subclass of `LIF` can be the `model`.
    """
    neurons = checks.integer("neurons", neurons, _SYNAPSES_PER_NEURON)
    net, sizes = Network(dt_ms=DT_MS, seed=seed), {"e": neurons - neurons // 5, "i": neurons // 5}
    for name, size in sizes.items():
        net.population(name, size, model=model, v=Uniform(-65, -50), **NEURON)  # type: ignore[arg-type]
        net.background(name, rate_hz=_BACKGROUND_HZ, weight=_WEIGHT_PA)
    for pre, weight in (("e", _WEIGHT_PA), ("i", -_INHIBITION * _WEIGHT_PA)):
        for post in sizes:
            rule, learning = (
                FixedProbability(_SYNAPSES_PER_NEURON / neurons),
                plasticity if pre == post == "e" else None,
            )
            net.connect(
                pre, post, rule=rule, weights=weight, delays_ms=1.5, plasticity=learning, name=f"{pre} to {post}"
            )
    return net
