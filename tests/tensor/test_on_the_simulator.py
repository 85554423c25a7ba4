"""The CUDA kernels, run with no GPU: through their real wrappers, on the simulator, against the CPU's own loops.

The CPU's loops are separate code, which the other tests hold to PyTorch. So a wrong edit to a kernel fails here.
"""

import numpy as np
import pytest

from tests.tensor.reference import assert_close, host
from workbench import launch, tensor
from workbench.device import simulator_problem

pytestmark = pytest.mark.skipif(simulator_problem() is not None, reason=str(simulator_problem()))
ROWS = 5


class Inputs:
    """The same arrays for the same dtype and width."""

    def __init__(self, dtype, width):
        self.dtype, self.width, self._random = dtype, width, np.random.default_rng(width)

    def normal(self, *shape, dtype=None):
        values = 3 * self._random.standard_normal(shape or (ROWS, self.width))
        return values.astype(tensor.as_dtype(dtype or self.dtype))

    def weight(self):
        return self.normal(self.width)

    def ids(self, stop):
        return self._random.integers(0, stop, ROWS)

    def probabilities(self):
        weights = np.exp(host(self.normal()))
        return (weights / weights.sum(-1, keepdims=True)).astype(tensor.as_dtype(self.dtype))


def adamw(make):
    weights, m, v = make.normal(), make.normal(dtype="float32"), np.square(make.normal(dtype="float32"))
    master = None if make.dtype == "float32" else weights.astype(np.float32)
    tensor.adamw_step(weights, make.normal(), m, v, step=3, lr=0.1, master=master)
    return weights, m, v


def clipping(make):
    gradients = [make.normal(), make.weight()]
    return tensor.clip_gradients(gradients, 1.0), *gradients


def fused_cross_entropy(make):
    logits = make.normal()
    return tensor.fused_cross_entropy(logits, make.ids(make.width)), logits


def sample(**cuts):
    return lambda make: tensor.sample(make.normal(), np.arange(ROWS), 1.5, **cuts)


def rope(make):
    return tensor.rope(make.normal(1, ROWS, 2, 64), tensor.rope_table(16, 64, device="cpu"))


# Each operation, with the dtype and width at which `make test` runs it. The slow tests run it at the others.
OPERATIONS = {
    "swiglu": (lambda make: tensor.swiglu(make.normal(), make.normal()), "bfloat16", 200),
    "swiglu_backward": (lambda make: tensor.swiglu_backward(*(make.normal() for _ in range(3))), "float16", 200),
    "softmax": (lambda make: tensor.softmax(make.normal()), "float32", 1003),
    "softmax_backward": (lambda make: tensor.softmax_backward(make.normal(), make.probabilities()), "float32", 200),
    "add_rmsnorm": (lambda make: tensor.add_rmsnorm(make.normal(), make.normal(), make.weight()), "float32", 200),
    "rmsnorm_backward": (
        lambda make: tensor.rmsnorm_backward(make.normal(), make.normal(), make.weight()),
        "float32",
        200,
    ),
    "fused_cross_entropy": (fused_cross_entropy, "float32", 200),
    "dropout": (lambda make: tensor.dropout(make.normal(), 0.3, seed=1), "float32", 200),
    "sample": (sample(top_k=40, top_p=0.9), "float32", 1003),
    "adamw": (adamw, "bfloat16", 200),
    "clipping": (clipping, "float32", 200),
    "argmax": (lambda make: tensor.argmax(make.normal()), "float16", 1003),
    "embedding": (lambda make: tensor.embedding(make.normal(), make.ids(ROWS)), "float32", 200),
    "embedding_backward": (lambda make: tensor.embedding_backward(make.normal(), make.ids(3), 4), "float32", 200),
    "rope": (rope, "float32", 200),
    "log_softmax": (lambda make: tensor.log_softmax(make.normal()), None, None),
    "log_softmax_backward": (lambda make: tensor.log_softmax_backward(make.normal(), -abs(make.normal())), None, None),
    "packed_swiglu": (lambda make: tensor.packed_swiglu(make.normal(ROWS, 2 * make.width)), None, None),
    "rmsnorm": (lambda make: tensor.rmsnorm(make.normal(), make.weight()), None, None),
    "cross_entropy": (lambda make: tensor.cross_entropy(make.normal(), make.ids(make.width)), None, None),
    "sample_everything": (sample(), None, None),
}
QUICK = [(name, dtype, width) for name, (_, dtype, width) in OPERATIONS.items() if dtype]
SLOW = [pytest.param(name, "bfloat16", 6001, marks=pytest.mark.slow) for name in OPERATIONS]


@pytest.mark.parametrize(("name", "dtype", "width"), QUICK + SLOW)
def test_the_cuda_kernels_agree_with_the_cpu_loops(name, dtype, width):
    def results():
        given = OPERATIONS[name][0](Inputs(dtype, width))
        return given if isinstance(given, tuple) else (given,)

    # A card without clusters, whose blocks the simulator can run one by one.
    with launch.dry_run("sm_86", simulate=True) as launches:
        simulated = results()
    assert launches
    for got, wanted in zip(simulated, results(), strict=True):
        if wanted.dtype.kind in "iu":
            np.testing.assert_array_equal(got, wanted)
        else:
            assert_close(got, host(wanted), a=1e-9 if name == "softmax" else 1e-5)
