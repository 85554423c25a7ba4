"""Each way of taking a decoding step gives the logits of the whole forward pass."""

import dataclasses
import math
from types import SimpleNamespace

import numpy as np
import pytest

from tests.lm.reference import AWKWARD, TINY, error, host, make_model, random_ids
from workbench import lm, tensor
from workbench.device import resolve
from workbench.launch._compile import variants
from workbench.lm._generation import decoders, kv_cache, persistent, steps
from workbench.lm._generation.persistent import PersistentStep
from workbench.lm._generation.request import Request, Sampling
from workbench.lm._generation.steps import ForwardStep, MatrixVectorStep
from workbench.lm._ids import similar_lengths

PLAIN = dataclasses.replace(TINY, vocab_size=261, intermediate_size=96, max_position_embeddings=8192)
# Every feature at once, with seven query heads to a group, and an MLP wider than a slot of the persistent kernel.
FEATURED = dataclasses.replace(
    PLAIN,
    intermediate_size=1056,
    num_attention_heads=14,
    num_key_value_heads=2,
    head_dim=128,
    initializer_range=0.03,
    attention_bias=True,
    mlp_bias=True,
    qk_norm=True,
    sliding_window=300,
    layer_types=("sliding_attention", "full_attention"),
    rope_scaling={"rope_type": "linear", "factor": 2.0},
)
ODD_HEADS = dataclasses.replace(PLAIN, num_attention_heads=3, num_key_value_heads=3, head_dim=96, sliding_window=1)
# A block has several tiles of each matrix, and in a large batch several tasks, and inputs that come in pieces.
WIDE = dataclasses.replace(
    PLAIN,
    hidden_size=2336,
    intermediate_size=3296,
    num_attention_heads=17,
    num_key_value_heads=17,
    initializer_range=0.02,
)
CONFIGS = {"plain": PLAIN, "featured": FEATURED, "odd heads": ODD_HEADS, "awkward": AWKWARD}
# The two sides round their 16-bit activations at different places.
TOLERANCES = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}


def assert_steps_match(model, lengths, count=4):
    prompts = [random_ids(model, length, seed=length).astype(np.int32) for length in lengths]
    request = Request(prompts, count, np.arange(len(prompts), dtype=np.uint64), Sampling(temperature=5.0))
    decoder = decoders.CachedDecoder(model._transformer, request)
    # Whatever an earlier request left in the cache must not matter.
    if model.config.head_dim % 8 == 0:
        for each in (decoder._cache.keys, decoder._cache.values):
            each.view(np.uint8).fill(0xFF)
    for _ in range(2):
        drawn = np.array(list(decoder.decode(request)))
        for row, prompt in enumerate(prompts):
            wanted = host(model.logits([*prompt, *drawn[:-1, row]])[-1])
            assert error(decoder._sampler.logits[row], wanted) < TOLERANCES[model.dtype.name]


def require_step(monkeypatch, step, model, sequences):
    if not step.supports(model._transformer, sequences):
        assert model.device.capability != 90
        pytest.skip("needs sm_90")
    monkeypatch.setattr(steps, "STEPS", [step])


@pytest.mark.parametrize("config", CONFIGS)
def test_the_forward_step(device, monkeypatch, config):
    monkeypatch.setattr(steps, "STEPS", [ForwardStep])
    assert_steps_match(make_model(device, CONFIGS[config]), [1, 298, 2, 40, 200])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("step", "config", "dtype", "sequences"),
    [
        (PersistentStep, "plain", "bfloat16", 1),
        (PersistentStep, "plain", "bfloat16", 9),
        (PersistentStep, "featured", "float16", 3),
        (PersistentStep, "featured", "float16", 32),
        (PersistentStep, "odd heads", "float16", 8),
        (PersistentStep, "wide", "float16", 1),
        (PersistentStep, "wide", "float16", 17),
        (MatrixVectorStep, "plain", "bfloat16", 1),
        (MatrixVectorStep, "featured", "float32", 3),
        (ForwardStep, "featured", "float16", 3),
        (ForwardStep, "awkward", "float16", 8),
    ],
)
def test_short_and_split_contexts_on_a_gpu(monkeypatch, step, config, dtype, sequences):
    model = make_model("cuda", (CONFIGS | {"wide": WIDE})[config], dtype, max_position_embeddings=8192)
    require_step(monkeypatch, step, model, sequences)
    for first in (1, 255, 511, 5000):
        assert_steps_match(model, [first, 700, 17, 2, 1100, 33, 64, 300, *range(3, 27)][:sequences])


@tensor.elementwise
def cubic(x):
    """With fast maths, a negative number to a power would be NaN. The loop has it compiled with checks."""
    total = math.tanh(x)
    for power in (2.0, 3.0):
        total += 0.05 * x**power
    return total


@pytest.mark.gpu
@pytest.mark.parametrize("step", [PersistentStep, MatrixVectorStep])
def test_the_fused_steps_take_a_users_activation(monkeypatch, step):
    model = lm.Model(PLAIN, "float16", "cuda", activation=cubic)
    require_step(monkeypatch, step, model, 2)
    assert_steps_match(model, [5, 40])


@pytest.mark.gpu
def test_other_batches_and_prompt_lengths_compile_nothing(monkeypatch):
    model = make_model("cuda", PLAIN, "bfloat16", head_dim=64)
    require_step(monkeypatch, PersistentStep, model, 1)
    model.generate([1, 2, 3], 2)
    monkeypatch.setattr(variants.Variant, "__init__", lambda *_: pytest.fail("another variant was loaded"))
    for shape in [(1, 40), (1, 300), (2, 5), (3, 5), (20, 17)]:
        model.generate(random_ids(model, *shape), 2)


def test_prompts_are_grouped_with_bounded_padding_and_size():
    assert list(similar_lengths([3, 0, 100, 90, 4, 2, 1], 1000)) == [[2, 3, 4], [0, 5, 6]]
    assert list(similar_lengths([50, 50, 500, 50], 100)) == [[2], [0, 1], [3]]


def greedy_by_whole_passes(model, prompt, count):
    text = list(prompt)
    for _ in range(count):
        text.append(int(host(model.logits(text))[-1].argmax()))
    return text[len(prompt) :]


SLOPE = 3.0


def test_a_users_activation_is_followed_after_an_edit_too(device, monkeypatch):
    @tensor.elementwise
    def leaky(x):
        return max(x, 0) + SLOPE * min(x, 0)

    model = lm.Model(TINY, device=device, activation=leaky)
    before = model.generate([1, 2], 6)
    assert before == greedy_by_whole_passes(model, [1, 2], 6)
    monkeypatch.setitem(globals(), "SLOPE", -3.0)
    assert before != model.generate([1, 2], 6) == greedy_by_whole_passes(model, [1, 2], 6)


def test_decoding_without_a_cache(device, monkeypatch):
    model, prompts = make_model(device), [[5, 6, 7, 8], [9]]
    monkeypatch.setattr(decoders.CachedDecoder, "supports", lambda model: False)
    assert model.generate(prompts, 5) == [greedy_by_whole_passes(model, each, 5) for each in prompts]


def test_the_steps_are_tested_with_every_feature_that_a_config_has():
    """The fused steps repeat the architecture, so a new feature must reach them or be refused by their `supports`."""
    default = lm.Config()
    untested = {name for name, value in vars(FEATURED).items() if value == getattr(default, name)}
    # attention_bias includes qkv_bias, and tying only changes which array the output projection is.
    assert untested == {"qkv_bias", "tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id"}


def on_an_h200(config, dtype):
    device = dataclasses.replace(resolve("cpu"), name="cuda:0", processors=132, capability=90, max_shared_bytes=232448)
    return SimpleNamespace(config=config, device=device, dtype=tensor.as_dtype(dtype), activation=None)


def zeros(rank, dtype):
    return np.zeros((8,) * rank, tensor.as_dtype(dtype))


@pytest.mark.parametrize(
    ("width", "mlp_width", "heads", "groups", "head_width", "most"),
    [
        (576, 1536, 9, 3, 64, 32),
        (896, 4864, 14, 2, 64, 32),
        (1024, 3072, 16, 8, 128, 32),
        (4096, 14336, 32, 8, 128, 13),
    ],
    ids=["SmolLM2", "Qwen2.5", "Qwen3", "Mistral"],
)
def test_the_persistent_kernel_serves_published_shapes(width, mlp_width, heads, groups, head_width, most):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": groups, "head_dim": head_width}
    config = lm.Config(hidden_size=width, intermediate_size=mlp_width, num_hidden_layers=32, **sizes)
    assert all(PersistentStep.supports(on_an_h200(config, "bfloat16"), sequences) for sequences in range(1, most + 1))
    assert not PersistentStep.supports(on_an_h200(config, "float32"), 1)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_90"])
def test_the_persistent_kernel_compiles_cleanly(compiles_cleanly, arch):
    model, caches = on_an_h200(PLAIN, "bfloat16"), [zeros(5, "bfloat16")] * 2
    inputs = zeros(1, "bfloat16"), zeros(1, "int64"), 1e-5, 1024, zeros(3, "float32"), zeros(1, "int32")
    outputs = *caches, zeros(1, "uint32"), zeros(5, "uint32"), zeros(2, "float32")
    step, lengths = persistent.decode_kernel(tensor.silu.on_gpu), persistent.shared_lengths(model, 1)
    compiles_cleanly(step, persistent.make_dims(model), *inputs, *outputs, *lengths)


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "dtype"), [("sm_75", "float16"), ("sm_86", "bfloat16")])
def test_the_other_kernels_compile_cleanly_for_older_cards(compiles_cleanly, arch, dtype):
    vector, matrix, keys, rows = zeros(1, dtype), zeros(2, dtype), zeros(4, dtype), zeros(2, "float32")
    integers, floats = zeros(1, "int32"), zeros(3, "float32")
    layout = kv_cache._layout(on_an_h200(FEATURED, dtype), 64, 256)
    new_position = rows, vector, vector, 1e-5, floats, integers, 300
    compiles_cleanly(kv_cache._extend_and_attend, layout, *new_position, keys, keys, rows, floats, integers, 8, 8)
    compiles_cleanly(kv_cache._store_prompts, layout, zeros(3, dtype), integers, keys, keys, 4)
    compiles_cleanly(steps._project, rows, vector, 1e-5, matrix, vector, rows, 576)
    compiles_cleanly(steps._project_gated(tensor.silu.on_gpu), rows, vector, 1e-5, matrix, None, rows, 576)
    compiles_cleanly(steps._add_projection, rows, matrix, None, rows, 1536)
    compiles_cleanly(steps._embed, matrix, integers, rows)
    compiles_cleanly(decoders._penalise_repeats, rows, zeros(2, "uint8"), integers, 1.1)
    compiles_cleanly(decoders._advance, integers, integers, zeros(1, "int64"), zeros(2, "int32"))
