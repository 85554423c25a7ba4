"""One module for each operation. It checks the arguments and launches the kernels of the same name."""
