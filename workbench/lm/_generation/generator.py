"""From prompts and sampling options to pieces of text."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench import tensor
from workbench._checks import UINT64_MAX, integer, real
from workbench.lm._generation import decoding
from workbench.lm._generation.decoding import GraphDecoder, Request
from workbench.lm._ids import require_positions, token_ids
from workbench.lm.config import end_tokens
from workbench.lm.tokenizer import TextStream, Tokenizer
from workbench.lm.transformer import Transformer


class Generator:
    """What `Model.generate` and `Model.stream` call. It keeps the model's decoders between calls."""

    def __init__(self, model: Transformer) -> None:
        self._model, self.config, self.device = model, model.config, model.device
        self._idle_decoders: list[GraphDecoder] = []

    def generate(self, tokenizer: Tokenizer, prompt: Any, *options: Any) -> Any:
        prompts, is_batch = _as_batch(prompt)
        steps = list(self._pieces(tokenizer, prompts, *options))
        pieces = [[step[row] for step in steps if step[row] is not None] for row in range(len(prompts))]
        results = ["".join(own) if isinstance(each, str) else own for each, own in zip(prompts, pieces, strict=True)]
        return results if is_batch else results[0]

    def stream(self, tokenizer: Tokenizer, prompt: Any, *options: Any) -> Iterator[Any]:
        prompts, is_batch = _as_batch(prompt)
        steps = self._pieces(tokenizer, prompts, *options)
        return (step if is_batch else step[0] for step in steps if any(piece not in ("", None) for piece in step))

    def _pieces(
        self,
        tokenizer: Tokenizer,
        prompts: list[Any],
        count: Any,
        temperature: Any,
        top_k: Any,
        top_p: Any,
        seed: Any,
        stop_at_eos: bool,
    ) -> Iterator[list[Any]]:
        """Checks the arguments at once, and generates when asked."""
        ids = [token_ids("prompt", each, tokenizer, self.config) for each in prompts]
        if not all(map(len, ids)):
            raise ValueError('prompt must hold at least one token, but is empty; "\\n" starts a text from nothing')
        sampling = (
            real("temperature", temperature, 0),
            None if top_k is None else integer("top_k", top_k, 1),
            None if top_p is None else real("top_p", top_p, 0, 1),
        )
        seeds = list(seed) if np.iterable(seed) else [seed] * len(ids)
        seeds = [integer("seed", each, 0, UINT64_MAX) for each in seeds]
        if len(seeds) != len(ids):
            raise ValueError(f"seed must be one integer, or one for each of the {len(ids)} prompts, got {len(seeds)}")
        request = Request(ids, integer("max_new_tokens", count, 0), np.array(seeds, np.uint64), sampling)
        require_positions(self.config, "the prompt's length plus max_new_tokens", request.positions)
        texts = [
            TextStream(tokenizer, own.tolist()) if isinstance(each, str) else None
            for each, own in zip(prompts, ids, strict=True)
        ]
        return _as_pieces(self._draw(request), texts, end_tokens(self.config.eos_token_id) if stop_at_eos else ())

    def _draw(self, request: Request) -> Any:
        if not request.new_tokens:
            return
        if not (self.device.is_gpu and decoding.fits_fused_kernels(self.config) and not self._model.features()):
            yield from decoding.decode_by_operations(self._model, request)
            return
        # The last decoder is kept for its graph. One that is in use is off the list, so streams can interleave.
        decoder = None
        with contextlib.suppress(IndexError):
            decoder = self._idle_decoders.pop()
        if decoder is None or not decoder.serves(request):
            del decoder
            decoder = GraphDecoder(self._model, request)
        try:
            yield from decoder.decode(request)
        finally:
            self._idle_decoders[:] = [decoder]


def _as_batch(prompt: Any) -> tuple[list[Any], bool]:
    if isinstance(prompt, list | tuple):
        is_batch = bool(prompt) and all(isinstance(each, str | list | tuple) or np.ndim(each) for each in prompt)
    else:
        is_batch = getattr(prompt, "ndim", 1) == 2 and len(prompt) > 0
    return (list(prompt), True) if is_batch else ([prompt], False)


def _as_pieces(steps: Any, texts: list[TextStream | None], ends: tuple[int, ...]) -> Iterator[list[Any]]:
    """For each step, what it adds to each prompt: a string for text, and an id or None for ids."""
    running = [True] * len(texts)
    with contextlib.closing(steps):
        for drawn in steps:
            pieces: list[Any] = []
            for row, (token, text) in enumerate(zip(drawn.tolist(), texts, strict=True)):
                if token < 0:
                    with contextlib.suppress(ValueError):
                        tensor.check()  # clears the flag that the sampler raised
                    raise ValueError("the model's logits are not finite: its weights hold NaN, or float16 overflowed")
                running[row] &= token not in ends
                if running[row]:
                    pieces.append(text.add(token) if text else token)
                else:
                    pieces.append(text.flush() if text else None)
            yield pieces
            if not any(running):
                break
    yield [text.flush() if text else None for text in texts]
