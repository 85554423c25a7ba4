"""What lies behind `tensor.rowwise`: a formula is traced, differentiated, written out as kernels, and run."""
