"""LayerNorm over the last axis. Its kernels and loops are made from its formula."""

from typing import Any

import numpy as np

from workbench.tensor.row_formulas import rowwise


@rowwise
def layernorm(x: Any, weight: Any, bias: Any, eps: float = 1e-5) -> Any:
    """(x - mean) / sqrt(variance + eps) * weight + bias, for x [..., D]. `out` may be x.

    `weight` and `bias` are [D] arrays of x's type or float32, or numbers.
    """
    centred = x - x.mean()
    return centred / np.sqrt((centred * centred).mean() + eps) * weight + bias
