"""The loops for neuron models. Read `tables` for the data, `cpu` for a plain step, and then `gpu`."""
