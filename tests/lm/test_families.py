"""Each family of models against transformers, on tiny random checkpoints."""

import dataclasses
import json

import numpy as np
import pytest

from tests.lm.reference import TEXT, TINY, error, host, make_model, random_ids
from workbench import lm

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": None,
}
# With so short an original context, the test's positions reach all three of Llama 3's bands of frequencies.
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
SOME_WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
FAMILIES = {
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 7}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2_windows": ("qwen2", SOME_WINDOWS),
    "qwen3": ("qwen3", {}),
    "qwen3_biases_windows": ("qwen3", {"attention_bias": True, **SOME_WINDOWS}),
}


def their_model(kind, options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for vector in (each for each in model.parameters() if each.ndim == 1):
            vector += 0.2 * torch.randn_like(vector)
    return model


def change_config(folder, drop=(), **changes):
    settings = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: settings[key] for key in settings if key not in drop}))


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_gradients_and_tokens_match(device, family, tmp_path):
    theirs = their_model(*FAMILIES[family])
    theirs.save_pretrained(tmp_path)
    model = lm.load(tmp_path, device=device)
    ids = random_ids(model, 2, 38)
    labels = np.where(np.random.default_rng(1).random(ids.shape) < 0.3, -100, ids)
    wanted = theirs(torch.tensor(ids), labels=torch.tensor(labels))
    wanted.loss.backward()

    assert error(model.logits(ids), wanted.logits) < 1e-5
    loss, gradients = model.gradients(ids, labels=labels)
    assert loss == pytest.approx(wanted.loss.item(), rel=1e-5)
    errors = {name: error(gradients[name], each.grad) for name, each in theirs.named_parameters()}
    assert errors.keys() == gradients.keys() and max(errors.values()) < 1e-4, errors
    tokens = theirs.generate(torch.tensor(ids[:1, :9]), max_new_tokens=12, do_sample=False)[0, 9:].tolist()
    assert model.generate(ids[0, :9], 12) == tokens


@pytest.mark.parametrize("family", FAMILIES)
def test_a_trained_model_goes_back_to_transformers(device, family, tmp_path):
    their_model(*FAMILIES[family]).save_pretrained(tmp_path)
    trainer = lm.Trainer(lm.load(tmp_path, device=device), TEXT, 3, 0, batch=2, context=16)
    before = {name: host(each) for name, each in trainer.model.weights().items()}
    trainer.run(2)
    assert all((host(each) != before[name]).any() for name, each in trainer.model.weights().items())
    trainer.save(tmp_path)

    theirs, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), random_ids(trainer.model, 1, 38)
    assert theirs.config.model_type == FAMILIES[family][0]
    assert error(trainer.model.logits(ids), theirs(torch.tensor(ids)).logits) < 1e-5
    resumed = lm.Trainer.resume(tmp_path, TEXT, device)
    assert resumed.model.config == trainer.model.config and resumed.run().equals(trainer.run())


@pytest.mark.parametrize(("family", "dtype"), [("qwen3_biases_windows", "bfloat16"), ("biases", "float16")])
def test_16_bit_gradients_are_as_accurate_as_those_of_transformers(device, family, dtype, tmp_path):
    theirs = their_model(*FAMILIES[family]).to(getattr(torch, dtype))
    theirs.save_pretrained(tmp_path)
    model = lm.load(tmp_path, dtype, device)
    ids = random_ids(model, 3, 38)

    def their_gradients():
        theirs.zero_grad()
        theirs(torch.tensor(ids), labels=torch.tensor(ids)).loss.backward()
        return {name: each.grad.float().numpy().copy() for name, each in theirs.named_parameters()}

    their_narrow = their_gradients()
    theirs.float()
    exact = their_gradients()

    def worst_error(gradients):
        return max(error(gradients[name], each) for name, each in exact.items())

    assert worst_error(model.gradients(ids)[1]) < 1.25 * worst_error(their_narrow)


def test_a_mixture_that_no_family_has_opens_here_and_not_as_a_llama(tmp_path):
    model = make_model("cpu", qk_norm=True, mlp_bias=True)
    model.save(tmp_path)
    assert lm.load(tmp_path, device="cpu").config == model.config
    with pytest.raises(ValueError, match="workbench"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("kind", "settings", "drop"),
    [
        ("mistral", {}, ["sliding_window"]),
        ("qwen2", {"sliding_window": 4, "use_sliding_window": False, "max_window_layers": 0}, ["layer_types"]),
        ("qwen2", {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 1}, ["layer_types"]),
    ],
)
def test_windows_in_older_config_files_mean_what_they_do_to_transformers(tmp_path, kind, settings, drop):
    their_model(kind, {}).save_pretrained(tmp_path)
    change_config(tmp_path, drop, **settings)
    theirs, ours = transformers.AutoConfig.from_pretrained(tmp_path), lm.load(tmp_path, device="cpu").config
    kinds = getattr(theirs, "layer_types", None) or ["sliding_attention"] * 2
    assert [ours.window(0), ours.window(1)] == [theirs.sliding_window if "sliding" in each else None for each in kinds]


def test_the_older_spelling_of_rope_scaling(tmp_path):
    make_model("cpu").save(tmp_path)
    change_config(tmp_path, rope_scaling={"type": "linear", "factor": 2})
    wanted = dataclasses.replace(TINY, rope_scaling={"rope_type": "linear", "factor": 2.0})
    assert {lm.load(tmp_path, device="cpu").config} == {wanted}


def test_two_different_tables_stay_apart_though_the_file_says_tied(tmp_path):
    model = make_model("cpu")
    model.save(tmp_path)
    change_config(tmp_path, tie_word_embeddings=True)
    loaded = lm.load(tmp_path, device="cpu")
    np.testing.assert_array_equal(loaded.logits("text"), model.logits("text"))
