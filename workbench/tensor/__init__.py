"""Array operations for neural networks. A NumPy array runs on the CPU, and a CuPy array on its GPU."""

import importlib
from types import ModuleType

from workbench.tensor._dtypes import FLOATS
from workbench.tensor.data_errors import DataErrors, check
from workbench.tensor.formulas import Elementwise, elementwise
from workbench.tensor.operation import Operation, as_rows
from workbench.tensor.ops.adamw import adamw_step, clipped_adamw_step
from workbench.tensor.ops.argmax import argmax
from workbench.tensor.ops.arithmetic import add, multiply, scale
from workbench.tensor.ops.attention import attention, attention_backward
from workbench.tensor.ops.clipping import clip_gradients, gradient_norm
from workbench.tensor.ops.cross_entropy import cross_entropy, cross_entropy_backward, fused_cross_entropy
from workbench.tensor.ops.dropout import dropout, dropout_backward
from workbench.tensor.ops.embedding import embedding, embedding_backward
from workbench.tensor.ops.gated_gemm import gemm_swiglu, swiglu_gemm_backward
from workbench.tensor.ops.gemm import gemm, gemm_backward
from workbench.tensor.ops.layernorm import layernorm
from workbench.tensor.ops.rmsnorm import add_rmsnorm, rmsnorm, rmsnorm_backward
from workbench.tensor.ops.rmsnorm_rope import rmsnorm_rope, rmsnorm_rope_backward
from workbench.tensor.ops.rope import rope, rope_backward, rope_table
from workbench.tensor.ops.sampling import sample
from workbench.tensor.ops.softmax import log_softmax, log_softmax_backward, softmax, softmax_backward
from workbench.tensor.ops.swiglu import (
    packed_swiglu,
    packed_swiglu_backward,
    silu,
    silu_backward,
    swiglu,
    swiglu_backward,
)
from workbench.tensor.row_formulas import Rowwise, rowwise
from workbench.tensor.rows import RowKernel
from workbench.tensor.storage import array, as_dtype, copy, to_numpy, zeros

__all__ = [
    "FLOATS",
    "DataErrors",
    "Elementwise",
    "Operation",
    "RowKernel",
    "Rowwise",
    "adamw_step",
    "add",
    "add_rmsnorm",
    "argmax",
    "array",
    "as_dtype",
    "as_rows",
    "attention",
    "attention_backward",
    "check",
    "clip_gradients",
    "clipped_adamw_step",
    "copy",
    "cross_entropy",
    "cross_entropy_backward",
    "dropout",
    "dropout_backward",
    "elementwise",
    "embedding",
    "embedding_backward",
    "fused_cross_entropy",
    "gemm",
    "gemm_backward",
    "gemm_swiglu",
    "gradient_norm",
    "layernorm",
    "log_softmax",
    "log_softmax_backward",
    "multiply",
    "packed_swiglu",
    "packed_swiglu_backward",
    "rmsnorm",
    "rmsnorm_backward",
    "rmsnorm_rope",
    "rmsnorm_rope_backward",
    "rope",
    "rope_backward",
    "rope_table",
    "rowwise",
    "sample",
    "scale",
    "silu",
    "silu_backward",
    "softmax",
    "softmax_backward",
    "swiglu",
    "swiglu_backward",
    "swiglu_gemm_backward",
    "to_numpy",
    "zeros",
]


def __getattr__(name: str) -> ModuleType:
    """`tensor.torch` needs PyTorch, so it is imported only when it is asked for."""
    if name == "torch":
        return importlib.import_module(f"{__name__}.torch")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
