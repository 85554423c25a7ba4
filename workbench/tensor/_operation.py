"""The former home of these names."""

from workbench.tensor._copying import copy
from workbench.tensor._dtypes import ALIGNMENT, BF16, F16, F32, FLOATS, I32, IDS, INTEGERS
from workbench.tensor.operation import Operation, as_rows

__all__ = ["ALIGNMENT", "BF16", "F16", "F32", "FLOATS", "I32", "IDS", "INTEGERS", "Operation", "as_rows", "copy"]
