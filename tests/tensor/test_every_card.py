"""No operation gives a lint warning on any supported card. The kernels are those that each card's wrappers choose."""

import pytest

from tests.architectures import lints_of
from tests.tensor.test_on_the_simulator import OPERATIONS, Inputs
from workbench import launch, tensor

pytestmark = [pytest.mark.slow, pytest.mark.compiler]


# Attention and sampling are slow to compile, and their own tests take them through the cards. So does
# test_compilation.py for the others on sm_90.
WORK = {name: run for name, (run, quick_dtype, _) in OPERATIONS.items() if quick_dtype and name != "sample"}
WORK["copy"] = lambda make: tensor.copy(make.normal().T, make.normal().T.copy())
CASES = [(name, arch) for name in WORK for arch in ("sm_75", "sm_80", "sm_120")] + [("sample", "sm_80")]


@pytest.mark.parametrize(("name", "arch"), CASES)
def test_no_lint_fires(name, arch):
    with launch.dry_run(arch) as launches:
        (WORK.get(name) or OPERATIONS[name][0])(Inputs("float16" if arch == "sm_75" else "bfloat16", 4096))
    assert launches
    assert {each.kernel.name: lints for each in launches if (lints := lints_of(each.kernel, each.report()))} == {}
