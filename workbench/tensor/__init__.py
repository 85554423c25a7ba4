"""Array operations for neural networks. A NumPy array runs on the CPU, and a CuPy array on its GPU."""

from workbench.tensor._data_errors import check
from workbench.tensor.argmax import argmax
from workbench.tensor.attention import attention, attention_backward
from workbench.tensor.rope import rope, rope_backward, rope_table
from workbench.tensor.sampling import sample
from workbench.tensor.storage import array, to_numpy, zeros

__all__ = [
    "argmax",
    "array",
    "attention",
    "attention_backward",
    "check",
    "rope",
    "rope_backward",
    "rope_table",
    "sample",
    "to_numpy",
    "zeros",
]
