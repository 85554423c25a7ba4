"""The tensor operations: their kernels on large arrays, and the cost of calling them on small ones."""

from collections.abc import Callable, Iterator

from workbench.bench._areas import attention, attention_variants, sampling
from workbench.bench._areas.tensor import calls, formulas, hopper_matmul, kernels
from workbench.bench._areas.tensor.harness import Bench
from workbench.bench._results import Result
from workbench.device import Device


def _on_large_arrays(case: Callable[[Bench], Iterator[Result]]) -> Callable[[Device], Iterator[Result]]:
    return lambda device: case(Bench(device))


CASES = {
    "rmsnorm": _on_large_arrays(kernels.rmsnorm),
    "softmax": _on_large_arrays(kernels.softmax),
    "elementwise": _on_large_arrays(kernels.elementwise),
    "backward": _on_large_arrays(kernels.backward),
    "rmsnorm_training": _on_large_arrays(kernels.rmsnorm_training),
    "layernorm": _on_large_arrays(formulas.layernorm),
    "row_formulas": _on_large_arrays(formulas.row_formulas),
    "derivatives": _on_large_arrays(formulas.derivatives),
    "edit": _on_large_arrays(formulas.edit),
    "cross_entropy": _on_large_arrays(kernels.cross_entropy),
    "adamw": _on_large_arrays(kernels.adamw),
    "gemm": _on_large_arrays(kernels.gemm),
    "hopper_matmul": hopper_matmul.beside_cublas,
    "calls": calls.small_arrays,
    "torch": calls.from_pytorch,
    **attention.CASES,
    **attention_variants.CASES,
    **sampling.CASES,
}
