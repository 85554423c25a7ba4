"""Running a CUDA kernel on the CPU."""
