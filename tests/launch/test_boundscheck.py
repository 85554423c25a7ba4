"""A GPU checks indices by default: a bad access is skipped, and the next wait raises."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba import cuda

from tests.launch.test_mistakes import floats, mistaken
from workbench import launch, tensor
from workbench.launch import In, InOut, Out, Shared, intrinsics, kernel

PARTICLE = np.dtype([("mass", np.float32), ("count", np.int32)])


def shift_by(x: In[np.float32], y: Out[np.float32], by: int):
    i = cuda.threadIdx.x
    y[i] = x[i + by] + np.float32(1)


shifted = kernel(shift_by)
FOUR = {"grid": 1, "block": 4}


@pytest.mark.compiler
def test_checks_leave_no_trace_where_they_are_not_wanted():
    @kernel
    def staged(y: Out[np.float32], tile: Shared[np.float32]):
        own, t = cuda.local.array(4, np.float32), cuda.threadIdx.x
        for i in intrinsics.unrolled(4):
            own[i] = tile[t + i]
        intrinsics.store_floats(tile, 4 * t, intrinsics.take(own, 0, 4))
        y[t] = tile[t + 1]

    report = staged.report(floats(4), 16)
    assert (report.ptx.count("atom.global.cas"), "isspacep" in report.ptx, report.lints) == (1, False, {})
    assert "atom" not in kernel(shift_by, boundscheck=False).report(floats(4), floats(4), 0).ptx


def test_an_unsigned_index_that_wrapped_below_zero_does_not_count_from_the_end(device):
    @kernel
    def before(x: Out[np.float32], i: np.uint64):
        x[i - np.uint64(1)] = 1

    with pytest.raises(IndexError, match="out of bounds for x"):
        before.launch(floats(4), 0, grid=1, block=1, device=device)


def test_the_simulator_checks_a_kernel_that_opts_out():
    with pytest.raises(IndexError, match="index 4"):
        kernel(shift_by, boundscheck=False).launch(floats(4), floats(4), 1, **FOUR, device="cpu")


@pytest.mark.gpu
def test_a_bad_load_gives_zero_and_a_bad_store_is_skipped(cupy):
    x, y = cupy.arange(1, 9, dtype=np.float32), cupy.zeros(8, np.float32)
    with pytest.raises(IndexError, match=r"shift_by: index 4 is out of bounds for x.* thread 3 .*\n.*y\[i\] = x"):
        shifted.launch(x[:4], y[:4], 1, **FOUR)
    assert y.tolist() == [3, 4, 5, 1, 0, 0, 0, 0]
    with pytest.raises(IndexError, match="index 3 is out of bounds for y"):
        shifted.launch(x, y[4:7], 0, **FOUR)
    assert y.tolist()[4:] == [2, 3, 4, 0]
    shifted.launch(x, y, -4, **FOUR)
    assert y.tolist()[:4] == [6, 7, 8, 9]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("which", "index", "kind"),
    [*((which, 8, IndexError) for which in (0, 1, 3, 4, 5, 6, 8, 9)), (5, 1, IndexError), (7, 0, ValueError)],
)
def test_every_kind_of_access_outside_shared_memory_is_checked(which, index, kind):
    with pytest.raises(kind, match="mistaken: "):
        mistaken.launch(floats(2, 4), which, index, grid=1, block=1, device="cuda")


@pytest.mark.gpu
def test_a_record_beyond_the_end_is_zeros():
    @kernel
    def pull(particles: InOut[PARTICLE]):
        particles[0].mass = particles[1].mass
        particles[1].count = 5

    particles = np.ones(1, PARTICLE)
    with pytest.raises(IndexError, match="index 1"):
        pull.launch(particles, grid=1, block=1, device="cuda")
    assert particles.tolist() == [(0, 1)]


async def awaited(handle):
    await handle


@pytest.mark.gpu
@pytest.mark.parametrize("in_a_graph", [False, True])
@pytest.mark.parametrize(
    "wait",
    [
        lambda handle, y: handle.wait(),
        lambda handle, y: asyncio.run(awaited(handle)),
        lambda handle, y: ThreadPoolExecutor().submit(handle.wait).result(),
        lambda handle, y: launch.synchronize(),
        lambda handle, y: launch.synchronize(y),
        lambda handle, y: tensor.to_numpy(y),
        lambda handle, y: tensor.to_numpy(tensor.zeros(1, device="cuda")),
        lambda handle, y: shifted.launch(y.copy(), y, 0, **FOUR),
    ],
)
def test_the_next_wait_raises_once(cupy, wait, in_a_graph):
    x, y = cupy.ones(4, np.float32), cupy.zeros(4, np.float32)

    def bad():
        return shifted.launch_async(x, y, 1, **FOUR)

    again = launch.record(bad).replay if in_a_graph else bad
    for _ in range(2):
        handle = again()
        with pytest.raises(IndexError, match="index 4"):
            wait(handle, y)
        launch.synchronize()


@pytest.mark.gpu
def test_the_error_waits_for_its_own_thread_even_if_the_kernel_is_dropped(cupy):
    x, y = cupy.ones(4, np.float32), cupy.zeros(4, np.float32)
    kernel(shift_by).launch_async(x, y, 1, **FOUR)
    ThreadPoolExecutor().submit(tensor.to_numpy, y).result()
    gc.collect()
    kernel(shift_by).launch_async(x, y, 0, **FOUR)
    with pytest.raises(IndexError, match="index 4"):
        tensor.to_numpy(y)


@pytest.mark.gpu
def test_another_librarys_graph_is_checked_too(cupy):
    x, y, own = cupy.ones(4, np.float32), cupy.zeros(4, np.float32), kernel(shift_by)
    own.launch(x, y, 0, **FOUR)
    stream = cupy.cuda.Stream(non_blocking=True)
    stream.begin_capture()
    own.launch_async(x, y, 1, **FOUR, stream=stream)
    stream.end_capture().launch(stream)
    stream.synchronize()
    with pytest.raises(IndexError, match="index 4"):
        launch.synchronize()


@pytest.mark.gpu
def test_a_search_that_runs_off_the_end_ends(cupy):
    @kernel
    def first_set(x: In[np.int32], out: Out[np.int64]):
        i = 0
        while x[i] == 0:
            i += 1
        out[0] = i

    with pytest.raises(IndexError, match="index 4"):
        first_set.launch(cupy.zeros(4, np.int32), cupy.zeros(1, np.int64), grid=1, block=1)
