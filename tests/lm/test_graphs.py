"""Recorded graphs give what the plain forward pass does, and none outlives the code that it recorded."""

import numpy as np
import pytest

from tests.lm.reference import TEXT, TINY, error, exact_logits, exact_weights, make_model, random_ids
from workbench import launch, lm, tensor
from workbench.lm._generation.decoders import CachedDecoder
from workbench.lm._generation.request import Request, Sampling
from workbench.lm._graphs import GraphCache


@pytest.fixture
def recordings(monkeypatch):
    """The calls that have been recorded."""
    calls, record = [], launch.record
    monkeypatch.setattr(launch, "record", lambda call, **options: calls.append(call) or record(call, **options))
    return calls


def test_the_least_recently_used_graph_goes_first(device, recordings):
    graphs, x = GraphCache(make_model(device)._transformer, capacity=2), tensor.zeros(4, device=device)
    counts = []
    for key in "abacab":
        graphs.get(key, lambda: lambda: tensor.add(x, x, out=x))
        counts.append(len(recordings))
    assert counts == [1, 2, 2, 3, 3, 4]


def test_replayed_logits_follow_new_ids_and_changed_weights(device, recordings):
    """These lengths share one padded pass, which is replayed from the third call on."""
    model, results = make_model(device), []
    model._scorer._uses_graphs = True
    for seed, length in enumerate((40, 40, 33, 64, 40)):
        model.weights()["model.norm.weight"][seed] = 3
        ids = random_ids(model, 2, length, seed=seed)
        results.append((model.logits(ids), exact_logits(model.config, exact_weights(model), ids)))
    assert max(error(*pair) for pair in results) < 1e-5 and len(recordings) == 1


def test_more_shapes_than_can_be_kept_are_not_recorded_over_and_over(recordings):
    model = make_model("cpu")
    model._scorer._uses_graphs = True
    for sequences in [*range(1, 18)] * 3:
        model.logits(random_ids(model, sequences, 2))
    assert not recordings


def test_every_graph_is_recorded_again_once_it_is_stale(device, recordings, monkeypatch):
    model, prompts = lm.Model(TINY, device=device), [[5, 6, 7, 8], [9, 1, 2]]
    trainer = lm.Trainer(model, TEXT, batch=2, context=16, lr=0)
    request = Request([np.int32(each) for each in prompts], 5, np.zeros(2, np.uint64), Sampling())
    decoder, wanted = CachedDecoder(model._transformer, request), model.generate(prompts, 5)
    model._scorer._uses_graphs = decoder._prefill._uses_graphs = True

    def recorded_by_each_use():
        counts = []
        for use in (lambda: trainer.run(1), lambda: model.logits([1, 2]), lambda: list(decoder.decode(request))):
            recordings.clear()
            result = use()
            counts.append(len(recordings))
        assert np.transpose(result).tolist() == wanted
        return counts

    for _ in range(3):
        recorded_by_each_use()
    assert recorded_by_each_use() == [0, 0, 0]
    monkeypatch.setattr(launch.Graph, "is_current", lambda graph: False)
    # The CPU records the update apart from the gradient. A decoder records its step and its prompts' pass.
    assert recorded_by_each_use() == [1 if model.device.is_gpu else 2, 1, 2]
