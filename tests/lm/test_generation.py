import numpy as np
import pytest

from tests.lm.reference import AWKWARD, TINY, host, make_model, random_ids
from workbench import tensor
from workbench.lm._generation.results import TextResult, TextStream
from workbench.lm.tokenizer import ByteTokenizer


@pytest.mark.parametrize(
    ("config", "dtype", "slack"), [(TINY, "float32", 1e-4), (TINY, "bfloat16", 0.1), (AWKWARD, "float32", 1e-4)]
)
@pytest.mark.parametrize("prompt_length", [1, 5, 280])
def test_cached_decoding_picks_what_a_whole_pass_would(device, config, dtype, slack, prompt_length):
    model = make_model(device, config, dtype)
    prompt = random_ids(model, prompt_length).tolist()
    # Greedy text soon repeats one token, which would hide a wrong position.
    drawn = model.generate(prompt, 18, temperature=9, top_k=2)
    logits = host(model.logits(prompt + drawn[:-1]))[-18:]
    assert (np.sort(logits)[:, -2] - logits[np.arange(18), drawn]).max() <= slack
    assert len(set(drawn)) > 5


def test_token_n_is_drawn_with_counter_n(device):
    model, prompt, settings = make_model(device), [3, 1, 4], (0.9, 40, 0.95)
    drawn = model.generate(prompt, 18, *settings, seed=2**63 + 5, min_p=0.2)
    logits = model.logits(prompt + drawn)[2:]
    assert drawn == [int(host(tensor.sample(logits[n], 2**63 + 5, *settings, n, min_p=0.2))) for n in range(18)]


def test_each_prompt_of_a_batch_draws_as_it_would_alone(device):
    model = make_model(device)
    prompts, seeds = ["a", "some more text", random_ids(model, 60).tolist(), "a"], [0, 1, 2, 3]
    together = model.generate(prompts, 9, 1.0, seed=seeds)
    assert together == [model.generate(each, 9, 1.0, seed=seed) for each, seed in zip(prompts, seeds, strict=True)]
    assert together[0] != together[3]


def test_streams_give_the_same_pieces_and_can_interleave(device):
    model = make_model(device)
    assert "".join(model.stream("abc", 20, 1.0)) == model.generate("abc", 20, 1.0)
    first, second = zip(*zip(model.stream([1], 20), model.stream([2], 20), strict=True), strict=True)
    assert [list(first), list(second)] == model.generate([[1], [2]], 20)


def test_an_end_token_stops_its_own_prompt_and_is_left_out(device):
    free = make_model(device).generate([[1], [2]], 8, 2.0, seed=[0, 1])
    end = free[0][3]
    assert end not in free[0][:3] + free[1]
    model = make_model(device, eos_token_id=[end, -1])
    assert model.generate([[1], [2]], 8, 2.0, seed=[0, 1]) == [free[0][:3], free[1]]
    assert model.generate([[1], [2]], 8, 2.0, seed=[0, 1], stop_at_eos=False) == free


def test_the_repetition_penalty_is_that_of_transformers(device):
    model, prompts = make_model(device), [[7, 7, 9], [200]]
    for prompt, drawn in zip(prompts, model.generate(prompts, 12, repetition_penalty=1.7), strict=True):
        text = prompt + drawn
        for count, logits in enumerate(host(model.logits(text[:-1]))[len(prompt) - 1 :], len(prompt)):
            seen = logits[text[:count]]
            logits[text[:count]] = np.where(seen < 0, seen * 1.7, seen / 1.7)
            assert logits.argmax() == text[count]
        assert drawn != model.generate(prompt, 12)


@pytest.mark.parametrize("cut", [{"top_k": 5}, {"top_p": 0.9}, {"min_p": 0.1}])
def test_a_cut_without_a_temperature_samples_at_1(cut):
    model = make_model("cpu")
    sampled, greedy = model.generate([1], temperature=1, **cut), model.generate([1])
    assert model.generate([1], **cut) == list(model.stream([1], **cut)) == sampled != greedy
    assert model.generate([1], temperature=0, **cut) == greedy


def test_one_seed_gives_each_row_its_own_stream(device):
    model = make_model(device)
    rows, next_seeds = (model.generate([[1]] * 4, 9, 1.0, seed=seed) for seed in (0, 1))
    assert len(set(map(tuple, rows + next_seeds))) == 8
    assert rows[0] == model.generate([1], 9, 1.0) and rows[:2] == model.generate([[1]] * 2, 9, 1.0)
    assert model.generate([[1]] * 2, 9, 1.0, seed=[0, 0]) == [rows[0]] * 2


def test_a_text_ends_before_its_first_stop_string(device):
    model = make_model(device, vocab_size=128)
    whole, other = model.generate(["a", "b"], 30, 2.0)
    stop = whole[11:14]
    assert whole.index(stop) == 11
    assert model.generate(["a", "b"], 30, 2.0, stop=[whole[20:25], stop]) == [whole[:11], other.partition(stop)[0]]
    assert "".join(model.stream("a", 30, 2.0, stop=stop)) == whole[:11]
    with pytest.raises(TypeError, match="stop looks for text"):
        model.generate([1], stop="x")


def test_what_may_become_a_stop_string_is_held_back_and_never_lost():
    result = TextResult(TextStream(ByteTokenizer(), []), ends=(), stops=["aab"])
    assert [*map(result.add, b"xaaacaa"), result.finish()] == ["x", "", "", "a", "aac", "", "", "aa"]


def test_messages_get_the_reply_to_their_template(device):
    model, messages = make_model(device), [{"role": "user", "content": "Hi"}]
    with pytest.raises(ValueError, match="no chat template"):
        model.generate(messages)
    model.tokenizer.chat_template = "{{ messages[0].content }}{% if add_generation_prompt %}>{% endif %}"
    reply = model.generate("Hi>", 9, 1.0)
    assert model.generate(messages, 9, 1.0) == "".join(model.stream(messages, 9, 1.0)) == reply
    assert model.generate([messages, "Hi>", messages], 9, 1.0, seed=[0] * 3) == [reply] * 3
    with pytest.raises(TypeError, match="put this one in a list"):
        model.generate(messages[0])


def test_compiling_ahead_changes_no_result(device):
    prepared, plain = make_model(device), make_model(device)
    prepared.compile_ahead(temperature=0.7)
    assert prepared.generate([1, 2, 3], 5, 0.7) == plain.generate([1, 2, 3], 5, 0.7)
    with pytest.raises(ValueError, match="top_k"):
        prepared.compile_ahead(top_k=0)


def test_no_new_tokens(device):
    model = make_model(device)
    assert (model.generate("a", 0), model.generate([1], 0)) == ("", [])


def test_weights_that_are_not_finite_give_an_error(device):
    model = make_model(device)
    model.weights()["model.norm.weight"].fill(np.nan)
    with pytest.raises(ValueError, match="not finite"):
        model.generate("a", 3)
    tensor.check()


def test_a_failed_call_leaves_the_users_pending_errors(device):
    model = make_model(device)
    model.weights()["model.norm.weight"].fill(np.nan)
    tensor.embedding(tensor.zeros((2, 4), device=device), tensor.array([5], device=device), check=False)
    with pytest.raises(ValueError, match="not finite"):
        model.generate("a", 3)
    with pytest.raises(ValueError, match="embedding"):
        tensor.check()


@pytest.mark.parametrize(
    "options",
    [
        {"prompt": ""},
        {"prompt": [300]},
        {"max_new_tokens": -1},
        {"max_new_tokens": 2048},
        {"temperature": -1},
        {"top_k": 0},
        {"top_p": 1.1},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"stop": ""},
        {"seed": [1, 2]},
    ],
)
def test_wrong_arguments_are_refused_before_a_stream_starts(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        make_model("cpu").stream(**{"prompt": "a"} | options)
