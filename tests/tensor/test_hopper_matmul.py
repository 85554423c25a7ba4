"""The last step of the notebook on matrix products, as `workbench bench` launches it."""

import numpy as np
import pytest

from tests.tensor.reference import host
from workbench import launch, tensor
from workbench.bench._areas.tensor.hopper_matmul import THREADS, arguments, kernel
from workbench.device import Device
from workbench_kernels.tensor.hopper_matmul import matmul


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "rows", "depth", "columns", "blocks"),
    [
        ("bfloat16", 1, 8, 8, 132),
        ("float16", 129, 200, 264, 1),
        ("bfloat16", 2300, 328, 2088, 132),  # more tiles than blocks, and a strip that is not whole
        ("float16", 127, 4104, 248, 3),
    ],
)
def test_small_integers_multiply_exactly_and_nothing_else_is_written(dtype, rows, depth, columns, blocks):
    if not kernel.runs_on("cuda"):
        pytest.skip("needs sm_90")
    random = np.random.default_rng(0)
    a, b = (tensor.array(random.integers(-3, 4, shape), dtype, "cuda") for shape in ((rows, depth), (depth, columns)))
    padded = tensor.array(np.full((rows + 1, columns), 0.5), dtype, "cuda")
    kernel.launch(*arguments(a, b, padded[:-1]), grid=blocks, block=THREADS)
    np.testing.assert_array_equal(host(padded[:-1]), host((host(a) @ host(b)).astype(tensor.as_dtype(dtype))))
    assert (host(padded[-1]) == 0.5).all()


@pytest.mark.gpu
def test_descriptors_are_right_in_every_block_of_a_cluster():
    if not kernel.runs_on("cuda"):
        pytest.skip("needs sm_90")
    in_pairs = launch.kernel(matmul, arch="sm_90a", max_threads=THREADS, min_blocks=1, cluster=2, boundscheck=False)
    a, b, c = (tensor.array(x, "float16", "cuda") for x in np.random.default_rng(0).integers(-2, 3, (3, 256, 256)))
    in_pairs.launch(*arguments(a, b, c), grid=2, block=THREADS)
    np.testing.assert_array_equal(host(c), host(a) @ host(b))


@pytest.mark.compiler
def test_it_neither_spills_nor_serialises():
    if not kernel.runs_on(Device("cuda:0", "", 0, 1, 90)):
        pytest.skip("needs ptxas")
    report = kernel.report(*arguments(*(tensor.zeros((256, 256), "bfloat16", "cpu") for _ in range(3))))
    assert not report.lints and not report.unknown
    assert "wgmma.mma_async" in report.ptx
