"""The loops for KNP's integer neuron. Read `tables` for the data, and then `tiled` for a GPU step."""
