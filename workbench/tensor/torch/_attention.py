"""Attention with any of its keywords, as an operator. Its arguments can only be tensors, numbers and strings."""

from typing import Any

import numpy as np

from workbench import tensor
from workbench._checks import describe
from workbench.tensor.ops._attention import mods
from workbench.tensor.torch._arrays import Tensor, run, torch
from workbench.tensor.torch._library import gradient_of, operator

# `layout` has a letter for each of score_args, a comma, and one for each of mask_args: t for a tensor, n for a number.
_SETTINGS = (
    "Tensor? lengths, Tensor? documents, Scalar[] numbers, str layout, str? score_mod, str? mask_mod, bool causal, "
    "int? window, float? scale"
)
_FUNCTIONS: dict[str, Any] = {}


def attention(
    qkv: list[Tensor], score: tuple[Any, Any], mask: tuple[Any, Any], lengths: Any, documents: Any, *settings: Any
) -> Tensor:
    """`score` and `mask` are each a function and its arguments. `settings` are causal, window and scale."""
    tensors, numbers, layout = [*qkv], [], []
    for name, arguments in ("score_args", score[1]), ("mask_args", mask[1]):
        if not isinstance(arguments, tuple | list):
            raise TypeError(f"{name} must be a tuple, such as (slopes,), got {describe(arguments)}")
        layout.append("".join(["t" if isinstance(each, torch.Tensor) else "n" for each in arguments]))
        for each in arguments:
            if isinstance(each, torch.Tensor):
                if each.requires_grad and name == "score_args" and torch.is_grad_enabled():
                    raise ValueError("a tensor in score_args requires a gradient, which attention cannot give it")
                tensors.append(each.detach())
            elif isinstance(each, int | float | np.number | np.bool_):
                numbers.append(each if isinstance(each, int | float) else each.item())
            else:
                raise TypeError(f"{name} takes tensors and numbers, got {describe(each)}")
    names = _name("score_mod", score[0]), _name("mask_mod", mask[0])
    return _forward(tensors, lengths, documents, numbers, ",".join(layout), *names, *settings)[0]


def _name(keyword: str, function: Any) -> str | None:
    if function is None:
        return None
    if torch.compiler.is_compiling():
        # Reading the name back from the function makes torch.compile tell closures with the same code apart.
        return getattr(function, "workbench_name", name) if (name := _lasting_name(function)) else None
    # The backward pass must get the function as it is now, whatever is assigned to its globals meanwhile.
    snapshot = mods.snapshot_of(keyword, function)
    name = snapshot.root.digest + snapshot.locations
    if name not in _FUNCTIONS:
        _FUNCTIONS[name] = mods.frozen(snapshot)
    return name


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _lasting_name(function: Any) -> str:
    known = (name for name, each in _FUNCTIONS.items() if each is function)
    function.workbench_name = name = next(known, f"{function.__qualname__}#{len(_FUNCTIONS)}")
    _FUNCTIONS[name] = function
    return name


def _keywords(
    arrays: list[Tensor], lengths: Tensor, documents: Tensor, numbers: list[Any], layout: str, *rest: Any
) -> dict[str, Any]:
    score_mod, mask_mod, causal, window, scale = rest
    sources = {"t": iter(arrays), "n": iter(numbers)}
    keywords = {"lengths": lengths, "documents": documents, "causal": causal, "window": window, "scale": scale}
    for kind, name, letters in zip(("score", "mask"), (score_mod, mask_mod), layout.split(","), strict=True):
        if name is not None and name not in _FUNCTIONS:
            raise ValueError(f"this program uses the {kind}_mod {name!r}, and runs only in the process that traced it")
        keywords[f"{kind}_mod"] = name and _FUNCTIONS[name]
        keywords[f"{kind}_args"] = tuple([next(sources[each]) for each in letters])
    return keywords


# Results lie in memory as the inputs do, so heads that are a transposed view go back to rows without a copy.
@operator(
    f"attention_variant(Tensor[] tensors, {_SETTINGS}) -> (Tensor, Tensor)",
    lambda tensors, *_: (
        torch.empty_like(tensors[0]),
        tensors[0].new_empty(tensors[0].shape[:-1], dtype=torch.float32),
    ),
)
def _forward(results: tuple[Tensor, Tensor], tensors: list[Tensor], *settings: Any) -> None:
    """`tensors` are q, k, v and then the functions' own."""
    run(tensor.attention, *tensors[:3], **_keywords(tensors[3:], *settings), out=results[0], log_sum_exp=results[1])


@operator(
    f"attention_variant_backward(Tensor d_out, Tensor output, Tensor log_sum_exp, Tensor[] tensors, {_SETTINGS}) "
    "-> (Tensor, Tensor, Tensor)",
    lambda d_out, output, log_sum_exp, tensors, *_: tuple(torch.empty_like(each) for each in tensors[:3]),
)
def _backward(results: tuple[Tensor, ...], d_out: Tensor, output: Tensor, saved: Tensor, *rest: Any) -> None:
    tensors, *settings = rest
    run(tensor.attention_backward, d_out, *tensors[:3], output, saved, **_keywords(tensors[3:], *settings), out=results)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, lengths, documents, *ctx.settings = inputs
    ctx.save_for_backward(*output, lengths, documents, *tensors)
    ctx.mark_non_differentiable(output[1])


@gradient_of(_forward, _keep)
def _(ctx: Any, d_out: Tensor, d_log_sum_exp: Tensor) -> tuple[Any, ...]:
    output, saved, lengths, documents, *tensors = ctx.saved_tensors
    gradients = _backward(d_out, output, saved, tensors, lengths, documents, *ctx.settings)
    # Autograd takes an empty list for a list of tensors, and then wants a list of gradients for it.
    others: list[Any] = [[] if each == [] else None for each in ctx.settings]
    return [*gradients, *[None] * (len(tensors) - 3)], None, None, *others
