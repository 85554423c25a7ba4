"""Connection rules, input encoders and the conversion of ReLU networks."""

import functools

import numpy as np
import pytest
import scipy.sparse

from workbench import spiking


def connected(rule, pre="a", post="b", **columns):
    net = spiking.Network()
    net.population("a", 60)
    net.population("b", 40)
    net.connect(pre, post, rule=rule, **{"weights": 1} | columns)
    return net.projections[0]


def adjacency(projection, values=1):
    matrix = np.zeros((60, 60 if projection.post == "a" else 40), int)
    np.add.at(matrix, (projection.sources, projection.targets), values)
    return matrix


def test_matrices_dense_and_sparse():
    matrix = np.random.default_rng(0).integers(-2, 3, (60, 40))
    dense = connected(spiking.AllToAll(), weights=matrix, delays=abs(matrix) + 1)
    sparse = connected(spiking.SparseMatrix(scipy.sparse.csc_array(matrix)), weights=None)
    assert (len(dense), len(sparse)) == (2400, np.count_nonzero(matrix))
    assert np.array_equal(dense.delays, abs(dense.weights) + 1)
    for each in (dense, sparse):
        assert np.array_equal(adjacency(each, each.weights), matrix)
    with pytest.raises(ValueError, match=r"\[60, 40\], got \[40, 60\]"):
        connected(spiking.AllToAll(), weights=matrix.T)
    with pytest.raises(ValueError, match=r"\[60, 40\], got \[40, 60\]"):
        connected(spiking.SparseMatrix(scipy.sparse.csr_matrix(matrix.T)))


def test_one_to_one_with_weights_from_a_function():
    projection = connected(spiking.OneToOne(), post="a", weights=lambda sources, targets: sources + targets)
    assert np.array_equal(adjacency(projection, projection.weights), np.diag(2 * np.arange(60)))
    with pytest.raises(ValueError, match="60 and 40"):
        connected(spiking.OneToOne())


@pytest.mark.parametrize("degree", [0, 7, 30, 40])
@pytest.mark.parametrize(("rule", "axis"), [(spiking.FixedInDegree, 0), (spiking.FixedOutDegree, 1)])
def test_fixed_degrees_have_no_repeats(rule, axis, degree):
    matrix = adjacency(connected(rule(degree, seed=3)))
    assert (matrix.sum(axis) == degree).all() and matrix.max() <= 1
    with pytest.raises(ValueError, match="there are 59"):
        connected(rule(60, self_connections=False), post="a")


@pytest.mark.parametrize(
    ("rule", "amount"), [(spiking.FixedInDegree, 6), (spiking.FixedOutDegree, 4), (spiking.FixedProbability, 0.1)]
)
def test_random_rules_are_seeded_and_even(rule, amount):
    draws = np.array([adjacency(connected(rule(amount, seed=seed))) for seed in range(100)])
    assert np.array_equal(draws[5], adjacency(connected(rule(amount, seed=5))))
    assert not np.array_equal(draws[0], draws[1])
    # Each mean is over at least 4,000 pairs, so this is five standard deviations.
    assert np.allclose(draws.mean((0, 1)), 0.1, atol=0.024) and np.allclose(draws.mean((0, 2)), 0.1, atol=0.024)


@pytest.mark.parametrize(
    "rule",
    [
        spiking.AllToAll(self_connections=False),
        spiking.FixedInDegree(59, self_connections=False),
        spiking.FixedOutDegree(59, self_connections=False),
        spiking.FixedProbability(1, self_connections=False),
    ],
)
def test_self_connections_can_be_left_out(rule):
    assert np.array_equal(adjacency(connected(rule, post="a")), 1 - np.eye(60))


def test_probability_at_its_ends():
    assert len(connected(spiking.FixedProbability(0))) == len(connected(spiking.FixedProbability(1e-300))) == 0
    with pytest.raises(ValueError, match="probability"):
        spiking.FixedProbability(1.5)


def test_rate_code_is_even_and_exact():
    rows = spiking.rate_coded_spikes([0, 0.25, 1], 8)
    assert [rows[rows[:, 1] == line, 0].tolist() for line in range(3)] == [[], [1, 5], list(range(8))]
    assert spiking.rate_coded_spikes([[0, 1], [1, 0]], 2).tolist() == [[0, 0, 1], [0, 1, 1], [1, 0, 0], [1, 1, 0]]


def test_poisson_counts_have_the_binomial_mean_and_variance():
    counts = np.bincount(spiking.poisson_spikes(np.full(2000, 0.1), 100, seed=1)[:, 1])
    assert counts.mean() == pytest.approx(10, abs=0.3) and counts.var() == pytest.approx(9, abs=1.2)
    assert not np.array_equal(spiking.poisson_spikes([0.5], 50, seed=1), spiking.poisson_spikes([0.5], 50, seed=2))


def test_poisson_spikes_without_a_seed_are_fresh():
    assert not np.array_equal(spiking.poisson_spikes([0.5], 200), spiking.poisson_spikes([0.5], 200))


@pytest.mark.parametrize("encode", [functools.partial(spiking.poisson_spikes, seed=0), spiking.rate_coded_spikes])
def test_encoders_continue_where_they_left_off(encode):
    rates = [0.1, 0.7, 0.33]
    assert np.array_equal(np.concatenate([encode(rates, 13), encode(rates, 27, first_step=13)]), encode(rates, 40))
    for bad in ([20], [-0.1], [np.nan]):
        with pytest.raises(ValueError, match="from 0 to 1"):
            encode(bad, 5)


@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
@pytest.mark.parametrize("hidden", [(64,), (64, 32)])
def test_converted_digit_classifier_is_within_a_point_at_32_steps(hidden, device):
    pytest.importorskip("sklearn")
    from sklearn import datasets, model_selection, neural_network
    from threadpoolctl import threadpool_limits

    images, labels = datasets.load_digits(return_X_y=True)
    train, test, train_labels, test_labels = model_selection.train_test_split(images / 16, labels, random_state=0)
    with threadpool_limits(1):
        source = neural_network.MLPClassifier(hidden, learning_rate_init=0.01, max_iter=60, random_state=0)
        source.fit(train, train_labels)
    net = spiking.from_relu(zip(source.coefs_, source.intercepts_, strict=True), train)
    assert max(abs(each.weights).max() for each in net.projections) <= 127
    assert (net.classify(test, 32, device=device) == test_labels).mean() >= source.score(test, test_labels) - 0.01


def test_conversion_keeps_the_winner_among_negative_outputs_and_a_dead_neuron():
    layers = [(np.array([[1.0, 0, -1], [0, 1, -1]]), None), (np.eye(3, 2), [-50, -50])]
    samples = [[200, 20], [10, 90], [120, 140]]
    assert spiking.from_relu(layers, samples).classify(samples, device="cpu").tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("layers", "samples", "message"),
    [
        ([(np.ones((3, 2)), np.ones(3))], [[1, 1]], "transpose"),
        ([(np.ones((2, 3)), None), (np.ones((2, 3)), None)], [[1, 1]], r"layers\[1\] must have weights \[3, outputs\]"),
        ([(np.ones((2, 3)), None)], [[1, -1]], "negative"),
        ([(np.ones((2, 3)), None)], [[1, 1, 1]], r"\[n, 2\]"),
        ([(np.full((2, 3), np.nan), None)], [[1, 1]], "finite"),
        ([], [[1, 1]], "at least one"),
    ],
)
def test_conversion_names_what_is_wrong(layers, samples, message):
    with pytest.raises(ValueError, match=message):
        spiking.from_relu(layers, samples)


def test_one_logit_is_not_classified_as_always_zero():
    w, samples = np.array([[1.0], [-1.0]]), [[1, 0], [0, 1]]
    with pytest.raises(ValueError, match="an output for each class"):
        spiking.from_relu([(w, None)], samples).classify(samples, device="cpu")
    assert spiking.from_relu([(np.hstack([-w, w]), None)], samples).classify(samples, device="cpu").tolist() == [1, 0]
