"""From prompts and options, through a decoder, to results."""

import contextlib
from collections import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from workbench import launch
from workbench._checks import UINT64_MAX, describe, integer
from workbench.lm._chat import Message, is_conversation
from workbench.lm._generation.decoders import CachedDecoder, decode_uncached
from workbench.lm._generation.request import Request, Sampling
from workbench.lm._generation.results import IdResult, TextResult, TextStream
from workbench.lm._ids import TextOrIds, require_positions, token_ids
from workbench.lm._transformer import Transformer
from workbench.lm.config import Config, end_tokens
from workbench.lm.tokenizer import Tokenizer

Prompt: TypeAlias = TextOrIds | Sequence[Message]
Piece: TypeAlias = str | int | None
Result: TypeAlias = IdResult | TextResult
Draws: TypeAlias = abc.Generator[np.ndarray, None, None]


class Options(NamedTuple):
    """One call's arguments, and the model's config and tokenizer, which users may replace between calls."""

    config: Config
    tokenizer: Tokenizer
    max_new_tokens: int
    sampling: Sampling
    seed: int | Sequence[int]
    stop_at_eos: bool
    stop: str | Sequence[str] | None


class Generator:
    """What `Model.generate` and `Model.stream` call. On a GPU it keeps the last decoder, for its graphs."""

    def __init__(self, model: Transformer) -> None:
        self._model = model
        self._idle_decoders: list[CachedDecoder] = []
        self._has_compiled = False
        self._await_compiler: Callable[[], None] = lambda: None

    def compile_ahead(self, sampling: Sampling) -> None:
        model, request = self._model, Request([np.zeros(2, np.int32)], 1, np.zeros(1, np.uint64), sampling)
        if model.device.is_gpu and CachedDecoder.supports(model):
            launches = CachedDecoder(model, request).launches(request)
            self._await_compiler = launch.compile_ahead(launches, device=model.device)

    def generate(self, prompt: Prompt | Sequence[Prompt], options: Options) -> Any:
        prompts, is_batch = _as_batch(prompt)
        request, results = _prepare(prompts, options)
        by_prompt: Iterator[Any] = zip(*_pieces(self._draw(request), results), strict=True)
        whole = [result.joined(pieces) for result, pieces in zip(results, by_prompt, strict=True)]
        return whole if is_batch else whole[0]

    def stream(self, prompt: Prompt | Sequence[Prompt], options: Options) -> Iterator[Piece | list[Piece]]:
        """Checks the arguments at once, and generates when asked."""
        prompts, is_batch = _as_batch(prompt)
        request, results = _prepare(prompts, options)
        steps = _pieces(self._draw(request), results)
        return (step if is_batch else step[0] for step in steps if any(piece not in ("", None) for piece in step))

    def _draw(self, request: Request) -> Draws:
        if not request.new_tokens:
            return
        model = self._model if self._model.device.is_gpu else self._model.widened()
        if not CachedDecoder.supports(model):
            yield from decode_uncached(model, request)
            return
        # A decoder that is in use is off the list, so streams can interleave.
        decoder = None
        with contextlib.suppress(IndexError):
            decoder = self._idle_decoders.pop()
        if decoder is None or not decoder.serves(request):
            del decoder
            decoder = CachedDecoder(model, request)
        self._await_compiler()
        if model.device.is_gpu and not self._has_compiled:
            launch.record(decoder.launches(request), device=model.device)
            self._has_compiled = True
        try:
            yield from decoder.decode(request)
        finally:
            if model.device.is_gpu:
                self._idle_decoders[:] = [decoder]


def _as_batch(prompt: Any) -> tuple[list[Prompt], bool]:
    if isinstance(prompt, Mapping):
        raise TypeError(f"a conversation is a list of messages, so put this one in a list; got {describe(prompt)}")
    if isinstance(prompt, list | tuple):
        is_batch = bool(prompt) and all(isinstance(each, str | list | tuple) or np.ndim(each) for each in prompt)
    else:
        is_batch = getattr(prompt, "ndim", 1) == 2 and len(prompt) > 0
    return (list(prompt), True) if is_batch else ([prompt], False)


def _prepare(prompts: list[Any], options: Options) -> tuple[Request, list[Result]]:
    config, tokenizer, stops = options.config, options.tokenizer, _checked_stops(options.stop)
    encoded = (tokenizer.encode_chat(each) if is_conversation(each) else each for each in prompts)
    ids = [token_ids("prompt", each, tokenizer, config) for each in encoded]
    if not all(map(len, ids)):
        raise ValueError('prompt must hold at least one token, but is empty; "\\n" starts a text from nothing')
    count = integer("max_new_tokens", options.max_new_tokens, 0)
    request = Request(ids, count, _checked_seeds(options.seed, len(ids)), options.sampling)
    require_positions(config, "the prompt's length plus max_new_tokens", request.positions)

    def result_for(prompt: Prompt, own: np.ndarray) -> Result:
        ends = set(end_tokens(config.eos_token_id)) if options.stop_at_eos else set()
        # The token that closes a turn, or ends a text of one's own tokenizer, may be named only in its settings.
        if options.stop_at_eos and (is_conversation(prompt) or (isinstance(prompt, str) and not ends)):
            ends |= set(end_tokens(tokenizer._eos_id))
        if is_conversation(prompt):
            # A reply that follows no white space is a text of its own, and loses the opening space of some tokenizers.
            follows_space = tokenizer._decode(own[-4:].tolist())[-1:].isspace()
            return TextResult(TextStream(tokenizer, own.tolist() if follows_space else []), ends, stops)
        if isinstance(prompt, str):
            return TextResult(TextStream(tokenizer, own.tolist()), ends, stops)
        if stops:
            raise TypeError("stop looks for text, so it needs a prompt of text or messages, not of token ids")
        return IdResult(ends)

    return request, [result_for(prompt, own) for prompt, own in zip(prompts, ids, strict=True)]


def _checked_seeds(seed: Any, count: int) -> np.ndarray:
    if not np.iterable(seed):
        # Hashed, as with seed + 1 a row would repeat the first row of the next seed.
        first = integer("seed", seed, 0, UINT64_MAX)
        seed = [first, *np.random.SeedSequence(first).generate_state(count - 1, np.uint64).tolist()]
    seeds = [integer("seed", each, 0, UINT64_MAX) for each in seed]
    if len(seeds) != count:
        raise ValueError(f"seed must be one integer, or one for each of the {count} prompts, got {len(seeds)}")
    return np.array(seeds, np.uint64)


def _checked_stops(stop: str | Sequence[str] | None) -> Sequence[str]:
    stops = () if stop is None else (stop,) if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple | set) or not all(isinstance(each, str) for each in stops):
        raise TypeError(f"stop must be a string or a list of strings, got {describe(stop)}")
    if "" in stops:
        raise ValueError("stop must not hold an empty string, which would end every text at once")
    return tuple(stops)


def _pieces(draws: Draws, results: list[Result]) -> Iterator[list[Piece]]:
    """For each step, what it adds to each result. The last list is what the results were still holding back."""
    with contextlib.closing(draws):
        for drawn in draws:
            if drawn.min() < 0:
                raise ValueError("the model's logits are not finite: its weights hold NaN, or float16 overflowed")
            yield [result.add(token) for result, token in zip(results, drawn.tolist(), strict=True)]
            if all(result.is_finished for result in results):
                break
    yield [result.finish() for result in results]
