import hashlib
import json
import pickle

import numpy as np
import pytest

from tests.lm.reference import make_model
from tests.lm.test_conversations import sentencepiece
from workbench import lm, tensor
from workbench.lm._data.encoding import as_corpus, resumed_corpus
from workbench.lm._generation.results import TextStream
from workbench.lm.tokenizer import ByteTokenizer, Tokenizer

MESSAGES = [
    {"role": "system", "content": "Be <brief> & kind."},
    {"role": "user", "content": " Où est {{ 1 + 1 }}? "},
    {"role": "assistant", "content": "Ici."},
    {"role": "user", "content": "Merci<|end|>"},
]
# It uses each thing that transformers adds to Jinja.
TEMPLATE = """{{ bos_token }}
{% set state = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == "robot" %}{{ raise_exception("no robots") }}{% endif %}
    {% if message.role == "system" %}{{ message | tojson }}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
<|turn|>{{ message.role }} {% generation %}{{ message.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if tools is not none %}tools{% endif %}{{ state.turns }}{{ strftime_now("%%") }}{{ mood }}
{% if add_generation_prompt %}<|turn|>assistant{% endif %}
"""
NAMED = {"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "<|end|>", "lstrip": True}}


def numbered(*names):
    return {str(256 + i): {"content": name, "special": True, "normalized": False} for i, name in enumerate(names)}


def tokenizer_files(settings, **others):
    pytest.importorskip("tokenizers")
    files = ByteTokenizer()._files.texts
    files["tokenizer_config.json"] = json.dumps(json.loads(files["tokenizer_config.json"]) | settings)
    return files | {name.replace("__", "."): text for name, text in others.items()}


LAYOUTS = {
    "settings": lambda: tokenizer_files(
        NAMED | {"chat_template": TEMPLATE, "added_tokens_decoder": numbered("<|turn|>", "<s>")}
    ),
    "own file": lambda: tokenizer_files(
        NAMED | {"chat_template": "unused", "additional_special_tokens": ["<|turn|>"]}, chat_template__jinja=TEMPLATE
    ),
    "older": lambda: tokenizer_files(
        {"chat_template": [{"name": "tool_use", "template": "unused"}, {"name": "default", "template": TEMPLATE}]},
        special_tokens_map__json=json.dumps({"bos_token": "<s>", "eos_token": {"content": "<|end|>"}}),
        added_tokens__json=json.dumps({"<|turn|>": 257, "<|end|>": 256}),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_chat_gives_the_ids_of_transformers(tmp_path, layout):
    transformers, files = pytest.importorskip("transformers"), LAYOUTS[layout]()
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for options in ({"add_generation_prompt": True}, {"add_generation_prompt": False, "mood": "calm"}):
        wanted = theirs.apply_chat_template(MESSAGES, return_dict=True, **options)["input_ids"]
        assert Tokenizer(files).encode_chat(MESSAGES, **options).tolist() == wanted


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_template_is_found_and_sees_the_special_tokens(layout):
    tokenizer = Tokenizer(LAYOUTS[layout]())
    assert tokenizer.decode(tokenizer.encode_chat(MESSAGES[:2])) == (
        '<s>\n{"role": "system", "content": "Be <brief> & kind."}<|turn|>user Où est {{ 1 + 1 }}?<|end|>\n'
        "1%\n<|turn|>assistant"
    )
    assert tokenizer.encode("<|end|>").tolist() == [tokenizer._eos_id]


def test_a_token_that_only_the_settings_list_stays_whole():
    tokenizer = Tokenizer(tokenizer_files({"added_tokens_decoder": numbered("<|a|>", "<|b|>")}))
    assert tokenizer.encode("x<|b|><|a|>").tolist() == [ord("x"), 257, 256]


def test_a_reply_ends_at_the_token_that_closes_a_turn():
    model = make_model("cpu", vocab_size=128)
    model.tokenizer = Tokenizer(tokenizer_files({"chat_template": "Hi"}))
    whole = model.generate(MESSAGES, 12, 2.0)
    model.tokenizer = Tokenizer(tokenizer_files({"chat_template": "Hi", "eos_token": whole[6]}))
    assert model.generate(MESSAGES, 12, 2.0) == whole.partition(whole[6])[0]
    assert model.generate(MESSAGES, 12, 2.0, stop_at_eos=False) == whole


@pytest.mark.parametrize("reads_bytes", [False, True])
def test_an_assigned_template_survives_saving_and_copying(tmp_path, reads_bytes):
    model = make_model("cpu")
    model.tokenizer = ByteTokenizer() if reads_bytes else Tokenizer(tokenizer_files({"chat_template": "old"}))
    model.tokenizer.chat_template = "« {{ messages[-1].role }} »\n\n"
    model.save(tmp_path)
    for copy in (lm.load(tmp_path, device="cpu"), pickle.loads(pickle.dumps(model))):
        assert copy.tokenizer.decode(copy.tokenizer.encode_chat(MESSAGES)) == "« user »\n"


@pytest.mark.parametrize(
    ("template", "messages", "error", "reason"),
    [
        (TEMPLATE, [{"role": "robot", "content": "Beep"}], ValueError, "no robots"),
        (TEMPLATE, [{"role": "user", "text": "Hi"}], ValueError, r"messages\[0\] needs text"),
        (TEMPLATE, [MESSAGES[0], "Hi"], TypeError, r"messages\[1\] must be a dict"),
        (TEMPLATE, [], ValueError, "at least one"),
        (TEMPLATE, [MESSAGES[0] | {"picture": np.zeros(1)}], TypeError, "only text, numbers"),
        ("{% for %}", MESSAGES, ValueError, "chat template failed"),
        ("{{ messages.__class__.__name__ }}", MESSAGES, ValueError, "unsafe"),
        ("{{ messages.pop() }}", MESSAGES, ValueError, "unsafe"),
    ],
)
def test_bad_messages_and_templates_are_refused_with_the_reason(template, messages, error, reason):
    tokenizer = ByteTokenizer()
    tokenizer.chat_template = template
    with pytest.raises(error, match=reason):
        tokenizer.encode_chat(messages)


@pytest.mark.parametrize("text", ["{", "[]", '{"added_tokens_decoder": {"x": 3}}'])
def test_damaged_settings_are_named(text):
    with pytest.raises(ValueError, match=r"tokenizer_config\.json"):
        Tokenizer(tokenizer_files({}) | {"tokenizer_config.json": text}).encode("a")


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


@pytest.mark.slow
def test_a_published_instruct_model_answers_as_in_transformers():
    transformers, name = pytest.importorskip("transformers"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        model = lm.load(name, device="cpu")
    except (OSError, ModuleNotFoundError) as problem:
        pytest.skip(f"the model cannot be downloaded: {problem}")
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    for messages in (question, MESSAGES):
        wanted = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
        assert model.tokenizer.encode_chat(messages).tolist() == wanted
    assert model.generate(question, 30, stop=".") == "The capital of France is Paris"


@pytest.mark.parametrize(
    ("keywords", "wanted"),
    [
        ({"continue_final_message": True}, "Hi.It is "),
        ({"continue_final_message": True, "chat_template": "{{ messages[-1].content | trim }}."}, "It is"),
        ({"tools": [{"name": "clock"}]}, "clock"),
        ({"tools": [{"name": "clock"}], "chat_template": "default"}, "Hi.It is ."),
        ({"chat_template": "{{ messages[1].reasoning_content }}"}, "hm"),
    ],
)
def test_the_keywords_of_apply_chat_template(keywords, wanted):
    templates = {"default": "{% for m in messages %}{{ m.content }}.{% endfor %}", "tool_use": "{{ tools[0].name }}"}
    named = [{"name": name, "template": text} for name, text in templates.items()]
    tokenizer = Tokenizer(tokenizer_files({"chat_template": named}))
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "It is ", "thinking": "hm"}]
    assert tokenizer.decode(tokenizer.encode_chat(messages, **keywords)) == wanted


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"max_length": 3}, "does not take max_length"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "opens a new turn"),
        ({"continue_final_message": True}, "cannot be continued"),
        ({"chat_template": "rag"}, r"one of \['default'\]"),
    ],
)
def test_keywords_that_cannot_act_are_refused(keywords, reason):
    with pytest.raises((TypeError, ValueError), match=reason):
        ByteTokenizer({"chat_template.jinja": "Hi"}).encode_chat(MESSAGES, **keywords)


@pytest.mark.parametrize(
    ("settings", "as_written", "wanted"),
    [
        ({"legacy": False}, False, " a<end>b"),
        ({"legacy": True}, False, " a<end> b"),
        ({"add_prefix_space": False}, False, "a<end>b"),
        ({"legacy": False}, True, " a<end> b"),
    ],
)
def test_llamas_settings_decide_where_a_space_is_added(settings, as_written, wanted):
    files = sentencepiece()._files.texts
    names = {number: name for name, number in json.loads(files["tokenizer.json"])["model"]["vocab"].items()}
    files["tokenizer_config.json"] = json.dumps({"tokenizer_class": "LlamaTokenizer"} | settings)
    tokenizer = pickle.loads(pickle.dumps(Tokenizer(files, as_written=as_written)))
    assert "".join(names[each] for each in tokenizer.encode("a<end>b")).replace("▁", " ") == wanted


@pytest.mark.parametrize("text", ["you say yes " * 20, "y" * 200, "a" + " " * 200 + "b"])
def test_a_long_text_gains_no_space_where_it_is_cut(monkeypatch, text):
    monkeypatch.setattr("workbench.lm.tokenizer._PART_CHARACTERS", 15)
    tokenizer = sentencepiece()
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_the_start_and_end_tokens_go_round_the_whole_of_a_long_text(monkeypatch):
    described, text = json.loads(sentencepiece()._files.texts["tokenizer.json"]), "you say yes " * 20
    frame = {"type": "BertProcessing", "cls": ["<assistant>", 1], "sep": ["<end>", 0]}
    tokenizer = Tokenizer({"tokenizer.json": json.dumps(described | {"post_processor": frame})})
    whole = tokenizer.encode(text).tolist()
    monkeypatch.setattr("workbench.lm.tokenizer._PART_CHARACTERS", 15)
    assert tokenizer.encode(text).tolist() == whole and (whole[0], whole[-1]) == (1, 0)


def test_a_run_of_release_0_1_keeps_the_spaces_that_its_long_text_gained(monkeypatch):
    tokenizer, config, parts = sentencepiece(), lm.Config(), ["you say yes", " and I say no"]
    ids = np.concatenate([tokenizer.encode(part) for part in parts])
    digest = hashlib.sha256(ids.astype("<i4").data).hexdigest()
    monkeypatch.setattr("workbench.lm.tokenizer._PART_CHARACTERS", 10)
    assert as_corpus("text", "".join(parts), tokenizer, config).digest() != digest
    assert resumed_corpus("text", "".join(parts), tokenizer, config, digest).digest() == digest


def test_a_tokenizer_is_made_from_a_file_a_folder_or_an_object(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")]))
    backend.save(str(tmp_path / "tokenizer.json"))
    for source in (backend, tmp_path, str(tmp_path / "tokenizer.json")):
        assert Tokenizer(source).encode("aba").tolist() == [2, 0]
    with pytest.raises(TypeError, match=r"path of a tokenizer\.json"):
        Tokenizer(3)
