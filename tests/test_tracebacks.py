"""A user's mistake shows the user's frames, and a bug of ours shows ours."""

import traceback

import numpy as np
import pytest
from numba import cuda

from tests.launch.samples import axpy
from workbench import launch, mining, spiking, tensor
from workbench.launch._call.launcher import Launcher

X = np.ones(4, np.float32)


@launch.kernel
def overruns(x: launch.Out[np.float32]):
    x[cuda.grid(1)] = 0


@launch.kernel
def halves(x: launch.Out[np.float32]):
    x[1 / 2] = 0


def frames_of(call, kind):
    with pytest.raises(kind) as caught:
        call()
    return traceback.extract_tb(caught.tb)


@pytest.mark.parametrize(
    ("mistake", "kind"),
    [
        (lambda: axpy.launch(1, X, over=4), TypeError),
        (lambda: axpy[1, 4](1, X, X), launch.AliasingError),
        (lambda: overruns.launch(X.copy(), over=4), IndexError),
        (lambda: halves.launch_async(X.copy(), over=4), launch.CompileError),
        (lambda: launch.measure(lambda: axpy.bind(1, over=4)), TypeError),
        (lambda: axpy.tune(1, X, X.copy(), over=4, reference=lambda a, x, y: 1 / 0), ZeroDivisionError),
        (lambda: tensor.rmsnorm(X, X[:3]), ValueError),
        (lambda: tensor.elementwise(lambda x: x[0])(X), launch.CompileError),
        (lambda: tensor.elementwise(lambda x: (1, 2)[int(x) + 5])(X), IndexError),
        (lambda: spiking.Network(dt_ms=0.1).population("a", -1), ValueError),
        (lambda: mining.Job(b"a", 1, mining.Hash(lambda prepared, nonce: nonce[0])).hash(0), launch.CompileError),
    ],
)
def test_a_mistake_has_only_the_users_frames(mistake, kind):
    frames = frames_of(mistake, kind)
    assert {each.filename for each in frames} == {__file__}
    assert frames[-1].name == "<lambda>"


@pytest.mark.parametrize("broken", [None, np.reshape])
def test_a_bug_of_ours_keeps_our_frames(broken, monkeypatch):
    monkeypatch.setattr(Launcher, "choose_device", broken)
    frames = frames_of(lambda: axpy.bind(1, X, X.copy(), over=4), (TypeError, ValueError))
    assert any(each.filename.endswith("launcher.py") for each in frames)
