"""`causal`, `window` and `lengths`, through every method."""

import numpy as np
import pytest

from tests.tensor.attention_cases import METHODS, assert_all_close, both_passes, expected, inputs, use_method
from tests.tensor.reference import host
from workbench import launch, tensor

every_method = pytest.mark.parametrize("method", METHODS)


def with_nan_after(array, lengths, device):
    values = host(array)
    for b, length in enumerate(lengths):
        values[b, :, length:] = np.nan
    return tensor.array(values, array.dtype, device)


def query_count(method, many):
    return 3 if method.startswith("split keys") else many


@every_method
@pytest.mark.parametrize(
    ("queries", "keys", "mask"),
    [
        (150, 270, {"causal": False}),
        (270, 2, {"causal": False}),
        (300, 300, {"window": 1}),
        (300, 300, {"window": 129}),
        (70, 900, {"window": 600}),
        (70, 400, {"window": 20}),  # no query sees the first keys
        (300, 300, {"window": 40, "causal": False}),
        (40, 40, {"window": 10**12}),
    ],
)
def test_masks_match_pytorch(method, monkeypatch, queries, keys, mask):
    device = use_method(method, monkeypatch)
    arrays = inputs(2, 4, 2, query_count(method, queries), keys, 64, "float16", device)
    assert_all_close(both_passes(*arrays, device, **mask), expected(*arrays, **mask))


@every_method
@pytest.mark.parametrize("mask", [{}, {"window": 50}, {"causal": False}])
@pytest.mark.parametrize(("queries", "keys"), [(260, 260), (100, 700)])
def test_rows_past_a_sequences_length_are_ignored_and_get_zeros(method, monkeypatch, mask, queries, keys):
    device, lengths = use_method(method, monkeypatch), [keys, 0, 1, 128, keys - 31]
    q, k, v, d_out = inputs(len(lengths), 2, 1, query_count(method, queries), keys, 64, "float16", device)
    wanted = expected(q, k, v, d_out, lengths=lengths, **mask)
    k, v = (with_nan_after(each, lengths, device) for each in (k, v))
    if mask.get("causal", True):
        q, d_out = (with_nan_after(each, lengths, device) for each in (q, d_out))
    gradients = tuple(with_nan_after(each, [0] * len(lengths), device) for each in (q, k, v))
    on_device = tensor.array(lengths, "int32", device)
    assert_all_close(both_passes(q, k, v, d_out, device, lengths=on_device, out=gradients, **mask), wanted)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_graph_reads_the_lengths_at_each_replay_and_clamps_them(device, dtype):
    q, k, v, d_out = inputs(2, 6, 2, 1, 3000, 64, dtype, device)
    lengths, out = tensor.zeros(2, "int32", device), tensor.zeros(q.shape, dtype, device)
    with launch.capture(device) as graph:
        tensor.attention(q, k, v, lengths=lengths, out=out)
    for given, meant in ([5, 2999], [5, 2999]), ([10**9, -3], [3000, 0]):
        tensor.copy(tensor.array(given, "int32", device), lengths)
        graph.replay()
        assert_all_close([out], expected(q, k, v, d_out, lengths=meant)[:1])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"window": 0}, ValueError, "window must be at least 1"),
        ({"window": 2.5}, TypeError, "window must be an integer"),
        ({"causal": "no"}, TypeError, "causal must be True or False"),
        ({"lengths": [4, 4]}, TypeError, "lengths must be an array"),
        ({"lengths": np.ones(2, np.float32)}, TypeError, "lengths must be int32"),
        ({"lengths": np.ones(3, np.int32)}, ValueError, r"lengths must have shape \(2,\)"),
    ],
)
def test_wrong_masks_are_refused(options, error, message):
    x = np.zeros((2, 1, 4, 8), np.float32)
    with pytest.raises(error, match=message):
        tensor.attention(x, x, x, **options)


def test_queries_need_a_key():
    q, k = np.zeros((1, 4, 8), np.float32), np.zeros((1, 0, 8), np.float32)
    with pytest.raises(ValueError, match="from 1 to"):
        tensor.attention(q, k, k, causal=False)


def test_a_rope_table_is_refused_where_lengths_move_the_queries():
    q, k, v, d_out = inputs(1, 1, 1, 2, 4, 8, "float32", "cpu")
    with pytest.raises(ValueError, match="as many queries as keys"):
        both_passes(
            q, k, v, d_out, "cpu", lengths=np.array([3], np.int32), rope_table=tensor.rope_table(4, 8, device="cpu")
        )
