"""`score_mod`, `mask_mod`, `documents` and `scale`, through every method and against PyTorch in float64."""

import contextlib
import math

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
from tests.tensor.reference import exact, host
from workbench import launch, tensor

torch = pytest.importorskip("torch")
slow = pytest.mark.slow

# The simulator stands in for a GPU: the card, the type and the width choose the method.
SIMULATED = {
    "simulated mma": ("float16", 32),
    "simulated general": ("float32", 9),
    "simulated split keys": ("float16", 32),
    "simulated split keys, general": ("float32", 8),
}
every_method = pytest.mark.parametrize(
    "method", [*METHODS, *(pytest.param(each, marks=[slow, pytest.mark.compiler]) for each in SIMULATED)]
)


def moved(value, device):
    if isinstance(value, tuple):
        return tuple(moved(each, device) for each in value)
    return tensor.array(value, value.dtype, device) if isinstance(value, np.ndarray) else value


class Run:
    """Inputs that suit one method, and both passes through it."""

    def __init__(self, method, monkeypatch, queries, keys, batch=2, width=64, dtype="float16"):
        self.is_simulated = method in SIMULATED
        self.device = "cpu" if self.is_simulated else use_method(method, monkeypatch)
        dtype, width = SIMULATED.get(method, ("float32" if method == "cpu" else dtype, width))
        self.arrays = inputs(batch, 4, 2, 3 if "split keys" in method else queries, keys, width, dtype, self.device)

    def __call__(self, **keywords):
        with launch.dry_run("sm_80", simulate=True) if self.is_simulated else contextlib.nullcontext():
            return both_passes(*self.arrays, self.device, **{k: moved(v, self.device) for k, v in keywords.items()})

    def check(self, modify, own, lengths=None, **common):
        results = self(**own, **common, lengths=lengths and np.int32(lengths))
        assert_all_close(results, expected(*self.arrays, modify=modify, lengths=lengths, **common))
        return results


def hiding(is_seen):
    """A mask on tensors as a change of the scores."""
    return lambda score, *place: score.masked_fill(~is_seen(*place), -np.inf)


def capped_with_a_bias(score, batch, head, query, key, by_distance, cap):
    return cap * math.tanh(score / cap) + by_distance[head, query - key] + 0.01 * batch * (key & 3)


def lookup(batch, head, query, key, allowed):
    return allowed[batch, head, query, key]


def prefix(batch, head, query, key, lengths):
    return key <= query or key < lengths[batch]


@slow
@every_method
@pytest.mark.parametrize(("queries", "keys", "lengths"), [(150, 333, None), (270, 270, [270, 131])])
def test_a_score_mod_reaches_both_passes_and_sees_only_the_window(method, monkeypatch, queries, keys, lengths):
    table = np.random.default_rng(0).standard_normal((4, 170), np.float32)

    def modify(score, batch, head, query, key):
        return 2 * (score / 2).tanh() + exact(table)[head, (query - key).clamp(0, 169)] + 0.01 * batch * (key & 3)

    own = {"score_mod": capped_with_a_bias, "score_args": (table, 2.0)}
    Run(method, monkeypatch, queries, keys).check(modify, own, lengths, window=170, scale=0.2)


@slow
@every_method
@pytest.mark.parametrize(
    ("queries", "keys", "lengths", "causal"), [(300, 300, None, False), (140, 700, [700, 77], True)]
)
def test_a_mask_with_hidden_whole_and_cut_tiles_and_empty_rows(method, monkeypatch, queries, keys, lengths, causal):
    random = np.random.default_rng(1)
    density = random.choice([0, 0, 0.5, 1], (2, 4, 4, 4)).repeat(200, 2).repeat(200, 3)[..., :keys, :keys]
    allowed = random.random(density.shape) < density
    allowed[:, :, -2], allowed[1, :2] = False, False
    run, own = Run(method, monkeypatch, queries, keys), {"mask_mod": lookup, "mask_args": (allowed,)}
    results = run.check(hiding(lambda *place: torch.from_numpy(allowed)[place]), own, lengths, causal=causal)
    assert not host(results[0])[0, :, -2].any() and not host(results[1])[0, :, -2].any()
    assert_same(run(**own, causal=causal, lengths=lengths and np.int32(lengths)), results)


@slow
@every_method
@pytest.mark.parametrize(
    ("queries", "keys", "lengths", "causal"),
    [(400, 400, None, True), (400, 400, [399, 140], False), (90, 650, None, True)],
)
def test_documents(method, monkeypatch, queries, keys, lengths, causal):
    ids = np.cumsum(np.random.default_rng(2).random((2, keys)) < [[0.01], [0.2]], 1, np.int32) - 3
    if lengths:
        ids[1, lengths[1] :] = -9  # padding may have any number
    same = hiding(lambda batch, head, query, key: exact(ids)[batch, query] == exact(ids)[batch, key])
    Run(method, monkeypatch, queries, keys).check(same, {"documents": ids}, lengths, causal=causal)


def alibi(score, batch, head, query, key, slopes):
    return score - slopes[head] * abs(query - key)


def all_together(run, keys):
    slopes, ends = np.float16([0.5, 0.1, 0.01, 0.003]), np.int32([keys // 2, 7])
    ids = np.int32(np.arange(keys) // [[keys - 90], [100]])

    def modify(score, batch, head, query, key):
        is_seen = ((key <= query) | (key < ends[batch])) & (exact(ids)[batch, query] == exact(ids)[batch, key])
        return (score - exact(slopes)[head] * (query - key).abs()).masked_fill(~is_seen, -np.inf)

    own = {"score_mod": alibi, "score_args": (slopes,), "mask_mod": prefix, "mask_args": (ends,), "documents": ids}
    run.check(modify, own, causal=False)


@every_method
def test_every_keyword_at_once(method, monkeypatch):
    all_together(Run(method, monkeypatch, 290, 300), 300)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "keys"), [(64, 4500), (128, 700), (256, 500), (192, 500), (72, 2200)])
def test_every_keyword_at_other_widths_and_lengths(monkeypatch, width, keys):
    run = Run("general", monkeypatch, keys, keys, width=width, dtype="bfloat16")
    monkeypatch.undo()  # so that the shape chooses the method
    all_together(run, keys)


@every_method
@pytest.mark.parametrize("scale", [1.5, pytest.param(0.0, marks=slow), pytest.param(-0.1, marks=slow)])
def test_scale(method, monkeypatch, scale):
    run = Run(method, monkeypatch, 70, 200)
    q = run.arrays[0]
    run.arrays[0] = tensor.array(host(q) / 8, q.dtype, run.device)  # scores of a usual size, which 16 bits can follow
    run.check(None, {}, window=50, scale=scale)


@slow
def test_a_graph_follows_new_arrays(device):
    q, k, v, _ = inputs(2, 4, 2, 200, 200, 64, "bfloat16", device)
    slopes, ends, ids = (tensor.zeros(*each, device) for each in ((4, "float16"), (2, "int32"), ((2, 200), "int32")))
    own = {"score_mod": alibi, "score_args": (slopes,), "mask_mod": prefix, "mask_args": (ends,), "documents": ids}
    out = tensor.zeros(q.shape, q.dtype, device)
    with launch.capture(device) as graph:
        tensor.attention(q, k, v, causal=False, out=out, **own)
    for target, values in (slopes, [0.1] * 4), (ends, [150, 20]), (ids, np.arange(400).reshape(2, 200) // 170):
        tensor.copy(tensor.array(values, target.dtype, device), target)
        graph.replay()
        assert_same([out], [tensor.attention(q, k, v, causal=False, **own)])


@slow
def test_scores_that_all_are_minus_infinity_or_hugely_negative_give_no_nan(device):
    def drop(score, batch, head, query, key, floor):
        return score + floor if query < 40 else score

    arrays = inputs(1, 2, 1, 150, 150, 64, "bfloat16", device)
    for floor in -np.inf, np.finfo(np.float32).min:
        results = both_passes(*arrays, device, score_mod=drop, score_args=(tensor.array(floor, "float32", device),))
        assert all(np.isfinite(host(each)).all() for each in results)
        assert host(results[0])[:, :, :40].any() == np.isfinite(floor)


@slow
def test_more_queries_than_keys_are_refused_only_if_their_positions_matter():
    arrays, ends = inputs(2, 2, 1, 9, 5, 8, "float32", "cpu"), np.int32([2, 5])
    q, k, v, _ = arrays
    got = tensor.attention(q, k, v, causal=False, mask_mod=lambda b, h, q, k, ends: k < ends[b], mask_args=(ends,))
    assert_all_close([got], expected(*arrays, causal=False, lengths=[2, 5])[:1])
    with pytest.raises(ValueError, match="queries are the last positions"):
        tensor.attention(q, k, v, causal=False, mask_mod=prefix, mask_args=(ends,))


@slow
def test_a_negative_power_of_an_integer_is_a_fraction(device):
    arrays = inputs(1, 4, 2, 40, 40, 8, "float32", device)
    own = {
        "score_mod": lambda score, batch, head, query, key: score - 2 ** -(head + 1) * (query - key),
        "mask_mod": lambda batch, head, query, key: query - key < 32 * 2**-head,
    }

    def modify(score, batch, head, query, key):
        return (score - 0.5 ** (head + 1) * (query - key)).masked_fill(query - key >= 32 * 0.5**head, -np.inf)

    assert_all_close([tensor.attention(*arrays[:3], **own)], expected(*arrays, modify=modify)[:1])


TENSOR = torch.ones(3)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"scale": math.nan}, ValueError, "scale"),
        ({"score_mod": 3}, TypeError, r"score_mod must be a Python function of \(score, batch"),
        ({"score_mod": alibi}, TypeError, r"and the 0 of score_args, but it is alibi\(score"),
        ({"score_mod": alibi, "score_args": np.ones(2, np.float32)}, TypeError, "score_args must be a tuple"),
        ({"score_mod": alibi, "score_args": ([1.0],)}, TypeError, r"score_args\[0\] must be an array"),
        ({"score_mod": lambda s, b, h, q, k: s + TENSOR[h]}, TypeError, "'TENSOR'.* pass it in score_args"),
        ({"mask_args": (3,)}, ValueError, "mask_args needs a mask_mod"),
        ({"mask_mod": lambda b, h, q, k: 0.0 if k <= q else -math.inf}, launch.CompileError, "True or False"),
        ({"mask_mod": lambda b, h, q, k: math.nothing(k)}, launch.CompileError, "math.nothing"),
        ({"documents": np.zeros((2, 3), np.int32)}, ValueError, r"documents must have shape \(2, 4\)"),
        ({"documents": np.int32([[0, 0, 1, 1], [0, 1, 0, 0]])}, ValueError, "never fall"),
    ],
)
def test_wrong_variants_are_refused(keywords, error, message):
    x = np.zeros((2, 2, 4, 8), np.float32)
    with pytest.raises(error, match=message):
        tensor.attention(x, x, x, **keywords)


@slow
@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"score_mod": alibi, "score_args": (np.ones(1, np.float32),)}, IndexError, r"slopes\[head\]|score_args"),
        ({"mask_mod": prefix, "mask_args": (np.ones(1, np.int32),), "causal": False}, IndexError, r"lengths\[batch\]"),
        ({"documents": np.int32([np.arange(99), -np.arange(99)])}, ValueError, "never fall"),
    ],
)
def test_bad_data_raises_by_the_next_wait(device, keywords, error, message):
    x = tensor.zeros((2, 2, 99, 64), "bfloat16", device)
    with pytest.raises(error, match=message):
        tensor.to_numpy(tensor.attention(x, x, x, **{name: moved(each, device) for name, each in keywords.items()}))


def capping_at(cap):
    return lambda score, batch, head, query, key, slopes, factor: (
        cap * math.tanh(score / cap) - factor * slopes[head] * (query - key)
    )


@pytest.mark.parametrize("backend", [None, pytest.param("aot_eager", marks=slow), pytest.param("inductor", marks=slow)])
def test_from_pytorch(device, backend):
    from workbench.tensor import torch as fused

    arrays = inputs(2, 4, 2, 70, 70, 16, "float32", "cpu")
    q, k, v, d_out = (torch.tensor(each, device=device, requires_grad=True) for each in arrays)
    slopes, ids = torch.tensor([0.4, 0.2, 0.1, 0.0], device=device), torch.arange(140, device=device).view(2, 70) // 50
    ends, lengths = (torch.tensor(each, device=device, dtype=torch.int32) for each in ([30, 5], [70, 66]))

    def attend(q, k, v, score_mod):
        own = {"score_mod": score_mod, "score_args": (slopes, 0.5), "mask_mod": prefix, "mask_args": (ends,)}
        return fused.attention(q, k, v, causal=False, documents=ids.int(), lengths=lengths, scale=0.3, **own)

    attend = torch.compile(attend, fullgraph=True, backend=backend) if backend else attend
    for cap in (1.0, 3.0) if backend else (1.0,):  # the same code, with another closure

        def modify(score, batch, head, query, key, cap=cap):
            own_ids = ids.cpu()[batch]
            is_seen = ((key <= query) | (key < ends.cpu()[batch])) & (own_ids[query] == own_ids[key])
            return (cap * (score / cap).tanh() - 0.5 * slopes.cpu()[head] * (query - key)).masked_fill(
                ~is_seen, -np.inf
            )

        score_mod = capping_at(cap)
        out = attend(q, k, v, score_mod)
        if not backend:
            score_mod.__closure__[0].cell_contents = 9.0  # too late for this call's backward pass
        results = [each.detach().cpu().numpy() for each in (out, *torch.autograd.grad(out, (q, k, v), d_out))]
        assert_all_close(results, expected(*arrays, causal=False, lengths=[70, 66], scale=0.3, modify=modify))
    with pytest.raises(ValueError, match="requires a gradient"):
        fused.attention(q, k, v, score_mod=alibi, score_args=(slopes.requires_grad_(),))
