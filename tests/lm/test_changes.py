"""A user's own activation, and a user's edit of transformer.py, take effect everywhere."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest

from tests.lm.reference import TEXT, TINY, error, exact_loss, exact_weights, random_ids
from workbench import launch, lm, tensor
from workbench.lm import _edits, transformer

SETTINGS = {"total_steps": 4, "warmup_steps": 0, "batch": 2, "context": 16}


@tensor.elementwise(derivative=lambda x: 2 * max(x, 0))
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
    with pytest.warns(UserWarning, match="not the function"):
        lm.load(tmp_path, device=device, activation=relu)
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
    with pytest.raises(TypeError, match="derivative of relu"):
        lm.Trainer(lm.Model(TINY, activation=relu), TEXT, **SETTINGS)


def test_the_fused_kernels_were_checked_against_this_transformer():
    """After a change that the fused decoders share, or that alters no result, put the new value in _edits.py."""
    assert _edits.fingerprint(Path(transformer.__file__).read_text("utf-8")) == _edits.SHIPPED_FINGERPRINT
    assert not transformer.is_edited()


def test_a_change_of_the_source_or_of_a_function_is_noticed(monkeypatch):
    source = Path(transformer.__file__).read_text("utf-8")
    assert _edits.fingerprint(source.replace("\n", "  # a note\r\n")) == _edits.fingerprint(source)
    assert _edits.fingerprint(source.replace("index + 1", "index + 2")) != _edits.fingerprint(source)
    patches = [
        (transformer.Transformer, "forward", print),
        (transformer.rotate, "__code__", (lambda: None).__code__),
        (tensor, "rmsnorm", print),
    ]
    for patch in patches:
        with monkeypatch.context() as context:
            context.setattr(*patch)
            assert transformer.is_edited()


def test_a_line_of_array_code_runs_in_training_and_generation(device, monkeypatch, tmp_path):
    model, original = lm.Model(TINY, device=device), transformer.packed_swiglu
    ids = random_ids(model, 2, 17)
    trainer = lm.Trainer(model, ids, **SETTINGS, lr=0, validation=0)
    before = trainer.run(1)["loss"].item(), assert_generates_what_logits_say(model)

    def without_the_mlp(gate_up, out):
        launch.synchronize(original(gate_up, out=out))
        out *= 0

    with monkeypatch.context() as context:
        context.setattr(transformer, "packed_swiglu", without_the_mlp)
        after = trainer.run(1)["loss"].item(), assert_generates_what_logits_say(model)
        assert after[0] == pytest.approx(model.evaluate(ids), rel=1e-5)
        model.save(tmp_path)
    assert abs(after[0] - before[0]) > 1e-3 and after[1] != before[1]
    with pytest.warns(UserWarning, match="saved with a changed"):
        lm.load(tmp_path, device=device)
