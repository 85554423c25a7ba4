"""Well-known networks, ready to run. The experiments and the benchmarks use them."""
