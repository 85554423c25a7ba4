import math
import warnings

import numpy as np
import pytest
from numba import cuda

from tests.launch.samples import axpy
from workbench import launch
from workbench.launch import Const, InOut, LintError, LintWarning, intrinsics, kernel, load_ptx, report
from workbench.launch._compile.binary import Binary
from workbench.launch._compile.options import LINTS, Options

pytestmark = pytest.mark.compiler
X = np.ones(64, np.float32)


def tenth(x: InOut[np.float32]):
    x[0] += np.float32(1)
    if x[0] < 3:
        x[1] *= 0.1


def test_a_clean_kernel_has_figures_and_no_lints(compiles_cleanly):
    found = compiles_cleanly(axpy, 1, X, X)
    unchecked = compiles_cleanly(kernel(axpy._source.function, boundscheck=False), 1, X, X)
    assert 0 < unchecked.registers <= min(32, found.registers)
    assert (found.spill_bytes, found.stack_bytes, found.shared_bytes) == (0, 0, 0)
    assert ".entry axpy" in found.ptx


def test_a_float64_literal_is_traced_to_its_line():
    found = kernel(tenth).report(X)
    assert list(found.lints) == ["double-precision"]
    assert found.lints["double-precision"].endswith("x[1] *= 0.1\n    0.1 is float64; write np.float32(0.1)")
    assert "x[1] *= 0.1" in found._repr_html_()


def test_double_precision_in_the_maths_library_is_charged_to_the_caller():
    @kernel
    def sine(x: InOut[np.float32]):
        x[0] = math.sin(x[0])

    assert "math.sin(x[0])" in sine.report(X).lints["double-precision"]


def test_declared_float64_is_quiet_but_a_float_constant_is_not():
    def declared(scale: np.float64, x: InOut[np.float32]):
        x[0] *= scale

    def slipped_in(scale: Const[float], x: InOut[np.float32]):
        x[0] *= scale

    found = kernel(declared).report(0.1, X)
    assert not found.lints
    assert "double-precision: not checked, since scale is float64" in str(found)
    assert "Const[np.float32]" in kernel(slipped_in).report(0.1, X).lints["double-precision"]


def test_float64_is_traced_back_to_where_it_first_appears():
    @kernel
    def mean(x: InOut[np.float32]):
        total = 0.0
        for i in range(x.size):
            total += x[i] * np.float32(0.5)
        x[0] = total
        x[1] = 3 * x[2] + x[3]
        x[4] += x.size / 7

    assert [
        line.partition(": ")[2] or line.strip() for line in mean.report(X).lints["double-precision"].splitlines()[1:]
    ] == [
        "total = 0.0",
        "0.0 is float64; write np.float32(0.0)",
        "x[1] = 3 * x[2] + x[3]",
        "an integer makes float32 arithmetic float64; put np.float32(...) around the integer",
        "x[4] += x.size / 7",
        "dividing integers gives float64; use //, or put np.float32(...) around both",
    ]


@pytest.mark.parametrize("arch", ["sm_86", "sm_90", "sm_120"])
def test_static_shared_memory_is_the_same_on_every_card(arch):
    @kernel
    def swap(x: InOut[np.float32]):
        tile = cuda.shared.array(64, np.float32)
        tile[cuda.threadIdx.x] = x[cuda.threadIdx.x]
        cuda.syncthreads()
        x[cuda.threadIdx.x] = tile[cuda.threadIdx.x ^ 1]

    assert swap.report(X, arch=arch).shared_bytes == 256


def test_a_local_array_is_not_a_spill():
    @kernel
    def indexed(x: InOut[np.float32]):
        scratch = cuda.local.array(64, np.float32)
        for i in range(x.size):
            scratch[i] = x[i]
        x[0] = scratch[np.int32(x[1])]

    found = indexed.report(X)
    assert list(found.lints) == ["local-memory"]
    assert "scratch[i] = x[i]" in found.lints["local-memory"]
    assert (found.stack_bytes, found.spill_bytes) == (256, 0)


def test_spills_are_counted():
    @kernel(max_threads=1024, min_blocks=2)
    def crowded(x: InOut[np.float32]):
        held = cuda.local.array(64, np.float32)
        for i in intrinsics.unrolled(64):
            held[i] = x[i]
        cuda.syncthreads()
        for i in intrinsics.unrolled(64):
            x[63 - i] = held[i]

    found = crowded.report(X)
    assert found.registers == 32
    assert found.spill_bytes > 0
    assert "register-spills" in found.lints


RECURSIVE = """.version 8.0
.target sm_80
.address_size 64
.func descend(.param .b64 p) {
  .reg .b64 a; .reg .b32 n; .reg .pred done;
  ld.param.b64 a, [p]; atom.global.add.u32 n, [a], -1; setp.eq.u32 done, n, 0; @done ret;
  { .param .b64 q; st.param.b64 [q], a; call descend, (q); }
  st.global.u32 [a], n; ret;
}
.visible .entry top(.param .u64 x) {
  .reg .b64 a; ld.param.u64 a, [x];
  { .param .b64 q; st.param.b64 [q], a; call descend, (q); }
  ret;
}"""


def test_recursion_has_no_static_stack():
    assert "dynamic-stack" in load_ptx(RECURSIVE, "top", [InOut[np.float32]]).report(X).lints


def test_a_launch_compiles_once_for_a_lint_that_is_allowed(empty_cache):
    made = kernel(tenth, lints={"double-precision": "allow"})
    with launch.dry_run() as launches:
        made.launch(X.copy(), grid=1, block=1)
    assert "double-precision" in launches[0].report().lints
    assert made.cache_info().compiles == 1
    assert "x[1] *= 0.1" in made.report(X, arch="sm_90").lints["double-precision"]


def test_levels(device):
    x = X.copy()
    with pytest.raises(LintError, match="tenth: double-precision is denied"):
        kernel(tenth, lints={"double-precision": "deny"}).launch(x, grid=1, block=1, device=device)
    assert np.array_equal(x, X)
    made = kernel(tenth)
    with pytest.warns(LintWarning, match="double-precision"):
        made.launch(x, grid=1, block=1, device=device)
    with warnings.catch_warnings():
        warnings.simplefilter("error", LintWarning)
        made.launch(x, grid=1, block=1, device=device)
        kernel(tenth, lints={"double-precision": "allow"}).launch(x, grid=1, block=1, device=device)
    assert x[0] == 4


def test_a_lint_without_evidence_is_unknown_and_does_not_pass_a_denial():
    found = report.analyse("<b>", 90, [], Binary("k", "", "", b""), None)
    assert set(found.unknown) == set(LINTS) - {"double-precision", "serialized-wgmma"}
    assert "register-spills: unknown" in str(found)
    assert "<b>" not in found._repr_html_()
    with pytest.raises(LintError, match="unknown"):
        report.enforce(found, Options(lints={"register-spills": "deny"}))


@pytest.mark.gpu
def test_occupancy_with_a_device():
    assert axpy.report(1, X, X).occupancy == 1.0
    assert axpy.report(1, X, X, block=32).occupancy < 1.0


def test_lints_must_be_a_dict():
    with pytest.raises(TypeError, match="lints must be a dict"):
        kernel(lints="deny")


def test_with_literals_on_the_lint_names_the_real_cause_at_the_users_line(device):
    @kernel(literals="data", lints={"local-memory": "allow"})
    def waves(x: InOut[np.float32]):
        x[0] = 0.5 * math.sin(x[0])
        x[1] = round(x[1])
        x[2] = abs(complex(x[2], 1) * 2j / 3 + 0.5)

    with pytest.warns(LintWarning) as caught:
        waves.launch(np.ones(3, np.float32), grid=1, block=1, device=device)
    message = str(caught[0].message)
    assert caught[0].filename == __file__
    assert "fastmath=True" in message and "rintf" in message
    assert "literals" not in message and "0.5 is" not in message and "x[2]" not in message
