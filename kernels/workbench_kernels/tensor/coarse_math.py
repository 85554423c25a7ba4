"""`gpu_math` for results that are about to be rounded to 16 bits, where one instruction gives tanh to 11 bits."""

from workbench_kernels import ptx
from workbench_kernels.tensor import gpu_math
from workbench_kernels.tensor.gpu_math import erf, exp, expm1, log, log1p

__all__ = ["erf", "exp", "expm1", "log", "log1p", "tanh"]

RULES = {"tanh": "coarse_tanh"}  # by which the slope is derived
tanh = ptx.instruction("tanh.approx.f32 $0, $1;", "f32", "f32", plain=gpu_math.tanh)
