"""`accelerate`: other `forward` methods for the modules of one Llama-like model.

Each method looks at its module at every call, since libraries replace and hook layers at any time. It fuses only
across children that are as transformers made them, and otherwise calls the class's own `forward`.
"""

import copy
import functools
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

import transformers
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from workbench._checks import describe
from workbench.tensor.torch import _norms, _operators
from workbench.tensor.torch._arrays import Tensor, is_usable, torch
from workbench.tensor.torch._linear_cross_entropy import linear_cross_entropy
from workbench.tensor.torch._products import gated_mlp, swiglu
from workbench.tensor.torch._transformers import attention, projections

FAMILIES = "Llama", "Mistral", "Qwen2", "Qwen3"
_SOURCES = {f"transformers.models.{each.lower()}.modeling_{each.lower()}": each for each in FAMILIES}
_CACHES = "cache", "past_key_values"  # the keyword's name in newer and in older versions
_LOSS_KEYWORDS = {"ignore_index", "num_items_in_batch", "shift_labels"}
_SILU = torch.nn.SiLU, type(transformers.activations.ACT2FN["silu"])
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_GLOBAL_HOOKS = [getattr(torch.nn.modules.module, f"_global{each}") for each in _HOOKS]


def accelerate(model: Any, keep_logits: bool) -> None:
    modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    bodies = [each for each in modules if _role_of(each) == "Model"]
    if not bodies:
        raise TypeError(
            f"accelerate takes a model of transformers' {', '.join(FAMILIES)}, got {describe(model)}. Others can have "
            f'our attention, with attn_implementation="{attention.NAME}"'
        )
    for body in bodies:
        # Flash attention reads packed sequences in its own way, so other implementations stay.
        if (shared := body.config)._attn_implementation in ("sdpa", "eager") and not shared.output_attentions:
            own = copy.deepcopy(shared)  # other models may have been made from the same object
            for module in modules:
                if vars(module).get("config") is shared:
                    module.config = own
            body.set_attn_implementation(attention.NAME)
    for module in modules:
        if (role := _role_of(module)) in _METHODS and "forward" not in vars(module):
            module.forward = types.MethodType(_method(_METHODS[role], type(module).forward), module)
        if role == "ForCausalLM":
            module.keep_logits = keep_logits


def _role_of(module: Any) -> str | None:
    """Such as "MLP", if the module's `forward` is that of one of the families, with no subclass's or user's change."""
    forward = type(module).forward
    family = _SOURCES.get(getattr(forward, "__module__", ""))
    # A wrapper takes the names of what it wraps, but has its own globals.
    if family is None or not forward.__globals__["__name__"].startswith("transformers."):
        return None
    return str(forward.__qualname__.removeprefix(family).removesuffix(".forward"))


@functools.cache
def _method(ours: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """`ours` may decline a call, by returning NotImplemented. Trainers read the signature, so it is the original's."""

    @functools.wraps(original)
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        theirs = type(self).forward
        result = ours(self, *arguments, **keywords) if theirs is original else NotImplemented
        return theirs(self, *arguments, **keywords) if result is NotImplemented else result

    forward.ours, forward.original = ours, original  # type: ignore[attr-defined]
    return forward


# Which children may be fused across


def _is_unhooked(module: Any) -> bool:
    """PyTorch has no public way to ask."""
    return not (any([getattr(module, each) for each in _HOOKS]) or any(_GLOBAL_HOOKS))


def _is_plain(module: Any, *kinds: type) -> bool:
    return type(module) in kinds and "forward" not in vars(module) and _is_unhooked(module)


def _is_linear(layer: Any) -> bool:
    return _is_plain(layer, torch.nn.Linear) and is_usable(layer.weight)


def _is_matrix(layer: Any) -> bool:
    return _is_linear(layer) and layer.bias is None


def _is_norm(norm: Any) -> bool:
    is_ours = getattr(norm.forward, "ours", None) is _rmsnorm and norm.forward.original is type(norm).forward
    return is_ours and _is_unhooked(norm) and is_usable(norm.weight)


def _rotates_as_usual(module: Any) -> bool:
    source = sys.modules[name := type(module).forward.__module__]
    return all([each.__module__ == name for each in (source.apply_rotary_pos_emb, source.rotate_half)])


# The methods


def _rmsnorm(self: Any, hidden_states: Tensor) -> Any:
    if not (is_usable(hidden_states) and is_usable(self.weight)):
        return NotImplemented
    weight = _norms.usable_weight(self.weight, hidden_states)
    return _in_type_of(self, _operators.rmsnorm(hidden_states, weight, self.variance_epsilon))


def _in_type_of(norm: Any, y: Tensor) -> Tensor:
    return y if y.dtype == norm.weight.dtype else y.to(torch.promote_types(y.dtype, norm.weight.dtype))


def _mlp(self: Any, x: Tensor) -> Any:
    if not (is_usable(x) and _is_plain(self.act_fn, *_SILU)):
        return NotImplemented
    layers = self.gate_proj, self.up_proj, self.down_proj
    if all([_is_matrix(each) for each in layers]):
        return gated_mlp(x, *[each.weight for each in layers])
    return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))


def _attention(
    self: Any,
    hidden_states: Tensor,
    position_embeddings: Any = None,
    attention_mask: Any = None,
    *rest: Any,
    **keywords: Any,
) -> Any:
    caches = [each for name in _CACHES if (each := keywords.pop(name, None)) is not None]
    norms = (self.q_norm, self.k_norm) if _SOURCES[type(self).forward.__module__] == "Qwen3" else ()
    if (
        rest
        or self.config._attn_implementation != attention.NAME
        or not (is_usable(hidden_states) and _rotates_as_usual(self))
        or any([type(each) is not transformers.DynamicCache for each in caches])
        or any([each.requires_grad or each.shape[-1] != self.head_dim for each in position_embeddings])
        or not all([_is_norm(each) for each in norms])
    ):
        return NotImplemented
    # The two halves of transformers' cosines and sines are the same.
    table = torch.stack([each[..., : self.head_dim // 2] for each in position_embeddings], -2).flatten(0, 1).float()
    layers = self.q_proj, self.k_proj, self.v_proj
    project = projections.together if all([_is_linear(each) for each in layers]) else projections.separately
    q, k, v = project(hidden_states, layers, norms, table)
    for cache in caches:
        k, v = cache.update(k, v, self.layer_idx)
    settings = {name: keywords.get(name) for name in ("is_causal", "output_attentions")}
    dropout = self.attention_dropout if self.training else 0.0
    attended, weights = attention.attend(self, q, k, v, attention_mask, dropout, self.scaling, **settings)
    return self.o_proj(attended.flatten(2)), weights


def _layer(self: Any, hidden_states: Tensor, *rest: Any, **keywords: Any) -> Any:
    first, second = self.input_layernorm, self.post_attention_layernorm
    # The class's own `forward` may be what does the checkpointing.
    if rest or (self.gradient_checkpointing and self.training):
        return NotImplemented
    if not (is_usable(hidden_states) and _is_norm(first) and _is_norm(second)):
        return NotImplemented
    keywords.setdefault("attention_mask", None)
    x, normed = _norms.branch_rmsnorm(hidden_states, first.weight, first.variance_epsilon)
    branch, _ = self.self_attn(hidden_states=_in_type_of(first, normed), **keywords)
    x, normed = _norms.add_rmsnorm(x, branch, second.weight, second.variance_epsilon)
    return x + self.mlp(_in_type_of(second, normed))


def _body(self: Any, input_ids: Tensor = None, *rest: Any, **keywords: Any) -> Any:
    """For whole sequences that need no mask.

    transformers waits for the GPU to learn whether the positions are packed, even if it has just made them itself. The
    host would then begin each step with nothing queued.
    """
    config, flags = self.config, ("use_cache", "output_hidden_states", "output_attentions", "return_dict")
    given = {name: getattr(config, name, None) for name in flags}
    given |= {name: each for name, each in keywords.items() if each is not None}
    if (
        rest
        or input_ids is None
        or {name for name, each in given.items() if each is not False} - _LOSS_KEYWORDS != {"return_dict"}
        or config._attn_implementation != attention.NAME
        or getattr(config, "sliding_window", None) is not None
        or not (getattr(config, "is_causal", True) and given.get("is_causal", True))
    ):
        return NotImplemented
    x = self.embed_tokens(input_ids)
    positions = torch.arange(x.shape[1], device=x.device)[None]
    shared = {name: given[name] for name in _LOSS_KEYWORDS if name in given}
    shared |= {"position_ids": positions, "position_embeddings": self.rotary_emb(x, positions)}
    for layer in self.layers[: config.num_hidden_layers]:
        x = layer(x, attention_mask=None, use_cache=False, **shared)
    return BaseModelOutputWithPast(last_hidden_state=self.norm(x))


def _causal_lm(self: Any, *arguments: Any, **keywords: Any) -> Any:
    kept, labels = keywords.pop("logits_to_keep", 0), keywords.pop("labels", None)
    if (
        labels is None
        or not self.training
        or self.keep_logits
        or len(arguments) > 1
        or not (isinstance(kept, int) and kept == 0)
        or self.loss_function is not ForCausalLMLoss
        or not _is_matrix(self.lm_head)
    ):
        return NotImplemented
    as_dict = keywords.pop("return_dict", None)
    outputs = self.model(**dict(zip(["input_ids"], arguments, strict=False)), **keywords, return_dict=True)
    hidden, ignored, count = (
        outputs.last_hidden_state,
        keywords.get("ignore_index", -100),
        keywords.get("num_items_in_batch"),
    )
    if (targets := keywords.get("shift_labels")) is None:
        targets = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignored)
    targets = targets.reshape(hidden.shape[:-1]).to(hidden.device)
    loss = linear_cross_entropy(hidden, self.lm_head.weight, targets, ignored, "mean" if count is None else "sum")
    if count is not None:
        loss = loss / (count.to(loss.device) if isinstance(count, torch.Tensor) else count)
    others = {name: each for name, each in outputs.items() if name != "last_hidden_state"}
    result = CausalLMOutputWithPast(loss=loss, logits=SkippedLogits(), **others)
    return result if (self.config.return_dict if as_dict is None else as_dict) else result.to_tuple()


class SkippedLogits:
    """Stands where the logits would be, so that the other results keep their places, and says how to get them."""

    _MESSAGE = (
        "the logits were not computed, because the model was training and had labels. To have them, leave out the "
        "labels, call model.eval(), or use accelerate(model, keep_logits=True)"
    )

    def __repr__(self) -> str:
        return f"<{self._MESSAGE}>"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(self._MESSAGE)

    @classmethod
    def __torch_function__(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        raise RuntimeError(cls._MESSAGE)

    __getitem__ = __add__ = __sub__ = __mul__ = __rmul__ = __truediv__ = __neg__ = __torch_function__


_METHODS: dict[str | None, Callable[..., Any]] = {
    "RMSNorm": _rmsnorm,
    "MLP": _mlp,
    "Attention": _attention,
    "DecoderLayer": _layer,
    "Model": _body,
    "ForCausalLM": _causal_lm,
}
