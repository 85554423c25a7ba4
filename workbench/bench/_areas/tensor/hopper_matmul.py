"""The last step of the notebook on matrix products, beside cuBLAS."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from workbench import launch, tensor
from workbench.bench._peers import pytorch
from workbench.bench._results import Result, require
from workbench.device import Device
from workbench_kernels.tensor.hopper_matmul import A_BOX, B_BOX, SHARED_BYTES, THREADS, matmul

SIZE, BAR = 4096, 0.9
REPEATS = 61  # an H200 soon lowers its clock under this load, and the median must lie well after that

kernel = launch.kernel(matmul, arch="sm_90a", max_threads=THREADS, min_blocks=1, boundscheck=False)


def arguments(a: Any, b: Any, c: Any) -> tuple[Any, ...]:
    return launch.tensor_map(a, A_BOX, swizzle=128), launch.tensor_map(b, B_BOX, swizzle=128), c, len(b), SHARED_BYTES


def beside_cublas(device: Device) -> Iterator[Result]:
    """`tensor.gemm` gets b transposed beforehand, and PyTorch takes it as it is. The faster is the baseline."""
    if not kernel.runs_on(device):
        return
    drawn = np.random.default_rng(0).standard_normal((2, SIZE, SIZE), np.float32)
    a, b, transposed = (tensor.array(each, "bfloat16", device) for each in (*drawn, drawn[1].T.copy()))
    c = tensor.zeros((SIZE, SIZE), "bfloat16", device)
    calls: dict[str, Callable[[], Any]] = {
        "ours": kernel.bind(*arguments(a, b, c), grid=device.processors, block=THREADS),
        "cuBLAS": functools.partial(tensor.gemm, a, transposed, out=c),
    }
    calls["ours"]()
    got, wanted = tensor.to_numpy(c), tensor.to_numpy(tensor.gemm(a, transposed, dtype="float32"))
    require(np.allclose(got.astype(np.float32), wanted, rtol=2**-8, atol=0.01), "the product differs from cuBLAS's")
    if torch := pytorch.torch(device):
        calls["PyTorch eager"] = functools.partial(torch.mm, *map(pytorch.as_torch, (a, b)))
    timings = launch.measure_interleaved(calls, repeats=REPEATS, device=device)
    ours = timings.pop("ours")
    peer, baseline = min(timings.items(), key=lambda item: item[1].median_s)
    name, note = f"wgmma product, {SIZE}³ bf16", f"{2 * SIZE**3 / ours.median_s / 1e12:.0f} TFLOP/s"
    yield Result(
        name, ours.median_s * 1e6, "µs", "lower", ours.spread_s * 1e6, peer, baseline.median_s * 1e6, BAR, note
    )
