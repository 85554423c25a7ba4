"""Spiking networks of integer neurons, spike for spike as the Kaspersky Neuromorphic Platform (KNP) runs them."""

from workbench.spiking._limits import NEURON_MODELS, SYNAPSE_MODELS
from workbench.spiking.conversion import ConvertedNetwork, from_relu
from workbench.spiking.encoding import poisson_spikes, rate_coded_spikes
from workbench.spiking.exactness import ExactnessError
from workbench.spiking.network import Network
from workbench.spiking.network_files import load
from workbench.spiking.recording import Recording
from workbench.spiking.rules import AllToAll, FixedInDegree, FixedOutDegree, FixedProbability, OneToOne, SparseMatrix
from workbench.spiking.simulator import Simulator
from workbench.spiking.spike_files import read_spikes, write_spikes

__all__ = [
    "NEURON_MODELS",
    "SYNAPSE_MODELS",
    "AllToAll",
    "ConvertedNetwork",
    "ExactnessError",
    "FixedInDegree",
    "FixedOutDegree",
    "FixedProbability",
    "Network",
    "OneToOne",
    "Recording",
    "Simulator",
    "SparseMatrix",
    "from_relu",
    "load",
    "poisson_spikes",
    "rate_coded_spikes",
    "read_spikes",
    "write_spikes",
]
