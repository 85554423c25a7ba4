"""RMSNorm, SwiGLU and cross-entropy as PyTorch autograd functions, for use in models of your own.

Tensors are not copied, results come from PyTorch's allocator, and the kernels run on PyTorch's current stream.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from workbench import _extras, device, tensor
from workbench._checks import describe
from workbench._runtime import streams
from workbench.tensor.ops.cross_entropy import Reduction
from workbench.tensor.storage import as_dtype

__all__ = ["cross_entropy", "rmsnorm", "swiglu"]

_torch = _extras.require("torch", "torch")
_Function: Any = _torch.autograd.Function
_first_order_only = _torch.autograd.function.once_differentiable


@_torch.compiler.disable
def rmsnorm(x: Any, weight: Any, eps: float = 1e-5) -> Any:
    """Like `torch.nn.functional.rms_norm` over the last axis. The weight has x's type or is float32."""
    return _RMSNorm.apply(*_checked(x=x, weight=weight), eps)


@_torch.compiler.disable
def swiglu(x: Any, u: Any) -> Any:
    """silu(x) * u."""
    return _SwiGLU.apply(*_checked(x=x, u=u))


@_torch.compiler.disable
def cross_entropy(
    logits: Any, targets: Any, ignore_index: int = -100, reduction: Reduction = "mean", *, check: bool = True
) -> Any:
    """Like `torch.nn.functional.cross_entropy`, with the classes on the last axis and a float32 result.

    Checking the targets waits for the GPU. With `check=False`, or in a CUDA graph, a bad one makes the loss NaN and
    `workbench.tensor.check()` raises.
    """
    return _CrossEntropy.apply(*_checked(logits=logits, targets=targets), ignore_index, reduction, check)


class _RMSNorm(_Function):
    @staticmethod
    def forward(context: Any, x: Any, weight: Any, eps: float) -> Any:
        y = x.new_empty(x.shape)
        with _as_arrays(x, weight, y) as arrays:
            tensor.rmsnorm(arrays[0], arrays[1], eps, out=arrays[2])
        context.save_for_backward(x, weight)
        context.eps = eps
        return y

    @staticmethod
    @_first_order_only
    def backward(context: Any, dy: Any) -> Any:
        x, weight = context.saved_tensors
        dx, dweight = x.new_empty(x.shape), weight.new_empty(weight.shape, dtype=_torch.float32)
        with _as_arrays(dy.contiguous(), x, weight, dx, dweight) as arrays:
            tensor.rmsnorm_backward(arrays[0], arrays[1], arrays[2], context.eps, out=arrays[3:])
        return dx, dweight.to(weight.dtype), None


class _SwiGLU(_Function):
    @staticmethod
    def forward(context: Any, x: Any, u: Any) -> Any:
        y = x.new_empty(x.shape)
        with _as_arrays(x, u, y) as arrays:
            tensor.swiglu(*arrays[:2], out=arrays[2])
        context.save_for_backward(x, u)
        return y

    @staticmethod
    @_first_order_only
    def backward(context: Any, dy: Any) -> Any:
        x, u = context.saved_tensors
        dx, du = x.new_empty(x.shape), u.new_empty(u.shape)
        with _as_arrays(dy.contiguous(), x, u, dx, du) as arrays:
            tensor.swiglu_backward(*arrays[:3], out=arrays[3:])
        return dx, du


class _CrossEntropy(_Function):
    @staticmethod
    def forward(context: Any, logits: Any, targets: Any, ignore_index: int, reduction: Reduction, check: bool) -> Any:
        loss = logits.new_empty(logits.shape[:-1] if reduction == "none" else (), dtype=_torch.float32)
        context.options = {"ignore_index": ignore_index, "reduction": reduction}
        with _as_arrays(logits, targets, loss) as arrays:
            tensor.cross_entropy(*arrays[:2], **context.options, out=arrays[2], check=check)
        context.save_for_backward(logits, targets)
        return loss

    @staticmethod
    @_first_order_only
    def backward(context: Any, d_loss: Any) -> Any:
        logits, targets = context.saved_tensors
        gradient = logits.new_empty(logits.shape)
        with _as_arrays(d_loss.contiguous(), logits, targets, gradient) as arrays:
            tensor.cross_entropy_backward(*arrays[:3], **context.options, out=arrays[3], check=False)
        return gradient, None, None, None, None


def _checked(**tensors: Any) -> list[Any]:
    for name, value in tensors.items():
        if not isinstance(value, _torch.Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {describe(value)}")
        if value.device.type not in ("cpu", "cuda"):
            raise ValueError(f"{name} must be on the CPU or a CUDA device, got {value.device}")
    return list(tensors.values())


@contextlib.contextmanager
def _as_arrays(*tensors: Any) -> Iterator[list[Any]]:
    """Views of the tensors, with PyTorch's current stream and its allocator made ours."""
    if not tensors[0].is_cuda:
        yield [each.detach() for each in tensors]
        return
    index = device.gpu(tensors[0].device.index).index
    cuda = streams.cupy().cuda

    def allocate(size: int) -> Any:
        owner = _torch.empty(size, dtype=_torch.uint8, device=tensors[0].device)
        return cuda.MemoryPointer(cuda.UnownedMemory(owner.data_ptr(), size, owner, index), 0)

    with cuda.Device(index), streams.as_stream(_torch.cuda.current_stream(index)), cuda.using_allocator(allocate):
        yield [_borrowed(each) if each.is_cuda else each.detach() for each in tensors]


def _borrowed(given: Any) -> Any:
    """A CuPy view that does not keep the memory alive.

    PyTorch reuses memory in the order of its stream, which is the one we launch on. If a launch held the tensor until
    it ended, activations would stay allocated for as long as the GPU lags behind the host.
    """
    cupy, dtype = streams.cupy(), as_dtype(given.dtype)
    strides = tuple(step * dtype.itemsize for step in given.stride())
    memory = cupy.cuda.UnownedMemory(given.data_ptr(), given.untyped_storage().nbytes(), None, given.device.index)
    return cupy.ndarray(tuple(given.shape), dtype, cupy.cuda.MemoryPointer(memory, 0), strides)
