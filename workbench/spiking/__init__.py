"""Spiking networks of integer neurons, spike for spike as the Kaspersky Neuromorphic Platform (KNP) runs them."""

from workbench.spiking._limits import NEURON_MODELS, SYNAPSE_MODELS
from workbench.spiking.exactness import ExactnessError
from workbench.spiking.network import Network
from workbench.spiking.recording import Recording
from workbench.spiking.rules import AllToAll, FixedInDegree, FixedOutDegree, FixedProbability, OneToOne, SparseMatrix
from workbench.spiking.simulator import Simulator
