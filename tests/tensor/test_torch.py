import subprocess
import sys

import numpy as np
import pytest

from tests.tensor.cases import F, torch
from tests.tensor.reference import DTYPES, assert_close, exact, normal
from workbench import tensor
from workbench.tensor import torch as ours

SLOW_OPERATORS = "cross_entropy", "rope", "attention"


@pytest.fixture(autouse=True)
def needs_pytorch_on_the_gpu(request):
    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")


def leaf(shape, dtype, device, seed=0):
    return exact(normal(shape, dtype, "cpu", seed=seed)).to(device, getattr(torch, dtype)).requires_grad_()


def check(function, reference, *leaves):
    copies = [each.detach().double().requires_grad_() for each in leaves]
    got, wanted = function(*leaves), reference(*copies)
    dy = torch.randn(got.shape, generator=torch.Generator().manual_seed(0)).to(got)
    assert_close(got, wanted.cpu())
    gradients = torch.autograd.grad(got, leaves, dy), torch.autograd.grad(wanted, copies, dy.double())
    for given, mine, theirs in zip(leaves, *gradients, strict=True):
        assert mine.dtype == given.dtype
        assert_close(mine, theirs.cpu())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(2, 3, 64), (0, 8)], ids=str)
def test_rmsnorm_and_swiglu(dtype, shape, device):
    x, u = leaf(shape, dtype, device), leaf(shape, dtype, device, 1)
    for weight_dtype in {dtype, "float32"}:
        check(ours.rmsnorm, lambda x, w: F.rms_norm(x, w.shape, w, 1e-5), x, leaf(shape[-1], weight_dtype, device, 2))
    check(ours.swiglu, lambda x, u: F.silu(x) * u, x, u)
    check(lambda x: ours.swiglu(*x.chunk(2, -1)), lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1], x)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_leaves_the_logits_alone(dtype, reduction, device):
    logits, targets = leaf((4, 65), dtype, device), torch.tensor([3, -100, 64, 0], device=device)
    check(
        lambda x: ours.cross_entropy(x, targets, reduction=reduction),
        lambda x: F.cross_entropy(x, targets, reduction=reduction),
        logits,
    )
    assert torch.equal(logits, leaf((4, 65), dtype, device))


def model_gradients(leaves, targets):
    x, weight, u = leaves
    return torch.autograd.grad(ours.cross_entropy(ours.swiglu(ours.rmsnorm(x * 2, weight), u), targets), leaves)


def model_inputs(device):
    shapes = (32, 64), 64, (32, 64)
    return [leaf(shape, "bfloat16", device, i) for i, shape in enumerate(shapes)], torch.arange(32, device=device)


@ours.wrap
@tensor.elementwise(derivative=lambda x, y, slope=0.5: (y if x > 0 else slope * y, x if x > 0 else slope * x))
def leaky_product(x, y, slope=0.5):
    return (x if x > 0 else slope * x) * y


def test_a_wrapped_formula_broadcasts_promotes_and_takes_numbers(device):
    x, y = leaf((3, 8), "float32", device), leaf(8, "float32", device, 1)
    check(leaky_product, lambda x, y: F.leaky_relu(x, 0.5) * y, x, y)
    check(lambda x: leaky_product(x, slope=0.25, y=3), lambda x: F.leaky_relu(x, 0.25) * 3, x)
    assert leaky_product(x.bfloat16(), y).dtype == torch.float32
    with pytest.raises(TypeError, match=r"takes the arguments \(x, y, slope\)"):
        leaky_product(x, z=1)


def test_any_argument_of_an_elementwise_formula_may_be_learnt(device):
    x, y, slope = leaf((3, 8), "float32", device), leaf(8, "float32", device, 1), leaf((), "float32", device, 2)

    def theirs(x, y, slope):
        return torch.where(x > 0, x, slope * x) * y

    check(leaky_product, theirs, x, y, slope)
    assert leaky_product(x.bfloat16(), 1, slope.cpu()).dtype == torch.bfloat16


@pytest.mark.slow
@pytest.mark.parametrize("shapes", [[(8,), (3, 8), (3, 1)], [(), (), ()], [(1, 8), (3, 1), (8,)], [(5,), (1,), ()]])
def test_learnt_parameters_broadcast_in_any_order(shapes, device):
    leaves = [leaf(shape, "float32", device, seed) for seed, shape in enumerate(shapes)]
    check(leaky_product, lambda x, y, slope: torch.where(x > 0, x, slope * x) * y, *leaves)


@ours.wrap
@tensor.rowwise
def distance(a, b, scale=None):
    return np.linalg.norm(a - b if scale is None else (a - b) * scale)


def test_a_wrapped_row_formula_gives_only_the_gradients_that_are_needed(device):
    x, weight, bias = leaf((3, 8), "float32", device), leaf(8, "float32", device, 1), leaf(8, "float32", device, 2)
    check(ours.layernorm, lambda x, weight, bias: F.layer_norm(x, (8,), weight, bias), x, weight, bias)
    fixed = x.detach().flip(0)
    check(lambda b: distance(fixed, b), lambda b: (fixed.to(b) - b).norm(dim=-1), x)
    assert ours.layernorm(x.bfloat16(), weight).dtype == torch.bfloat16


def rotated(x, table):
    (cos, sin), (first, second) = table[2 : 2 + x.shape[-2]].unbind(1), x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def test_attention_and_rope(device):
    q, k, v = (leaf((2, 7, heads, 16), "float32", device, i) for i, heads in enumerate([4, 2, 2]))
    table = ours.rope_table(16, 16, device=device)
    check(lambda q: ours.rope(q.transpose(1, 2), table, start=2), lambda q: rotated(q.transpose(1, 2), table), q)

    def theirs(*qkv):
        return F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in qkv), is_causal=True, enable_gqa=True)

    check(lambda *qkv: ours.attention(*(each.transpose(1, 2) for each in qkv)), theirs, q, k, v)


class Block(torch.nn.Module):
    """Every operator, with types that autocast mixes."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gain, self.project = torch.nn.Parameter(torch.ones(32)), torch.nn.Linear(32, 96)
        self.register_buffer("table", ours.rope_table(32, 16))

    def forward(self, x, targets):
        q, k, v = self.project(ours.rmsnorm(x, self.gain)).unflatten(-1, (6, 16)).transpose(0, 1).chunk(3)
        mixed = ours.attention(ours.rope(q, self.table), ours.rope(k, self.table), v.float())
        mixed = ours.rmsnorm(mixed.transpose(0, 1).flatten(1), self.gain)
        near_one = distance(mixed, self.gain)[:, None] / 8
        mixed = leaky_product(ours.layernorm(mixed, self.gain), near_one, self.gain[0])
        return ours.cross_entropy(leaky_product(ours.swiglu(mixed, x), mixed), targets)


def loss_and_gradients(run, block, length, device):
    loss = run(leaf((length, 32), "float32", device), torch.arange(length, device=device))
    return loss, *torch.autograd.grad(loss, list(block.parameters()))


@pytest.mark.parametrize(
    ("backend", "device"), [("aot_eager", "cpu"), pytest.param("inductor", "cuda", marks=pytest.mark.gpu)]
)
def test_they_compile_as_one_graph(backend, device):
    block = Block().to(device)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    for length in 5, 9:
        got, wanted = (loss_and_gradients(each, block, length, device) for each in (compiled, block))
        torch.testing.assert_close(got, wanted)


def test_they_export(device):
    block, arguments = Block().to(device), (leaf((5, 32), "float32", device), torch.arange(5, device=device))
    exported = torch.export.export(block, arguments)
    assert "workbench.rmsnorm" in str(exported.graph)
    assert torch.equal(exported.module()(*arguments), block(*arguments))


def test_autocast_mixes_their_types(device):
    block = Block().to(device)
    wanted = loss_and_gradients(block, block, 9, device)
    got = loss_and_gradients(torch.autocast(device, torch.float16)(block), block, 9, device)
    torch.testing.assert_close(got, wanted, rtol=0.02, atol=0.005)
    x = leaf((2, 4, 16), "float32", device)
    assert ours.rmsnorm(x, x[0, 0].half()).dtype == torch.float32
    with torch.autocast(device, torch.float16):
        assert ours.attention(x, x, x).dtype == torch.float16


@pytest.mark.parametrize(
    "name", ["rmsnorm", "elementwise", *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW_OPERATORS)]
)
def test_opcheck(name, device):
    x, other = (leaf((2, 16, 4), "float32", device, seed).mT.detach().requires_grad_() for seed in range(2))
    arguments = {
        "rmsnorm": (x, leaf(16, "float32", device), 1e-5),
        "elementwise": ([x, other], "swiglu", [], [True, True]),
        "cross_entropy": (x, torch.ones((2, 4), dtype=torch.int64, device=device), -100, "mean", True),
        "rope": (x, ours.rope_table(8, 16, device=device), 2, False),
        "attention": (x, other, leaf((2, 4, 16), "float32", device, 2), True, None),
    }
    assert set(torch.library.opcheck(getattr(torch.ops.workbench, name), arguments[name]).values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_they_run_on_pytorchs_current_stream():
    leaves, _ = model_inputs("cuda")
    wanted = ours.rmsnorm(leaves[0], leaves[1])
    late = torch.zeros_like(wanted)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        late.copy_(leaves[0])
        assert torch.equal(ours.rmsnorm(late, leaves[1]), wanted)


@pytest.mark.gpu
def test_pytorch_can_record_them_in_a_graph():
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        leaves, targets = model_inputs("cuda")
        model_gradients(leaves, targets)
    with torch.cuda.graph(graph, stream=stream):
        recorded = model_gradients(leaves, targets)
    targets += 1
    graph.replay()
    assert all(map(torch.equal, recorded, model_gradients(leaves, targets)))


def test_bad_input_is_refused(device):
    x = leaf((2, 8), "float32", device)
    with pytest.raises(ValueError, match="targets must be from 0 to 7"):
        ours.cross_entropy(x, torch.tensor([0, 8], device=device))
    with pytest.raises(TypeError, match=r"weight must be a torch\.Tensor"):
        ours.rmsnorm(x, None)
    with pytest.raises(TypeError, match="got float64"):
        ours.swiglu(x.double(), x.double())


def test_the_operations_take_tensors_uncopied(device):
    x = leaf((4, 8), "bfloat16", device).detach()
    wanted = F.silu(x.double()).cpu()
    assert tensor.silu(x, out=x) is x
    assert_close(x, wanted)


def test_pytorch_is_optional():
    script = "import sys; sys.modules['torch'] = None; import workbench; workbench.tensor.torch"
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "this needs torch, which is not installed" in child.stderr


@pytest.mark.parametrize("shape", [(4, 64), (600, 520)], ids=["one kernel", "with scratch"])
def test_repeated_calls_follow_their_tensors(shape, device):
    def reference(x, weight):
        return F.rms_norm(x, shape[-1:], weight, 1e-5)

    kept = [(leaf(shape, "float32", device, seed), leaf(shape[-1], "float32", device, seed)) for seed in range(3)]
    for x, weight in kept:
        check(ours.rmsnorm, reference, x, weight)
        check(ours.swiglu, lambda x, u: F.silu(x) * u, x, x.detach().flip(0).requires_grad_())


def test_a_lazily_negated_tensor_keeps_its_sign(device):
    x, weight = leaf((4, 64), "float32", device).detach(), leaf(64, "float32", device).detach()
    with torch.no_grad():
        for _ in range(3):
            assert torch.equal(ours.rmsnorm(torch._neg_view(x), weight), -ours.rmsnorm(x, weight))


@pytest.mark.parametrize("wants_gradients", [True, False])
def test_a_tensor_that_has_outlived_a_transform_is_taken(wants_gradients, device):
    x, weight, kept = leaf((4, 64), "float32", device), leaf(64, "float32", device), []
    torch.func.grad(lambda x: kept.append(2 * x) or x.sum())(x.detach())
    with torch.set_grad_enabled(wants_gradients):
        assert torch.equal(ours.rmsnorm(kept[0], weight), ours.rmsnorm(2 * x, weight))


def test_a_trace_of_real_tensors_holds_the_operator():
    from torch.fx.experimental.proxy_tensor import make_fx

    x, weight = leaf((4, 8), "float32", "cpu").detach(), torch.ones(8)
    for function in (lambda x: ours.rmsnorm(x, weight), lambda x: ours.swiglu(x, x)):
        assert torch.equal(make_fx(function)(x)(x + 1), function(x + 1))


def test_a_forward_mode_derivative_is_refused():
    x = leaf((4, 8), "float32", "cpu").detach()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        ours.rmsnorm(torch.autograd.forward_ad.make_dual(x, x), x[0])
