"""Tensor kernels: one file for each operation, with its CPU counterpart."""
