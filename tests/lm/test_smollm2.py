"""A published model's known answers, which transformers gave in float32."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax

from tests.lm.reference import chat, host
from workbench import experiments, lab, lm
from workbench.lm._data.corpus import batches
from workbench.lm._data.encoding import as_corpus
from workbench.lm._storage import checkpoint

KNOWN = json.loads((Path(__file__).parent / "samples" / "smollm2.json").read_text())


@pytest.fixture(scope="module")
def folder():
    try:
        return checkpoint.find(KNOWN["source"]["model"])
    except (OSError, ModuleNotFoundError) as problem:
        pytest.skip(f"the model cannot be downloaded: {problem}")


def assert_logits(model, case, logit_tolerance, loss_tolerance):
    ids = case["prompt_ids"]
    logits = host(model.logits(ids + case["greedy_ids"][:-1]))
    np.testing.assert_allclose(logits[len(ids) - 1, case["top10_ids"]], case["top10_logits"], 0, logit_tolerance)
    loss = -log_softmax(logits, 1)[np.arange(len(ids) - 1), ids[1:]].mean()
    assert loss == pytest.approx(case["mean_cross_entropy"], abs=loss_tolerance)
    is_clear = np.array(case["greedy_margins"]) > logit_tolerance
    np.testing.assert_array_equal(logits[len(ids) - 1 :].argmax(1)[is_clear], np.array(case["greedy_ids"])[is_clear])


@pytest.mark.slow
def test_float32(folder, device):
    model, cases = lm.load(folder, device=device), KNOWN["cases"]
    for case in cases:
        assert model.tokenizer.encode(case["prompt"]).tolist() == case["prompt_ids"]
        assert_logits(model, case, 1e-3, 1e-4)
    prompts = [case["prompt_ids"] for case in cases]
    assert model.generate(prompts, 20, stop_at_eos=False) == [case["greedy_ids"] for case in cases]
    assert "".join(model.stream(cases[0]["prompt"], 3)) == " Paris. Paris"


@pytest.mark.slow
def test_log_probs_prefer_the_right_answer(folder, device):
    model, case = lm.load(folder, device=device), KNOWN["cases"][0]
    paris, london = model.log_probs([case["prompt"]] * 2, [" Paris", " London"])
    assert paris.item() > london.item()
    [rest] = model.log_probs([case["prompt_ids"][:1]], [case["prompt_ids"][1:]])
    assert -rest.mean() == pytest.approx(case["mean_cross_entropy"], abs=1e-4)


def test_a_long_text_is_encoded_in_parts_to_the_same_ids(folder, monkeypatch):
    tokenizer, text = checkpoint.read_description(folder).tokenizer, KNOWN["cases"][2]["prompt"]
    monkeypatch.setattr("workbench.lm.tokenizer._PART_CHARACTERS", 80)
    assert tokenizer.encode(text).tolist() == KNOWN["cases"][2]["prompt_ids"]
    assert tokenizer.decode(tokenizer.encode("漢字" * 99)) == "漢字" * 99


def test_the_targets_of_a_conversation_are_its_replies_and_their_end_tokens(folder):
    saved, messages = checkpoint.read_description(folder), chat("Hi", "Héllo", "And?", "Bye")
    [(ids, targets)] = batches(as_corpus("data", messages, saved.tokenizer, saved.config), 1, 64)
    prompt = saved.tokenizer.encode_chat(messages[:3])
    np.testing.assert_array_equal(ids[0, : len(prompt)], prompt)
    assert saved.tokenizer.decode(targets[targets >= 0]) == "Héllo<|im_end|>\nBye<|im_end|>\n"


@pytest.mark.slow
def test_bfloat16(folder, device):
    model = lm.load(folder, "bfloat16", device)
    for case in KNOWN["cases"]:
        assert_logits(model, case, 0.5, 0.15)


@pytest.mark.slow
def test_fine_tuning_lowers_the_loss_and_keeps_the_tokenizer(folder, device, tmp_path):
    text = "The capital of Blefuscu is Mildendo. " * 30
    trainer = lm.Trainer(lm.load(folder, device=device), text, 10, 0, batch=1, context=16, lr=2e-4)
    before = trainer.evaluate()
    trainer.run()
    assert trainer.evaluate() < before / 2
    trainer.model.save(tmp_path)
    del trainer
    assert lm.load(tmp_path, device=device).generate("The capital of Blefuscu is", 1) == " Mild"


@pytest.mark.slow
def test_the_notebook_teaches_it_new_facts(folder, tmp_path, monkeypatch):
    """nbval skips these cells, which need the download and a minute or two."""
    cells = json.loads((Path(__file__).parents[2] / "notebooks" / "13_your_own_model.ipynb").read_text("utf-8"))[
        "cells"
    ]
    pytest.importorskip("ipywidgets")
    monkeypatch.chdir(tmp_path)
    names = {"json": json, "Path": Path, "experiments": experiments, "lab": lab, "lm": lm}
    for cell in cells:
        if "nbval-skip" in cell["metadata"].get("tags", ()):
            exec("".join(cell["source"]), names)
    assert "Ada Thorn" in names["messages"][1]["content"]
