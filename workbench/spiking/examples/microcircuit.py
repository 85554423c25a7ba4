"""The cortical microcircuit of Potjans and Diesmann (2014): a square millimetre of cortex, in four layers.

It has 77,169 `LIF` neurons and about 300 million synapses. The values are those of the paper's tables 4 and 5, with the
initial potentials, the rates and the way of scaling down that its reference implementation for NEST uses.
"""

import math

import numpy as np

from workbench import _checks as checks
from workbench.spiking.distributions import Normal
from workbench.spiking.network import Network
from workbench.spiking.rules import FixedTotal
from workbench_kernels.spiking.models import LIF

DT_MS = 0.1
SETTLING_MS = 500  # what is usually discarded before rates are measured
POPULATIONS = "L23E", "L23I", "L4E", "L4I", "L5E", "L5I", "L6E", "L6I"
SIZES = np.array([20683, 5834, 21915, 5479, 4850, 1065, 14395, 2948])
FULL_SCALE_RATES_HZ = np.array([0.903, 2.965, 4.414, 5.876, 7.569, 8.633, 1.105, 7.829])
# NEST 3.10 with Poisson drive from 500 to 1,500 ms: the mean of five seeds, and the standard deviation between them.
TENTH_SCALE_RATES_HZ = np.array([0.472, 2.116, 3.977, 5.02, 6.691, 7.777, 0.852, 7.012])
TENTH_SCALE_DEVIATIONS_HZ = np.array([0.033, 0.071, 0.09, 0.042, 0.229, 0.077, 0.017, 0.047])
NEURON = {
    "C_m": 250,
    "tau_m": 10,
    "tau_syn_ex": 0.5,
    "tau_syn_in": 0.5,
    "t_ref": 2,
    "E_L": -65,
    "V_reset": -65,
    "V_th": -50,
}
INITIAL_MEAN_MV = -68.28, -63.16, -63.33, -63.45, -63.11, -61.66, -66.72, -61.43
INITIAL_DEVIATION_MV = 5.36, 4.57, 4.74, 4.94, 4.94, 4.55, 5.46, 4.48
DELAYS_MS = (1.5, 0.75) * 4  # the mean, by source
WEIGHT_SPREAD, DELAY_SPREAD = 0.1, 0.5  # standard deviations, over the mean

_EXTERNAL_SYNAPSES = np.array([1600, 1500, 2100, 1900, 2000, 1900, 2900, 2100])
_EXTERNAL_RATE_HZ = 8.0
_EPSP_MV, _INHIBITION = 0.15, 4.0
# The chance that two neurons are joined at least once, as [target, source].
_PROBABILITIES = np.array(
    [
        [0.1009, 0.1689, 0.0437, 0.0818, 0.0323, 0.0, 0.0076, 0.0],
        [0.1346, 0.1371, 0.0316, 0.0515, 0.0755, 0.0, 0.0042, 0.0],
        [0.0077, 0.0059, 0.0497, 0.135, 0.0067, 0.0003, 0.0453, 0.0],
        [0.0691, 0.0029, 0.0794, 0.1597, 0.0033, 0.0, 0.1057, 0.0],
        [0.1004, 0.0622, 0.0505, 0.0057, 0.0831, 0.3726, 0.0204, 0.0],
        [0.0548, 0.0269, 0.0257, 0.0022, 0.06, 0.3158, 0.0086, 0.0],
        [0.0156, 0.0066, 0.0211, 0.0166, 0.0572, 0.0197, 0.0396, 0.2252],
        [0.0364, 0.001, 0.0034, 0.0005, 0.0277, 0.008, 0.0658, 0.1443],
    ]
)


class Design:
    """The numbers of the circuit at a `scale`, for building it in any simulator. Matrices are [target, source].

    A smaller circuit has fewer neurons, each with fewer and stronger synapses, and a current that makes up its mean.
    """

    def __init__(self, scale: float = 1.0, drive: str = "poisson", inhibition: float = _INHIBITION) -> None:
        scale, inhibition = checks.real("scale", scale, 0.005, 1), checks.real("inhibition", inhibition, 0, 100)
        if drive not in ("poisson", "dc"):
            raise ValueError(f'drive must be "poisson" or "dc", got {drive!r}')
        synapses = np.log(1 - _PROBABILITIES) / np.log(1 - 1 / np.outer(SIZES, SIZES))
        unit, charge = _weight_for(_EPSP_MV), NEURON["tau_syn_ex"] / 1000
        external = _EXTERNAL_SYNAPSES * _EXTERNAL_RATE_HZ * unit * charge
        recurrent = (synapses / SIZES[:, None] * _weights(unit, _INHIBITION)) @ FULL_SCALE_RATES_HZ * charge
        lost = 1 - math.sqrt(scale)

        self.sizes = np.rint(SIZES * scale).astype(int)
        self.synapse_counts = np.rint(synapses * scale**2).astype(int)
        self.weights_pA = _weights(unit, inhibition) / math.sqrt(scale)
        self.background_weight_pA = unit / math.sqrt(scale)
        self.background_hz = np.rint(_EXTERNAL_SYNAPSES * scale) * (_EXTERNAL_RATE_HZ if drive == "poisson" else 0)
        self.currents_pA = lost * recurrent + (lost if drive == "poisson" else 1) * external


def network(scale: float = 1.0, *, drive: str = "poisson", inhibition: float = _INHIBITION, seed: int = 0) -> Network:
    """The circuit, with a `scale` of its neurons. Its projections have names such as "L4E to L23E".

    Args:
        drive: What stands for the rest of the brain: "poisson" spikes, or their mean as a "dc" current. A small
            circuit needs the spikes to stay active.
        inhibition: An inhibitory weight over an excitatory one.
        seed: For the wiring, the initial potentials and the drive.

    >>> from workbench.spiking.examples import microcircuit
    >>> sum(map(len, microcircuit.network().projections))
    298880968
    """
    design, net = Design(scale, drive, inhibition), Network(dt_ms=DT_MS, seed=seed)
    for i, name in enumerate(POPULATIONS):
        start = Normal(INITIAL_MEAN_MV[i], INITIAL_DEVIATION_MV[i])
        net.population(name, design.sizes[i], model=LIF, v=start, I_e=design.currents_pA[i], **NEURON)  # type: ignore[arg-type]
        if design.background_hz[i]:
            net.background(name, rate_hz=design.background_hz[i], weight=design.background_weight_pA)
    for target, source in np.argwhere(design.synapse_counts):
        pre, post = POPULATIONS[source], POPULATIONS[target]
        weight, delay = abs(design.weights_pA[target, source]), DELAYS_MS[source]
        net.connect(
            pre,
            post,
            rule=FixedTotal(design.synapse_counts[target, source]),
            weights=Normal(weight, WEIGHT_SPREAD * weight, low=0),
            inhibitory=pre.endswith("I"),
            delays_ms=Normal(delay, DELAY_SPREAD * delay, low=DT_MS / 2),
            name=f"{pre} to {post}",
        )
    return net


def _weights(unit: float, inhibition: float) -> np.ndarray:
    weights = np.tile([unit, -inhibition * unit], (8, 4))
    weights[POPULATIONS.index("L23E"), POPULATIONS.index("L4E")] *= 2
    return weights


def _weight_for(peak_mv: float) -> float:
    """The current, in pA, whose postsynaptic potential has this peak."""
    membrane, synapse = NEURON["tau_m"], NEURON["tau_syn_ex"]
    peak_ms = math.log(membrane / synapse) / (1 / synapse - 1 / membrane)
    shape = (math.exp(-peak_ms / membrane) - math.exp(-peak_ms / synapse)) / (1 / synapse - 1 / membrane)
    return peak_mv * NEURON["C_m"] / shape
