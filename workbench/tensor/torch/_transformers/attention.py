"""`attn_implementation="workbench"`: a mask function and an attention function for transformers' interfaces.

A mask is the one that transformers makes for SDPA, so a model may do anything with it. If our kernels' own masks give
exactly the same, it also carries their `Pattern`. Any call that we cannot do exactly goes to transformers' functions.
"""

import inspect
import math
import sys
from typing import Any, NamedTuple

import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from workbench.tensor.torch import _attention, _operators
from workbench.tensor.torch._arrays import Tensor, autocast, is_usable, torch

NAME = "workbench"
# Models pass all their keywords on to attention. These tensors are not meant for it, or the mask has taken them in.
_BYSTANDERS = frozenset(
    "position_ids cache_position token_type_ids mm_token_type_ids seq_idx cu_seq_lens_q cu_seq_lens_k max_length_q "  # noqa: SIM905
    "max_length_k input_ids labels shift_labels num_items_in_batch logits_to_keep encoder_hidden_states "
    "encoder_attention_mask".split()
)
_SINKS = "s_aux"  # eager functions read them from the module


class Pattern(NamedTuple):
    causal: bool
    window: int | None = None
    documents: Tensor | None = None  # int32 [B, T]
    real_keys: Tensor | None = None  # int32 [B, T], with 0 for padding


def register() -> None:
    transformers.AttentionInterface.register(NAME, attend)
    transformers.AttentionMaskInterface.register(NAME, make_mask)


def make_mask(**keywords: Any) -> Tensor | None:
    mask = sdpa_mask(**keywords)
    if mask is not None and mask.shape[-2] == mask.shape[-1] > 1 and not torch.compiler.is_compiling():
        mask.workbench_pattern = _pattern_of(mask[:, 0], keywords.get("local_size"))
    return mask


def _pattern_of(seen: Tensor, window: int | None) -> Pattern | None:
    """Read the only pattern that could give seen [B, T, T] from its diagonals, and test it."""
    real, behind, ahead = (seen.diagonal(offset, 1, 2) for offset in (0, -1, 1))
    starts = real[:, :-1] & ~behind
    documents = torch.nn.functional.pad(starts, (1, 0)).cumsum(1, dtype=torch.int32)
    looks_ahead, is_packed, is_unpadded = torch.stack([ahead.any(), starts.any(), real.all()]).tolist()
    if looks_ahead and window is not None:
        window += 1  # in both directions, transformers counts the keys on one side of the query
    expected = real[:, None].expand_as(seen).clone()
    if is_packed:
        expected &= documents[:, None] == documents[..., None]
    reach = min(window or seen.shape[-1], seen.shape[-1]) - 1
    if not torch.equal(seen, expected.triu_(-reach).tril_(reach if looks_ahead else 0)):
        return None
    real_keys = None if is_unpadded else real.to(torch.int32).contiguous()
    return Pattern(not looks_ahead, window, documents if is_packed else None, real_keys)


def _is_real(batch: int, head: int, query: int, key: int, real_keys: Any) -> Any:
    return real_keys[batch, key] != 0


def _capped(score: float, batch: int, head: int, query: int, key: int, cap: float) -> float:
    return cap * math.tanh(score / cap)


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """For query [B, H, Tq, d], and key and value [B, G, Tk, d]. Gives [B, Tq, H, d], and weights if it is eager."""
    queries, cap = query.shape[2], keywords.get("softcap")
    is_causal = getattr(module, "is_causal", True) if keywords.get("is_causal") is None else keywords["is_causal"]
    is_causal = bool(is_causal and attention_mask is None and queries > 1)
    pattern = Pattern(is_causal) if attention_mask is None else getattr(attention_mask, "workbench_pattern", None)
    others = [name for name, each in keywords.items() if isinstance(each, torch.Tensor) and name not in _BYSTANDERS]
    wants_weights = keywords.get("output_attentions") or getattr(getattr(module, "config", 0), "output_attentions", 0)
    suits = is_usable(query) and key.shape == value.shape and len(query) == len(key)
    needs_square = is_causal or attention_mask is not None
    if pattern and suits and not (dropout or others or wants_weights or (needs_square and queries != key.shape[2])):
        return _by_our_kernels(autocast([query, key, value]), pattern, scaling, cap).transpose(1, 2).contiguous(), None

    keywords |= {"dropout": dropout, "scaling": scaling}
    if not (cap or others or wants_weights):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **keywords)  # type: ignore[no-any-return]
    if is_causal:
        attention_mask = query.new_ones(1, 1, queries, key.shape[2], dtype=torch.bool).tril_()
    if attention_mask is not None and attention_mask.dtype == torch.bool:
        attention_mask = torch.where(attention_mask, query.new_zeros(()), torch.finfo(query.dtype).min)
    return _eager_function(module, others)(module, query, key, value, attention_mask, **keywords)  # type: ignore[no-any-return]


def _by_our_kernels(qkv: list[Tensor], pattern: Pattern, scale: float | None, cap: float | None) -> Tensor:
    causal, window, documents, real_keys = pattern
    if not cap and documents is None and real_keys is None and scale in (None, qkv[0].shape[-1] ** -0.5):
        return _operators.attention(*qkv, causal, window)[0]
    score = (_capped, (float(cap),)) if cap else (None, ())
    mask = (None, ()) if real_keys is None else (_is_real, (real_keys,))
    return _attention.attention(qkv, score, mask, None, documents, causal, window, scale)


def _eager_function(module: Any, tensors: list[str]) -> Any:
    """The model's own definition of its attention, which must know what to do with these keywords."""
    eager = getattr(sys.modules[type(module).forward.__module__], "eager_attention_forward", None)
    unknown = set(tensors) - {_SINKS, *inspect.signature(eager).parameters} if eager else set(tensors)
    if unknown or not eager:
        raise ValueError(
            f'attn_implementation="{NAME}" cannot give {type(module).__name__} what it asks for '
            f'({", ".join(sorted(unknown)) or "the eager form"}); leave that out, or use "sdpa" or "eager"'
        )
    return eager
