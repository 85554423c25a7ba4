"""A user's own activation takes effect everywhere, and a saved model never runs as another."""

import copy
import json
import math
from pathlib import Path

import numpy as np
import pytest

from tests.lm.reference import TEXT, TINY, error, exact_loss, exact_weights, random_ids
from workbench import lm, tensor

SETTINGS = {"total_steps": 4, "warmup_steps": 0, "batch": 2, "context": 16}


@tensor.elementwise
def relu2(x):
    return max(x, 0) * max(x, 0)


LEAK = 0.1


@tensor.elementwise(derivative=lambda x: 1.0 if x > 0 else LEAK)
def leaky(x):
    return max(x, LEAK * x)


@tensor.elementwise
def relu(x):
    return max(x, 0)


def assert_generates_what_logits_say(model):
    chain = [5, 6, 7]
    for _ in range(6):
        chain.append(int(tensor.to_numpy(model.logits(chain))[-1].argmax()))
    assert model.generate(chain[:3], 6) == chain[3:]
    return chain


def test_an_activation_trains_and_generates(device):
    model = lm.Model(TINY, device=device, activation=relu2)
    ids, weights = random_ids(model, 2, 17), exact_weights(model)
    wanted = exact_loss(TINY, weights, ids[:, :-1], ids[:, 1:], activation=lambda x: x.relu() ** 2)
    wanted.backward()
    gradients = model.gradients(ids)[1]
    assert max(error(gradients[name], each.grad) for name, each in weights.items()) < 1e-5
    assert assert_generates_what_logits_say(model) != assert_generates_what_logits_say(lm.Model(TINY, device=device))
    assert copy.deepcopy(model).evaluate(ids) == pytest.approx(wanted.item(), rel=1e-5)
    first = lm.Trainer(model, ids, **SETTINGS, validation=0).run(1)
    assert first["loss"].item() == pytest.approx(wanted.item(), rel=1e-5)


def test_such_a_model_is_never_taken_for_silu(device, tmp_path):
    trainer = lm.Trainer(lm.Model(TINY, device=device, activation=relu2), TEXT, **SETTINGS)
    trainer.run(2)
    trainer.save(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["hidden_act"] == "workbench:relu2"
    for reopen in (lambda: lm.load(tmp_path), lambda: lm.Trainer.resume(tmp_path, TEXT)):
        with pytest.raises(ValueError, match=r"relu2 .* activation="):
            reopen()
    with pytest.raises(ValueError, match="not the function"):
        lm.Trainer.resume(tmp_path, TEXT, device, activation=tensor.silu)
    for other in (relu, tensor.silu):
        with pytest.raises(ValueError, match="not the function"):
            lm.load(tmp_path, device=device, activation=other)
    assert lm.load(tmp_path, device=device, activation=relu, strict=False).activation is relu
    assert lm.Trainer.resume(tmp_path, TEXT, device, activation=relu2).run().equals(trainer.run())


def test_a_changed_constant_reaches_passes_that_were_recorded(device, monkeypatch):
    model = lm.Model(TINY, device=device, activation=leaky)
    ids = random_ids(model, 2, 17)
    trainer = lm.Trainer(model, ids, **SETTINGS, lr=0, validation=0)
    before = [trainer.run(1)["loss"].item(), *(model.evaluate(ids) for _ in range(3))]
    monkeypatch.setitem(globals(), "LEAK", 0.9)
    wanted = exact_loss(TINY, exact_weights(model), ids[:, :-1], ids[:, 1:], activation=lambda x: x.maximum(0.9 * x))
    assert [trainer.run(1)["loss"].item(), model.evaluate(ids)] == pytest.approx([wanted.item()] * 2, rel=1e-5)
    assert abs(before[0] - wanted.item()) > 1e-3


def test_a_wrong_activation_is_refused():
    with pytest.raises(TypeError, match=r"@tensor\.elementwise"):
        lm.Model(TINY, activation=np.tanh)
    with pytest.raises(TypeError, match="one array"):
        lm.Model(TINY, activation=tensor.elementwise(lambda x, y: x * y))


def test_an_activation_that_transformers_names_is_checked_too(tmp_path):
    lm.Model(TINY, device="cpu").save(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"hidden_act": "gelu"}))
    with pytest.raises(ValueError, match="relu is not the function"):
        lm.load(tmp_path, device="cpu", activation=relu)
    gelu = tensor.elementwise(lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2)
    assert lm.load(tmp_path, device="cpu", activation=gelu).activation is gelu


def test_a_model_that_was_saved_with_an_edited_architecture_opens_only_on_request():
    folder, text = Path(__file__).parent / "samples" / "edited-architecture", "abcabd" * 20
    for reopen in (lambda: lm.load(folder), lambda: lm.Trainer.resume(folder, text)):
        with pytest.raises(ValueError, match=r"edited .* strict=False"):
            reopen()
    resumed = lm.Trainer.resume(folder, text, "cpu", strict=False)
    np.testing.assert_array_equal(resumed.model.logits("ab"), lm.load(folder, device="cpu", strict=False).logits("ab"))


def test_the_architecture_cannot_be_patched_in_silence():
    with pytest.raises(ImportError):
        from workbench.lm import transformer  # noqa: F401
