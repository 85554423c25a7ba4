import numpy as np
import pytest

from tests.lm.reference import AWKWARD, TINY, host, make_model, random_ids
from workbench import tensor
from workbench.lm._generation import decoding
from workbench.lm.tokenizer import ByteTokenizer, TextStream, Tokenizer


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
    drawn = model.generate(prompt, 18, *settings, seed=2**63 + 5)
    logits = model.logits(prompt + drawn)[2:]
    assert drawn == [int(host(tensor.sample(logits[n], 2**63 + 5, *settings, counter=n))) for n in range(18)]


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


def test_a_character_of_several_tokens_is_streamed_whole():
    stream = TextStream(ByteTokenizer(), list(b"x"))
    assert [stream.add(byte) for byte in "é€!".encode()] == ["", "é", "", "", "€", "!"]


def test_byte_fallback_characters_follow_a_prompt_that_ends_in_them():
    tokenizers = pytest.importorskip("tokenizers")
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    llama2_like = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    llama2_like.decoder = tokenizers.decoders.ByteFallback()
    stream = TextStream(Tokenizer({"tokenizer.json": llama2_like.to_str()}), list("鬱鬱鬱".encode()))
    assert [stream.add(byte) for byte in "蔥".encode()] == ["", "", "蔥"]


def test_the_tokenizer_takes_arrays_and_names_wrong_arguments(device):
    tokenizer = ByteTokenizer()
    ids = tensor.array([104, 105], device=device)
    assert tokenizer.decode(ids) == tokenizer.decode(list(ids)) == "hi"
    with pytest.raises(TypeError, match="text must be one string"):
        tokenizer.encode(["a", "b"])
    for wrong in (65, [65.7], [-100], np.ones((1, 2), int)):
        with pytest.raises((TypeError, ValueError), match="ids must be"):
            tokenizer.decode(wrong)


def test_no_new_tokens(device):
    model = make_model(device)
    assert (model.generate("a", 0), model.generate([1], 0)) == ("", [])


def test_weights_that_are_not_finite_give_an_error(device):
    model = make_model(device)
    model.weights()["model.norm.weight"].fill(np.nan)
    with pytest.raises(ValueError, match="not finite"):
        model.generate("a", 3)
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
        {"seed": [1, 2]},
    ],
)
def test_wrong_arguments_are_refused_before_a_stream_starts(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        make_model("cpu").stream(**{"prompt": "a"} | options)


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.slow)])
def test_the_decoding_kernels_compile_cleanly(compiles_cleanly, dtype):
    vector, matrix, cache = (tensor.zeros((8,) * rank, dtype, "cpu") for rank in (1, 2, 4))
    rows, heads = np.zeros((1, 8), np.float32), np.zeros((1, 1, 8), np.float32)
    integers, tokens, clock = np.zeros(1, np.int32), np.zeros((1, 8), np.int32), np.zeros(1, np.int64)
    normed = rows, vector, 1e-5, matrix
    compiles_cleanly(decoding.project_qkv, *normed, heads, integers, heads, cache, cache, 576, 64)
    compiles_cleanly(decoding.attend_to_cache, heads, cache, cache, integers, heads, 64, 8)
    compiles_cleanly(decoding.add_projection, rows, matrix, rows, 1536)
    compiles_cleanly(decoding.project_swiglu, *normed, rows, 576)
    compiles_cleanly(decoding.project_logits, *normed, rows, 576)
    compiles_cleanly(decoding.embed_next, matrix, tokens, integers, integers, clock, integers, rows)
    compiles_cleanly(decoding.append_drawn, integers, integers, tokens, clock)
