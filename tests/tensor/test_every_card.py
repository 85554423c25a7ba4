"""No operation gives a lint warning on any supported card. The kernels are those that each card's wrappers choose."""

import pytest

from tests.architectures import COMPILED, lints_of
from tests.tensor.test_on_the_simulator import OPERATIONS, Inputs
from workbench import launch, tensor

pytestmark = [pytest.mark.slow, pytest.mark.compiler]


def attention(make, queries):
    q, k, v = make.normal(1, 4, queries, 64), make.normal(1, 2, 300, 64), make.normal(1, 2, 300, 64)
    log_sum_exp = make.normal(1, 4, queries, dtype="float32")
    out = tensor.attention(q, k, v, log_sum_exp=log_sum_exp)
    if queries > 1:
        tensor.attention_backward(make.normal(*q.shape), q, k, v, out, log_sum_exp)


WORK = {name: run for name, (run, quick_dtype, _) in OPERATIONS.items() if quick_dtype} | {
    "attention": lambda make: attention(make, 300),
    "one_query": lambda make: attention(make, 1),
    "copy": lambda make: tensor.copy(make.normal().T, make.normal().T.copy()),
}


@pytest.mark.parametrize("arch", COMPILED)
@pytest.mark.parametrize("name", WORK)
def test_no_lint_fires(name, arch):
    with launch.dry_run(arch) as launches:
        WORK[name](Inputs("float16" if arch == "sm_75" else "bfloat16", 4096))
    assert launches
    assert {each.kernel.name: lints for each in launches if (lints := lints_of(each.kernel, each.report()))} == {}
