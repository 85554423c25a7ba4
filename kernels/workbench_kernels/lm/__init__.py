"""The kernels of a language model's decoding step."""
