"""A launch like an earlier one skips the checks, but breaks no rule that they hold."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from numba import cuda

from tests.launch.samples import axpy, copy
from workbench import launch
from workbench.launch import AliasingError, Const, In, InOut, Out, kernel
from workbench.launch._call import launcher

pytestmark = pytest.mark.gpu
OFFSET = 1


@pytest.fixture
def checks(monkeypatch):
    """Grows by one for each launch that is checked in full."""
    made, check = [], launcher.check
    monkeypatch.setattr(launcher, "check", lambda *given, **named: made.append(1) or check(*given, **named))
    return made


def test_new_arrays_of_a_known_layout_are_not_checked_again(cupy, checks):
    pairs = [(cupy.full(37, i, np.float32), cupy.ones(37, np.float32)) for i in range(5)]
    for i, (x, y) in enumerate(pairs):
        axpy.launch(float(i), x, y, over=37)
    assert [y.get()[-1] for _, y in pairs] == [1, 2, 5, 10, 17]
    assert len(checks) == 1


def test_every_overlap_is_still_refused(cupy):
    memory = cupy.zeros(24, np.float32)
    for start in [0, *range(17), *range(17)]:
        if 4 < start < 12:
            with pytest.raises(AliasingError):
                axpy.launch(1.0, memory[8:12], memory[start : start + 4], over=4)
        else:
            axpy.launch(1.0, memory[8:12], memory[start : start + 4], over=4)


def test_interleaved_views_are_remembered_by_their_distance(cupy, checks):
    first, second = cupy.arange(16, dtype=np.float32), cupy.arange(16, dtype=np.float32)
    for memory in (first, second):
        copy.launch(memory[0:10:2], memory[1:11:2], over=5)
    assert len(checks) == 1
    assert second.get()[:4].tolist() == [0, 0, 2, 2]
    with pytest.raises(AliasingError):
        copy.launch(first[0:10:2], first[2:12:2], over=5)


def test_a_misaligned_array_is_still_refused(cupy):
    x, y = cupy.zeros(5, np.float32), cupy.zeros(4, np.float32)
    axpy.launch(1.0, x[:4], y, over=4)
    with pytest.raises(ValueError, match="aligned"):
        axpy.launch(1.0, cupy.ndarray((4,), np.float32, x.data + 1), y, over=4)


class Scalars(NamedTuple):
    small: np.int8
    half: ml_dtypes.bfloat16
    real: np.float32
    sign: Const[float]


def test_scalars_are_still_checked_and_constants_told_apart(cupy):
    @kernel(lints={"double-precision": "allow"})
    def store(given: Scalars, out: Out[np.float32]):
        out[0], out[1], out[2], out[3] = given.small, np.float32(given.half), given.real, given.sign

    out = cupy.zeros(4, np.float32)
    for scalars in [(1, 1.5, 2.0, 0.0), (-7, 2.5, 3.0, 0.0), (np.True_, 2.5, 3.0, -0.0), (np.False_, 1.5, 3.0, -0.0)]:
        store.launch(Scalars(*scalars), out, over=1, block=1)
        assert out.get().tobytes() == np.float32(scalars).tobytes()
    for scalars, error in [((128, 1.5, 2.0), ValueError), ((1, 1.5, 1e39), ValueError), ((1.0, 1.5, 2.0), TypeError)]:
        with pytest.raises(error, match="parameter 'given"):
            store.launch(Scalars(*scalars, 0.0), out, over=1, block=1)


def test_an_edit_reaches_a_remembered_launch(cupy, monkeypatch):
    @kernel
    def shift(x: InOut[np.int32]):
        x[cuda.threadIdx.x] += OFFSET

    x = cupy.zeros(1, np.int32)
    for offset in (1, 1, 10, 10):
        monkeypatch.setitem(globals(), "OFFSET", offset)
        shift.launch(x, over=1, block=1)
    assert x.get()[0] == 22


def test_remembered_launches_are_ordered_by_their_own_addresses(cupy):
    from tests.launch.test_streams import ONE, slow_copy

    x, y, z, other = (cupy.full(1, value, np.float32) for value in (1, 2, 3, 4))
    slow_copy.launch(other, z, **ONE)
    copy.launch(other, z, **ONE)
    slow_copy.launch_async(x, y, **ONE, stream=cupy.cuda.Stream(non_blocking=True))
    copy.launch(y, z, **ONE, stream=cupy.cuda.Stream(non_blocking=True))
    assert z.get()[0] == 1


def test_pytorch_tensors_are_read_directly_and_their_stream_is_followed(checks, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.Tensor, "__dlpack__", None)
    for value in (1.0, 2.0, 3.0):
        with torch.cuda.stream(torch.cuda.Stream()):
            x, y = torch.zeros(6, 2, device="cuda")[:, 1], torch.nn.Parameter(torch.zeros(6, device="cuda"))
            torch.cuda._sleep(50_000_000)
            x.add_(value)
            copy.launch(x, y, over=6)
        assert y.tolist() == [value] * 6
    assert len(checks) == 1
    with pytest.raises(AliasingError):
        copy.launch(x, torch.nn.Parameter(x.as_strided((6,), (1,), 0)), over=6)


def test_numbas_arrays_are_remembered_too(checks):
    @kernel
    def double(x: In[np.float32], y: Out[np.float32]):
        y[0] = x[0] + x[0]

    for value in (1, 2):
        y = cuda.device_array(1, np.float32)
        double.launch(cuda.to_device(np.float32([value])), y, over=1, block=1)
        assert y.copy_to_host()[0] == 2 * value
    assert len(checks) == 1
    launch.synchronize()


def test_a_graph_holds_the_storage_of_a_tensor_that_is_given_another():
    torch = pytest.importorskip("torch")
    x, y = torch.nn.Parameter(torch.ones(11, device="cuda")), torch.zeros(11, device="cuda")
    copy.launch(x, y, over=11)
    with launch.capture() as graph:
        copy.launch(x, y, over=11)
    x.data = torch.zeros(11, device="cuda")
    usurpers = [torch.full((11,), 7.0, device="cuda") for _ in range(8)]
    graph.replay().wait()
    assert (y.tolist(), usurpers[0].tolist()) == ([1] * 11, [7] * 11)
