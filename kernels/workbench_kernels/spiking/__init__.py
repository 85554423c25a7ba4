"""Integer spiking networks. Read `neuron` for the model, `tables` for the data, and then `tiled` for a GPU step."""
