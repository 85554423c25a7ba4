import subprocess
import sys

import pytest

from tests.tensor.cases import F, torch
from tests.tensor.reference import DTYPES, assert_close, exact, normal
from workbench import tensor
from workbench.tensor import torch as ours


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


def test_they_work_inside_torch_compile(device):
    (x, weight, _), _ = model_inputs(device)
    compiled = torch.compile(lambda x: ours.rmsnorm(x + 1, weight) * 2, backend="eager")
    assert torch.equal(compiled(x), ours.rmsnorm(x + 1, weight) * 2)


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
    script = "import sys; sys.modules['torch'] = None; import workbench.tensor; import workbench.tensor.torch"
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "this needs torch, which is not installed" in child.stderr
