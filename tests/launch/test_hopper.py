"""The sm_90a target, tensor maps and aligned shared memory."""

from typing import Annotated, TypeVar

import numpy as np
import pytest
from numba import cuda

from workbench import launch
from workbench.device import resolve
from workbench.launch import AliasingError, Aligned, CompileError, In, Out, Shared, TensorMap, kernel, tensor_map
from workbench.launch._compile import ptxas
from workbench_kernels import ptx

T = TypeVar("T")
BOX = 8, 32
BOX_BYTES = 8 * 32 * 4

expect_bytes = ptx.instruction(
    "mbarrier.init.shared::cta.b64 [$0], 1; fence.proxy.async.shared::cta;"
    "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;",
    takes="u32 u32",
    memory=True,
)
load_box = ptx.instruction(
    "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1, {$2, $3}], [$4];",
    takes="u32 u64 s32 s32 u32",
    memory=True,
)
has_arrived = ptx.instruction(
    "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [$1], 0; selp.u32 $0, 1, 0, p; }",
    "u32",
    "u32",
    memory=True,
)
store_box = ptx.instruction(
    "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [$0, {$1, $2}], [$3];"
    "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;",
    takes="u64 s32 s32 u32",
    memory=True,
)
fence_products = ptx.instruction("wgmma.fence.sync.aligned;", memory=True)


@kernel
def copy_boxes(
    barrier: Shared[np.uint64],
    source: In[TensorMap[T]],
    first_row: np.int32,
    target: Out[TensorMap[T]],
    tile: Annotated[Shared[T], Aligned(1024)],
):
    row, column = BOX[0] * cuda.blockIdx.y, BOX[1] * cuda.blockIdx.x
    arrival, box = ptx.shared_address(barrier, 0), ptx.shared_address(tile, 0)
    expect_bytes(arrival, BOX_BYTES)
    load_box(box, source, column, first_row + row, arrival)
    for _ in range(1000):
        if has_arrived(arrival):
            store_box(target, column, row, box)
            break


@kernel(arch="sm_90a")
def fenced(out: Out[np.int32]):
    fence_products()
    out[cuda.threadIdx.x] = 7


def arguments(source, target, first_row=0, box=BOX):
    return 1, tensor_map(source, box, swizzle=128), first_row, tensor_map(target, box, swizzle=128), BOX[0] * BOX[1]


@pytest.fixture
def hopper():
    if resolve("cuda").capability != 90:
        pytest.skip("needs sm_90")


@pytest.fixture
def assembler():
    if ptxas.find() is None:
        pytest.skip("needs ptxas")


@pytest.mark.compiler
def test_maps_are_passed_by_value_and_shared_memory_is_aligned():
    x = np.zeros((20, 40), np.float32)
    code = copy_boxes.report(*arguments(x, x), arch="sm_90").ptx
    assert code.count(".param .align 64 .b8") == code.count("cvta.param") == 2
    assert ".extern .shared .align 1024" in code
    with pytest.raises(CompileError, match="tensor map, which needs sm_90"):
        copy_boxes.report(*arguments(x, x), arch="sm_80")


@pytest.mark.compiler
def test_arch_opens_the_instructions_of_one_architecture(assembler):
    out = np.zeros(128, np.int32)
    assert "wgmma.fence" in fenced.report(out).ptx
    assert not fenced.runs_on("cpu")
    with pytest.raises(CompileError, match="cannot be compiled for sm_80"):
        fenced.report(out, arch="sm_80")


@pytest.mark.parametrize(
    ("source", "box", "message"),
    [
        (np.zeros((20, 40), np.float32), (32,), "a box with the array's 2 axes"),
        (np.zeros((20, 41), np.float32), BOX, "strides are multiples of 16 bytes"),
        (np.zeros((20, 40), np.float32)[::-1], BOX, "strides are multiples of 16 bytes"),
        (np.zeros((20, 80), np.float32)[:, ::2], BOX, "last axis is contiguous"),
        (np.zeros((0, 40), np.float32), BOX, "extents from 1"),
        (np.zeros((20, 40), np.float32), (8, 3), "rows are a multiple of 16 bytes"),
        (np.zeros((20, 40), np.float32), (8, 64), "at most the swizzle's 128"),
    ],
)
def test_an_array_that_the_copy_engine_cannot_take_is_refused(source, box, message):
    with pytest.raises(ValueError, match=f"parameter 'source' expects .*{message}"):
        copy_boxes.launch(*arguments(source, np.zeros((20, 40), np.float32), box=box), grid=1, block=1)


def test_maps_are_checked_like_their_arrays():
    x = np.zeros((20, 40), np.float32)
    with pytest.raises(AliasingError, match="'source' and 'target'"):
        copy_boxes.launch(*arguments(x[:12], x[8:]), grid=1, block=1)
    with pytest.raises(TypeError, match="'target' expects an array of float32, like 'source'"):
        copy_boxes.launch(*arguments(x, x.astype(np.int32)), grid=1, block=1)
    with pytest.raises(TypeError, match=r"'source' expects a launch\.tensor_map"):
        copy_boxes.launch(1, x, 0, x, 256, grid=1, block=1)


@pytest.mark.parametrize(("box", "swizzle"), [((8, 300), 0), ((), 0), ((8, 32), 16), ((8.0, 32), 0), (8, 0)])
def test_an_impossible_box_is_refused_at_once(box, swizzle):
    with pytest.raises((TypeError, ValueError), match=r"(box|swizzle) must"):
        tensor_map(np.zeros((20, 40), np.float32), box, swizzle=swizzle)


@pytest.mark.gpu
def test_boxes_are_copied_from_new_arrays_and_in_a_graph(cupy, hopper):
    sources = [cupy.arange(20 * 48, dtype=np.float32).reshape(20, 48)[:, 4:44] for _ in range(3)]
    targets = [cupy.full((20, 40), -1, np.float32) for _ in range(3)]
    for shift in (0, 1):
        copy_boxes.launch(*arguments(sources[shift], targets[shift], shift), grid=(2, 3), block=1)
    with launch.capture() as graph:
        copy_boxes.launch_async(*arguments(sources[2], targets[2], 2), grid=(2, 3), block=1)
    graph.replay().wait()
    for shift in range(3):
        np.testing.assert_array_equal(targets[shift].get(), np.pad(sources[shift].get()[shift:], ((0, shift), (0, 0))))


@pytest.mark.gpu
def test_an_sm_90a_kernel_runs(hopper, assembler):
    out = np.zeros(128, np.int32)
    assert fenced.runs_on("cuda")
    fenced.launch(out, grid=1, block=128, device="cuda")
    assert (out == 7).all()


@pytest.mark.gpu
@pytest.mark.parametrize("target", [None, "sm_90a"])
def test_aligned_shared_memory_follows_static_shared_memory(hopper, assembler, target):
    @kernel(arch=target)
    def addresses(out: Out[np.uint32], first: Shared[np.uint8], second: Annotated[Shared[np.uint8], Aligned(1024)]):
        static = cuda.shared.array(3, np.uint32)
        out[0], out[1] = ptx.shared_address(static, 0), ptx.shared_address(second, 0)

    out = np.zeros(2, np.uint32)
    addresses.launch(out, 5, 5, grid=1, block=1, device="cuda")
    assert out[1] % 1024 == 0
