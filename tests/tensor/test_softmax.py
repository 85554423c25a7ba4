import math

import numpy as np
import pytest

from tests.tensor import cases
from tests.tensor.reference import DTYPES, assert_close, host, normal
from workbench import _driver, launch, tensor
from workbench.device import resolve

INF, NAN = math.inf, math.nan


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [65, 4097, 50257])
def test_long_runs_of_minus_infinity_get_exactly_zero(width, dtype, device):
    values = np.full((3, width), -INF)
    values[0, 0], values[1, -1], values[2, [width // 2, -2]] = 3, -7, 5
    x = tensor.array(values, dtype, device)
    wanted = np.isfinite(values) / np.isfinite(values).sum(-1, keepdims=True)
    np.testing.assert_array_equal(host(tensor.softmax(x)), wanted)
    cases.check("log_softmax", [x])


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("width", [3, 577, 50257])
def test_a_bad_row_is_nan_and_leaves_the_others_alone(name, width, device):
    values = host(normal((9, width), "float32", "cpu"))
    values[1], values[3, -1], values[5, 1], values[7] = -INF, NAN, INF, -INF
    values[7, 0] = -NAN
    (y,) = cases.check(name, [tensor.array(values, "bfloat16", device)])
    assert np.isnan(host(y)[1::2]).all()
    assert np.isfinite(host(y)[::2]).all()
    (dx,) = cases.check(f"{name}_backward", [normal(values.shape, "bfloat16", device), y])
    assert np.isnan(host(dx)[1::2]).all()


@pytest.mark.parametrize("value", [-1e30, 1e8, float(np.finfo(np.float32).min), float(np.finfo(np.float32).max)])
def test_two_equal_extreme_logits_share_the_probability(value, device):
    x = tensor.array([value, -INF, value], "float32", device)
    assert host(tensor.softmax(x)).tolist() == [0.5, 0, 0.5]
    assert_close(tensor.log_softmax(x), [-math.log(2), -INF, -math.log(2)])


@pytest.mark.parametrize("width", [1, 3, 65, 577, 4097, 50257])
def test_padding_adds_nothing_to_the_maximum_or_the_sum(width, device):
    x = tensor.array(np.full((3, width), -200.0), "float32", device)
    assert_close(tensor.softmax(x), np.full((3, width), 1 / width), a=0)


def test_4096_bfloat16_ones_sum_to_4096(device):
    ones, zeros = tensor.array(np.ones(4096), "bfloat16", device), tensor.zeros(4096, "bfloat16", device)
    assert (host(tensor.softmax(zeros)) == 1 / 4096).all()
    assert (host(tensor.softmax_backward(ones, ones)) == -4096).all()  # 1 - 4096, rounded


@pytest.mark.gpu
def test_wide_rows_keep_to_the_clusters_that_the_driver_allows(monkeypatch):
    card = resolve("cuda")
    if card.capability < 90:
        pytest.skip("this card has no clusters")
    assert 1 <= _driver.largest_cluster(card.index, 1024, card.max_shared_bytes) <= 16
    x = normal((2, 400_000), "float32", "cuda")
    wanted = tensor.softmax(tensor.to_numpy(x))
    monkeypatch.setattr(_driver, "largest_cluster", lambda *_: 3)
    with launch.capture() as graph:
        y = tensor.softmax(x)
    graph.replay()
    assert [work._config.grid[0] for work, _, _ in graph._capture._submissions] == [2 * 2]
    assert np.allclose(tensor.to_numpy(y), wanted, rtol=1e-4, atol=0)
