import ml_dtypes
import numpy as np
import pytest
from numba import cuda

from workbench import launch
from workbench._runtime import memory


@pytest.fixture
def gpu(device):
    return None if device == "cpu" else 0


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.bool_, np.complex128])
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7)])
def test_a_round_trip_keeps_every_value(gpu, shape, dtype):
    values = np.random.default_rng(0).integers(0, 3, shape).astype(dtype)
    there = memory.to_device(values.T, gpu)
    assert there.flags.c_contiguous
    back = memory.to_host(there.T)
    assert (back.shape, back.dtype, back.tobytes()) == (shape, values.dtype, values.tobytes())


def test_a_copy_larger_than_the_page_locked_buffer(gpu, monkeypatch):
    monkeypatch.setattr(memory, "_BUFFER_BYTES", 5 << 20)
    values = np.arange(3_000_001, dtype=np.int32)
    np.testing.assert_array_equal(memory.to_host(memory.to_device(values, gpu)), values)


def test_copy_into_converts_and_broadcasts(gpu):
    there, back = memory.to_device(np.zeros((2, 3)), gpu, np.int32), np.zeros((3, 2))
    memory.copy_into(there, [1, 2, 3])
    memory.copy_into(back.T, there)
    assert back.T.tolist() == [[1, 2, 3]] * 2


@pytest.mark.gpu
def test_only_an_asynchronous_copy_can_be_recorded():
    up, down = (memory.pinned_empty((4,), np.int32) for _ in range(2))
    there = memory.empty(4, np.int32, 0)
    with launch.capture() as graph:
        memory.copy_async(there, up)
        memory.copy_async(down, there)
        with pytest.raises(RuntimeError, match="cannot be recorded"):
            memory.to_host(there)
    up[:] = 7
    graph.replay().wait()
    assert down.tolist() == [7] * 4


def test_a_host_array_keeps_what_an_out_parameter_leaves_alone(device):
    @launch.kernel
    def count(values: launch.In[np.int32], counts: launch.Out[np.int32]):
        cuda.atomic.add(counts, values[cuda.threadIdx.x], 1)

    for start in (100, 0):
        counts = np.full(3, start, np.int32)
        count.launch(np.int32([0, 0, 2]), counts, grid=1, block=3, device=device)
        assert (counts - start).tolist() == [2, 0, 1]
