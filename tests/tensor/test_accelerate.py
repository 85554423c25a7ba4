import copy

import pytest

from tests.tensor.cases import torch
from tests.tensor.test_torch import needs_pytorch_on_the_gpu  # noqa: F401
from workbench.tensor import torch as fused
from workbench.tensor.ops import gated_gemm
from workbench.tensor.torch import _arrays, _attention, _operators

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "use_cache": False}
WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
FAMILIES = {
    "llama": {
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 100.0},
    },
    "mistral": {"sliding_window": 4},
    "qwen2": WINDOWS,
    "qwen3": WINDOWS,
}
LENGTH = 12


def tiny(family, device="cpu", **changes):
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(SIZES | FAMILIES.get(family, {}) | changes))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for each in model.parameters():
        if each.ndim == 1:
            each.data += torch.randn_like(each) / 4
    return model.to(device).train()


def pair(family, device="cpu", **changes):
    return fused.accelerate(tiny(family, device, **changes)), tiny(family, device, **changes)


def batch(kind="plain", device="cpu"):
    ids = torch.randint(3, 97, (2, LENGTH), generator=torch.Generator().manual_seed(1))
    inputs, mask = {"input_ids": ids, "labels": ids.clone()}, torch.ones_like(ids)
    if kind == "left":
        mask[0, :3], inputs["labels"][0, :4] = 0, -100
    if kind == "right":
        mask[0, -2:], mask[1, 5] = 0, 0  # these positions count in the loss
    if kind in ("left", "right"):
        inputs["attention_mask"] = mask
    if kind == "packed":
        inputs["position_ids"] = torch.tensor([[*range(7), *range(5)], [0, *range(11)]])
        inputs["num_items_in_batch"] = torch.tensor(50)
    return {name: each.to(device) for name, each in inputs.items()}


def assert_same_gradients(ours, theirs, inputs, tolerance=1e-4):
    results = []
    for model in ours, theirs:
        model.zero_grad()
        torch.manual_seed(0)
        (loss := model(**inputs).loss).backward()
        results.append(
            {"loss": loss, **{name: each.grad for name, each in model.named_parameters() if each.requires_grad}}
        )
    assert results[0].keys() == results[1].keys()
    for name, wanted in results[1].items():
        # A key's bias can have no gradient but rounding errors.
        assert (results[0][name] - wanted).float().norm() <= tolerance * wanted.float().norm().clamp(min=1e-2), name


@pytest.fixture
def attention_calls(monkeypatch):
    calls = []

    def noted(operation, *given, **named):
        calls.extend([named] * (operation.__name__ == "attention"))
        _arrays.run(operation, *given, **named)

    for module in _attention, _operators:
        monkeypatch.setattr(module, "run", noted)
    return calls


@pytest.mark.parametrize("kind", ["plain", "left", "right", "packed"])
@pytest.mark.parametrize("family", FAMILIES)
def test_losses_and_gradients_are_the_originals(family, kind, device, attention_calls):
    assert_same_gradients(*pair(family, device), batch(kind, device))
    assert len(attention_calls) == 2


@pytest.mark.parametrize("way", ["weights", "autocast"])
def test_bfloat16(way, device):
    ours, theirs = pair("qwen3", device, initializer_range=0.05)
    with torch.autocast(device, torch.bfloat16, enabled=way == "autocast"):
        assert_same_gradients(ours.bfloat16() if way == "weights" else ours, theirs, batch("plain", device), 0.05)


@pytest.mark.gpu
def test_repeated_steps_on_the_kernels_for_large_models(monkeypatch):
    monkeypatch.setattr(gated_gemm, "LEAST_PRODUCTS", 1)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "num_attention_heads": 16}
    ours, theirs = pair("qwen3", "cuda", **sizes, num_key_value_heads=8, sliding_window=4096, initializer_range=0.05)
    theirs.bfloat16().float()  # which rounds RoPE's frequencies too
    for seed in range(3):
        ids = torch.randint(97, (4, 2048), generator=torch.Generator().manual_seed(seed)).cuda()
        assert_same_gradients(ours.bfloat16(), theirs, {"input_ids": ids, "labels": ids}, 0.05)


@pytest.mark.parametrize("frozen", ["embed_tokens", "k_proj", "norm", "up_proj"])
def test_gradients_accumulate_beside_frozen_weights(frozen, device):
    models = pair("qwen3", device, attention_bias=True)
    for model in models:
        for name, each in model.named_parameters():
            each.requires_grad = frozen not in name
        for kind in "plain", "packed":
            model(**batch(kind, device)).loss.backward()
    ours, theirs = ({name: each.grad for name, each in model.named_parameters()} for model in models)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_only_that_model_changes(tmp_path):
    theirs = tiny("qwen3")
    ours = type(theirs)(theirs.config)
    ours.load_state_dict(theirs.state_dict())
    parameters = dict(ours.named_parameters())
    assert fused.accelerate(fused.accelerate(ours)) is ours
    assert theirs.config._attn_implementation == "eager"
    assert isinstance(theirs(**batch()).logits, torch.Tensor)
    assert all(parameters[name] is each for name, each in ours.named_parameters())
    ours.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(ours) is type(loaded) is type(theirs)
    assert loaded.config._attn_implementation == "sdpa"
    torch.testing.assert_close(loaded.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert_same_gradients(copy.deepcopy(ours), theirs, batch())


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_generate(family, cache, device):
    inputs = {name: each for name, each in batch("left", device).items() if name != "labels"}
    options = {"max_new_tokens": 4, "use_cache": True, "output_logits": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": cache, "disable_compile": True}
    for rows in slice(0, 2), slice(1, 2):
        some = {name: each[rows] for name, each in inputs.items()}
        ours, theirs = (model.eval().generate(**some, **options).logits for model in pair(family, device))
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_other_results_and_the_skipped_logits():
    models, options = pair("qwen3"), {"output_hidden_states": True, "output_attentions": True, "use_cache": True}
    ours, theirs = (model(**batch("right"), **options) for model in models)
    assert ours.keys() == theirs.keys()
    torch.testing.assert_close(
        (ours.hidden_states, ours.attentions), (theirs.hidden_states, theirs.attentions), rtol=1e-4, atol=1e-4
    )
    for use in lambda x: x.float(), lambda x: x[:, :-1], lambda x: torch.softmax(x, -1), lambda x: x / 2:
        with pytest.raises((AttributeError, RuntimeError), match="keep_logits=True"):
            use(ours.logits)
    assert models[0](**batch("right"), return_dict=False)[0].item() == pytest.approx(theirs.loss.item())
    for model in copy.deepcopy(models[0]).eval(), fused.accelerate(models[0], keep_logits=True):
        torch.testing.assert_close(model(**batch("right")).logits, theirs.logits, rtol=1e-4, atol=1e-4)


def test_whole_sequences_are_not_searched_for_packing(monkeypatch):
    """That search waits for the GPU."""
    model = fused.accelerate(tiny("llama"))
    monkeypatch.setattr(transformers.masking_utils, "find_packed_sequence_indices", None)
    assert model(**batch(), num_items_in_batch=5).loss > 0


@pytest.mark.parametrize(
    "setting", [{"output_hidden_states": True}, {"use_cache": True}, {"is_causal": False}], ids=str
)
def test_settings_of_the_body_are_obeyed(setting):
    ids = batch()["input_ids"]
    for models, keywords in (pair("llama", **setting), {}), (pair("llama"), setting):
        ours, theirs = (model.model(ids, **keywords) for model in models)
        assert ours.keys() == theirs.keys()
        torch.testing.assert_close(ours[0], theirs[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, device, attention_calls):
    ours, theirs = pair("qwen3", device)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_gradients(ours, theirs, batch("packed", device))
    assert len(attention_calls) == 4


@pytest.mark.parametrize(
    "changes", [{"attention_dropout": 0.5}, {"hidden_act": "gelu", "mlp_bias": True, "attention_bias": True}], ids=str
)
def test_what_we_lack_is_left_to_transformers(changes):
    ours, theirs = pair("llama", **changes)
    theirs.set_attn_implementation("sdpa")
    assert_same_gradients(ours, theirs, batch("left"))
    assert_same_gradients(ours.double(), theirs.double(), batch("left"))


def test_a_mask_of_the_callers_own():
    mask = torch.randn(2, 1, LENGTH, LENGTH)
    assert_same_gradients(*pair("llama"), batch() | {"attention_mask": mask})


def test_every_hook_runs():
    ours, theirs = pair("qwen3", num_hidden_layers=1)
    for name, module in theirs.named_modules():
        if name.endswith(("proj", "norm", "act_fn", "mlp", "lm_head")):
            hooks = [each.register_forward_hook(lambda _, x, y: y * 1.5) for each in (module, ours.get_submodule(name))]
            assert_same_gradients(ours, theirs, batch())
            for each in hooks:
                each.remove()


def test_a_changed_class_or_loss_is_kept(monkeypatch):
    before, source = pair("llama"), transformers.models.llama.modeling_llama
    monkeypatch.setattr(source.LlamaRMSNorm, "forward", lambda self, x: x * self.weight)
    monkeypatch.setattr(source.LlamaMLP, "forward", lambda self, x: self.down_proj(self.up_proj(x) - self.gate_proj(x)))
    monkeypatch.setattr(source, "apply_rotary_pos_emb", lambda q, k, *_: (q, k))
    for models in before, pair("llama"):
        for model in models:
            model.loss_function = lambda logits, **_: logits.square().mean()
        assert_same_gradients(*models, batch())


@pytest.mark.parametrize("first", ["ours", "peft"])
def test_lora(first, device):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        )

    model = tiny("qwen3", device)
    ours = adapted(fused.accelerate(model)) if first == "ours" else fused.accelerate(adapted(model))
    assert_same_gradients(ours, adapted(tiny("qwen3", device)), batch("right", device))


class Doubling(torch.Tensor):
    """A weight that has its own idea of a linear layer, as torchao's quantised ones do."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        if function is torch.nn.functional.linear:
            return 2 * arguments[0] @ arguments[1].as_subclass(torch.Tensor).T
        return super().__torch_function__(function, types, arguments, keywords)


def test_weights_of_another_librarys_kind():
    models = pair("llama", tie_word_embeddings=False)
    for layer in (each for model in models for each in model.modules() if isinstance(each, torch.nn.Linear)):
        layer.weight = torch.nn.Parameter(layer.weight.detach().as_subclass(Doubling), requires_grad=False)
    assert_same_gradients(*models, batch())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "right"])
def test_torch_compile_takes_the_whole_model(kind, device):
    ours, theirs = pair("qwen3", device)
    ours.compile(backend="aot_eager")
    assert_same_gradients(ours, theirs, batch(kind, device))


@pytest.mark.slow
def test_a_published_model(device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    except OSError as problem:
        pytest.skip(f"the model cannot be downloaded: {problem}")
    ours, tokenizer = fused.accelerate(copy.deepcopy(theirs)), transformers.AutoTokenizer.from_pretrained(name)
    texts = ["The capital of France is", "Once upon a time, in a land far away, there lived"]
    inputs = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt").to(device)
    assert torch.equal(*(each.generate(**inputs, max_new_tokens=8, do_sample=False) for each in (ours, theirs)))
    labels = inputs.input_ids.masked_fill(inputs.attention_mask.cumsum(1) < 2, -100)
    assert_same_gradients(ours.train(), theirs.train(), {**inputs, "labels": labels}, 1e-3)


def test_other_models_are_refused():
    with pytest.raises(TypeError, match='attn_implementation="workbench"'):
        fused.accelerate(tiny("gemma2"))


@pytest.mark.parametrize("kind", ["plain", "left", "packed"])
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_our_attention_alone(family, kind, device, attention_calls):
    options = {"attn_pdrop": 0.0, "scale_attn_by_inverse_layer_idx": True}
    options = options if family == "gpt2" else {"attn_logit_softcapping": 0.3, "sliding_window": 4}
    ours, theirs = tiny(family, device, **options), tiny(family, device, **options)
    ours.set_attn_implementation("workbench")
    assert_same_gradients(ours, theirs, batch(kind, device))
    assert len(attention_calls) == 2


def test_a_soft_cap_holds_where_we_hand_over():
    ours, theirs = (tiny("gemma2", attn_logit_softcapping=0.3, attention_dropout=0.5) for _ in range(2))
    ours.set_attn_implementation("workbench")
    for kind in "plain", "right":
        assert_same_gradients(ours, theirs, batch(kind))


def test_an_encoder_with_padding(attention_calls):
    config = transformers.BertConfig(**SIZES, attention_probs_dropout_prob=0.0)
    theirs = transformers.BertForMaskedLM(config)
    (ours := copy.deepcopy(theirs)).set_attn_implementation("workbench")
    assert_same_gradients(ours, theirs, batch("right"))
    assert [each["causal"] for each in attention_calls] == [False, False]


def test_a_tensor_that_nobody_would_read_is_refused():
    (model := tiny("gpt2")).set_attn_implementation("workbench")
    with pytest.raises(ValueError, match="indices"):
        model(**batch(), indices=torch.zeros(1))
