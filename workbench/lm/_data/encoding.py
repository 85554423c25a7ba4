"""From a user's data to a corpus of token ids."""

import array
import functools
import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from workbench.lm import _chat
from workbench.lm._data import conversations, sources
from workbench.lm._data.corpus import Corpus, Example, Examples, Stream
from workbench.lm._data.records import Completion, Conversation, Document, Instruction, Item
from workbench.lm._data.sources import Reading
from workbench.lm._data.tokens import TokenArray, Tokens, memory_map_of
from workbench.lm._ids import require_in_vocabulary, token_ids
from workbench.lm.config import Config, end_tokens
from workbench.lm.tokenizer import ByteTokenizer, Tokenizer

Data = Any  # text, token ids, a list of documents or of conversations, or a path
_BLANK_LINE = "\n\n"


def as_corpus(name: str, data: Data, tokenizer: Tokenizer, config: Config) -> Corpus:
    return _corpus(name, sources.listed(data), tokenizer, config, Reading.CURRENT)


def resumed_corpus(name: str, data: Data, tokenizer: Tokenizer, config: Config, digest: str) -> Corpus | None:
    """`data` as it was read by the run that stored `digest`, or None if that run had other data."""
    data, refusal = sources.listed(data), None
    for reading in Reading:
        try:
            corpus = _corpus(
                name, data, tokenizer if reading is Reading.CURRENT else tokenizer._as_released(), config, reading
            )
        except ValueError as error:
            refusal = error if reading is Reading.CURRENT else refusal
            continue
        if corpus.digest(whole=reading is Reading.PLAIN_TEXT) == digest:
            return corpus
    if refusal:
        raise refusal
    return None


def _corpus(name: str, data: Data, tokenizer: Tokenizer, config: Config, reading: Reading) -> Corpus:
    content = sources.read(name, data, config.vocab_size, reading)
    if isinstance(data, str) and not sources.is_path(data):
        name += " (a string that names no file, and so was taken as text)"
    corpus: Corpus
    if isinstance(content, Iterator):
        corpus = _Encoder(tokenizer, config).corpus(name, content)
    elif isinstance(content, Tokens) or memory_map_of(content) is not None:
        if content.dtype.kind not in "iu":
            raise TypeError(f"{name} must hold integer token ids, got {content.dtype}")
        corpus = Stream(name, content if isinstance(content, Tokens) else TokenArray(content), config.vocab_size)
    elif (ids := token_ids(name, content, tokenizer, config, batched=True)).ndim == 2 and ids.size:
        corpus = _rows_as_examples(name, ids)
    else:
        corpus = Stream(name, TokenArray(ids), config.vocab_size)
    if corpus.longest < 1:
        raise ValueError(f"{name} is too short: it needs at least 2 tokens, so that one predicts the next")
    return corpus


def _rows_as_examples(name: str, rows: np.ndarray) -> Examples:
    digest = hashlib.sha256(repr(rows.shape).encode() + rows.astype("<i4").tobytes()).hexdigest()
    return Examples(name, rows.reshape(-1), np.ones(rows.size, bool), np.arange(len(rows) + 1) * rows.shape[1], digest)


class _Encoder:
    def __init__(self, tokenizer: Tokenizer, config: Config) -> None:
        self._tokenizer, self._config = tokenizer, config

    def corpus(self, name: str, items: Iterable[Item]) -> Corpus:
        """One stream if all items are documents, and otherwise examples. Only their ids are kept, in a narrow type."""
        if not (self._end_of_text or isinstance(self._tokenizer, ByteTokenizer)):
            # A blank line is text, whose tokens depend on its neighbours.
            items = list(items)
            texts = [each.content for each in items if isinstance(each, Document) and isinstance(each.content, str)]
            if len(texts) == len(items):
                items = [Document(_BLANK_LINE.join(filter(None, texts)), name)]
        dtype = np.min_scalar_type(self._config.vocab_size - 1)
        tokens, is_target, bounds = bytearray(), bytearray(), array.array("q", [0])
        hashed, has_only_documents = hashlib.sha256(), True
        for item in items:
            # Some chat templates write today's date, so the tokens could differ when the run is resumed.
            hashed.update(_identity(item))
            has_only_documents &= isinstance(item, Document)
            for ids, marks in self._examples_of(item):
                require_in_vocabulary(item.origin, ids, self._config.vocab_size)
                if marks[1:].any():
                    tokens += ids.astype(dtype).data
                    is_target += marks.data
                    bounds.append(len(is_target))
        ids = np.frombuffer(tokens, dtype)
        if has_only_documents:
            return Stream(name, TokenArray(ids[: -len(self._separator)]), self._config.vocab_size)
        if not ids.size:
            raise ValueError(f"{name} holds nothing to learn: every answer in it is empty, or has a weight of 0")
        return Examples(name, ids, np.frombuffer(is_target, bool), np.array(bounds), hashed.hexdigest())

    @functools.cached_property
    def _end_of_text(self) -> list[int]:
        """One id, or none."""
        ends = [each for each in end_tokens(self._config.eos_token_id) if 0 <= each < self._config.vocab_size]
        return ends[:1] or list(end_tokens(self._tokenizer._eos_id))

    @functools.cached_property
    def _separator(self) -> np.ndarray:
        return np.array(self._end_of_text or self._tokenizer._encode(_BLANK_LINE, add_start=False), np.int32)

    def _examples_of(self, item: Item) -> list[Example]:
        if isinstance(item, Document):
            ids = token_ids(item.origin, item.content, self._tokenizer, self._config)
            return [self._example(ids[:0], ids)] if len(item.content) else []
        try:
            if isinstance(item, Completion):
                return [self._completion(item.prompt, item.completion)]
            if isinstance(item, Instruction) and self._tokenizer.chat_template is None and not item.variables:
                *given, answer = map(_chat.text_of, _chat.normalised(item.messages))
                return [self._completion("".join(each + _BLANK_LINE for each in given), answer)]
            return conversations.examples_of(item, self._tokenizer)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{item.origin}: {error}") from None

    def _completion(self, prompt: str, completion: str) -> Example:
        """The prompt is encoded alone, as it will be when the model is asked to continue it."""
        return self._example(self._tokenizer.encode(prompt), self._tokenizer._encode_after(prompt, completion))

    def _example(self, given: np.ndarray, learnt: np.ndarray) -> Example:
        ids = np.concatenate([given, learnt, self._separator])
        is_target = np.ones(len(ids), bool)
        is_target[: len(given)] = False
        return ids, is_target


def _identity(item: Item) -> bytes:
    """What a checkpoint's hash covers. It must not change, or stored runs would not resume."""
    content = item[:1] if isinstance(item, Conversation) and not item.variables else item[:-1]
    try:
        return json.dumps(content, sort_keys=True, default=lambda ids: ids.tolist()).encode()
    except (AttributeError, TypeError):
        raise ValueError(f"{item.origin} may hold only text, numbers, lists and dicts") from None
