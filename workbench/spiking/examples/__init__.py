"""Well-known networks, ready to run. The experiments and the benchmarks use them."""

from workbench.spiking.examples import balanced, brunel, microcircuit, plastic, tsodyks, vogels, wang

__all__ = ["balanced", "brunel", "microcircuit", "plastic", "tsodyks", "vogels", "wang"]
