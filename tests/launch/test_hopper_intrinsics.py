"""The named instructions of sm_90, in a kernel such as a user would write."""

from typing import Annotated

import numpy as np
import pytest
from numba import cuda

from workbench import tensor
from workbench.device import Device
from workbench.launch import Aligned, CompileError, Const, In, Out, Shared, TensorMap, kernel, tensor_map
from workbench_kernels import hopper, ptx

BOX_BYTES = 64 * hopper.BOX_ROW_BYTES


@kernel(arch="sm_90a", max_threads=hopper.WARPGROUP)
def product(
    a: In[TensorMap],
    b: In[TensorMap],
    copy_of_b: Out[TensorMap],
    c: Out[np.float32],
    columns: Const[int],
    transposed: Const[bool],
    shared: Annotated[Shared[np.uint8], Aligned(1024)],
):
    a_box = ptx.shared_address(shared, 0)
    b_box, landed, thread = a_box + BOX_BYTES, a_box + 2 * BOX_BYTES, cuda.threadIdx.x
    if thread == 0:
        hopper.mbarrier_init(landed, 1)
        hopper.fence_async_proxy()
        hopper.mbarrier_expect_bytes(landed, 2 * BOX_BYTES)
        hopper.load_box(a_box, a, (0, 0), landed)
        hopper.load_box(b_box, b, (0, 0), landed)
    cuda.syncthreads()
    hopper.mbarrier_wait(landed, 0)
    sums = hopper.accumulator(columns)
    hopper.wgmma_fence()
    for i in ptx.unrolled(4):
        left = hopper.descriptor(a_box + 32 * i)
        if transposed:
            hopper.wgmma_transposed(
                sums, left, hopper.descriptor(b_box + 16 * i * hopper.BOX_ROW_BYTES), "float16", i > 0
            )
        else:
            hopper.wgmma(sums, left, hopper.descriptor(b_box + 32 * i), "float16", i > 0)
    hopper.wgmma_commit()
    hopper.wgmma_wait(0)
    hopper.pin(sums)
    for i in ptx.unrolled(sums.size):
        c[thread // 32 * 16 + 8 * (i >> 1 & 1) + thread % 32 // 4, 8 * (i >> 2) + 2 * (thread % 4) + i % 2] = sums[i]
    if thread == 0:
        hopper.store_box(b_box, copy_of_b, (0, 0))
        hopper.await_stores()


def arguments(device, columns, transposed):
    a, b = (tensor.array(each, "float16", device) for each in np.random.default_rng(0).integers(-4, 5, (2, 64, 64)))
    arrays = a, b, tensor.zeros((64, 64), "float16", device), tensor.zeros((64, columns), "float32", device)
    maps = [tensor_map(each, (64, 64), swizzle=128) for each in arrays[:3]]
    return arrays, (*maps, arrays[3], columns, transposed, 2 * BOX_BYTES + 8)


@pytest.mark.gpu
@pytest.mark.parametrize(("columns", "transposed"), [(64, False), (24, False), (64, True)])
def test_a_product_of_boxes(columns, transposed):
    if not product.runs_on("cuda"):
        pytest.skip("needs sm_90")
    arrays, given = arguments("cuda", columns, transposed)
    product.launch(*given, grid=1, block=hopper.WARPGROUP)
    a, b, copy_of_b, c = map(tensor.to_numpy, arrays)
    np.testing.assert_array_equal(c, a @ b if transposed else a @ b[:columns].T)
    np.testing.assert_array_equal(copy_of_b, b)


@pytest.mark.compiler
def test_it_assembles_and_a_wrong_width_is_refused():
    if not product.runs_on(Device("cuda:0", "", 0, 1, 90)):
        pytest.skip("needs ptxas")
    report = product.report(*arguments("cpu", 24, False)[1], arch="sm_90")
    assert "m64n24k16.f32.f16.f16" in report.ptx and not report.lints
    with pytest.raises(CompileError, match="multiple of 8 columns"):
        product.report(*arguments("cpu", 20, False)[1], arch="sm_90")
