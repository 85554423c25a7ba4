"""The forms of data, and what is learnt from each."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from tests.lm.reference import CHATML, TEXT, chat, chat_model, error, host, json_lines, make_model
from workbench import lm
from workbench.lm._data.encoding import as_corpus, resumed_corpus

DOCUMENTS = [f"Café {n} serves {n * n} cups.\nIt opens at {n % 12}." for n in range(12)]
# Like Qwen3's, this shows the reasoning of the last turn only.
FORGETFUL = CHATML.replace("{{ m.content }}", "{{ m.content if loop.last else m.content.split('|')[-1] }}")


CHATS = [chat(f"Count to {n}.", " ".join(map(str, range(n)))) for n in range(1, 11)]


def loss_on_brackets(model, *texts):
    """The mean loss of the bytes in [brackets], each text taken alone."""
    total = count = 0
    for text in texts:
        parts = [list(part.encode()) for part in text.replace("]", "[").split("[")]
        labels = [byte if i % 2 else -100 for i, part in enumerate(parts) for byte in part]
        targets = sum(each != -100 for each in labels[1:])
        total += targets * model.gradients([byte for part in parts for byte in part], labels=labels)[0]
        count += targets
    return pytest.approx(total / count, rel=1e-5)


def test_evaluate_predicts_each_token_once(device):
    model = make_model(device)
    assert model.evaluate(TEXT[:30]) == pytest.approx(model.gradients(TEXT[:30])[0], rel=1e-5)
    assert model.evaluate("abcdefgh", context=3) == loss_on_brackets(model, "a[bcd]", "d[efg]", "g[h]")
    rows = np.arange(24).reshape(3, 8)
    assert model.evaluate(rows) == pytest.approx(model.gradients(rows)[0], rel=1e-5)


@pytest.mark.parametrize(("end", "separator"), [(None, "\n\n"), ((0, 1), "\0")])
def test_documents_are_separated_by_the_end_token_or_a_blank_line(tmp_path, end, separator):
    model = make_model("cpu", eos_token_id=end)
    (tmp_path / "folder" / "more").mkdir(parents=True)
    (tmp_path / "folder" / ".DS_Store").write_bytes(b"\0")
    paths = [tmp_path / "folder" / ("more" if n > 5 else "") / f"{n:02}.txt" for n in range(12)]
    for path, document in zip(paths, DOCUMENTS, strict=True):
        path.write_text(document, "utf-8")
    records = [{"id": 1, "text": each} for each in DOCUMENTS]
    (tmp_path / "a.JSONL").write_text(json_lines(records).replace("\n", "\n\n"), "utf-8-sig", newline="\r\n")
    (tmp_path / "a.json").write_text(json.dumps(records, indent=2))
    forms = DOCUMENTS, records, paths, [*map(str, paths)], [list(each.encode()) for each in DOCUMENTS]
    files = tmp_path / "folder", str(tmp_path / "a.JSONL"), tmp_path / "a.json"
    columns = pd.DataFrame(records), pd.Series(DOCUMENTS), np.array(DOCUMENTS), iter(DOCUMENTS)
    assert {model.evaluate(each) for each in (*forms, *files, *columns)} == {model.evaluate(separator.join(DOCUMENTS))}


def test_files_of_token_ids(tmp_path):
    model, ids = make_model("cpu"), np.frombuffer(TEXT[:300].encode(), np.uint8)
    np.save(tmp_path / "ids.npy", ids.astype(">i8"))
    ids.astype("<u2").tofile(tmp_path / "nanogpt.bin")
    np.concatenate([[20240801, 7, len(ids)], np.zeros(253), ids]).astype("<u4").tofile(tmp_path / "llmc.bin")
    trainers = [lm.Trainer(model, each, batch=2, context=16, lr=0) for each in (ids, *tmp_path.iterdir())]
    assert len({(each.run(1)["loss"].item(), each.evaluate(), each._data_digest) for each in trainers}) == 1


def test_a_memory_map_is_neither_copied_nor_read_whole(tmp_path):
    with (tmp_path / "train.bin").open("wb") as file:
        file.truncate(1 << 29)
    model = make_model("cpu")
    tracemalloc.start()
    trainer = lm.Trainer(model, tmp_path / "train.bin", batch=2, context=16)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6
    assert np.isfinite([trainer.run(1)["loss"].item(), trainer.evaluate(2)]).all()


def test_only_the_assistant_is_learnt(device):
    model = chat_model(device)
    chats = [[{"role": "system", "content": "Be brief"}, *chat("Hi", "Héllo", "And?", "Bye", "No")], chat("1", "2")]
    first = "<system>Be brief<end><user>Hi<end><assistant>[Héllo<end>]<user>And?<end><assistant>[Bye<end>]"
    assert model.evaluate(chats) == loss_on_brackets(model, first, "<user>1<end><assistant>[2<end>]")
    assert model.evaluate(chats[0]) == loss_on_brackets(model, first)


def test_a_turn_that_the_template_later_rewrites_is_learnt_as_it_was_written():
    model = chat_model("cpu", FORGETFUL)
    turns = "<user>a<end><assistant>[hm|b<end>]", "<user>a<end><assistant>b<end><user>c<end><assistant>[so|d<end>]"
    assert model.evaluate(chat("a", "hm|b", "c", "so|d")) == loss_on_brackets(model, *turns)


def test_the_usual_records_of_conversations(tmp_path):
    model, names = chat_model("cpu"), {"user": "human", "assistant": "gpt"}
    sharegpt = [{"conversations": [{"from": names[m["role"]], "value": m["content"]} for m in c]} for c in CHATS]
    for records in (CHATS, [{"messages": each} for each in CHATS], sharegpt):
        (tmp_path / "chats.jsonl").write_text(json_lines(records))
        assert model.evaluate(tmp_path / "chats.jsonl") == model.evaluate(CHATS)
    assert model.evaluate([{"prompt": "1+1=", "completion": "2"}]) == loss_on_brackets(model, "1+1=[2\n\n]")


def test_an_epoch_takes_each_conversation_once(device):
    model = chat_model(device)
    trainer = lm.Trainer(model, CHATS, batch=1, context=80, lr=0, validation=0.2)
    wanted = sorted(model.evaluate(each) for each in CHATS[:8])
    first, second = (list(trainer.run(8)["loss"]) for _ in range(2))
    assert first != second and sorted(first) == pytest.approx(wanted, rel=1e-5) == sorted(second)
    assert trainer.evaluate() == pytest.approx(model.evaluate(CHATS[8:]), rel=1e-5)


@pytest.mark.parametrize("data", [TEXT, CHATS], ids=["text", "conversations"])
def test_accumulating_makes_the_update_of_a_larger_batch(device, data):
    whole, split = (lm.Trainer(chat_model(device), data, 3, 0, batch=6 // n, context=40, accumulate=n) for n in (1, 3))
    np.testing.assert_allclose(split.run(), whole.run(), rtol=1e-4)
    assert max(error(each, host(whole.model.weights()[name])) for name, each in split.model.weights().items()) < 1e-4


def test_separate_validation_data(tmp_path):
    model, other = make_model("cpu"), "Quite another text. " * 3
    trainer = lm.Trainer(model, TEXT, 4, 0, batch=2, context=16, validation=other, accumulate=2, dropout=0.1)
    trainer.run(2)
    assert trainer.evaluate() == pytest.approx(model.evaluate(other, context=16), rel=1e-6)
    trainer.save(tmp_path)
    with pytest.raises(ValueError, match="give validation="):
        lm.Trainer.resume(tmp_path, TEXT, "cpu").evaluate()
    resumed = lm.Trainer.resume(tmp_path, TEXT, "cpu", validation=other)
    assert resumed.run().equals(trainer.run()) and resumed.evaluate() == trainer.evaluate()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"\n{"text": "c"}', "line 3: this is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', 'line 2 must have a string as "text"'),
        ("a.jsonl", b'{"text": null}', "line 1 must have"),
        ("a.jsonl", b"[" * 100_000, "line 1: this is not valid JSON"),
        ("a.jsonl", b'[{"role": "user", "content": "Hi"}]', "line 1: no message .* answers"),
        ("a.jsonl", b'[{"role": "user", "content": "Hi"}, 3]', "line 1: each message must"),
        ("a.jsonl", b'{"text": "\\ud83d\\ude00"}\n{"text": "cut \\ud83d"}', "line 2: a text holds half"),
        ("a.jsonl", b"\n", "too short"),
        ("a.json", b'[{"text": "a"}, {"text": ', "line 1: this is not valid JSON"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "line 2: .* ends inside an array"),
        ("a.json", b'[{"text": "a"},\n{"body": "b"}]', "line 2 must have"),
        ("a.jsonl", b'"{""text"": ""a"""," ""id"": 1}"', "line 1: .* doubled"),
        ("a.txt", b'{"body": "a"}\n{"body": "b"}', "line 1 must have"),
        ("a.bin", b"abc", "no whole number of uint16"),
        ("a.bin", b"", "0 bytes"),
        ("a.bin", b"\0\1" * 9, "token 256, but the vocabulary"),
        ("a.npy", b"text", r"not a whole \.npy file"),
        ("a.txt", b"\x89PNG\0", "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        chat_model("cpu").evaluate(tmp_path / name)


def test_what_cannot_be_read_safely_or_for_certain(tmp_path):
    np.save(tmp_path / "pickled.npy", np.array([{}, {}]))
    (tmp_path / "train.bin").write_bytes(bytes(64))
    (tmp_path / "settings.json").write_text('{"colour": "red"}')
    with pytest.raises(ValueError, match="objects"):
        make_model("cpu").evaluate(tmp_path / "pickled.npy")
    with pytest.raises(ValueError, match="that file alone"):
        make_model("cpu").evaluate(tmp_path)
    with pytest.raises(ValueError, match="cannot cover a vocabulary"):
        make_model("cpu", vocab_size=70_000).evaluate(tmp_path / "train.bin")
    with pytest.raises(ValueError, match="line 1 must have"):
        make_model("cpu").evaluate(tmp_path / "settings.json")


@pytest.mark.parametrize("name", ["a.txt", "a.json", "records"])
def test_json_lines_are_records_under_any_name(tmp_path, name):
    (tmp_path / name).write_text(json_lines({"id": 1, "text": each} for each in DOCUMENTS))
    assert make_model("cpu").evaluate(tmp_path / name) == make_model("cpu").evaluate(DOCUMENTS)


def test_which_strings_are_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = make_model("cpu")
    with pytest.raises(ValueError, match="holds no files"):
        model.evaluate(str(tmp_path))
    (tmp_path / "notes").write_text(TEXT[:50])
    assert model.evaluate("notes") == model.evaluate(TEXT[:50])
    for text in ("and/or", "example.com", "See\nnotes.txt", "x" * 300):
        assert model.evaluate(text) == model.evaluate(list(text.encode()))
    assert model.evaluate(["and/or", "either/or"]) == model.evaluate("and/or\n\neither/or")
    for missing in ("my notes.TXT", "chats.jsonl", "train.bin", tmp_path / "and/or", ["notes", "more.md"]):
        with pytest.raises(FileNotFoundError):
            model.evaluate(missing)
    with pytest.raises(ValueError, match=r"taken as text.*too short"):
        lm.Trainer(model, "data/shakespeare", context=32)


def quoted_by_a_spreadsheet(line):
    return '"' + line.replace('"', '""') + '";'


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
@pytest.mark.parametrize("respell", ["{},".format, "\ufeff {}\t\n".format, quoted_by_a_spreadsheet])
def test_json_lines_as_people_and_spreadsheets_save_them(tmp_path, name, respell):
    lines = json_lines({"text": each} for each in DOCUMENTS).splitlines()
    (tmp_path / name).write_text("\n".join(map(respell, lines)), "utf-16", newline="\r\n")
    assert make_model("cpu").evaluate(tmp_path / name) == make_model("cpu").evaluate(DOCUMENTS)


def test_comments_and_fences_between_records_are_skipped(tmp_path):
    (tmp_path / "a.jsonl").write_text('# Mine\n```json\n{"text": "#a"} // first\n{"text": "//b"}\n```')
    assert make_model("cpu").evaluate(tmp_path / "a.jsonl") == make_model("cpu").evaluate("#a\n\n//b")


def test_prose_that_quotes_json_is_text(tmp_path):
    model = make_model("cpu")
    for text in ('{"text": "a"} is a record.', 'A record:\n{"text": "a"}\nAnd so on.', "[1] A footnote [2]"):
        (tmp_path / "a.md").write_text(text)
        assert model.evaluate(tmp_path / "a.md") == model.evaluate(text)


def test_a_mistyped_name_among_paths_is_not_learnt_as_text(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT)
    with pytest.raises(ValueError, match=r"holds paths, but 'b\.tx' is not one"):
        make_model("cpu").evaluate([str(tmp_path / "a.txt"), "b.tx"])


@pytest.mark.parametrize("record", [{"text": "word " * 60}, {"messages": chat("word " * 30, "word " * 30)}])
def test_json_lines_take_a_few_times_their_size_in_memory(tmp_path, record):
    model, path = chat_model("cpu"), tmp_path / "a.jsonl"
    path.write_text(json_lines([record]))
    as_corpus("data", path, model.tokenizer, model.config)  # so that imports are not counted
    path.write_text(json_lines([record] * 1000))
    tracemalloc.start()
    as_corpus("data", path, model.tokenizer, model.config)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * path.stat().st_size


@pytest.mark.parametrize("count", [100, 200_000])
@pytest.mark.parametrize("is_mapped", [False, True])
def test_saving_over_a_trainers_token_file_raises(tmp_path, is_mapped, count):
    np.save(path := tmp_path / "ids.npy", np.arange(100_000).astype(np.uint8))
    trainer = lm.Trainer(make_model("cpu"), np.load(path, "r") if is_mapped else path, batch=2, context=16)
    np.save(path, np.zeros(count, np.uint8))
    for use in (trainer.run, trainer.evaluate):
        with pytest.raises(ValueError, match="has changed since it was opened"):
            use(1)


@pytest.mark.parametrize(
    ("name", "records", "digest"),
    [
        (
            "alpaca.json",
            [{"instruction": "a", "output": "b"}],
            "b4c778e2c5e8bf2ef2355ddbeb7614832e0528a619bfbd0bef7ea2c00511beb8",
        ),
        ("lines.txt", [{"text": "abc"}], "9fa8b5481633c138651bf1ce440cc1e9e3917341886f6342bc42b60e625562b6"),
        (
            "system.jsonl",
            [{"system": "Be brief", "messages": chat("a", "b")}],
            "e677f8e6d0a0cf384b744fb87f0b9fe89db8f8aba284e317c0ced8bc232f664e",
        ),
        (
            "weights.jsonl",
            [[{"from": who, "value": "a", "weight": 1} for who in ("human", "gpt")]],
            "d430a975b7dce869ca4bb6a64c41729690c1afa4feac0403bf3d3528f2c292a9",
        ),
        (
            "mixed.jsonl",
            [chat("a", "b"), {"prompt": "a", "completion": "b"}, {"text": "c"}],
            "79601cc3d0ffcda59b83da1d5428e94cd0daa68b01bf38d9724f761ac9b1f709",
        ),
    ],
)
def test_a_run_of_release_0_1_finds_its_data_again(tmp_path, name, records, digest):
    """The hashes are those that the release stored for a folder with this file."""
    (tmp_path / name).write_text(json_lines(records))
    model = chat_model("cpu")
    assert resumed_corpus("text", tmp_path, model.tokenizer, model.config, digest).digest() == digest
    (tmp_path / name).write_text(json_lines(records * 2))
    assert resumed_corpus("text", tmp_path, model.tokenizer, model.config, digest) is None


def test_a_checkpoints_hash_covers_the_system_message_and_the_templates_variables():
    model = chat_model("cpu")
    extras = {}, {"system": "a"}, {"system": "b"}, {"chat_template_kwargs": {"mood": "calm"}}
    corpora = (as_corpus("text", {"messages": CHATS[0]} | each, model.tokenizer, model.config) for each in extras)
    assert len({each.digest() for each in corpora}) == 4
