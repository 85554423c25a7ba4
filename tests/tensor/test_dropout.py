import numpy as np
import pytest
from scipy import stats

from tests.tensor import cases
from tests.tensor.cases import assert_same_bits
from tests.tensor.reference import DTYPES, assert_close, host, normal
from workbench import launch, tensor


def kept(size, rate, seed, counter, device, dtype="float32"):
    return host(tensor.dropout(tensor.array(np.ones(size), dtype, device), rate, seed, counter)) != 0


@pytest.mark.parametrize("dtype", DTYPES)
def test_kept_elements_are_scaled_and_backward_uses_the_same_mask(dtype, device):
    x, mask = normal((7, 11, 13), dtype, device), kept(1001, 0.3, 5, 2, "cpu").reshape(7, 11, 13)
    assert_close(tensor.dropout(x, 0.3, 5, 2), mask * host(x) / 0.7)
    assert_close(tensor.dropout_backward(cases.transposed(x, device), 0.3, 5, 2), mask * host(x) / 0.7)
    assert_same_bits(tensor.dropout(x, 0, 5), x)


def test_the_mask_is_philox_of_the_index(device):
    # Random123's answer for a zero key and counter is 6627e8d5 e169c58d bc57ac4c 9b00dbd8.
    assert kept(4, 0.65, 0, 0, device).tolist() == [False, True, True, False]
    whole = kept(600_011, 0.5, 1, 0, device)
    np.testing.assert_array_equal(whole[:300_003], kept(300_003, 0.5, 1, 0, "cpu", "bfloat16"))


@pytest.mark.parametrize("rate", [0.01, 0.5, 0.9])
def test_elements_are_dropped_at_the_rate(rate, device):
    assert stats.binomtest(int(kept(200_000, rate, 3, 0, device).sum()), 200_000, 1 - rate).pvalue > 1e-3


@pytest.mark.parametrize(("seed", "counter"), [(1, 0), (2**63, 0), (0, 1), (0, 2**63)])
def test_every_seed_and_counter_has_an_independent_mask(seed, counter, device):
    agreements = (kept(20_000, 0.5, 0, 0, device) == kept(20_000, 0.5, seed, counter, device)).sum()
    assert stats.binomtest(int(agreements), 20_000).pvalue > 1e-3


def test_a_graph_reads_the_counter_anew(device):
    x, counter = normal(64, "float32", device), tensor.zeros((), "int32", device)
    with launch.capture(device) as graph:
        y = tensor.dropout(x, 0.5, 9, counter)
    counter.fill(3)
    graph.replay()
    assert_same_bits(y, tensor.dropout(x, 0.5, 9, 3))


@pytest.mark.parametrize(
    ("arguments", "name"),
    [((1.0, 0), "rate"), ((-0.1, 0), "rate"), ((0.5, -1), "seed"), ((0.5, 1.0), "seed"), ((0.5, 0, 2**64), "counter")],
)
def test_bad_arguments_are_refused(arguments, name):
    with pytest.raises((ValueError, TypeError), match=f"{name} must be"):
        tensor.dropout(np.ones(4, np.float32), *arguments)
