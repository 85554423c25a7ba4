"""Compiled code: CUDA kernels and their Numba CPU counterparts. Nothing here imports `workbench`."""
