import numpy as np
import pytest

from tests.tensor.reference import DTYPES, host, normal
from workbench import tensor

INF, NAN = np.inf, np.nan


def argmax(rows, dtype, device):
    return tensor.to_numpy(tensor.argmax(tensor.array(rows, dtype, device))).tolist()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1, 3, 8, 65, 577, 4097, 50257, 262145])
def test_matches_pytorch_when_every_logit_is_negative(device, dtype, width):
    torch = pytest.importorskip("torch")
    logits = tensor.array(host(normal((3, 3, width), "float32", "cpu")) - 9, dtype, device)
    found = tensor.argmax(logits)
    assert found.dtype == np.int32
    np.testing.assert_array_equal(tensor.to_numpy(found), torch.argmax(torch.tensor(host(logits)), -1))


@pytest.mark.parametrize("dtype", DTYPES)
def test_ties_zeros_infinities_and_nan(device, dtype):
    rows = [[1, 3, 3], [-1, -0.0, 0], [-1, 0, -0.0], [-INF] * 3, [0, INF, INF], [INF, NAN, NAN], [-INF, -INF, -NAN]]
    assert argmax(rows, dtype, device) == [1, 1, 1, 0, 1, 1, 2]


@pytest.mark.parametrize("special", [7, NAN])
def test_the_first_of_many_wins_across_threads(device, special):
    firsts, rows = [0, 7, 8, 255, 8191, 8192, 20000], np.zeros((7, 20001))
    for row, first in zip(rows, firsts, strict=True):
        row[first::37] = special
    assert argmax(rows, "bfloat16", device) == firsts


def test_views_and_empty_batches(device):
    logits = normal((6, 41), "float32", device)
    for view in (logits.T, logits[::2, 1:], logits[1:], logits[0], logits[:0]):
        np.testing.assert_array_equal(tensor.to_numpy(tensor.argmax(view)), host(view).argmax(-1))


def test_wrong_arguments_are_refused():
    with pytest.raises(ValueError, match="V from 1"):
        tensor.argmax(np.zeros((2, 0), np.float32))
    with pytest.raises(TypeError, match="logits must be float32"):
        tensor.argmax(np.zeros(2, np.int32))
