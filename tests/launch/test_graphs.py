import gc

import numpy as np
import pytest

from tests.launch.samples import axpy, copy, host
from workbench import launch, tensor

OFFSET = 1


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


def test_an_empty_capture_is_refused(device):
    with pytest.raises(launch.CaptureError, match="nothing was recorded"), launch.capture(device):
        np.tanh(np.ones(4))
    empty = tensor.zeros(0, device=device)
    launch.record(lambda: tensor.silu(empty), device=device).replay().wait()


ON_CPU = {"over": 4, "block": 4, "device": "cpu"}


@pytest.mark.parametrize("target", [lambda x, whole: x, lambda x, whole: whole, lambda x, whole: whole[4:6]])
def test_numpy_cannot_change_a_recorded_array_until_the_capture_ends(target):
    x, whole = np.ones(4, np.float32), np.zeros(8, np.float32)
    with pytest.raises(ValueError, match="read-only until the capture ends"), launch.capture("cpu"):
        axpy.launch(1, x, whole[4:], **ON_CPU)
        target(x, whole)[...] = 0
    x[...] = whole[...] = 1


def test_recorded_launches_still_write_protected_arrays_and_new_views_of_them():
    x, whole, fixed = np.ones(4, np.float32), np.zeros(8, np.float32), np.ones(4, np.float32)
    fixed.flags.writeable = False
    with launch.capture("cpu") as graph:
        axpy.launch(1, x, whole[:4], **ON_CPU)
        axpy.launch(2, whole[:4], whole[4:], **ON_CPU)
        axpy.launch(5, fixed, x, **ON_CPU)
        with pytest.raises(ValueError, match="expects a writable array"):
            axpy.launch(1, x, fixed, **ON_CPU)
    graph.replay()
    assert (x.tolist(), whole.tolist(), fixed.flags.writeable) == ([6] * 4, [1] * 4 + [2] * 4, False)


def test_an_input_that_numpy_computed_during_this_capture_is_refused():
    x, y = np.ones(4, np.float32), np.zeros(4, np.float32)
    with pytest.raises(launch.CaptureError, match="made by NumPy during the capture"), launch.capture("cpu"):
        computed = np.tanh(x)
        axpy.launch(1, computed[:], y, **ON_CPU)
    with launch.capture("cpu") as graph:
        temporary = np.empty(4, np.float32)
        copy.launch(computed, temporary, **ON_CPU)
        axpy.launch(1, temporary, y, **ON_CPU)
    graph.replay()
    assert y.tolist() == computed.tolist()


@pytest.mark.gpu
def test_work_that_would_escape_a_capture_is_refused(cupy):
    x, y, other = cupy.ones(4, np.float32), cupy.zeros(4, np.float32), cupy.cuda.Stream(non_blocking=True)
    axpy.launch(1, x, y, over=4)
    with pytest.raises(launch.CaptureError, match="axpy is not on the capture's"), launch.capture("cuda"):
        axpy.launch_async(1, x, y, over=4, stream=other)
    with pytest.raises(launch.CaptureError, match="host arrays"), launch.capture("cuda"):
        axpy.launch(1, np.ones(4, np.float32), np.ones(4, np.float32), **ON_CPU)
    with pytest.raises(launch.CaptureError, match="axpy is not on the capture's"), launch.capture("cpu"):
        axpy.launch(1, x, y, over=4)
    assert y.get().tolist() == [1] * 4


def test_a_graph_knows_when_its_formula_has_been_edited(device, monkeypatch):
    shift, x = tensor.elementwise(lambda x: x + OFFSET), tensor.zeros(4, device=device)
    shift(x)
    graph = launch.record(lambda: shift(x, out=x), device=device)
    assert graph.is_current()
    monkeypatch.setitem(globals(), "OFFSET", 100)
    assert not graph.is_current()


def test_graphs_and_bound_launches_keep_the_globals_that_they_were_made_with(xp, device, monkeypatch):
    @launch.kernel
    def shift(x: launch.InOut[np.int32]):
        x[0] += OFFSET

    x = xp.zeros(1, np.int32)
    again = shift.bind(x, over=1, block=1, device=device)
    with launch.capture(device) as graph:
        shift.launch(x, over=1, block=1, device=device)
    assert graph.is_current()
    monkeypatch.setitem(globals(), "OFFSET", 100)
    assert not graph.is_current()
    again()
    graph.replay().wait()
    assert host(x)[0] == 2


def test_an_operation_may_hand_its_new_result_to_another_in_a_capture():
    x, results = np.ones(4, np.float32), []

    def twice(x):
        with tensor.Operation("twice", x, None) as op:
            y = op.output("out", None, x.shape, x.dtype)
            return op.result(tensor.add(x, x, out=y))

    graph = launch.record(lambda: results.append(twice(x)), device="cpu")
    x[:] = 3
    graph.replay()
    assert results[-1].tolist() == [6] * 4
