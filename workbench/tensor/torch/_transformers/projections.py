"""From a layer's input to its queries, keys and values: three linear layers, any QK-norm, and RoPE.

`table` is a `rope_table` with a row for each of the T positions, or else for each of the B * T tokens. In that case
the sequences count as one while they are rotated.
"""

from collections.abc import Sequence
from typing import Any

from workbench import tensor
from workbench.tensor._calls import repeatable
from workbench.tensor._copying import copy
from workbench.tensor._dtypes import Array
from workbench.tensor.operation import as_rows
from workbench.tensor.ops.rope import has_plain_rows
from workbench.tensor.torch import _norms, _operators
from workbench.tensor.torch._arrays import Tensor, autocast, run, torch
from workbench.tensor.torch._library import is_eager, refuse_second_derivative
from workbench.tensor.torch._products import through_linears


def separately(x: Tensor, layers: Sequence[Any], norms: Sequence[Any], table: Tensor) -> Sequence[Tensor]:
    """Queries, keys and values [B, heads, T, d] for x [B, T, D], by calling the layers. `norms` has two or none."""
    q, k, v = [each(x) for each in layers]
    rotated = []
    for index, rows in enumerate((q, k)):
        heads = _heads(rows, table)
        if norms:
            heads = _norms.rmsnorm_rope(heads, norms[index].weight, table, norms[index].variance_epsilon)
        else:
            heads = _operators.rope(heads, table, 0, False)
        rotated.append(heads.transpose(1, 2).reshape(rows.shape))
    return [each.unflatten(-1, (-1, 2 * table.shape[-1])).transpose(1, 2) for each in (*rotated, v)]


def together(x: Tensor, layers: Sequence[Any], norms: Sequence[Any], table: Tensor) -> Sequence[Tensor]:
    """The same for plain linear layers. In training they are one product, which repays joining their weights."""
    weights, biases = [each.weight for each in layers], [each.bias for each in layers if each.bias is not None]
    gains = [each.weight for each in norms]
    is_training = torch.is_grad_enabled() and all([each.requires_grad for each in weights])
    if not (is_training and len(biases) in (0, 3) and is_eager((x, table, weights, biases, gains))):
        return separately(x, layers, norms, table)
    x, q, k, v, *biases = autocast([x, *weights, *biases])
    epsilons, gains = tuple([each.variance_epsilon for each in norms]), [_norms.usable_weight(w, x) for w in gains]
    return _Together.apply(x, q, k, v, torch.cat(biases) if biases else None, table, epsilons, *gains)  # type: ignore[no-any-return]


class _Together(torch.autograd.Function):  # type: ignore[name-defined, misc]
    @staticmethod
    def forward(ctx: Any, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        weights, (bias, table, ctx.epsilons), gains = arguments[:3], arguments[3:6], arguments[6:]
        qkv, widths = torch.nn.functional.linear(x, torch.cat(weights), bias), [len(each) for each in weights]
        q, k, v = qkv.split_with_sizes(widths, -1)
        # A norm's backward pass needs its input. RoPE's does not, so without a norm it works in place.
        ctx.save_for_backward(x, *weights, table, *((q, k, *gains) if gains else ()))
        if gains:
            q, k = q.new_empty(q.shape), k.new_empty(k.shape)
            run(_norm_and_rotate, qkv, (q, k), gains, ctx.epsilons, table)
        else:
            run(_rotate_in_place, qkv, widths[0] + widths[1], table)
        return tuple([each.view(*x.shape[:2], -1, 2 * table.shape[-1]).transpose(1, 2) for each in (q, k, v)])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        x, *saved = ctx.saved_tensors
        weights, table, inputs, gains = saved[:3], saved[3], tuple(saved[4:6]), tuple(saved[6:])
        gradients = tuple([each.resolve_neg().transpose(1, 2).flatten(2) for each in gradients])
        d_qkv = x.new_empty(*x.shape[:2], sum([len(each) for each in weights]))
        d_gains = tuple([torch.empty_like(each) for each in gains])
        run(_rotate_back, d_qkv, gradients, inputs, gains, ctx.epsilons, table, d_gains)
        d_bias = d_qkv.sum((0, 1)) if ctx.needs_input_grad[4] else None
        return *through_linears(d_qkv, x, weights, ctx.needs_input_grad[:4]), d_bias, None, None, *d_gains


def _heads(rows: Array, table: Array) -> Array:
    """A tensor or an array [B, T, heads * d] as [sequences, heads, positions, d]."""
    (batch, length, _), (positions, _, half) = rows.shape, table.shape
    return rows.reshape(batch * length // positions, positions, -1, 2 * half).swapaxes(1, 2)


def _like_queries_and_keys(qkv: Array, pair: tuple[Array, ...]) -> tuple[Array, Array]:
    queries, keys = [each.shape[-1] for each in pair]
    return qkv[..., :queries], qkv[..., queries : queries + keys]


@repeatable
def _rotate_in_place(qkv: Array, columns: int, table: Array) -> Array:
    heads = _heads(qkv[..., :columns], table)
    tensor.rope(heads, table, out=heads)
    return qkv


@repeatable
def _norm_and_rotate(
    qkv: Array, out: tuple[Array, ...], gains: tuple[Array, ...], epsilons: tuple[float, ...], table: Array
) -> tuple[Array, ...]:
    for x, y, gain, eps in zip(_like_queries_and_keys(qkv, out), out, gains, epsilons, strict=True):
        tensor.rmsnorm_rope(_heads(x, table), gain, table, eps, out=_heads(y, table))
    return out


@repeatable
def _rotate_back(
    d_qkv: Array,
    gradients: tuple[Array, ...],
    inputs: tuple[Array, ...],
    gains: tuple[Array, ...],
    epsilons: tuple[float, ...],
    table: Array,
    d_gains: tuple[Array, ...],
) -> Array:
    for i, part in enumerate(_like_queries_and_keys(d_qkv, gradients[:2])):
        dy, dx = _heads(gradients[i], table), _heads(part, table)
        if gains:
            x = _heads(inputs[i], table)
            tensor.rmsnorm_rope_backward(dy, x, gains[i], table, epsilons[i], out=(dx, d_gains[i]))
        else:
            tensor.rope_backward(dy, table, out=dx)
    with tensor.Operation("projections", d_qkv) as op:
        dv = as_rows(op.input("dv", gradients[2]))
        columns = d_qkv.reshape(len(dv), -1)[:, -dv.shape[1] :]
        copy(dv, op.output("d_qkv", columns, dv.shape, dv.dtype, usable=has_plain_rows))
    return d_qkv
