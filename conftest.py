"""What every test, and every notebook run under nbval, shares."""

import os
import signal
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
from hypothesis import settings

from workbench.device import gpu_problem

ROOT = Path(__file__).parent

# Notebook kernels and child processes do not see pytest's own path setting.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "kernels"), os.getenv("PYTHONPATH")]))

# ONNX Runtime otherwise reports its use over the network.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# A shell starts background jobs with Ctrl-C ignored, and the tests of interrupts would then wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Start each notebook in an empty folder, so that its runs neither join nor reuse the user's."""
    if nbval := sys.modules.get("nbval.plugin"):
        scratch, start = tempfile.TemporaryDirectory(ignore_cleanup_errors=True), nbval.RunningKernel
        config.add_cleanup(scratch.cleanup)
        nbval.RunningKernel = lambda name, cwd, **options: start(name, tempfile.mkdtemp(dir=scratch.name), **options)


def pytest_runtest_setup(item):
    from workbench_kernels.compiling.compat import compiler_problem

    if item.get_closest_marker("gpu") and (problem := gpu_problem()):
        pytest.skip(f"needs a GPU: {problem}")
    if item.get_closest_marker("compiler") and (problem := compiler_problem()):
        pytest.skip(f"needs the CUDA compiler: {problem}")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(
    params=["sm_90", *(pytest.param(each, marks=pytest.mark.slow) for each in ("sm_75", "sm_80", "sm_120"))]
)
def arch(request):
    return request.param


@pytest.fixture
def compiles_cleanly(arch):
    """Asserts that a kernel compiles for these (NumPy) arguments with no spill, local memory or stray float64."""
    from tests.architectures import lints_of
    from workbench_kernels.compiling.compat import compiler_problem

    if problem := compiler_problem():
        pytest.skip(f"needs the CUDA compiler: {problem}")

    def check(kernel, *arguments, allow=()):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            report = kernel.report(*arguments, arch=arch)
        assert not report.unknown
        assert kernel._source.snapshot.is_cacheable
        assert not {lint: why for lint, why in report.lints.items() if lint not in allow}
        assert not {where: why for where, why in lints_of(kernel, report).items() if where[1] not in allow}
        return report

    return check


@pytest.fixture(scope="session")
def reference_data():
    """A folder beside the checkout with the full `vectors/` and `data/`, which are too large to keep here."""
    folder = Path(os.getenv("WORKBENCH_REFERENCE_DATA", ROOT.parent / "shared"))
    if not (folder / "vectors").is_dir():
        pytest.skip("the full reference data is not here")
    return folder
