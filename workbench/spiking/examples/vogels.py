"""The network of Vogels, Sprekeler, Zenke, Clopath and Gerstner (2011), whose inhibition learns to hold a rate.

The synapses from "i" to "e" start at 0, so the network begins by firing as fast as it can. The defaults of
`ConductanceLIF` are the paper's neuron. The weights and the learning rate are those of Brian2's example of it.
"""

from workbench import _checks as checks
from workbench.spiking.distributions import Uniform
from workbench.spiking.network import Network
from workbench.spiking.rules import FixedProbability
from workbench_kernels.spiking.models import ConductanceLIF, InhibitorySTDP

SYNAPSES_PER_NEURON = 200  # a probability of 2% at the published size
EXCITATORY_NS, INHIBITORY_NS, MAX_NS, ETA_NS = 0.3, 3.0, 100.0, 0.01
TAU_MS, BACKGROUND_PA = 20.0, 200.0


def network(neurons: int = 10_000, *, target_hz: float = 3.0, seed: int = 0) -> Network:
    """So many `neurons`, 80% in "e" and 20% in "i". The projection "i to e" learns to bring "e" to `target_hz`."""
    neurons = checks.integer("neurons", neurons, SYNAPSES_PER_NEURON)
    net, pairs = Network(dt_ms=0.1, seed=seed), FixedProbability(SYNAPSES_PER_NEURON / neurons)
    for name, size in ("e", neurons - neurons // 5), ("i", neurons // 5):
        net.population(name, size, model=ConductanceLIF, I_e=BACKGROUND_PA, v=Uniform(-60, -50))
        net.connect("e", name, rule=pairs, weights=EXCITATORY_NS)
    net.connect("i", "i", rule=pairs, weights=-INHIBITORY_NS)
    alpha = 2 * checks.real("target_hz", target_hz, 0) * TAU_MS / 1000
    learning = InhibitorySTDP(eta=ETA_NS, w_max=-MAX_NS, tau=TAU_MS, alpha=alpha)
    net.connect("i", "e", rule=pairs, weights=0, plasticity=learning, name="i to e")
    return net
