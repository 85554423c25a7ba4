import gc

import numpy as np
import pytest

from tests.launch.samples import axpy, host
from workbench import launch


def test_capture_records_and_replay_runs(xp, device):
    x, y = xp.ones(4, np.float32), xp.zeros(4, np.float32)
    again = axpy.bind(10, x, y, over=4, block=4, device=device)
    with launch.capture(device) as graph:
        axpy.launch(1, x, y, over=4, block=4, device=device)
        again()
    assert host(y).tolist() == [0] * 4
    graph.replay()
    x += 1
    graph.replay().wait()
    assert host(y).tolist() == [33] * 4


def test_a_failed_capture_leaves_launching_as_it_was(xp, device):
    x, y = xp.ones(4, np.float32), xp.zeros(4, np.float32)
    with pytest.raises(launch.AliasingError), launch.capture(device) as graph:
        axpy.launch(1, y, y, over=4, device=device)
    with pytest.raises(RuntimeError, match="failed"):
        graph.replay()
    with pytest.raises(RuntimeError, match="nest"), launch.capture(device), launch.capture(device):
        pass
    axpy.launch(1, x, y, over=4, device=device)
    assert host(y).tolist() == [1] * 4


@pytest.mark.gpu
def test_a_graph_keeps_its_arrays_and_temporaries(cupy):
    x, y = cupy.ones(4, np.float32), cupy.zeros(4, np.float32)
    with launch.capture() as graph:
        axpy.launch(1, x, y, over=4)
        axpy.launch(1, (x + 1) * 2, y, over=4)
    del x
    gc.collect()
    others = [cupy.full(4, 99, np.float32) for _ in range(8)]
    graph.replay().wait()
    assert y.get().tolist() == [5] * 4
    assert all(other.get().tolist() == [99] * 4 for other in others)


@pytest.mark.gpu
def test_host_arrays_cannot_be_captured(cupy):
    y = cupy.zeros(4, np.float32)
    with pytest.raises(ValueError, match="'x' expects a device array"), launch.capture():
        axpy.launch(1, np.ones(4, np.float32), y, over=4)


@pytest.mark.gpu
def test_another_librarys_capture_records_a_launch_on_its_stream():
    import cupy

    x, y = cupy.ones(4, np.float32), cupy.zeros(4, np.float32)
    axpy.launch(0.0, x, y, over=4)
    stream = cupy.cuda.Stream(non_blocking=True)
    stream.begin_capture()
    axpy.launch_async(2.0, x, y, over=4, stream=stream)
    graph = stream.end_capture()
    assert y.get().tolist() == [0] * 4
    graph.launch(stream)
    stream.synchronize()
    assert y.get().tolist() == [2] * 4
