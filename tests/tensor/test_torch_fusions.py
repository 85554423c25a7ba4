import pytest

from tests.tensor.cases import F, torch
from tests.tensor.reference import DTYPES, RELATIVE, assert_close
from tests.tensor.test_rmsnorm_rope import plain as plain_rmsnorm_rope
from tests.tensor.test_torch import leaf, needs_pytorch_on_the_gpu  # noqa: F401
from workbench import tensor
from workbench.tensor import torch as fused
from workbench.tensor.ops import gated_gemm
from workbench.tensor.torch import _linear_cross_entropy


@pytest.fixture(autouse=True)
def small_calls_count_as_large(monkeypatch):
    for name, value in ("_GPU_ROWS", 8), ("_CPU_ROWS", 8), ("_LEAST_LOGITS", 1):
        monkeypatch.setattr(_linear_cross_entropy, name, value)
    monkeypatch.setattr(gated_gemm, "LEAST_ROWS", 1)
    monkeypatch.setattr(gated_gemm, "LEAST_PRODUCTS", 1)


def check(function, reference, *leaves, roundings=2):
    """Each of the `roundings` on the way may be off by the type's precision of the largest value."""
    copies = [each.detach().double().requires_grad_(each.requires_grad) for each in leaves]
    got, wanted = function(*leaves), reference(*copies)
    dy = torch.randn(got.shape, generator=torch.Generator().manual_seed(0)).to(got)
    mine = torch.autograd.grad(got, [each for each in leaves if each.requires_grad], dy)
    theirs = torch.autograd.grad(wanted, [each for each in copies if each.requires_grad], dy.double())
    precision = max(1e-5, RELATIVE[str(leaves[0].dtype).removeprefix("torch.")]) * roundings
    for a, b in zip((got, *mine), (wanted, *theirs), strict=True):
        assert_close(a, b.cpu(), floor=precision * b.abs().max().item())


def matrix(shape, dtype, device, seed):
    return (leaf(shape, dtype, device, seed).detach() * shape[1] ** -0.5).requires_grad_()


def plain_loss(hidden, weight, targets, reduction="mean", soft_cap=None, z_loss=0.0):
    logits = hidden @ weight.T
    logits = soft_cap * torch.tanh(logits / soft_cap) if soft_cap else logits
    losses = F.cross_entropy(logits.movedim(-1, 1), targets, reduction="none")
    losses = losses + z_loss * logits.logsumexp(-1) ** 2 * (targets != -100)
    return losses if reduction == "none" else losses.sum() / ((targets != -100).sum() if reduction == "mean" else 1)


def loss_inputs(dtype, device):
    targets = torch.randint(67, (3, 7), generator=torch.Generator().manual_seed(0)).to(device)
    targets[1, 2:] = -100
    return leaf((3, 7, 16), dtype, device), matrix((67, 16), dtype, device, 1), targets


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("extras", [{}, {"soft_cap": 1.5, "z_loss": 0.1}], ids=["plain", "capped"])
def test_linear_cross_entropy(dtype, reduction, extras, device):
    hidden, weight, targets = loss_inputs(dtype, device)
    options = {"targets": targets, "reduction": reduction, **extras}
    functions = lambda *x: fused.linear_cross_entropy(*x, **options), lambda *x: plain_loss(*x, **options)
    check(*functions, hidden, weight)
    check(*functions, hidden, weight.detach())
    check(*functions, hidden.detach(), weight)


def test_the_loss_of_no_targets_and_of_wrong_ones(device):
    hidden, weight, targets = loss_inputs("float32", device)
    for rows in (0, 3):
        loss = fused.linear_cross_entropy(hidden[:rows], weight, torch.full_like(targets[:rows], -100))
        assert loss.isnan()
        assert not any(each.any() for each in torch.autograd.grad(loss, (hidden, weight)))
    with pytest.raises(ValueError, match="targets must be from 0 to 66"):
        fused.linear_cross_entropy(hidden, weight, targets + 67)
    with pytest.raises(ValueError, match=r"got \(3, 7, 16\), \(67, 16\), \(7, 3\)"):
        fused.linear_cross_entropy(hidden, weight, targets.T)
    with pytest.raises(ValueError, match="soft_cap"):
        fused.linear_cross_entropy(hidden, weight, targets, soft_cap=0.0)


def test_the_loss_has_a_backward_pass_that_repeats_and_no_second_derivative(device):
    hidden, weight, targets = loss_inputs("float32", device)
    loss = fused.linear_cross_entropy(hidden, weight, targets)
    first, second = (torch.autograd.grad(loss, weight, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(loss, weight, create_graph=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_fused_norms(dtype, device):
    x, branch, weight = (
        leaf((2, 3, 5, 32), dtype, device),
        leaf((2, 3, 5, 32), dtype, device, 1),
        leaf(32, dtype, device, 2),
    )
    check(
        lambda *each: torch.stack(fused.add_rmsnorm(*each)),
        lambda x, branch, weight: torch.stack([x + branch, F.rms_norm(x + branch, (32,), weight, 1e-5)]),
        *(x, branch, weight),
    )
    table = fused.rope_table(4, 32, device=device)
    check(
        lambda x, weight: fused.rmsnorm_rope(x.transpose(1, 2), weight, table, 1e-6, start=1),
        lambda x, weight: plain_rmsnorm_rope(x.transpose(1, 2), weight, table, 1),
        *(x, weight),
    )


@pytest.mark.parametrize(
    ("dtype", "own"), [("bfloat16", False), ("float16", True), ("float32", False), ("float32", True)]
)
def test_gated_mlp(dtype, own, device):
    x, shapes = leaf((2, 67, 24), dtype, device), [(96, 24), (96, 24), (40, 96)]
    gate, up, down = (matrix(shape, dtype, device, seed) for seed, shape in enumerate(shapes, 1))
    activation, plain = (tensor.elementwise(lambda x: x * x), torch.square) if own else (tensor.silu, F.silu)
    functions = (
        lambda *each: fused.gated_mlp(*each, activation),
        lambda x, gate, up, down: (plain(x @ gate.T) * (x @ up.T)) @ down.T,
    )
    check(*functions, x, gate, up, down, roundings=3)
    check(*functions, x.detach(), gate.detach(), up, down, roundings=3)
    check(*functions, x, gate, up.detach(), down.detach(), roundings=3)


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_torch_compile_keeps_them_in_one_graph(reduction, device):
    hidden, weight, targets = loss_inputs("float32", device)
    gain, square, table = (
        leaf(16, "float32", device),
        matrix((16, 16), "float32", device, 3),
        fused.rope_table(7, 16, device=device),
    )

    def model(hidden, weight, gain, square):
        x, h = fused.add_rmsnorm(hidden, hidden * 2, gain)
        x = x + fused.gated_mlp(fused.rmsnorm_rope(h, gain, table), square, square * 2, square)
        return fused.linear_cross_entropy(x, weight, targets, reduction=reduction, z_loss=0.1).sum()

    leaves = hidden, weight, gain, square
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(each(*leaves), leaves) for each in (compiled, model)))


@pytest.mark.gpu
def test_queued_work_holds_no_scratch_memory():
    x, weight = torch.randn(1024, 1024, device="cuda").T, torch.ones(1024, device="cuda")  # x needs a copy
    before = torch.cuda.memory_allocated()
    y = fused.rmsnorm(x, weight)
    assert torch.cuda.memory_allocated() - before == y.nbytes
    torch.testing.assert_close(y, torch.nn.functional.rms_norm(x, (1024,), eps=1e-5))
