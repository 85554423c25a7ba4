"""A tokenizer of one's own is used by the model, by `lm.load` and by transformers."""

import json
from pathlib import Path

import pytest

from tests.lm.reference import TEXT, chat, error, make_model
from workbench import lm
from workbench.lm.tokenizer import ByteTokenizer

tokenizers = pytest.importorskip("tokenizers")

SAMPLE = "cafe\u0301  12 times 5 <|endoftext|>"


@pytest.fixture(scope="module")
def bpe():
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=270, initial_alphabet=alphabet, show_progress=False)
    made.train_from_iterator([TEXT], trainer)
    return made


def test_an_assigned_tokenizer_is_trained_with_and_saved(bpe, tmp_path):
    model = make_model("cpu", vocab_size=270)
    model.tokenizer = bpe
    lm.Trainer(model, TEXT, batch=1, context=8).save(tmp_path)
    for each in (model, lm.load(tmp_path, device="cpu"), lm.Trainer.resume(tmp_path, TEXT, "cpu").model):
        assert each.tokenizer.encode(SAMPLE).tolist() == bpe.encode(SAMPLE).ids != list(SAMPLE.encode())
    with pytest.raises(TypeError, match=r"tokenizer\.json"):
        model.tokenizer = str.split


@pytest.mark.parametrize("kind", ["bytes", "none"])
def test_a_tokenizer_that_is_put_into_a_saved_folder_is_used(bpe, tmp_path, kind):
    model = make_model("cpu", vocab_size=270)
    if kind == "none":
        model.tokenizer = lm.Tokenizer({})
    model.save(tmp_path)
    bpe.save(str(tmp_path / "tokenizer.json"))
    assert lm.load(tmp_path, device="cpu").tokenizer.encode(SAMPLE).tolist() == bpe.encode(SAMPLE).ids


def test_edited_settings_of_the_byte_tokenizer_are_used_and_their_end_token_ends_a_text(tmp_path):
    model = make_model("cpu", vocab_size=128)
    whole = model.generate("a", 30, 2.0)
    end = next(letter for letter in whole[3:] if letter.isalpha())
    model.save(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": end}))
    assert lm.load(tmp_path, device="cpu").generate("a", 30, 2.0) == whole.partition(end)[0]


def test_a_tokenizer_in_a_form_that_is_not_read_is_refused(bpe, tmp_path):
    make_model("cpu").save(tmp_path)
    bpe.model.save(str(tmp_path))
    with pytest.raises(ValueError, match=r"merges\.txt .* tokenizer\.json"):
        lm.load(tmp_path, device="cpu")


@pytest.mark.parametrize("sample", ["checkpoint-1", "checkpoint-2"])
def test_stored_models_of_bytes_still_read_bytes(sample):
    assert isinstance(lm.load(Path(__file__).parent / "samples" / sample, device="cpu").tokenizer, ByteTokenizer)


@pytest.mark.parametrize("is_own", [False, True], ids=["bytes", "own"])
@pytest.mark.parametrize(
    ("features", "family"),
    [
        ({}, "llama"),
        ({"num_attention_heads": 3}, "mistral"),
        ({"sliding_window": 4}, "mistral"),
        ({"qk_norm": True, "num_attention_heads": 3}, "qwen3"),
        ({"num_attention_heads": 3, "mlp_bias": True}, "workbench"),
        ({"qkv_bias": True}, "workbench"),
    ],
)
def test_a_model_gets_a_family_only_if_transformers_opens_it_and_reads_alike(bpe, tmp_path, features, family, is_own):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = make_model("cpu", vocab_size=270, **features)
    if is_own:
        model.tokenizer = bpe
    model.save(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == family
    assert lm.load(tmp_path, device="cpu").config == model.config
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path)(SAMPLE)["input_ids"]
    assert ids == model.tokenizer.encode(SAMPLE).tolist()
    if family != "workbench":
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        assert error(model.logits(ids), theirs(torch.tensor([ids])).logits[0]) < 1e-5


def test_a_qwen2_keeps_its_family_until_it_gets_another_tokenizer(bpe, tmp_path):
    make_model("cpu", qkv_bias=True).save(tmp_path)
    path = tmp_path / "config.json"
    as_qwen2 = {"model_type": "qwen2", "architectures": None, "qkv_bias": None}
    path.write_text(json.dumps(json.loads(path.read_text()) | as_qwen2))
    model = lm.load(tmp_path, device="cpu")
    model.save(tmp_path)
    assert json.loads(path.read_text())["model_type"] == "qwen2" and not (tmp_path / "tokenizer.json").exists()
    assert lm.load(tmp_path, device="cpu").tokenizer.encode("ab").tolist() == [97, 98]
    model.tokenizer = bpe
    model.save(tmp_path)
    assert json.loads(path.read_text())["model_type"] == "workbench"


def sentencepiece_files(**settings):
    """As Llama 2's and Mistral's: the file adds a space after each special token, and Llama's class does not."""
    vocabulary = {name: number for number, name in enumerate(["<unk>", "<s>", "</s>", "▁", "a", "b", "\n", "▁a"])}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")], unk_token="<unk>"))
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    made.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
    made.add_special_tokens(["<unk>", "<s>", "</s>"])
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, **settings}
    return {"tokenizer.json": made.to_str(), "tokenizer_config.json": json.dumps(settings)}


@pytest.mark.parametrize("as_written", [False, True])
@pytest.mark.parametrize("window", [None, 4])
def test_llamas_rules_are_kept_or_left_out_whatever_the_family(tmp_path, window, as_written):
    transformers, model, text = pytest.importorskip("transformers"), make_model("cpu", sliding_window=window), "<s>a b"
    model.tokenizer = lm.Tokenizer(sentencepiece_files(), as_written=as_written)
    wanted = [1, 7, 3, 5] if as_written else [1, 4, 3, 5]
    lm.Trainer(model, "a b " * 20, batch=1, context=8).save(tmp_path)
    for each in (model, lm.load(tmp_path, device="cpu"), lm.Trainer.resume(tmp_path, "a b " * 20, "cpu").model):
        assert each.tokenizer.encode(text).tolist() == wanted
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(text)["input_ids"] == wanted


def test_a_template_for_tools_is_saved_and_loaded(bpe, tmp_path):
    model = make_model("cpu", vocab_size=270)
    model.tokenizer = {
        "tokenizer.json": bpe.to_str(),
        "additional_chat_templates/tool_use.jinja": "{{ tools[0].name }}",
    }
    model.save(tmp_path)
    tokenizer = lm.load(tmp_path, device="cpu").tokenizer
    assert tokenizer.decode(tokenizer.encode_chat(chat("Hi"), tools=[{"name": "add"}])) == "add"


@pytest.mark.parametrize(("cue", "reply"), [("\n", "  "), ("b", " ")])
def test_a_reply_keeps_its_indentation_after_white_space(cue, reply):
    model = make_model("cpu", vocab_size=8)
    model.tokenizer = sentencepiece_files(chat_template="{{ messages[0].content }}" + cue + "{{ '' }}")
    # With every layer silent and equal embeddings, the model always writes the space, token 3.
    for name, each in model.weights().items():
        each[...] = name in ("model.embed_tokens.weight", "model.norm.weight")
    model.weights()["lm_head.weight"][3] = 1
    assert model.generate(chat("a"), 2) == reply
