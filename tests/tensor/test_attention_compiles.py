"""With no GPU: which of attention's methods each card gets, that they compile cleanly, and their simulated results."""

import math

import numpy as np
import pytest

from tests.tensor.attention_cases import assert_all_close, both_passes, expected, inputs
from tests.tensor.reference import host
from workbench import launch, tensor
from workbench.device import Device
from workbench.tensor.ops._attention import hopper

pytestmark = pytest.mark.compiler


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def launches(arch, dtype, queries, width):
    """Of the forward pass, and with many queries the backward pass too."""
    q, k = (tensor.zeros((1, heads, length, width), dtype, "cpu") for heads, length in ((2, queries), (1, 2000)))
    saved = tensor.zeros(q.shape[:-1], "float32", "cpu")
    with launch.dry_run(arch) as made:
        tensor.attention(q, k, k, log_sum_exp=saved)
        if queries > 1:
            tensor.attention_backward(q, q, k, k, q, saved)
    return made


def modules_of(made):
    return {each.kernel._source.function.__module__.rpartition(".")[2] for each in made}


@pytest.mark.parametrize(
    ("arch", "dtype", "queries", "width", "module"),
    [
        ("sm_90", "bfloat16", 1, 128, "split_keys"),
        ("sm_90", "float32", 1, 128, "split_keys_general"),
        ("sm_90", "bfloat16", 500, 72, "hopper_forward"),
        ("sm_90", "bfloat16", 500, 32, "mma_forward"),
        ("sm_90", "float32", 500, 64, "general"),
        ("sm_120", "bfloat16", 500, 128, "mma_forward"),
        ("sm_86", "bfloat16", 500, 256, "mma_forward"),
        ("sm_75", "float16", 500, 128, "mma_forward"),
        ("sm_75", "float16", 500, 256, "general"),
        ("sm_75", "bfloat16", 500, 64, "general"),
    ],
)
def test_the_method_for_each_card(arch, dtype, queries, width, module):
    assert launches(arch, dtype, queries, width)[0].kernel._source.function.__module__.endswith(f".{module}")


@pytest.mark.parametrize(
    ("dtype", "queries", "width"),
    [
        ("bfloat16", 2000, 64),
        slow("bfloat16", 2000, 128),
        slow("float16", 50, 64),
        slow("float16", 50, 128),
        slow("bfloat16", 50, 192),
        slow("bfloat16", 50, 256),
    ],
)
def test_hopper_kernels_neither_spill_nor_serialise(monkeypatch, dtype, queries, width):
    if not hopper.attend.variant(width, queries)[0].plain.runs_on(Device("cuda:0", "", 0, 1, 90)):
        pytest.skip("needs ptxas")
    monkeypatch.setattr(hopper, "_is_large", lambda call: queries > 1000)
    for report in (each.report() for each in launches("sm_90", dtype, queries, width)):
        assert not report.lints and not report.unknown
        assert "wgmma.mma_async" in report.ptx or report.name in ("find_deltas", "round_sums")


@pytest.mark.parametrize(
    ("arch", "dtype", "queries", "width"),
    [
        slow("sm_80", "bfloat16", 1, 128),
        slow("sm_80", "bfloat16", 50, 64),
        slow("sm_75", "float16", 1, 64),
        slow("sm_75", "float16", 50, 128),
        slow("sm_86", "bfloat16", 50, 256),
        slow("sm_120", "float32", 50, 3),
    ],
)
def test_other_cards_kernels_spill_little_and_have_no_other_lint(arch, dtype, queries, width):
    for report in (each.report() for each in launches(arch, dtype, queries, width)):
        assert set(report.lints) <= {"register-spills", "local-memory"} and not report.unknown
        assert report.spill_bytes < (256 if width <= 64 else 1024)


@pytest.mark.slow
def test_a_variant_gets_the_quick_instructions_and_is_kept_on_disk():
    def modify(score, batch, head, query, key, slopes):
        return 30 * math.tanh(score / 30) - slopes[head] * (query - key + 1)

    x = tensor.zeros((1, 2, 100, 32), "float16", "cpu")
    with launch.dry_run("sm_80") as made:
        tensor.attention(x, x, x, score_mod=modify, score_args=(np.ones(2, np.float32),))
    code = made[0].report().ptx
    assert "tanh.approx" in code and "f32.s64" not in code and ".f64" not in code
    assert made[0].kernel._source.snapshot.is_cacheable


@pytest.mark.slow
def test_a_mask_that_ignores_the_head_is_searched_once_and_hidden_tiles_are_never_read():
    q, k, v, _ = inputs(1, 4, 2, 64, 640, 8, "float32", "cpu")
    keywords = {"mask_mod": lambda batch, head, query, key: key >= 576}
    wanted = tensor.attention(q, k[:, :, 576:], v[:, :, 576:])
    v[:, :, :576] = np.nan
    assert_all_close([tensor.attention(q, k, v, **keywords)], [host(wanted)])
    with launch.dry_run() as made:
        tensor.attention(q, k, v, **keywords)
    assert made[0].grid == (1, 1, 1)


def test_rope_compiles_cleanly():
    with launch.dry_run() as made:
        tensor.rope(tensor.zeros((4, 64), "bfloat16", "cpu"), tensor.rope_table(4, 64, device="cpu"))
    assert [each.report().lints for each in made] == [{}]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "width", "module"), [("float32", 40, "split_keys_general"), ("bfloat16", 64, "split_keys")]
)
def test_split_keys_on_the_simulator(dtype, width, module):
    q, k, v, d_out = inputs(2, 4, 2, 2, 600, width, dtype, "cpu")
    with launch.dry_run(simulate=True) as made:
        out = tensor.attention(q, k, v, window=520, lengths=np.array([1, 550], np.int32))
    assert len(made) == 2 and module in modules_of(made)
    assert_all_close([out], expected(q, k, v, d_out, window=520, lengths=[1, 550])[:1])


@pytest.mark.slow
def test_general_kernels_on_the_simulator():
    arrays = inputs(2, 2, 1, 70, 150, 9, "float32", "cpu")
    with launch.dry_run(simulate=True) as made:
        results = both_passes(*arrays, "cpu", window=90, lengths=np.array([150, 33], np.int32))
    assert made
    assert_all_close(results, expected(*arrays, window=90, lengths=[150, 33]))


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "dtype", "width"), [("sm_80", "bfloat16", 48), ("sm_75", "float16", 128)])
def test_mma_kernels_on_the_simulator(arch, dtype, width):
    arrays = inputs(2, 2, 1, 70, 150, width, dtype, "cpu")
    with launch.dry_run(arch, simulate=True) as made:
        results = both_passes(*arrays, "cpu", window=90, lengths=np.array([150, 33], np.int32))
    assert {"mma_forward", "mma_backward"} <= modules_of(made)
    assert_all_close(results, expected(*arrays, window=90, lengths=[150, 33]))


@pytest.mark.slow
def test_other_widths_are_padded_for_the_tensor_cores():
    arrays, table = inputs(1, 2, 1, 70, 90, 20, "bfloat16", "cpu"), tensor.rope_table(90, 20, device="cpu")
    with launch.dry_run("sm_80", simulate=True) as made:
        results = both_passes(*arrays, "cpu", rope_table=table)
    assert {"mma_forward", "mma_backward"} <= modules_of(made)
    assert_all_close(results, map(host, both_passes(*arrays, "cpu", rope_table=table)))


def test_mma_kernels_agree_with_the_cpu_loops():
    arrays = inputs(1, 2, 1, 70, 90, 32, "bfloat16", "cpu")
    with launch.dry_run("sm_80", simulate=True) as made:
        results = both_passes(*arrays, "cpu")
    assert modules_of(made) == {"mma_forward", "mma_backward"}
    assert_all_close(results, map(host, both_passes(*arrays, "cpu")))
