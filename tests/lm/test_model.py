import dataclasses

import numpy as np
import pytest

from tests.lm.reference import (
    AWKWARD,
    TINY,
    error,
    exact_logits,
    exact_loss,
    exact_weights,
    host,
    make_model,
    random_ids,
)
from workbench import lm

# Errors of a whole tensor. The 16-bit ones are eight of the type's steps, for some twenty roundings in a row.
TOLERANCE = {"float32": 1e-5, "float16": 8 * 2**-10, "bfloat16": 8 * 2**-7}


@pytest.mark.parametrize(
    ("config", "dtype", "tied"),
    [(TINY, "float32", False), (TINY, "bfloat16", True), (TINY, "float16", False), (AWKWARD, "float32", True)],
)
def test_logits_and_gradients_match_pytorch(device, config, dtype, tied):
    model = make_model(device, config, dtype, tie_word_embeddings=tied)
    ids, weights = random_ids(model, 3, 38), exact_weights(model)
    assert error(model.logits(ids), exact_logits(model.config, weights, ids)) < TOLERANCE[dtype]

    wanted = exact_loss(model.config, weights, ids[:, :-1], ids[:, 1:])
    wanted.backward()
    loss, gradients = model.gradients(ids)
    assert loss == pytest.approx(wanted.item(), rel=TOLERANCE[dtype] / 8)
    errors = {name: error(gradients[name], each.grad) for name, each in weights.items()}
    assert max(errors.values()) < TOLERANCE[dtype], errors


def test_text_lists_and_arrays_give_the_same_logits(device):
    model = make_model(device)
    logits = host(model.logits("né"))
    assert logits.shape == (3, 256)
    for ids in ([110, 195, 169], np.array([110, 195, 169], np.uint8)):
        np.testing.assert_array_equal(host(model.logits(ids)), logits)
    assert model.logits([]).shape == (0, 256)


def test_a_seed_means_the_same_weights_on_every_device(device):
    def embedding(device, seed):
        return host(lm.Model(TINY, device=device, seed=seed).weights()["model.embed_tokens.weight"])

    np.testing.assert_array_equal(embedding(device, 1), embedding("cpu", 1))
    assert (embedding(device, 1) != embedding(device, 2)).all()
    assert embedding(device, 1).std() == pytest.approx(TINY.initializer_range, rel=0.03)


@pytest.mark.parametrize(
    ("ids", "kind", "message"),
    [
        ([0, 256], ValueError, "token 256, but the vocabulary is 0 to 255"),
        ([-1], ValueError, "token -1"),
        ([2**32], ValueError, "token 4294967296"),
        ([0.5], TypeError, "integer token ids"),
        (None, TypeError, "integer token ids"),
        ([[1], [1, 2]], ValueError, "different lengths"),
        ([0] * 2049, ValueError, "max_position_embeddings is 2,048"),
    ],
)
def test_wrong_ids_are_refused(ids, kind, message):
    with pytest.raises(kind, match=message):
        make_model("cpu").logits(ids)


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_size": 0},
        {"hidden_size": 100},
        {"num_hidden_layers": 1.5},
        {"num_key_value_heads": 4},
        {"head_dim": 7},
        {"rope_theta": 0},
        {"tie_word_embeddings": "yes"},
    ],
)
def test_a_wrong_configuration_is_refused_by_name(change):
    with pytest.raises((TypeError, ValueError), match=next(iter(change))):
        lm.Config(**change)


def test_a_model_that_cannot_fit_is_refused_at_once():
    with pytest.raises(MemoryError, match="smaller model"):
        lm.Model(dataclasses.replace(TINY, num_hidden_layers=10**10), device="cpu")
