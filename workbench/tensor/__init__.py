"""Array operations for neural networks. A NumPy array runs on the CPU, and a CuPy array on its GPU."""

from workbench.tensor._data_errors import check
from workbench.tensor.adamw import adamw_step
from workbench.tensor.argmax import argmax
from workbench.tensor.attention import attention, attention_backward
from workbench.tensor.clipping import clip_gradients, gradient_norm
from workbench.tensor.cross_entropy import cross_entropy, cross_entropy_backward, fused_cross_entropy
from workbench.tensor.dropout import dropout, dropout_backward
from workbench.tensor.elementwise import add, multiply, scale
from workbench.tensor.embedding import embedding, embedding_backward
from workbench.tensor.gemm import gemm, gemm_backward
from workbench.tensor.rmsnorm import rmsnorm, rmsnorm_backward
from workbench.tensor.rope import rope, rope_backward, rope_table
from workbench.tensor.sampling import sample
from workbench.tensor.softmax import log_softmax, log_softmax_backward, softmax, softmax_backward
from workbench.tensor.storage import array, to_numpy, zeros
from workbench.tensor.swiglu import silu, silu_backward, swiglu, swiglu_backward

__all__ = [
    "adamw_step",
    "add",
    "argmax",
    "array",
    "attention",
    "attention_backward",
    "check",
    "clip_gradients",
    "cross_entropy",
    "cross_entropy_backward",
    "dropout",
    "dropout_backward",
    "embedding",
    "embedding_backward",
    "fused_cross_entropy",
    "gemm",
    "gemm_backward",
    "gradient_norm",
    "log_softmax",
    "log_softmax_backward",
    "multiply",
    "rmsnorm",
    "rmsnorm_backward",
    "rope",
    "rope_backward",
    "rope_table",
    "sample",
    "scale",
    "silu",
    "silu_backward",
    "softmax",
    "softmax_backward",
    "swiglu",
    "swiglu_backward",
    "to_numpy",
    "zeros",
]
