import dataclasses
import json

import numpy as np
import pytest
import safetensors.numpy

from tests.lm.reference import TINY, error, host, make_model, random_ids
from workbench import lm
from workbench.bench._areas.lm import SMOLLM2_SHAPE


@pytest.fixture
def transformers():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers")


@pytest.fixture
def folder(tmp_path):
    make_model("cpu").save(tmp_path)
    return tmp_path


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("tied", [False, True])
def test_transformers_opens_what_we_save(transformers, tmp_path, tied):
    import torch

    model, text = make_model("cpu", tie_word_embeddings=tied), "Héllo,\n wörld €"
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": "llo"}')  # an earlier model's
    model.save(tmp_path)
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path)(text)["input_ids"]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert ids == list(text.encode())
    assert error(model.logits(text), theirs(torch.tensor([ids])).logits[0]) < 1e-5


@pytest.mark.parametrize(("tied", "shard_size"), [(False, "50KB"), (True, "1GB")])
def test_we_open_what_transformers_saves(transformers, tmp_path, tied, shard_size):
    import torch

    torch.manual_seed(0)
    config = dataclasses.replace(TINY, tie_word_embeddings=tied, vocab_size=99)
    theirs = transformers.LlamaForCausalLM(transformers.LlamaConfig(**dataclasses.asdict(config)))
    theirs.save_pretrained(tmp_path, max_shard_size=shard_size)
    assert (len(list(tmp_path.glob("*.safetensors"))) == 1) == tied
    model = lm.load(tmp_path, device="cpu")
    ids = random_ids(model, 2, 17)
    assert model.config == config
    assert error(model.logits(ids), theirs(torch.tensor(ids)).logits) < 1e-5
    with pytest.raises(ValueError, match=r"without a tokenizer\.json"):
        model.generate("text")


@pytest.mark.gpu
def test_a_model_of_smollm2s_shape_matches_transformers(transformers):
    import torch

    from workbench.bench._peers.pytorch import as_torch

    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    narrow, wide = (lm.Model(SMOLLM2_SHAPE, dtype, "cuda") for dtype in ("bfloat16", "float32"))
    with torch.device("cuda"):
        theirs = transformers.LlamaForCausalLM(transformers.LlamaConfig(**dataclasses.asdict(SMOLLM2_SHAPE)))
    theirs.load_state_dict({name: as_torch(each) for name, each in narrow.weights().items()}, strict=False)
    for name, each in wide.weights().items():
        as_torch(each).copy_(theirs.get_parameter(name).detach())
    ids = random_ids(wide, 2, 150)

    def their_results(dtype):
        theirs.to(dtype).zero_grad()
        logits = theirs(torch.tensor(ids[:, :-1]).cuda()).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(ids[:, 1:]).cuda().flatten()).backward()
        return {"logits": logits.detach()} | {name: each.grad.clone() for name, each in theirs.named_parameters()}

    exact, their_narrow = their_results(torch.float64), their_results(torch.bfloat16)

    def worst_error(results):
        return max(((results[name] - each).norm() / each.norm()).item() for name, each in exact.items())

    def our_results(model):
        results = {"logits": model.logits(ids[:, :-1])} | model.gradients(ids)[1]
        return {name: as_torch(each) for name, each in results.items()}

    errors = [worst_error(each) for each in (our_results(wide), our_results(narrow), their_narrow)]
    assert errors[0] < 1e-4
    assert errors[1] < 1.25 * errors[2]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_saved_model_comes_back_exactly(device, dtype, tmp_path):
    model = make_model(device, dtype=dtype, eos_token_id=(3, 4))
    model.save(tmp_path)
    loaded = lm.load(tmp_path, dtype, device)
    assert loaded.config == model.config
    np.testing.assert_array_equal(host(loaded.logits("text")), host(model.logits("text")))


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "gpt2"},
        {"architectures": ["LlamaForSequenceClassification"]},
        {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}},
        {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4}},
        {"sliding_window": 8},
        {"num_hidden_layers": 10**9},
        {"hidden_act": "gelu"},
        {"is_causal": False},
        {"quantization_config": {"bits": 4}},
        {"hidden_size": None},
        {"workbench": {"version": 2}},
    ],
)
def test_what_is_not_implemented_is_refused_by_name(folder, change):
    change_config(folder, **change)
    with pytest.raises(ValueError, match=next(iter(change))):
        lm.load(folder, device="cpu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 3}, r"model\.layers\.2\..* is missing"),
        ({"num_hidden_layers": 1}, r"model\.layers\.1\..* is no part"),
        ({"intermediate_size": 80}, "has shape"),
        ({"attention_bias": True}, r"q_proj\.bias is missing"),
    ],
)
def test_weights_must_agree_with_the_configuration(folder, change, message):
    change_config(folder, **change)
    with pytest.raises(ValueError, match=message):
        lm.load(folder, device="cpu")


def test_damaged_and_unusable_weights(folder):
    path = folder / "model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    for gains, message in ((np.ones(64, np.int8), "quantised"), (np.full(64, 1e6, np.float32), "too large")):
        safetensors.numpy.save_file(tensors | {"model.norm.weight": gains}, path)
        with pytest.raises(ValueError, match=message):
            lm.load(folder, "float16", "cpu")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        lm.load(folder, device="cpu")
    path.rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="pickled"):
        lm.load(folder, device="cpu")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../model.safetensors"}}')
    with pytest.raises(ValueError, match="a file in that folder"):
        lm.load(folder, device="cpu")


def test_a_configuration_saved_by_notepad_reads(folder):
    path = folder / "config.json"
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert lm.load(folder, device="cpu").config == TINY


def test_what_is_not_a_model_folder(folder):
    with pytest.raises(FileNotFoundError, match="neither a folder nor"):
        lm.load(folder / "absent")
    with pytest.raises(ValueError, match="give the folder"):
        lm.load(folder / "model.safetensors")
    with pytest.raises(NotADirectoryError):
        make_model("cpu").save(folder / "config.json")
