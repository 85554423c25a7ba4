import numpy as np
import pytest
from scipy import stats

from tests.tensor.reference import DTYPES, host, normal
from workbench import launch, tensor
from workbench.device import resolve
from workbench.tensor.ops.argmax import _argmax
from workbench.tensor.ops.sampling import _sample
from workbench_kernels.tensor.philox import philox

INF, NAN = np.inf, np.nan
KNOWN_LOGITS = [1, 3, 2, 2, -INF, 0, 2, 3]
# Temperature, k, p, and the tokens for counters 0 to 9 with the seeds 42 and 2^63 + 42.
KNOWN_ANSWERS = [
    (1, None, None, "3166717212", "3771613132"),
    (2, None, None, "3266716212", "3672613032"),
    (1, 3, None, "2177717111", "2771712122"),
    (1, None, 0.8, "2177717212", "3771713122"),
    (0.5, 5, 0.9, "2177717111", "3771713122"),
]


def random_bits(seed, counter):
    with np.errstate(over="ignore"):
        words = philox(np.uint64(seed), np.uint64(counter), np.uint64(0))
    return int(words[1]) << 32 | int(words[0])


def kept_shares(logits, temperature=1.0, top_k=None, top_p=None):
    """Each token's probability, by sorting, in float64."""
    order = np.argsort(-logits, kind="stable")[:top_k]
    weights = np.exp((logits[order] - logits.max()) / float(np.float32(temperature)))
    if top_p is not None:
        weights[1:] *= np.cumsum(weights)[:-1] < top_p * weights.sum()
    shares = np.zeros(len(logits))
    shares[order] = weights / weights.sum()
    return shares


def assert_drawn_rightly(logits, temperature=1.0, top_k=None, top_p=None):
    """The last bit of exp varies, so a token's interval is widened by 1e-6, and p may be off by as much."""
    seeds = 2**63 + np.arange(len(logits), dtype=np.uint64)
    tokens = tensor.to_numpy(tensor.sample(logits, seeds, temperature, top_k, top_p, counter=5))
    for row, seed, token in zip(host(logits), seeds, tokens, strict=True):
        point = random_bits(seed, 5) / 2**64
        nearby = [None] if top_p is None else top_p + np.linspace(-1e-6, 1e-6, 5)
        candidates = (kept_shares(row, temperature, top_k, each) for each in nearby)
        assert any(
            shares[token] > 0 and shares[:token].sum() - 1e-6 <= point <= shares[: token + 1].sum() + 1e-6
            for shares in candidates
        )


def draws(logits, device, count=200, *arguments, **options):
    rows = tensor.array(np.tile(np.array(logits, np.float32), (count, 1)), device=device)
    return tensor.to_numpy(tensor.sample(rows, np.arange(count), *arguments, **options))


def test_random_bits_are_the_published_ones():
    assert (random_bits(0, 0), random_bits(42, 1)) == (0xE169C58D6627E8D5, 0x53BA6CFDFCDB2127)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("temperature", "top_k", "top_p", "first", "second"), KNOWN_ANSWERS)
def test_known_answers(device, dtype, temperature, top_k, top_p, first, second):
    logits = tensor.array([KNOWN_LOGITS] * 2, dtype, device)
    steps = [tensor.sample(logits, [42, 2**63 + 42], temperature, top_k, top_p, n) for n in range(10)]
    assert ["".join(map(str, row)) for row in np.array([*map(tensor.to_numpy, steps)]).T] == [first, second]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("width", [1, 3, 65, 577, 4097, 50257, 262145])
def test_matches_sorting(device, dtype, width):
    logits = normal((3 if width > 5000 else 9, width), dtype, device, scale=3)
    for settings in [(1, None, None), (0.7, 50, None), (1, None, 0.9), (1.5, 3000, 0.6)]:
        assert_drawn_rightly(logits, *settings)


@pytest.mark.parametrize("temperature", [1e-30, 1e-5, 1e4, 3e38])
def test_extreme_temperatures(device, temperature):
    logits = normal((5, 9001), "float32", device, scale=8)
    for cuts in [(None, None), (4000, None), (None, 0.37), (7, 0.6)]:
        assert_drawn_rightly(logits, temperature, *cuts)


def test_thousands_of_ties_keep_exactly_the_first(device):
    logits = np.zeros(5000)
    logits[1::2], logits[-1] = -0.0, 1e-3
    assert set(draws(logits, device, top_k=4)) == {0, 1, 2, 4999}
    assert_drawn_rightly(tensor.array([logits] * 9, "bfloat16", device), top_k=3001, top_p=0.7)


@pytest.mark.parametrize(
    ("top_p", "kept"), [(0, {0}), (0.25, {0}), (0.5, {0, 1}), (0.51, {0, 1, 2}), (1, {0, 1, 2, 3})]
)
def test_no_token_is_added_after_p_is_met_exactly(device, top_p, kept):
    assert set(draws([0, 0, 0, 0], device, top_p=top_p)) == kept


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"min_p": 0}, {0, 1, 2, 3}),
        ({"min_p": 0.3}, {0, 1, 3}),
        ({"min_p": 0.3, "temperature": 0.5}, {1, 3}),
        ({"min_p": 1}, {1, 3}),
        # Top-p comes first. After min-p it would have kept only two.
        ({"min_p": 0.3, "top_p": 0.75}, {0, 1, 3}),
    ],
)
def test_min_p_is_a_share_of_the_likeliest_after_the_temperature(device, options, kept):
    assert set(draws(np.log([2, 4, 1, 4]), device, 60, **options)) == kept


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}])
def test_settings_that_mean_argmax(device, options):
    assert set(draws(KNOWN_LOGITS, device, **options)) == {1}


def test_very_negative_logits(device):
    assert set(draws([-1e30, -INF, -1e30], device)) == {0, 2}
    assert set(draws([-INF] * 3000 + [-5, -5] + [-INF] * 3000, device, 40, top_k=50, top_p=0.99)) == {3000, 3001}


def test_a_masked_token_is_not_drawn_at_either_end_of_the_random_range(device):
    seeds = np.arange(1 << 20, dtype=np.uint64)
    with np.errstate(over="ignore"):
        high_words = philox(seeds, np.zeros_like(seeds), np.zeros_like(seeds))[1]
    logits = tensor.array([[-INF, -40, 0, 0, -40, -INF]] * 2, "float32", device)
    assert tensor.to_numpy(tensor.sample(logits, [high_words.argmin(), high_words.argmax()])).tolist() == [2, 3]


@pytest.mark.parametrize("varying", ["seed", "counter"])
def test_frequencies(device, varying):
    settings, logits = (0.8, 6, 0.97), np.array(KNOWN_LOGITS, float)
    if varying == "seed":
        tokens = draws(logits, device, 4000, *settings)
    else:
        row = tensor.array(logits, device=device)
        tokens = [tensor.to_numpy(tensor.sample(row, 7, *settings, counter=n)) for n in range(600)]
    counts, shares = np.bincount(tokens, minlength=8), kept_shares(logits, *settings)
    assert not counts[shares == 0].any()
    assert stats.chisquare(counts[shares > 0], shares[shares > 0] * len(tokens)).pvalue > 1e-3


def test_a_row_draws_the_same_alone_and_in_any_layout(device):
    logits, seeds = normal((6, 1001), "bfloat16", device), [2**64 - 1 - (row << 40) for row in range(6)]
    together = tensor.to_numpy(tensor.sample(logits, seeds, top_p=0.9)).tolist()
    assert [int(tensor.to_numpy(tensor.sample(logits[i], seeds[i], top_p=0.9))) for i in range(6)] == together
    by_column = tensor.array(host(logits).T, "bfloat16", device).T.reshape(2, 3, 1001)
    on_device = tensor.array(np.array(seeds, np.uint64).reshape(2, 3), device=device)
    assert tensor.to_numpy(tensor.sample(by_column, on_device, top_p=0.9)).ravel().tolist() == together


def test_every_bit_of_the_seed_and_the_counter_counts(device):
    flat = tensor.zeros((65, 50257), device=device)
    seeds = [0] + [1 << bit for bit in range(64)]
    assert tensor.to_numpy(tensor.sample(flat, seeds)).tolist() == [random_bits(s, 0) * 50257 >> 64 for s in seeds]
    for counter in (2**32, 2**64 - 1):
        assert tensor.to_numpy(tensor.sample(flat[0], 3, counter=counter)) == random_bits(3, counter) * 50257 >> 64


def test_a_graph_reads_its_counter_anew(device):
    logits, counter = tensor.array([KNOWN_LOGITS], device=device), tensor.zeros((), "uint64", device)
    token, drawn = tensor.zeros(1, "int32", device), ""
    with launch.capture(device) as graph:
        tensor.sample(logits, [42], counter=counter, out=token)
    for n in range(10):
        counter.fill(n)
        graph.replay()
        drawn += str(tensor.to_numpy(token)[0])
    assert drawn == KNOWN_ANSWERS[0][3]


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_bad_row_is_an_error_and_spoils_no_other(device, temperature):
    logits = tensor.array([[0, NAN], [INF, 0], [-INF, -INF], [-INF, 1]], "float32", device)
    with pytest.raises(ValueError, match="holds NaN"):
        tensor.sample(logits, [0] * 4, temperature)
    assert tensor.to_numpy(tensor.sample(logits, [0] * 4, temperature, check=False)).tolist() == [-1, -1, -1, 1]
    with pytest.raises(ValueError, match="holds NaN"):
        tensor.check()
    tensor.check()


def test_no_rows(device):
    assert tensor.sample(tensor.zeros((0, 5), device=device), []).shape == (0,)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"temperature": -1}, ValueError),
        ({"temperature": INF}, ValueError),
        ({"temperature": NAN}, ValueError),
        ({"top_k": 0}, ValueError),
        ({"top_k": 2.0}, TypeError),
        ({"top_p": 1.5}, ValueError),
        ({"min_p": -0.1}, ValueError),
        ({"counter": -1}, ValueError),
        ({"seeds": [1, 2]}, ValueError),
        ({"seeds": [2**64]}, ValueError),
        ({"seeds": [1.0]}, TypeError),
        ({"logits": np.zeros((1, 0), np.float32)}, ValueError),
        ({"logits": np.broadcast_to(np.float32(0), (1, 2**23 + 1))}, ValueError),
    ],
)
def test_wrong_arguments_are_refused_by_name(options, error):
    with pytest.raises(error, match=next(iter(options))):
        tensor.sample(**{"logits": np.zeros((1, 4), np.float32), "seeds": [0]} | options)


@pytest.mark.gpu
def test_the_last_rows_of_over_two_billion_logits():
    if resolve("cuda").memory_bytes < 12e9:
        pytest.skip("needs 12 GB on the GPU")
    last = normal((2, 50257), "bfloat16", "cuda", scale=3)
    logits = tensor.zeros((2**31 // 50257 + 3, 50257), "bfloat16", "cuda")
    tensor.copy(last, logits[-2:])
    seeds = np.arange(len(logits))
    np.testing.assert_array_equal(host(tensor.argmax(logits)[-2:]), host(last).argmax(1))
    drawn = tensor.sample(logits, seeds, top_k=50, top_p=0.9)
    np.testing.assert_array_equal(host(drawn[-2:]), host(tensor.sample(last, seeds[-2:], top_k=50, top_p=0.9)))


@pytest.mark.parametrize(
    "arch", ["sm_86", *(pytest.param(each, marks=pytest.mark.slow) for each in ("sm_75", "sm_90", "sm_120"))]
)
def test_the_kernels_compile_cleanly(compiles_cleanly, arch):
    logits, seeds, words = np.zeros((1, 8), np.float32), np.zeros(1, np.uint64), np.zeros(1, np.int32)
    compiles_cleanly(_argmax, logits, words)
    compiles_cleanly(_sample, logits, seeds, words, None, 0, 1.0, 5, 0.9, 1.0, words, allow=["double-precision"])
