import numpy as np
import pytest

from tests.tensor import cases
from tests.tensor.cases import F, assert_same_bits
from tests.tensor.reference import DTYPES, assert_close, exact, host, normal
from workbench import tensor


def skewed_ids(shape, vocabulary, device):
    """As in text, a few ids are very common and many are rare."""
    return tensor.array((np.random.default_rng(0).zipf(1.3, shape) - 1) % vocabulary, device=device)


def check_both_passes(shape, vocabulary, width, dtype, device):
    table, ids = normal((vocabulary, width), dtype, device), skewed_ids(shape, vocabulary, device)
    np.testing.assert_array_equal(host(tensor.embedding(table, ids)), host(table)[tensor.to_numpy(ids)])
    dy = normal((*shape, width), dtype, device, seed=1)
    d_table = tensor.embedding_backward(dy, ids, vocabulary)
    assert d_table.dtype == np.float32
    assert_close(d_table, cases.gradient(lambda e: F.embedding(exact(ids).long(), e))(exact(dy), exact(table))[0])
    assert_same_bits(tensor.embedding_backward(dy, ids, vocabulary), d_table)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "case", [((), 1, 1), ((0,), 5, 8), ((3,), 5, 0), ((2, 33), 7, 65), ((513,), 1, 8), ((3, 500), 1000, 24)], ids=str
)
def test_matches_pytorch(case, dtype, device):
    check_both_passes(*case, dtype, device)


def test_more_positions_than_are_sorted_at_once(device):
    check_both_passes((70_001,), 3000, 8, "bfloat16", device)


def test_4096_bfloat16_ones_sum_to_4096(device):
    ones, ids = tensor.array(np.ones((4096, 8)), "bfloat16", device), tensor.array([1] * 4096, device=device)
    assert host(tensor.embedding_backward(ones, ids, 3)).tolist() == [[0] * 8, [4096] * 8, [0] * 8]


def test_accumulating_serves_tied_weights(device):
    dy, ids = normal((50, 8), "float32", device), skewed_ids(50, 9, device)
    total = normal((9, 8), "float32", device, seed=1)
    wanted = host(total) + host(tensor.embedding_backward(dy, ids, 9))
    assert_close(tensor.embedding_backward(dy, ids, 9, accumulate=True, out=total), wanted)
    with pytest.raises(ValueError, match="needs the array to add to"):
        tensor.embedding_backward(dy, ids, 9, accumulate=True)


@pytest.mark.parametrize("layout", cases.LAYOUTS)
def test_any_layout_gives_the_answer_of_a_contiguous_copy(layout, device):
    table, ids = normal((9, 24), "bfloat16", device), skewed_ids((2, 3), 9, device)
    y = tensor.embedding(table, ids)
    assert_same_bits(tensor.embedding(layout(table, device), layout(ids, device)), y)
    assert_same_bits(tensor.embedding_backward(layout(y, device), ids, 9), tensor.embedding_backward(y, ids, 9))


@pytest.mark.parametrize("stray", [-1, 4, -(2**31), 2**31 - 1, 2**32 + 1])
def test_an_id_outside_the_table_is_an_error_and_never_wraps(stray, device):
    table = tensor.array(np.ones((4, 8)), "float32", device)
    ids = tensor.array([1, stray, 1, 2], "int64" if stray > 2**32 else "int32", device)
    with pytest.raises(ValueError, match="embedding: ids must be from 0 to 3"):
        tensor.embedding(table, ids)
    total = tensor.array(table, device=device)
    with pytest.raises(ValueError, match="embedding_backward: ids must be from 0 to 3"):
        tensor.embedding_backward(table, ids, 4, accumulate=True, out=total)
    assert_same_bits(total, table)

    assert host(tensor.embedding(table, ids, check=False))[:, 0].tolist() == [1, 0, 1, 1]
    assert host(tensor.embedding_backward(table, ids, 4, check=False))[:, 0].tolist() == [0, 2, 1, 0]
    tensor.embedding(table[:3], ids[:1], check=False)
    with pytest.raises(ValueError, match="embedding: ids must be from 0 to 3"):
        tensor.check()


def test_bad_arguments_are_refused():
    table, ids = np.zeros((4, 8), np.float32), np.zeros(3, np.int32)
    with pytest.raises(TypeError, match="ids must be int32 or int64, got float32"):
        tensor.embedding(table, table)
    with pytest.raises(ValueError, match=r"table must be \[V, D\]"):
        tensor.embedding(table[0], ids)
    with pytest.raises(ValueError, match=r"ids must have shape \(4,\)"):
        tensor.embedding_backward(table, ids, 4)
