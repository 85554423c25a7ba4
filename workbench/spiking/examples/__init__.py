"""Well-known networks, ready to run. The experiments and the benchmarks use them."""

from workbench.spiking.examples import balanced, microcircuit, plastic

__all__ = ["balanced", "microcircuit", "plastic"]
