"""What is learnt from a conversation or a completion, under templates and tokenizers with the habits of real ones."""

import json

import numpy as np
import pandas as pd
import pytest

from tests.lm.reference import CHATML, chat, chat_model, json_lines
from workbench import lm
from workbench.lm._chat import ChatTemplate
from workbench.lm._data.corpus import batches
from workbench.lm._data.encoding import as_corpus
from workbench.lm.tokenizer import ByteTokenizer, Tokenizer

CONFIG = lm.Config(vocab_size=300, eos_token_id=0)
SYSTEM = {"role": "system", "content": "Be brief"}
TOOL = {"type": "function", "function": {"name": "tide"}}
CALLS = (
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}<end>"
)
WITH_TOOLS = "{% for t in tools or [] %}<tool>{{ t.function.name }}{% endfor %}" + CHATML.replace("<end>", CALLS)
KNOWN_ROLES = CHATML.replace("in messages", "in messages if m.role in ('system', 'user', 'assistant', 'tool')")
TRIMMING = CHATML.replace("m.content", "m.content | trim")
# Like Mistral's, this puts the system message in the last question, and only while that has no answer.
SYSTEM_LAST = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}(Q){% if loop.last %}{{ messages[0].content }}: {% endif %}"
    "{{ m.content }}(/Q){% else %} {{ m.content }}<end>{% endif %}{% endfor %}"
)
# Like DeepSeek-R1's, this opens the reasoning in the prompt, and drops it from every answer.
OPENS_THINKING = CHATML.replace("m.content", "m.content.split('</think>')[-1]").replace(
    "<assistant>{% endif", "<assistant><think>{{ '\\n' }}{% endif"
)


def byte_level(template=CHATML):
    """Like GPT-2's, it joins white space into one token, and a space to the word after it."""
    pytest.importorskip("tokenizers")
    described = json.loads(ByteTokenizer()._files.texts["tokenizer.json"])
    merges = [("Ċ", "Ġ"), ("Ġ", "Ġ"), ("Ġ", "y")]
    described["model"]["vocab"] |= {left + right: 256 + i for i, (left, right) in enumerate(merges)}
    described["model"]["merges"] = merges
    return Tokenizer({"tokenizer.json": json.dumps(described), "chat_template.jinja": template})


def sentencepiece(template=CHATML, **assistant_options):
    """Like Llama 2's, it opens each text with a space, and also what follows a special token."""
    pytest.importorskip("tokenizers")
    pieces = ["<end>", "<assistant>", "<unk>", "▁", "▁▁", "▁y", "\n", *map(chr, range(33, 127))]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    to_mark = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    to_space = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    described = {
        "version": "1.0",
        "added_tokens": [
            {"id": 0, "content": "<end>"} | flags,
            {"id": 1, "content": "<assistant>"} | flags | assistant_options,
        ],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, to_mark]},
        "decoder": {"type": "Sequence", "decoders": [to_space, {"type": "Fuse"}, strip]},
        "model": {"type": "BPE", "unk_token": "<unk>", "vocab": vocabulary, "merges": [("▁", "y"), ("▁", "▁")]},
    }
    return Tokenizer({"tokenizer.json": json.dumps(described), "chat_template.jinja": template})


def with_template(template):
    return ByteTokenizer({"chat_template.jinja": template})


def examples(data, tokenizer):
    """Each example's ids, and the start and stop of each run of targets."""
    for [ids], [targets] in batches(as_corpus("data", data, tokenizer, CONFIG), 1, 600):
        runs = np.flatnonzero(np.diff(np.r_[False, False, targets >= 0, False])).reshape(-1, 2)
        stop = runs[-1, 1]
        yield [*ids[: stop - 1].tolist(), int(targets[stop - 2])], runs.tolist()


def learnt(data, template=CHATML):
    """Each example's text, with its targets in [brackets]."""
    texts = []
    for ids, runs in examples(data, with_template(template)):
        for start, stop in reversed(runs):
            ids[start:stop] = [*b"[", *ids[start:stop], *b"]"]
        texts.append(bytes(ids).decode())
    return texts


def call(arguments='{"port": "Hull"}', **fields):
    calls = [{"id": "call_0123456789", "type": "function", "function": {"name": "tide", "arguments": arguments}}]
    return {"role": "assistant", "content": None, "tool_calls": calls} | fields


def parts(*texts):
    return [{"type": "text", "text": each} for each in texts]


def test_a_system_message_in_the_last_question_is_in_each_prompt_and_is_not_learnt():
    assert learnt([SYSTEM, *chat("a", "b", "c", "d", "e", "f")], SYSTEM_LAST) == [
        "(Q)Be brief: a(/Q)[ b<end>]",
        "(Q)a(/Q) b<end>(Q)Be brief: c(/Q)[ d<end>]",
        "(Q)a(/Q) b<end>(Q)c(/Q) d<end>(Q)Be brief: e(/Q)[ f<end>]",
    ]


def test_a_prompt_and_its_answer_are_scored_as_they_are_learnt():
    tokenizer, asked = sentencepiece(SYSTEM_LAST), [SYSTEM, *chat("a")]
    [(ids, [(start, _)])] = examples([*asked, {"role": "assistant", "content": "yes"}], tokenizer)
    assert [each.tolist() for each in tokenizer._encode_pair(asked, "yes")] == [ids[:start], ids[start:-1]]


def test_a_template_that_numbers_the_turns_of_a_long_conversation():
    template = CHATML.replace("{{ m.content }}<end>", "{{ loop.index if m.role == 'user' }}{{ m.content }}")
    assert learnt(chat(*"abcdefgh"), template) == [
        "<user>1a<assistant>[b]<user>3c<assistant>[d]<user>5e<assistant>[f]<user>7g<assistant>[h]"
    ]


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
@pytest.mark.parametrize("after_role", ["{{ '\\n' }}", ": "])
def test_an_answer_follows_the_ids_of_encode_chat_and_decodes_to_its_text(make, after_role):
    tokenizer = make(CHATML.replace("{{ m.content", after_role + "{{ m.content").replace("t>{%", f"t>{after_role}{{%"))
    messages = chat("a", "yes", "b", "    yes\n    no", "c", "no", "d", " yes")
    found = [(ids[:start], ids[:stop]) for ids, runs in examples(messages, tokenizer) for start, stop in runs]
    for index, (prompt, answered) in zip((1, 3, 5, 7), found, strict=True):
        assert prompt == tokenizer.encode_chat(messages[:index]).tolist()
        assert tokenizer.decode(answered) == tokenizer.decode(prompt) + messages[index]["content"] + "<end>"


def test_indentation_survives_a_special_token_that_swallows_white_space():
    tokenizer = sentencepiece(rstrip=True)
    [(ids, [(start, _)])] = examples(chat("a", "    no"), tokenizer)
    assert tokenizer.decode(ids[start:]) == "    no<end>"


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
@pytest.mark.parametrize("prompt", ["Q:\n", "Q: ", "Q:", "Q<end>"])
def test_a_completion_gains_and_loses_no_space(make, prompt):
    tokenizer = make()
    for completion in ("yes", " yes", "    no"):
        [(ids, [(start, _)])] = examples({"prompt": prompt, "completion": completion}, tokenizer)
        assert ids[:start] == tokenizer.encode(prompt).tolist()
        assert tokenizer.decode(ids[:-1]) == prompt + completion


def test_an_answer_that_the_tokenizer_cannot_write_is_refused():
    with pytest.raises(ValueError, match=r"data\[1\]: the tokenizer cannot write 'é"):
        list(examples([chat("a", "b"), chat("a", "café")], sentencepiece()))


def test_a_template_may_trim_stray_white_space_but_not_indentation():
    assert learnt([chat("a", " b\n"), chat("a", "    b\n    c\n")], TRIMMING) == [
        "<user>a<end><assistant>[b<end>]",
        "<user>a<end><assistant>[    b\n    c<end>]",
    ]


def test_content_in_parts_is_its_text():
    wanted, messages = learnt(chat("ab", "cd")), chat(parts("a", "b"), ["c", {"type": "output_text", "text": "d"}])
    takes_only_parts = CHATML.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")
    assert learnt(messages) == learnt(messages, TRIMMING) == learnt(messages, takes_only_parts) == wanted
    assert with_template(CHATML).encode_chat(messages[:1]).tolist() == list(b"<user>ab<end><assistant>")


@pytest.mark.parametrize(
    "template",
    [
        WITH_TOOLS,
        WITH_TOOLS.replace("{{ m.content }}", "{{ '' + m.content }}"),
        WITH_TOOLS.replace("m.tool_calls or []", "m.tool_calls if m.content is none").replace(
            "m.content }}", "m.content or '' }}"
        ),
        WITH_TOOLS.replace("arguments | tojson", "arguments"),
        WITH_TOOLS.replace("c.function.", "c."),
    ],
    ids=["objects", "needs a string", "tests for null", "arguments as text", "flat calls"],
)
def test_tool_calls_are_spelled_as_the_template_needs(template):
    question, result = {"role": "user", "content": "When?"}, {"role": "tool", "content": {"hour": 6}}
    function = {"name": "tide", "arguments": {"port": "Hull"}}
    spellings = call(), call({"port": "Hull"}, content=""), {"role": "assistant", "function_call": function}
    records = [
        {"tools": [TOOL], "messages": [question, each, result, {"role": "assistant", "content": "Six"}]}
        for each in spellings
    ]
    turns = ("human", "When?"), ("function_call", json.dumps(function)), ("observation", '{"hour": 6}'), ("gpt", "Six")
    records += [{"tools": '[{"name": "tide"}]', "conversations": [{"from": who, "value": text} for who, text in turns]}]
    assert learnt(records, template) == 4 * [
        '<tool>tide<user>When?<end><assistant>[<call>tide{"port": "Hull"}<end>]'
        '<tool>{"hour": 6}<end><assistant>[Six<end>]'
    ]


def test_ids_of_calls_are_shortened_alike_for_a_template_that_demands_it():
    check = "{{ raise_exception('an id has 9 letters') if c.id | length != 9 }}#{{ c.id }}#<call>"
    template = WITH_TOOLS.replace("<call>", check).replace("{{ m.content }}", "{{ m.tool_call_id }}{{ m.content }}")
    result = {"role": "tool", "tool_call_id": "call_0123456789", "content": "6"}
    [text] = learnt([*chat("When?"), call(), result, {"role": "assistant", "content": "Six"}], template)
    assert f"<tool>{text.split('#')[1]}6<end>" in text


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_is_learnt_under_each_of_its_names(field):
    messages = [*chat("a"), {"role": "assistant", "content": "b", field: "hm"}]
    template = CHATML.replace("{{ m.content", "{{ m.reasoning_content }}|{{ m.content")
    assert learnt(messages, template) == ["<user>|a<end><assistant>[hm|b<end>]"]
    assert learnt(messages, OPENS_THINKING) == ["<user>a<end><assistant><think>\n[hm\n</think>\n\nb<end>]"]


def test_a_prompt_that_opens_the_reasoning_is_the_one_that_is_learnt_from():
    assert learnt(chat("a", "<think>\nhm</think>b", "c", "d"), OPENS_THINKING) == [
        "<user>a<end><assistant><think>\n[hm</think>b<end>]",
        "<user>a<end><assistant>b<end><user>c<end><assistant><think>\n[d<end>]",
    ]


def test_other_names_of_roles():
    sharegpt = [{"from": who, "value": "a"} for who in ("Human", "GPT", "User", "Assistant")]
    others = [{"role": who, "content": "a"} for who in ("human", "model", "USER ", "bot")]
    assert learnt([sharegpt, others], KNOWN_ROLES) == 2 * learnt(chat(*"aaaa"))


def test_an_answer_with_a_weight_of_0_or_in_the_prompt_is_only_context():
    messages = chat(*"abcd")
    weighted = [messages[0], messages[1] | {"weight": 0}, messages[2], messages[3] | {"weight": 1}]
    sharegpt = [{"from": each["role"], "value": each["content"], "weight": each.get("weight")} for each in weighted]
    records = weighted, sharegpt, *({"prompt": messages[:3], "completion": each} for each in (messages[3:], "d"))
    assert learnt(records) == 4 * ["<user>a<end><assistant>b<end><user>c<end><assistant>[d<end>]"]


def test_the_layouts_of_records():
    messages = chat("Add\n\n2, 2", "4")
    records = [
        {"system": "Be brief", "messages": messages},
        {"system": "Be brief", "messages": json.dumps([SYSTEM, *messages])},
        {"system": "Be brief", "messages": np.array(messages)},
        {"system": "Be brief", "prompt": "Add\n\n2, 2", "completion": "4"},
        {"system": "Be brief", "instruction": "Add", "input": "2, 2", "output": "4"},
        {"System": "Be brief", "Instruction": "Add", "context": "2, 2", "response": 4},
    ]
    assert learnt(records) == 6 * ["<system>Be brief<end><user>Add\n\n2, 2<end><assistant>[4<end>]"]
    assert learnt({"instruction": "c", "output": "d", "history": [["a", "b"]]}) == learnt(chat(*"abcd"))
    table = pd.DataFrame({"instruction": ["a", "c"], "input": [np.nan, ""], "output": ["b", "d"]})
    assert learnt(table) == learnt([chat("a", "b"), chat("c", "d")])
    assert learnt(table, template="") == ["a\n\n[b\0]", "c\n\n[d\0]"]
    assert learnt({"messages": chat("a", "b"), "chat_template_kwargs": {"mood": "!"}}, "{{ mood }}" + CHATML) == [
        "!<user>a<end><assistant>[b<end>]"
    ]


@pytest.mark.parametrize(
    ("template", "record", "reason"),
    [
        (KNOWN_ROLES, [*chat("a"), {"role": "critic", "content": "a"}, chat("a", "b")[1]], r"messages\[1\].*'critic'"),
        (KNOWN_ROLES.replace("'system', ", ""), [SYSTEM, *chat("Be brief", "b")], r"messages\[0\].*'system'"),
        (CHATML, [*chat(*"abc"), {"role": "asistant", "content": "d"}], r"messages\[3\] would be left out"),
        (CHATML.replace("m.content", "m.content[:30]"), chat("a" * 31, "b"), r"all or part of messages\[0\]"),
        (CHATML, [*chat("a"), call()], r"the tool calls of messages\[1\]"),
        (CHATML, [*chat("a"), call(weight=0), *chat("b", "c")], r"all or part of messages\[1\]"),
        (WITH_TOOLS, [*chat("a"), call("{port")], "arguments of a call of tide are not JSON"),
        (CHATML, [*chat("a"), {"role": "assistant", "content": "b", "reasoning": "hm"}], "the reasoning of"),
        (CHATML, {"tools": [TOOL], "messages": chat("a", "b")}, 'the record\'s "tools"'),
        (CHATML, {"tools": "tide", "messages": chat("a", "b")}, "JSON schemas"),
        (CHATML, chat([{"type": "image_url", "image_url": "a.png"}], "b"), "a part that is not text"),
        (CHATML, chat("a", None), r"messages\[1\] needs text"),
        (CHATML, [*chat("a"), {"role": "assistant", "content": "b", "weight": 0.5}], "must be 0 or 1"),
        (CHATML, {"system": "Be long", "messages": [SYSTEM, *chat("a", "b")]}, "another among its messages"),
        (CHATML, {"instruction": "a", "answer": "b"}, 'strings as "instruction", "output"'),
        (CHATML.replace("<assistant>", "<bot>"), chat("a", "b"), "asks for an answer with '<end><bot>'"),
    ],
)
def test_a_record_that_would_not_be_learnt_as_given_is_refused_with_its_line(tmp_path, template, record, reason):
    (tmp_path / "chats.jsonl").write_text(json_lines([{"text": "fine"}, record]))
    with pytest.raises(ValueError, match=rf"chats\.jsonl, line 2.*{reason}"):
        chat_model("cpu", template).evaluate(tmp_path / "chats.jsonl")


def test_the_work_for_a_conversation_grows_with_its_length(monkeypatch):
    counts, render = [], ChatTemplate.render

    def counting(template, messages, variables):
        counts[-1] += len(messages)
        return render(template, messages, variables)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    for turns in (20, 200):
        counts.append(0)
        as_corpus("data", chat(*map(str, range(2 * turns))), with_template(CHATML), CONFIG)
    assert counts[1] < 11 * counts[0]
