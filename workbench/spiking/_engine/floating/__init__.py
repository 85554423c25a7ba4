"""Running networks of neuron models."""
