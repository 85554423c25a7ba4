"""The network of Tsodyks, Uziel and Markram (2000), in which depressing synapses make population bursts.

Between bursts the excitatory synapses recover, until a few spikes can set off nearly every neuron within milliseconds.
The neurons' resistance is 1 GΩ, so a current in pA is the paper's number in mV. As in Brian2's example of this
network, the constant currents span 1 mV; that example finds no bursts with the paper's range of 0.05 mV. The bounds
of the synapses' distributions are ours.
"""

import math

from workbench.spiking.distributions import Normal, Uniform
from workbench.spiking.network import Network
from workbench.spiking.rules import FixedProbability
from workbench_kernels.spiking.models import LIF, TsodyksMarkram

NEURON = {"C_m": 30, "tau_m": 30, "tau_syn_ex": 3, "tau_syn_in": 3, "E_L": 0, "V_th": 15, "V_reset": 13.5}
# The means of A (mV), U, tau_rec and tau_facil (ms).
SYNAPSES = {
    ("e", "e"): (1.8, 0.5, 800, 0),
    ("i", "e"): (5.4, 0.5, 800, 0),
    ("e", "i"): (7.2, 0.04, 100, 1000),
    ("i", "i"): (7.2, 0.04, 100, 1000),
}


def _spread(mean: float, high: float = math.inf) -> Normal:
    return Normal(mean, mean / 2, low=mean / 10, high=high)


def network(*, seed: int = 0) -> Network:
    """400 neurons in "e" and 100 in "i", with projections named like "e to i"."""
    net = Network(dt_ms=0.1, seed=seed)
    for name, size, t_ref in ("e", 400, 3), ("i", 100, 2):
        # About half of the neurons fire by themselves, at up to 20 Hz.
        drive = Uniform(14.5, 15.5)
        net.population(name, size, model=LIF, t_ref=t_ref, I_e=drive, v=Uniform(0, 15), **NEURON)
    for (pre, post), (A, U, tau_rec, tau_facil) in SYNAPSES.items():
        synapse = TsodyksMarkram(U=_spread(U, 1), tau_rec=_spread(tau_rec), tau_facil=_spread(tau_facil))
        pairs, name = FixedProbability(0.1), f"{pre} to {post}"
        net.connect(pre, post, rule=pairs, weights=_spread(A), inhibitory=pre == "i", plasticity=synapse, name=name)
    return net
