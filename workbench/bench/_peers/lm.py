"""Decoding with transformers. Importing this needs PyTorch."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from workbench import lm
from workbench.bench._peers import pytorch


def transformers_decoder(model: lm.Model, prompt: list[int], count: int) -> Callable[[], Any]:
    """On a GPU, a static cache makes `generate` compile its step."""
    import transformers

    with torch.device(model.device.name):
        peer = transformers.LlamaForCausalLM(transformers.LlamaConfig(**dataclasses.asdict(model.config)))
    peer.to(getattr(torch, model.dtype.name)).eval()
    peer.load_state_dict({name: pytorch.as_torch(each) for name, each in model.weights().items()}, strict=False)
    ids = torch.tensor([prompt], device=model.device.name)
    options = {"cache_implementation": "static"} if model.device.is_gpu else {}

    def decode() -> Any:
        return peer.generate(ids, max_new_tokens=count, do_sample=False, **options).tolist()

    decode()
    return decode
