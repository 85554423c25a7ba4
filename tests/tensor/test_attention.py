import numpy as np
import pytest

from tests.tensor.attention_cases import (
    METHODS,
    assert_all_close,
    assert_same,
    both_passes,
    expected,
    inputs,
    use_method,
)
from tests.tensor.reference import DTYPES, RELATIVE, assert_close, host, normal
from workbench import launch, tensor
from workbench.tensor import attention, attention_backward, rope_backward, rope_table


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("batch", "heads", "groups", "queries", "keys"),
    [
        (1, 1, 1, 1, 1),
        (2, 2, 2, 63, 63),
        (1, 6, 2, 129, 129),
        (1, 2, 1, 1, 193),
        (1, 2, 1, 70, 257),
        (1, 1, 1, 256, 256),
    ],
)
def test_matches_pytorch_at_lengths_round_a_tile(device, dtype, batch, heads, groups, queries, keys):
    arrays = inputs(batch, heads, groups, queries, keys, 64, dtype, device)
    assert_all_close(both_passes(*arrays, device), expected(*arrays))


@pytest.mark.parametrize(
    ("dtype", "width"),
    [
        *(("bfloat16", width) for width in (128, 256, 80, 72, 65)),
        *(pytest.param("float16", width, marks=pytest.mark.slow) for width in (128, 256, 192, 160, 112, 40)),
        *(("float32", width) for width in (1, 3, 130)),
    ],
)
@pytest.mark.parametrize("queries", [2, 167])
def test_other_head_widths(device, dtype, width, queries):
    arrays, table = inputs(1, 2, 1, queries, 199, width, dtype, device), None
    out, dq, dk, dv = expected(*arrays)
    if width % 2 == 0:
        table = rope_table(199, width, device=device)
        dq, dk = (tensor.array(each.numpy(), device=device) for each in (dq, dk))
        dq, dk = host(rope_backward(dq, table, start=199 - queries)), host(rope_backward(dk, table))
    assert_all_close(both_passes(*arrays, device, rope_table=table), (out, dq, dk, dv))


def test_more_tiles_than_the_gpu_has_multiprocessors_give_the_same_bits_each_time(device):
    arrays = inputs(23, 6, 3, 260, 260, 64, "bfloat16", device)
    first = both_passes(*arrays, device)
    assert_all_close(first, expected(*arrays))
    assert_same(both_passes(*arrays, device), first)


def test_a_long_sequence(device):
    arrays = inputs(1, 1, 1, 1601, 1601, 64, "bfloat16", device)
    assert_all_close(both_passes(*arrays, device), expected(*arrays))


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "causal"), [(64, True), (128, True), (128, False), (80, True)])
def test_sums_that_cross_blocks_give_the_same_bits_each_time_and_undo_the_rotation(width, causal):
    arrays, table = inputs(3, 8, 4, 2050, 2111, width, "bfloat16", "cuda"), rope_table(2111, width, device="cuda")
    first = both_passes(*arrays, "cuda", causal=causal, rope_table=table)
    for _ in range(5):
        assert_same(both_passes(*arrays, "cuda", causal=causal, rope_table=table), first)
    q, k, v, d_out = arrays
    last_group = expected(q[2:, 6:], k[2:, 3:], v[2:, 3:], d_out[2:, 6:], causal=causal)
    out, dq, dk, dv = (tensor.array(each.detach().numpy(), device="cuda") for each in last_group)
    references = out, rope_backward(dq, table, start=61), rope_backward(dk, table), dv
    assert_all_close([each[2:, 3 * each.shape[1] // 4 :] for each in first], map(host, references))


@pytest.mark.parametrize("method", METHODS)
def test_scores_far_below_zero_leave_the_gradients_finite(method, monkeypatch):
    device = use_method(method, monkeypatch)
    q, k, v, d_out = inputs(1, 1, 1, 70, 70, 64, "float16", device)
    q, k = host(q), host(k)
    q[..., 0], k[..., 0] = 32, -32
    results = both_passes(tensor.array(q, "float16", device), tensor.array(k, "float16", device), v, d_out, device)
    assert all(np.isfinite(host(each)).all() for each in results)


@pytest.mark.gpu
def test_heads_that_overflow_the_l2_cache_give_the_bits_that_they_give_alone():
    few = inputs(3, 4, 2, 300, 300, 64, "bfloat16", "cuda")
    many = [tensor.array(np.concatenate([tensor.to_numpy(each)] * 200), device="cuda") for each in few]
    alone = both_passes(*few, "cuda")
    assert_same(both_passes(*many, "cuda"), [np.concatenate([tensor.to_numpy(each)] * 200) for each in alone])


def test_broadcast_keys(device):
    q, k, v, d_out = inputs(3, 2, 1, 40, 40, 64, "bfloat16", device)
    k, v = (np.broadcast_to(each[:1], each.shape) for each in (k, v))
    assert_all_close(both_passes(q, k, v, d_out, device), expected(q, k, v, d_out))


@pytest.mark.parametrize("dtype", DTYPES)
def test_large_activations(device, dtype):
    arrays = inputs(1, 2, 1, 150, 150, 64, dtype, device, scale=8)
    assert_all_close(both_passes(*arrays, device), expected(*arrays))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_packed_projection_is_read_and_written_in_place_by_a_graph(device, dtype):
    batch, length, heads, groups, width = 2, 70, 4, 2, 64

    def split(packed):
        by_head = packed.transpose(0, 2, 1, 3)
        return by_head[:, :heads], by_head[:, heads : heads + groups], by_head[:, heads + groups :]

    packed = tensor.zeros((batch, length, heads + 2 * groups, width), dtype, device)
    d_packed = tensor.zeros(packed.shape, dtype, device)
    out = tensor.zeros((batch, length, heads, width), dtype, device).transpose(0, 2, 1, 3)
    d_out = normal((batch, length, heads, width), dtype, device, seed=1).transpose(0, 2, 1, 3)
    saved, workspace = (tensor.zeros((batch, heads, length), "float32", device) for _ in range(2))
    with launch.capture(device) as graph:
        assert attention(*split(packed), out=out, log_sum_exp=saved) is out
        attention_backward(d_out, *split(packed), out, saved, out=split(d_packed), workspace=workspace)
    packed[...] = normal(packed.shape, dtype, device)
    graph.replay()
    assert_all_close((out, *split(d_packed)), expected(*split(packed), d_out))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_backward_undoes_the_rotation(device, dtype):
    arrays, table = inputs(1, 2, 1, 40, 75, 64, dtype, device), rope_table(75, 64, device=device)
    out, dq, dk, dv = (tensor.array(each.detach().numpy(), device=device) for each in expected(*arrays))
    references = out, rope_backward(dq, table, start=35), rope_backward(dk, table), dv
    assert_all_close(both_passes(*arrays, device, rope_table=table), map(host, references))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_any_layout_gives_the_same_bits(device, dtype):
    q, k, v, d_out = inputs(2, 2, 1, 33, 40, 64, dtype, device)
    plain = both_passes(q, k, v, d_out, device)

    def off_boundary(x):
        return tensor.array(np.concatenate([[0], host(x).ravel()]), dtype, device)[1:].reshape(x.shape)

    def transposed(x):
        return tensor.array(host(x).swapaxes(2, 3), dtype, device).swapaxes(2, 3)

    def in_a_cache_of_nan(x):
        return tensor.array(np.concatenate([host(x), np.nan * host(x)], 2), dtype, device)[:, :, : x.shape[2]]

    def reversed_rows(x):
        return tensor.array(host(x)[:, :, ::-1], dtype, device)[:, :, ::-1]

    for layout in (off_boundary, transposed, in_a_cache_of_nan, reversed_rows):
        out = tuple(layout(each) for each in (q, k, v))
        assert_same(both_passes(*map(layout, (q, k, v, d_out)), device, out=out), plain)
    assert_same(both_passes(q[1], k[1], v[1], d_out[1], device), [each[1] for each in plain])
    assert_same(both_passes(q[None], k[None], v[None], d_out[None], device), [each[None] for each in plain])
    assert_same([attention(q, k, v, out=q)], plain[:1])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("first_keys", [-np.inf, -1e30])
@pytest.mark.parametrize("method", METHODS)
def test_long_runs_of_very_negative_scores(method, monkeypatch, dtype, first_keys):
    device = use_method(method, monkeypatch)
    k = np.zeros((1, 200, 64))
    k[0, :, 0] = -1e30
    k[0, :198, 0] = first_keys
    q, v = tensor.array(np.ones((1, 1, 64)), dtype, device), normal(k.shape, dtype, device)
    out = attention(q, tensor.array(k, dtype, device), v)
    assert_close(out, host(v)[:, 198 if np.isinf(first_keys) else 0 :].mean(1, keepdims=True), a=RELATIVE[dtype])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("nats_per_key", [0.06, 0.5, -0.03, -0.5])
def test_scores_that_keep_rising_or_falling(device, dtype, nats_per_key):
    q, k, v, d_out = inputs(1, 1, 1, 400, 400, 64, dtype, device)
    q, k = host(q), host(k)
    q[..., 0], k[..., 0] = 64, nats_per_key / 8 * np.arange(-200, 200)
    arrays = tensor.array(q, dtype, device), tensor.array(k, dtype, device), v, d_out
    assert_close(attention(*arrays[:3]), expected(*arrays)[0], a=RELATIVE[dtype])


def test_long_bfloat16_sums_are_kept_in_float32(device):
    ones = tensor.array(np.ones((1, 4096, 64)), "bfloat16", device)
    assert (host(attention(ones[:, :1], ones, ones)) == 1).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_nan_query_spoils_only_its_row(device, dtype):
    q, k, v, _ = inputs(1, 1, 1, 40, 40, 64, dtype, device)
    spoiled = host(q)
    spoiled[0, 0, 7, 3] = np.nan
    reference = host(attention(q, k, v))
    reference[0, 0, 7] = np.nan
    np.testing.assert_array_equal(host(attention(tensor.array(spoiled, dtype, device), k, v)), reference)


@pytest.mark.parametrize("shape", [(0, 2, 1, 3, 3, 8), (1, 2, 1, 0, 3, 8), (1, 2, 1, 3, 3, 0)])
def test_empty_arrays(device, shape):
    q, k, v, d_out = inputs(*shape, "float32", device)
    out, dq, dk, dv = both_passes(q, k, v, d_out, device)
    assert (out.shape, dq.shape, dk.shape, dv.shape) == (q.shape, q.shape, k.shape, k.shape)
    assert not host(dk).any() and not host(dv).any()


@pytest.mark.parametrize(
    ("q", "k", "v", "message"),
    [
        ((4, 8), (4, 8), (4, 8), "q must have 3 or more axes"),
        ((3, 4, 8), (2, 4, 8), (2, 4, 8), "2 heads must divide q's 3"),
        ((3, 4, 8), (0, 4, 8), (0, 4, 8), "0 heads must divide q's 3"),
        ((2, 5, 8), (2, 4, 8), (2, 4, 8), "from q's 5"),
        ((2, 4, 8), (2, 4, 6), (2, 4, 6), r"k \[..., G, Tk, d\]"),
        ((2, 4, 8), (2, 4, 8), (2, 5, 8), "v must have shape"),
    ],
)
def test_wrong_shapes_are_refused(q, k, v, message):
    with pytest.raises(ValueError, match=message):
        attention(*(np.zeros(shape, np.float32) for shape in (q, k, v)))


def test_mixed_types_are_refused():
    q = np.zeros((1, 2, 8), np.float32)
    with pytest.raises(TypeError, match="k must be float32"):
        attention(q, q.astype(np.float16), q)
