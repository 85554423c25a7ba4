"""Text to token ids and back: UTF-8 bytes, or a checkpoint's own tokenizer."""

import functools
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from workbench._checks import describe, flag, integer
from workbench.lm._chat import MARK, ChatTemplate, Message
from workbench.lm._tokenizer_files import BYTE_VALUES, TEMPLATE, TokenizerFiles, byte_level_files

_NOT_UTF8 = 0xFF
_MAX_ID = 2**31 - 1
_PART_CHARACTERS = 1 << 19
_GAP = re.compile(r"(?<=\w) (?=\w)")
_CONTEXT_CHARACTERS = 128  # no token reaches further back
# apply_chat_template acts on these, so they must not pass as a template's variables and do nothing.
_UNSUPPORTED_KEYWORDS = (
    "tokenize", "padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask",
    "tokenizer_kwargs", "sanitize_control_tokens",
)  # fmt: skip


class Tokenizer:
    """Turns text and conversations into token ids, and ids into text. Every model has one as `model.tokenizer`.

    Args:
        source: The path of a tokenizer.json or of its folder, a tokenizer of the `tokenizers` or `transformers`
            package, or the texts of tokenizer.json, tokenizer_config.json and so on, by name.
        as_written: Whether to follow tokenizer.json even where the settings name Llama's class, for which transformers
            has rules of its own. It follows the file for Mistral's models.

    >>> tokenizer = lm.Model(lm.Config(num_hidden_layers=1)).tokenizer
    >>> tokenizer.encode("Hi").tolist(), tokenizer.decode([72, 105])
    ([72, 105], 'Hi')
    >>> tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}. {% endfor %}assistant:"
    >>> tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": "Hi"}]))
    'user: Hi. assistant:'
    """

    def __init__(self, source: object, *, as_written: bool = False) -> None:
        self._files = TokenizerFiles(source, as_written)

    def encode(self, text: str) -> np.ndarray:
        """The ids of `text` as int32 [T], after any start token that the tokenizer adds."""
        if not isinstance(text, str):
            raise TypeError(f"text must be one string, got {describe(text)}")
        return self._encode(text)

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        **variables: object,
    ) -> np.ndarray:
        """The ids of a conversation as int32 [T], which are those of transformers' `apply_chat_template`.

        Args:
            messages: Dicts with a "role", such as "system", "user" or "assistant", and its "content".
            add_generation_prompt: Whether to open the assistant's next turn, ready for a reply. It is opened by
                default, unless the last message is continued.
            continue_final_message: Whether to leave the last message open, so that the model goes on with it.
            chat_template: A template to use in place of the model's, or the name of one of the model's.
            **variables: Whatever else the template reads, such as `tools` or Qwen3's `enable_thinking`.
        """
        continues = flag("continue_final_message", continue_final_message)
        opens = not continues if add_generation_prompt is None else flag("add_generation_prompt", add_generation_prompt)
        if opens and continues:
            raise ValueError("add_generation_prompt opens a new turn, so it cannot go with continue_final_message")
        if unsupported := [name for name in _UNSUPPORTED_KEYWORDS if name in variables]:
            raise TypeError(f"encode_chat does not take {unsupported[0]}; it always returns all the ids, as one array")
        template = self._template(chat_template, has_tools=variables.get("tools") is not None)
        render = template.render_unfinished if continues else template.render
        return self._encode(render(messages, variables | {"add_generation_prompt": opens}), add_start=False)

    def decode(self, ids: ArrayLike) -> str:
        """The text of `ids` [T], which may be a list or an array of any library. Special tokens are spelled out."""
        if not np.iterable(plain := _plain(ids)):
            raise TypeError(f"ids must be a sequence of token ids, got {describe(plain)}")
        return self._decode([integer("each of ids", _plain(each), 0, _MAX_ID) for each in plain])

    @property
    def chat_template(self) -> str | None:
        """The Jinja template that `encode_chat` uses, or None. One that you assign is saved with the model."""
        return self._files.named_templates().get("default")

    @chat_template.setter
    def chat_template(self, template: str) -> None:
        if not (isinstance(template, str) and template):
            raise TypeError(f"chat_template must be the text of a Jinja template, got {describe(template)}")
        self._files.texts[TEMPLATE] = template

    def _template(self, chosen: str | None = None, *, has_tools: bool = False) -> ChatTemplate:
        if not isinstance(chosen, str | None):
            raise TypeError(f"chat_template must be the text or the name of a template, got {describe(chosen)}")
        named = self._files.named_templates()
        usual = named.get("tool_use" if has_tools and "tool_use" in named else "default")
        if (source := usual if chosen is None else named.get(chosen, chosen)) is None:
            raise ValueError(
                "this model has no chat template, so it continues text and does not take messages. "
                "Load an instruct model, or assign a template to model.tokenizer.chat_template"
            )
        if chosen == source and "{" not in source:
            raise ValueError(f"chat_template must be a Jinja template or one of {list(named)}, got {chosen!r:.60}")
        special = {name: token["content"] for name, token in self._files.special_tokens.items()}
        return _chat_template(source, **special)

    def _encode_pair(self, prompt: str | Sequence[Message], text: str) -> tuple[np.ndarray, np.ndarray]:
        """The ids that `generate` reads for a prompt, and those of `text` as its answer, without an end token."""
        if isinstance(prompt, str):
            return self._encode(prompt), self._encode_after(prompt, text)
        render = self._template().render
        written = render(prompt, {"add_generation_prompt": True})
        answered = render([*prompt, {"role": "assistant", "content": MARK}], {"add_generation_prompt": False})
        if f" {MARK}" in answered and not written.endswith(" "):
            text = f" {text}"  # as in training: Mistral's template, for one, opens each answer with a space
        return self._encode(written, add_start=False), self._encode_after(written, text, is_reply=True)

    def _encode_after(self, prompt: str, text: str, *, is_reply: bool = False) -> np.ndarray:
        """The ids that spell `text` after those of `prompt`.

        Encoding the two together can merge tokens across the boundary, and encoding `text` alone can add an opening
        space. So it is encoded after each of a few beginnings, and decoding tells which result is right.
        """
        prompt = prompt[-_CONTEXT_CHARACTERS:]
        context = self._encode(prompt, add_start=False).tolist()
        before, nearest, spelled = self._decode(context), None, ""
        for beginning in (prompt, "", "\n", "\0"):
            given = context if beginning is prompt else self._encode(beginning, add_start=False).tolist()
            joined = self._encode(beginning + text, add_start=False)
            if joined[: len(given)].tolist() != given:
                continue
            ids = joined[len(given) :]
            if not self._files.has_decoder:
                return ids
            spelled = self._decode(context + ids.tolist())[len(before) :]
            if _letters(spelled) != _letters(text):
                continue
            # A reply that follows no white space is a text of its own, which loses its opening space when decoded.
            alone = self._decode(ids.tolist()) if is_reply and not before[-1:].isspace() else spelled
            if _indentation(text) in (_indentation(spelled), _indentation(alone)):
                return ids
            nearest = ids if nearest is None else nearest
        if nearest is None:
            same = len(os.path.commonprefix([text, spelled]))  # noqa: RUF071  (these are not paths)
            raise ValueError(
                f"the tokenizer cannot write {text[same:][:40]!r}, which comes back as {spelled[same:][:40]!r}"
            )
        return nearest  # this tokenizer keeps no white space in any text

    def _as_released(self) -> "Tokenizer":
        return _ReleasedTokenizer(self._files.texts, as_written=True)

    def _encode(self, text: str, *, add_start: bool = True) -> np.ndarray:
        if len(text) <= 2 * _PART_CHARACTERS:
            return self._ids(text, add_start)
        # The start token, and any end token, go round the whole text.
        sample = f"a {text[:_CONTEXT_CHARACTERS]}"
        bare, framed = self._ids(sample), self._ids(sample, add_start)
        start = framed.tolist().index(bare[0])
        parts = (self._ids_of_part(text, part) for part in _parts_of(text))
        return np.concatenate([framed[:start], *parts, framed[start + len(bare) :]])

    def _ids_of_part(self, text: str, part: slice) -> np.ndarray:
        """On its own, a part could be given the space with which some tokenizers open a text."""
        for beginning in (text[max(0, part.start - _CONTEXT_CHARACTERS) : part.start], "\n", "\0"):
            given, joined = self._ids(beginning), self._ids(beginning + text[part])
            if np.array_equal(joined[: len(given)], given):
                return joined[len(given) :]
        return self._ids(text[part])

    def _ids(self, text: str, add_special_tokens: bool = False) -> np.ndarray:
        return np.array(self._files.backend.encode(text, add_special_tokens=add_special_tokens).ids, np.int32)

    def _decode(self, ids: list[int]) -> str:
        return str(self._files.backend.decode(ids, skip_special_tokens=False))

    @functools.cached_property
    def _eos_id(self) -> int | None:
        if (token := self._files.special_tokens.get("eos_token")) is None:
            return None
        ids = self._encode(token["content"], add_start=False)
        return int(ids[0]) if len(ids) == 1 else None


@functools.lru_cache(maxsize=8)
def _chat_template(source: str, **special_tokens: str) -> ChatTemplate:
    return ChatTemplate(source, special_tokens)


def _letters(text: str) -> str:
    """Tokenizers normalise Unicode, and add or drop white space beside special tokens. SentencePiece's space is ▁."""
    return "".join(unicodedata.normalize("NFKC", text).replace("▁", " ").split())


def _indentation(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _parts_of(text: str) -> Iterator[slice]:
    """Encoding takes hundreds of bytes per character, so a long text is cut, where possible between two words."""
    start = 0
    while len(text) - start > 2 * _PART_CHARACTERS:
        gap = _GAP.search(text, start + _PART_CHARACTERS, start + 2 * _PART_CHARACTERS)
        end = gap.start() if gap else start + _PART_CHARACTERS
        yield slice(start, end)
        start = end
    yield slice(start, None)


class _ReleasedTokenizer(Tokenizer):
    """Version 0.1 encoded each part of a long text on its own, and a run that it began must go on with those ids."""

    def _encode(self, text: str, *, add_start: bool = True) -> np.ndarray:
        return np.concatenate([self._ids(text[part], add_start and not part.start) for part in _parts_of(text)])


class ByteTokenizer(Tokenizer):
    """A token is one byte of UTF-8."""

    def __init__(self, files: Mapping[str, str] | None = None) -> None:
        """Of a saved model's `files`, only a chat template can differ from the usual ones."""
        super().__init__(byte_level_files() | {name: text for name, text in (files or {}).items() if name == TEMPLATE})

    def _encode(self, text: str, *, add_start: bool = True) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8).astype(np.int32)

    def _encode_after(self, prompt: str, text: str, *, is_reply: bool = False) -> np.ndarray:
        return self._encode(text)

    def _as_released(self) -> Tokenizer:
        return self

    def _decode(self, ids: list[int]) -> str:
        return bytes(each if each < BYTE_VALUES else _NOT_UTF8 for each in ids).decode(errors="replace")
