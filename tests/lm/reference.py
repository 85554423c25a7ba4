"""Small models and texts, and the same model in PyTorch in float64."""

import dataclasses
import json

import numpy as np
import pytest

from workbench import lm, tensor

TEXT = "".join(f"{n} times {n % 7} is {n * (n % 7)}.\n" for n in range(200))
# Wide initial weights make every part of the model matter to its logits.
TINY = lm.Config(
    hidden_size=64,
    intermediate_size=88,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=64,
    initializer_range=0.1,
    rms_norm_eps=1e-3,
    rope_theta=500.0,
)
# No width is a multiple of a vector, so this takes none of the fast paths.
AWKWARD = dataclasses.replace(TINY, vocab_size=261, hidden_size=21, intermediate_size=37, head_dim=6)


def make_model(device, config=TINY, dtype="float32", **changes):
    model, random = lm.Model(dataclasses.replace(config, **changes), dtype, device), np.random.default_rng(0)
    for gain in (each for each in model.weights().values() if each.ndim == 1):
        gain[...] = tensor.array(random.uniform(0.5, 1.5, gain.shape), dtype, device)
    return model


def random_ids(model, *shape, seed=0):
    return np.random.default_rng(seed).integers(model.config.vocab_size, size=shape)


def host(x):
    return tensor.to_numpy(x).astype(np.float64)


def error(got, reference):
    """Relative to the reference's norm."""
    reference = np.asarray(reference.detach().cpu() if hasattr(reference, "detach") else reference, np.float64)
    return np.linalg.norm(host(got) - reference) / np.linalg.norm(reference)


def exact_weights(model):
    torch = pytest.importorskip("torch")
    return {name: torch.tensor(host(each), requires_grad=True) for name, each in model.weights().items()}


def exact_logits(config, weights, ids, drop=lambda site, x: x, activation=None):
    import torch
    from torch.nn import functional

    def norm(x, name):
        return functional.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], config.rms_norm_eps)

    def project(x, name):
        return functional.linear(x, weights[f"{name}.weight"])

    def rotate(x):
        pairs = torch.arange(0, config.head_dim, 2, dtype=torch.float64)
        angles = torch.outer(torch.arange(x.shape[-2]).double(), config.rope_theta ** (-pairs / config.head_dim))
        turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], -1)

    x = drop(0, weights["model.embed_tokens.weight"][torch.tensor(ids).long()])
    for index in range(config.num_hidden_layers):
        at = f"model.layers.{index}."
        h = norm(x, at + "input_layernorm")
        q, k, v = (
            project(h, f"{at}self_attn.{name}_proj").unflatten(-1, (-1, config.head_dim)).transpose(-2, -3)
            for name in "qkv"
        )
        attended = functional.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
        x = x + drop(2 * index + 1, project(attended.transpose(-2, -3).flatten(-2), at + "self_attn.o_proj"))
        h = norm(x, at + "post_attention_layernorm")
        hidden = (activation or functional.silu)(project(h, at + "mlp.gate_proj")) * project(h, at + "mlp.up_proj")
        x = x + drop(2 * index + 2, project(hidden, at + "mlp.down_proj"))
    return project(norm(x, "model.norm"), "model.embed_tokens" if config.tie_word_embeddings else "lm_head")


def exact_loss(config, weights, ids, targets, **options):
    import torch

    logits = exact_logits(config, weights, ids, **options)
    return torch.nn.functional.cross_entropy(logits.flatten(0, -2), torch.tensor(targets).long().flatten())


CHATML = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def chat(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": each} for i, each in enumerate(contents)]


def chat_model(device, template=CHATML, **options):
    model = make_model(device, **options)
    model.tokenizer.chat_template = template
    return model


def json_lines(records):
    return "".join(json.dumps(each) + "\n" for each in records)
