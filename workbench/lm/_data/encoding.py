"""From a user's data to a corpus of token ids."""

import functools
import hashlib
import json
import mmap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from workbench.lm._data import sources
from workbench.lm._data.corpus import Corpus, Examples, Stream
from workbench.lm._data.sources import Completion, Conversation, Document, Item, Items
from workbench.lm._ids import require_in_vocabulary, token_ids
from workbench.lm.config import Config, end_tokens
from workbench.lm.tokenizer import Tokenizer

Data = Any  # text, token ids, a list of documents or of conversations, or a path
Example = tuple[np.ndarray, np.ndarray]  # token ids, and whether each is a target
_BLANK_LINE = "\n\n"


def as_corpus(name: str, data: Data, tokenizer: Tokenizer, config: Config, *, plain_text: bool = False) -> Corpus:
    content = sources.read(name, data, config.vocab_size, plain_text=plain_text)
    if isinstance(content, str) and content is data:
        name += " (a string that names no file, and so was taken as text)"
    encoder = _Encoder(tokenizer, config)
    corpus: Corpus
    if isinstance(content, Items) and not all(isinstance(item, Document) for item in content):
        corpus = encoder.examples(name, content)
    elif isinstance(content, Items):
        corpus = Stream(name, encoder.joined(name, content), config.vocab_size)  # type: ignore[arg-type]
    elif _is_mapped(content):
        if content.dtype.kind not in "iu":
            raise TypeError(f"{name} must hold integer token ids, got {content.dtype}")
        corpus = Stream(name, np.asarray(content).reshape(-1), config.vocab_size)
    else:
        ids = token_ids(name, content, tokenizer, config, batched=True)
        corpus = _rows_as_examples(name, ids) if ids.ndim == 2 and ids.size else Stream(name, ids, config.vocab_size)
    if corpus.longest < 1:
        raise ValueError(f"{name} is too short: it needs at least 2 tokens, so that one predicts the next")
    return corpus


def _is_mapped(array: object) -> bool:
    owner = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return isinstance(array, np.ndarray) and isinstance(owner, mmap.mmap)


def _rows_as_examples(name: str, rows: np.ndarray) -> Examples:
    digest = hashlib.sha256(repr(rows.shape).encode() + rows.astype("<i4").tobytes()).hexdigest()
    return Examples(name, rows.reshape(-1), np.ones(rows.size, bool), np.arange(len(rows) + 1) * rows.shape[1], digest)


class _Encoder:
    def __init__(self, tokenizer: Tokenizer, config: Config) -> None:
        self._tokenizer, self._config = tokenizer, config

    @functools.cached_property
    def _end_of_text(self) -> np.ndarray:
        """One id, or none."""
        ends = [each for each in end_tokens(self._config.eos_token_id) if 0 <= each < self._config.vocab_size]
        if not ends and self._tokenizer._eos_id is not None:
            ends = [self._tokenizer._eos_id]
        return np.array(ends[:1], np.int32)

    def joined(self, name: str, documents: Sequence[Document]) -> np.ndarray:
        """With the end-of-text token between each two, or a blank line if the model has no such token."""
        documents = [each for each in documents if len(each.content)]
        if not self._end_of_text.size and all(isinstance(each.content, str) for each in documents):
            return self._ids(Document(_BLANK_LINE.join(each.content for each in documents), name))
        separator = self._separator()
        parts = [part for document in documents for part in (separator, self._ids(document))]
        return np.concatenate(parts[1:] or [separator[:0]])

    def examples(self, name: str, items: Sequence[Item]) -> Examples:
        examples = [example for item in items for example in self._examples_of(item) if example[1][1:].any()]
        if not examples:
            raise ValueError(f"{name} holds nothing to learn: every answer in it is empty")
        tokens, is_target = (np.concatenate(column) for column in zip(*examples, strict=True))
        require_in_vocabulary(name, tokens, self._config.vocab_size)
        # Some chat templates write today's date, so the tokens could differ when the run is resumed.
        hashed = hashlib.sha256()
        for *content, _ in items:
            hashed.update(json.dumps(content, sort_keys=True, default=lambda ids: ids.tolist()).encode())
        bounds = np.cumsum([0, *(len(ids) for ids, _ in examples)])
        return Examples(name, tokens, is_target, bounds, hashed.hexdigest())

    def _ids(self, document: Document) -> np.ndarray:
        return token_ids(document.origin, document.content, self._tokenizer, self._config)

    def _ids_as_written(self, text: str) -> np.ndarray:
        return self._tokenizer._encode(text, add_start=False)

    def _separator(self) -> np.ndarray:
        return self._end_of_text if self._end_of_text.size else self._ids_as_written(_BLANK_LINE)

    def _examples_of(self, item: Item) -> Iterator[Example]:
        if isinstance(item, Conversation):
            try:
                yield from self._turns(item)
            except (TypeError, ValueError) as error:
                raise ValueError(f"{item.origin}: {error}") from None
            return
        if isinstance(item, Completion):
            # The prompt is encoded alone, as it will be when the model is asked to continue it.
            given = self._ids(Document(item.prompt, item.origin))
            learnt = self._ids_as_written(item.completion)
        else:
            given, learnt = np.empty(0, np.int32), self._ids(item)
        ids = np.concatenate([given, learnt, self._separator()])
        yield ids, np.arange(len(ids)) >= len(given)

    def _turns(self, conversation: Conversation) -> Iterator[Example]:
        """An assistant's turn is what the template adds for it after the prompt for a reply, its end token included."""
        messages, render = conversation.messages, self._tokenizer._render_chat
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant" and index]
        if not turns:
            raise ValueError('no message with the role "assistant" answers another, so there is nothing to learn')
        whole, spans = self._ids_as_written(render(messages[: turns[-1] + 1], False)), []
        for index in turns:
            prompt = self._ids_as_written(render(messages[:index], True))
            answered = self._ids_as_written(render(messages[: index + 1], False))
            span = slice(_common_length(prompt, answered), len(answered))
            if _common_length(whole, answered) == len(answered):
                spans.append(span)
            else:
                # The template rewrites earlier turns (Qwen3's drops their reasoning), so this one is learnt apart.
                yield _marked(answered, [span])
        yield _marked(whole, spans)


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    """How many ids the two start with alike."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if differences.size else length


def _marked(ids: np.ndarray, spans: list[slice]) -> Example:
    is_target = np.zeros(len(ids), bool)
    for span in spans:
        is_target[span] = True
    return ids, is_target
