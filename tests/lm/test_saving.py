"""What a save keeps, and that neither a crash nor damage gives a model that is not the one saved."""

import errno
import json
import pickle
import types

import numpy as np
import pytest
import safetensors.numpy

from tests.interruptions import assert_old_or_new
from tests.lm.reference import TEXT
from workbench import lm

SMALLEST = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def model_number(n):
    model = lm.Model(lm.Config(**SMALLEST, rope_theta=100 + n, eos_token_id=n), device="cpu", seed=n)
    if n == 0:
        model.tokenizer.chat_template = "old"
    return model


def trainer_number(n):
    return lm.Trainer(model_number(n), TEXT[:200], batch=1, context=8, seed=n)


def contents(model):
    return model.config, model.tokenizer._files.texts, [each.tobytes() for each in model.weights().values()]


@pytest.mark.slow
def test_a_model_is_saved_whole_or_not_at_all(tmp_path):
    def load(folder):
        return contents(lm.load(folder, device="cpu")), sorted(each.name for each in folder.glob("[!.]*"))

    assert_old_or_new(model_number(0).save, model_number(1).save, load, tmp_path)


@pytest.mark.slow
def test_a_checkpoint_is_saved_whole_or_not_at_all(tmp_path):
    def load(folder):
        trainer = lm.Trainer.resume(folder, TEXT[:200], "cpu")
        return trainer.settings, contents(trainer.model), contents(lm.load(folder, device="cpu"))

    assert_old_or_new(trainer_number(0).save, trainer_number(1).save, load, tmp_path)


def test_a_save_removes_an_earlier_model_and_nothing_else(tmp_path):
    trainer_number(0).save(tmp_path)
    for name in ("model.safetensors.index.json", "model-00001-of-00002.safetensors", "added_tokens.json", "notes.txt"):
        (tmp_path / name).write_text("{}")
    model_number(1).save(tmp_path)
    kept = {"notes.txt", "trainer.safetensors"}
    ours = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
    assert {each.name for each in tmp_path.iterdir()} == kept | ours
    assert contents(lm.Trainer.resume(tmp_path, TEXT[:200], "cpu").model) == contents(model_number(0))


@pytest.mark.parametrize("name", ["model.safetensors", "trainer.safetensors"])
def test_a_flipped_bit_never_gives_another_model(tmp_path, name):
    def load():
        if name == "model.safetensors":
            return contents(lm.load(tmp_path, device="cpu"))
        trainer = lm.Trainer.resume(tmp_path, TEXT[:200], "cpu")
        return (
            contents(trainer.model),
            trainer.settings,
            trainer._stepper.state.m.tobytes(),
            trainer._stepper.state.v.tobytes(),
        )

    trainer_number(1).save(tmp_path)
    whole, wanted, random = (tmp_path / name).read_bytes(), load(), np.random.default_rng(0)
    header = 8 + int.from_bytes(whole[:8], "little")
    for place in (*random.integers(header, size=60), *random.integers(header, len(whole), size=30)):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << random.integers(8)
        (tmp_path / name).write_bytes(damaged)
        try:
            found = load()
        except ValueError:
            continue
        assert place < header and found == wanted


def test_a_flipped_bit_in_the_tokenizer_is_refused(tmp_path):
    model_number(1).save(tmp_path)
    whole, random = (tmp_path / "tokenizer.json").read_bytes(), np.random.default_rng(0)
    for place in random.integers(len(whole), size=60):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << random.integers(8)
        (tmp_path / "tokenizer.json").write_bytes(damaged)
        with pytest.raises(ValueError, match=r"tokenizer\.json"):
            lm.load(tmp_path, device="cpu")


def test_weights_that_another_tool_has_rewritten_load(tmp_path):
    model_number(1).save(tmp_path)
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    safetensors.numpy.save_file(tensors | {"model.norm.weight": np.full(8, 2.0)}, tmp_path / "model.safetensors")
    assert (lm.load(tmp_path, device="cpu").weights()["model.norm.weight"] == 2).all()


def test_a_full_disk_is_an_oserror(tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    model = model_number(1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError, match=str(errno.EFBIG)):
            model.save(tmp_path / "model")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_sampling_settings_survive_loading_copying_training_and_saving(tmp_path):
    wanted = {"do_sample": True, "temperature": 0.6, "eos_token_id": [1, 2], "pad_token_id": 3, "bos_token_id": 4}
    model_number(1).save(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps(wanted))
    model = pickle.loads(pickle.dumps(lm.load(tmp_path, device="cpu")))
    lm.Trainer(model, TEXT, batch=1, context=8).save(tmp_path / "first")
    lm.Trainer.resume(tmp_path / "first", TEXT, "cpu").model.save(tmp_path / "second")
    assert json.loads((tmp_path / "second" / "generation_config.json").read_text()) == wanted


def test_a_tilde_means_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    trainer_number(1).save("~/run")
    assert (tmp_path / "run").is_dir() and lm.Trainer.resume("~/run", TEXT[:200], "cpu").step == 0


@pytest.mark.parametrize(
    ("kind", "status", "message"),
    [
        ("GatedRepoError", 401, "is gated. Accept its terms"),
        ("RepositoryNotFoundError", 401, "Check the spelling"),
        ("HfHubHTTPError", 403, "Check the spelling"),
        ("RevisionNotFoundError", 404, "no branch, tag or commit called 'v2'"),
    ],
)
def test_a_refused_download_says_what_to_do(monkeypatch, kind, status, message):
    hub = pytest.importorskip("huggingface_hub")

    def refuse(*_, **__):
        response = types.SimpleNamespace(status_code=status, headers={}, request=None)
        raise getattr(hub.errors, kind)(f"{status} Client Error", response=response)

    monkeypatch.setattr(hub, "snapshot_download", refuse)
    with pytest.raises(OSError, match=message):
        lm.load("someone/model", revision="v2")


def test_a_revision_is_asked_for_and_an_unusable_model_is_refused_before_its_weights(tmp_path, monkeypatch):
    hub, asked = pytest.importorskip("huggingface_hub"), []
    model_number(1).save(tmp_path)
    monkeypatch.setattr(
        hub, "snapshot_download", lambda name, revision, allow_patterns: asked.append(revision) or tmp_path
    )
    lm.load("someone/model", revision="v2", device="cpu")
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(ValueError, match="gpt2"):
        lm.load("someone/model", revision="v3")
    assert asked == ["v2", "v2", "v3"]
    with pytest.raises(ValueError, match="is a folder here"):
        lm.load(tmp_path, revision="v2")
