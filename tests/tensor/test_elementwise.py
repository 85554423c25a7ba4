import math

import numpy as np
import pytest

from tests.tensor.reference import DTYPES, host
from workbench import tensor

INF, NAN = math.inf, math.nan


@pytest.mark.parametrize("dtype", DTYPES)
def test_silu_at_extremes(dtype, device):
    x = tensor.array([-1e4, INF, -INF, NAN, 0, 1024] * 4, dtype, device)
    y, dx = host(tensor.silu(x)), host(tensor.silu_backward(tensor.array(np.ones(24), dtype, device), x))
    np.testing.assert_array_equal(y, [0, INF, NAN, NAN, 0, 1024] * 4)
    assert np.signbit(y[0])
    np.testing.assert_array_equal(dx, [0, NAN, NAN, NAN, 0.5, 1] * 4)


def test_results_round_to_even_and_overflow_to_infinity(device):
    def total(a, b, dtype):
        return host(tensor.add(tensor.array(a, dtype, device), tensor.array(b, dtype, device))).tolist()

    assert total([256, 258, 256], [1, 1, 1.5], "bfloat16") == [256, 260, 258]
    assert total([2048, 2050, 6e4, -6e4], [1, 1, 6e4, -6e4], "float16") == [2048, 2052, INF, -INF]


def test_swiglu_rounds_only_once(device):
    # silu(-20) is 4e-8, which float16 would round to its smallest step, 6e-8.
    x, u = tensor.array([-20], "float16", device), tensor.array([32768], "float16", device)
    assert host(tensor.swiglu(x, u))[0] == pytest.approx(-20 * math.exp(-20) * 32768, rel=1e-3)


def test_a_0_d_array_stays_0_d(device):
    y = tensor.scale(tensor.array(3.0, device=device), 2)
    assert y.shape == ()
    assert host(y) == 6


def test_arrays_large_enough_to_be_shared_between_threads(device):
    values = np.arange(1_000_003, dtype=np.float32)
    x = tensor.array(values, device=device)
    np.testing.assert_array_equal(host(tensor.add(x, x)), 2 * values)


@pytest.mark.parametrize(("factor", "error"), [(1e39, ValueError), (NAN, ValueError), (None, TypeError)])
def test_a_bad_factor_is_refused(factor, error):
    with pytest.raises(error, match="factor must be"):
        tensor.scale(np.ones(2, np.float32), factor)
