"""Rules and distributions that are drawn on the device, and where their random numbers come from."""

import dataclasses

import numpy as np
import pytest
from scipy import stats

from tests.spiking import models
from workbench import spiking
from workbench.spiking import Normal, Uniform
from workbench.spiking.examples import microcircuit

RULES = spiking.FixedInDegree(7), spiking.FixedOutDegree(7), spiking.FixedProbability(0.3), spiking.FixedTotal(200)


def network(pre=30, post=20, seed=0):
    net = spiking.Network(dt_ms=0.1, seed=seed)
    net.population("a", pre, model=spiking.LIF)
    net.population("b", post, model=spiking.LIF)
    return net


def connected(net, pre="a", post="b", **columns):
    net.connect(pre, post, **{"weights": 1} | columns)
    return net.projections[-1]


def matrix(projection, shape):
    counts = np.zeros(shape, int)
    np.add.at(counts, (projection.sources, projection.targets), 1)
    return counts


@pytest.mark.parametrize("degree", [0, 1, 19, 299])
def test_fixed_degrees_have_different_partners(degree):
    net = network(300)
    for rule, axis in ((spiking.FixedOutDegree, 1), (spiking.FixedInDegree, 0)):
        counts = matrix(connected(net, "a", "a", rule=rule(degree, self_connections=False)), (300, 300))
        assert (counts.sum(axis) == degree).all() and counts.max() <= 1 and not counts.trace()
    with pytest.raises(ValueError, match="different partners"):
        connected(net, rule=spiking.FixedOutDegree(21))


@pytest.mark.parametrize("choices", [3, 17])
def test_every_pair_of_partners_is_as_likely(choices):
    first, second = connected(network(50_000, choices), rule=spiking.FixedOutDegree(2)).targets.reshape(-1, 2).T
    counts = np.bincount(first * choices + second, minlength=choices**2).reshape(choices, choices)
    assert stats.chisquare(counts[~np.eye(choices, dtype=bool)]).pvalue > 1e-3


def test_fixed_total_and_probability_are_even():
    net = network(300, 200)
    total = matrix(connected(net, rule=spiking.FixedTotal(600_000)), (300, 200))
    assert total.sum() == 600_000 and 1e-3 < stats.chisquare(total.ravel()).pvalue < 1 - 1e-3
    chance = matrix(connected(net, rule=spiking.FixedProbability(0.25)), (300, 200))
    assert chance.max() == 1 and abs(chance.mean() - 0.25) < 0.007
    assert chance.sum(0).var() == pytest.approx(300 * 0.1875, rel=0.35)
    assert chance.sum(1).var() == pytest.approx(200 * 0.1875, rel=0.35)
    assert not matrix(
        connected(net, "a", "a", rule=spiking.FixedTotal(9000, self_connections=False)), (300, 300)
    ).trace()


def test_distributions():
    net, rule = network(), spiking.FixedTotal(50_000)
    cut = connected(net, rule=rule, weights=Normal(3, 2, low=0, high=8), delays_ms=Uniform(0.05, 0.45))
    assert stats.kstest(cut.weights, stats.truncnorm(-1.5, 2.5, 3, 2).cdf).pvalue > 1e-3
    assert stats.chisquare(np.bincount(cut.delays)[1:]).pvalue > 1e-3 and set(cut.delays) == {1, 2, 3, 4}
    assert abs(np.corrcoef(cut.weights, cut.delays)[0, 1]) < 0.02
    negative = connected(net, rule=rule, weights=Uniform(1, 2), inhibitory=True).weights
    assert stats.kstest(negative, stats.uniform(-2, 1).cdf).pvalue > 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("rule", [*RULES, spiking.AllToAll()], ids=repr)
def test_a_gpu_draws_what_the_host_does(rule):
    made = connected(network(3000, 2000), rule=rule, weights=Normal(1, 2, low=0))
    for found, wanted in zip(made.pairs.part(0, len(made), 0), made.pairs.listed(), strict=True):
        assert np.array_equal(found.get(), wanted)
    assert np.array_equal(made.given_weights.values(0, len(made), np.float32, 0).get(), made.weights)


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_each_source_of_randomness_has_its_own_stream(rule):
    def drawn(net, rule=rule, weights=Uniform(0, 1)):  # noqa: B008
        made = connected(net, rule=rule, weights=weights)
        return (made.sources * 20 + made.targets).tolist(), made.weights[:100].tolist()

    net, grown = network(), network()
    connected(grown, "b", "a", rule=rule)
    first = drawn(net)
    assert first == drawn(grown)
    for other in (drawn(net), drawn(network(seed=1))):
        assert first[0] != other[0] and first[1] != other[1]
    seeded = dataclasses.replace(rule, seed=0), Uniform(0, 1, seed=0)
    assert drawn(net, *seeded) == drawn(network(seed=1), *seeded)


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_an_integer_network_is_wired_like_any_other(rule, device):
    net, other = spiking.Network(), network()
    net.population("a", 30, threshold=[1] + [99] * 29, potential=[1] + [0] * 29)
    net.population("b", 20, threshold=99)
    first, second = (matrix(connected(net, rule=rule), (30, 20)) for _ in range(2))
    assert np.array_equal(first, matrix(connected(other, rule=rule), (30, 20))) and not np.array_equal(first, second)
    sim = spiking.Simulator(net, device)
    sim.run(2)
    assert np.array_equal(sim.potential("b"), first[0] + second[0])


def test_weights_are_required():
    with pytest.raises(TypeError, match="needs weights="):
        network().connect("a", "b", rule=spiking.AllToAll())


def test_synapses_are_read_back_in_their_order(device):
    net = models.network()
    net.population("p", 3, model=spiking.LIF)
    weights = np.arange(9).reshape(3, 3) / 4
    connected(
        net, "p", "p", rule=spiking.AllToAll(), weights=weights, delays_ms=lambda i, j: 0.05 + (i + j) / 10, name="pp"
    )
    sim = spiking.Simulator(net, device)
    assert sim.synapses("pp").values.tolist() == [[i, j, weights[i, j], 1 + i + j] for i, j in np.ndindex(3, 3)]
    assert sim.synapses(0).equals(sim.synapses("pp"))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"delays_ms": 0.04}, "rounds to 0 steps"),
        ({"delays_ms": Normal(1.5, 0.75)}, "low="),
        ({"delays_ms": 200}, "limit is 1,023"),
        ({"delays": 1.5}, "whole numbers"),
        ({"delays": 2, "delays_ms": 2}, "takes the place"),
        ({"weights": np.inf}, "finite"),
        ({"weights": [1, 2]}, "one for each synapse"),
        ({"plasticity": "stdp"}, "STDP"),
    ],
)
def test_bad_synapses_are_refused(columns, message):
    with pytest.raises((TypeError, ValueError), match=message):
        connected(network(), rule=spiking.AllToAll(), **columns)


def test_impossible_requests_are_refused_at_once():
    with pytest.raises(ValueError, match="a thousandth"):
        Normal(-350, 35, low=0)
    net = network(10**6, 10**6)
    with pytest.raises(ValueError, match="at most 4,294,967,295"):
        connected(net, rule=spiking.FixedProbability(0.5))
    with pytest.raises(MemoryError, match="smaller batch"):
        spiking.Simulator(net, "cpu", batch=10**6)


def test_the_microcircuit_has_the_published_numbers(reference_data):
    import json

    published, design = (
        json.loads((reference_data / "data" / "microcircuit.json").read_text()),
        microcircuit.Design(1, "dc"),
    )
    assert design.synapse_counts.tolist() == published["synapse_counts"]
    np.testing.assert_allclose(design.weights_pA, published["weight_mean_pA"])
    np.testing.assert_allclose(design.currents_pA, published["dc_pA"])
    wanted = (1 - 0.1**0.5) * np.add(published["dc_pA"], published["mean_recurrent_current_pA"])
    np.testing.assert_allclose(microcircuit.Design(0.1).currents_pA, wanted, rtol=1e-5)
