import tracemalloc

import numpy as np
import pytest
from scipy.special import log_softmax

from tests.lm.reference import chat, chat_model, exact_logits, exact_weights, make_model, random_ids
from workbench.lm import _scoring


def exact_log_probs(model, prompt, completion):
    logits = exact_logits(model.config, exact_weights(model), [*prompt, *completion]).detach().numpy()
    return log_softmax(logits, 1)[len(prompt) - 1 + np.arange(len(completion)), completion]


def test_pairs_of_any_lengths_match_pytorch(device, monkeypatch):
    """With so small a batch, there are several groups, and the longest completion gets its logits in parts."""
    monkeypatch.setattr(_scoring, "BATCH_TOKENS", 50)
    model, lengths = make_model(device), [(1, 1), (9, 3), (4, 0), (2, 120), (3, 11), (12, 2), (9, 3)]
    model._scorer._uses_graphs = True
    pairs = [np.split(random_ids(model, sum(each), seed=seed), each[:1]) for seed, each in enumerate(lengths)]
    for result, pair in zip(model.log_probs(*zip(*pairs, strict=True)), pairs, strict=True):
        assert (type(result), result.dtype, result.shape) == (np.ndarray, np.float32, pair[1].shape)
        np.testing.assert_allclose(result, exact_log_probs(model, *pair), rtol=1e-5)


def test_texts_ids_and_messages_mean_the_same(device):
    model, prompt = chat_model(device), "<user>Hi<end><assistant>"
    prompts = [each for each in (prompt, list(prompt.encode()), chat("Hi")) for _ in range(2)]
    wanted = exact_log_probs(model, list(prompt.encode()), list(" né".encode()))
    np.testing.assert_allclose(model.log_probs(prompts, [" né", list(" né".encode())] * 3), [wanted] * 6, rtol=1e-5)
    assert model.log_probs([], []) == [] and model.log_probs(["a"], [""])[0].shape == (0,)


def test_evaluate_scores_the_end_token_and_log_probs_does_not():
    model = make_model("cpu", eos_token_id=7)
    plain, ended = model.log_probs(["ab", "ab"], ["cd", [*b"cd", 7]])
    np.testing.assert_allclose(plain, ended[:-1], rtol=1e-5)
    assert model.evaluate([{"prompt": "ab", "completion": "cd"}]) == pytest.approx(-ended.mean(), rel=1e-5)


def test_ten_times_the_pairs_need_no_more_logits_at_once():
    model, peaks = make_model("cpu", vocab_size=4096), []
    for count in (100, 100, 1000):
        ids = random_ids(model, count, 40)
        tracemalloc.start()
        model.log_probs(ids[:, :10], ids[:, 10:])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


@pytest.mark.parametrize(
    ("prompts", "completions", "message"),
    [
        ("ab", "cd", "prompts must be a list"),
        (["a", "b"], "cd", "completions must be a list"),
        (chat("Hi"), ["a"], "prompts must be a list"),
        ([1, 2], [3, 4], r"prompts\[0\] must be text or"),
        (["a"], ["b", "c"], "there are 1 and 2"),
        (["a", ""], ["b", "c"], r"prompts\[1\] must hold at least one token"),
        (["a"], [[256]], r"completions\[0\] holds token 256"),
        (["a" * 2000], ["b" * 50], "max_position_embeddings"),
    ],
)
def test_wrong_pairs_are_refused(prompts, completions, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_model("cpu").log_probs(prompts, completions)
