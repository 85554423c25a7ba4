"""The Poseidon2 proof of work: its constants, the CPU code, and the CUDA search."""
