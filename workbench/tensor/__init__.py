"""Array operations for neural networks. A NumPy array runs on the CPU, and a CuPy array on its GPU."""

from workbench.tensor._data_errors import check
from workbench.tensor.storage import array, to_numpy, zeros

__all__ = ["array", "check", "to_numpy", "zeros"]
