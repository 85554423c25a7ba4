"""Running networks of KNP's integer neuron."""
