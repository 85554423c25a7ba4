"""Text to token ids and back: UTF-8 bytes, or a checkpoint's own tokenizer."""

import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from workbench._checks import describe, flag, integer
from workbench._extras import require
from workbench.lm import _chat
from workbench.lm._chat import Message

BYTE_VALUES = 256
_MAIN, _SETTINGS, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
# Older versions of transformers kept parts of the settings in these.
_SPECIAL, _ADDED = "special_tokens_map.json", "added_tokens.json"
FILES = _MAIN, _SETTINGS, _SPECIAL, _ADDED, _TEMPLATE
_SPECIAL_NAMES = "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"
_TOKEN_OPTIONS = "single_word", "lstrip", "rstrip", "normalized", "special"
_NOT_UTF8 = 0xFF
_MAX_ID = 2**31 - 1
_PART_CHARACTERS = 1 << 19
_GAP = re.compile(r"(?<=\w) (?=\w)")

Json = dict[str, Any]


class Tokenizer:
    """Turns text and conversations into token ids, and ids into text. Every model has one as `model.tokenizer`.

    Args:
        files: The text of a checkpoint's tokenizer.json, tokenizer_config.json and so on, by name. They are kept as
            they are, and are first read, by the `tokenizers` package, when they are needed.

    >>> tokenizer = lm.Model(lm.Config(num_hidden_layers=1)).tokenizer
    >>> tokenizer.encode("Hi").tolist(), tokenizer.decode([72, 105])
    ([72, 105], 'Hi')
    >>> tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}. {% endfor %}assistant:"
    >>> tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": "Hi"}]))
    'user: Hi. assistant:'
    """

    def __init__(self, files: Mapping[str, str]) -> None:
        self._files = dict(files)

    def __getstate__(self) -> dict[str, dict[str, str]]:
        return {"_files": self._files}

    def encode(self, text: str) -> np.ndarray:
        """The ids of `text` as int32 [T], after any start token that the tokenizer adds."""
        if not isinstance(text, str):
            raise TypeError(f"text must be one string, got {describe(text)}")
        return self._encode(text)

    def encode_chat(
        self, messages: Sequence[Message], *, add_generation_prompt: bool = True, **variables: object
    ) -> np.ndarray:
        """The ids of a conversation as int32 [T], which are those of transformers' `apply_chat_template`.

        Args:
            messages: Dicts with a "role", such as "system", "user" or "assistant", and its "content".
            add_generation_prompt: Whether to open the assistant's next turn, ready for a reply.
            **variables: Whatever else the template reads, such as `tools` or Qwen3's `enable_thinking`.
        """
        text = self._render_chat(messages, flag("add_generation_prompt", add_generation_prompt), variables)
        return self._encode(text, add_start=False)

    def decode(self, ids: ArrayLike) -> str:
        """The text of `ids` [T], which may be a list or an array of any library. Special tokens are spelled out."""
        if not np.iterable(plain := _plain(ids)):
            raise TypeError(f"ids must be a sequence of token ids, got {describe(plain)}")
        return self._decode([integer("each of ids", _plain(each), 0, _MAX_ID) for each in plain])

    @property
    def chat_template(self) -> str | None:
        """The Jinja template that `encode_chat` uses, or None. One that you assign is saved with the model."""
        found = self._files.get(_TEMPLATE) or self._settings.get("chat_template")
        if isinstance(found, list):
            named = (each for each in found if isinstance(each, dict) and each.get("name") == "default")
            found = next(named, {}).get("template")
        return found if isinstance(found, str) else None

    @chat_template.setter
    def chat_template(self, template: str) -> None:
        if not (isinstance(template, str) and template):
            raise TypeError(f"chat_template must be the text of a Jinja template, got {describe(template)}")
        self._files[_TEMPLATE] = template

    def _render_chat(
        self, messages: Sequence[Message], add_generation_prompt: bool, variables: Mapping[str, object] | None = None
    ) -> str:
        if (template := self.chat_template) is None:
            raise ValueError(
                "this model has no chat template, so it continues text and does not take messages. "
                "Load an instruct model, or assign a template to model.tokenizer.chat_template"
            )
        special = {name: token["content"] for name, token in self._special_tokens.items()}
        given = {**special, **(variables or {}), "add_generation_prompt": add_generation_prompt}
        return _chat.render(template, messages, given)

    def _encode(self, text: str, *, add_start: bool = True) -> np.ndarray:
        parts = (
            self._backend.encode(part, add_special_tokens=add_start and not index).ids
            for index, part in enumerate(_in_parts(text))
        )
        return np.concatenate([np.array(each, np.int32) for each in parts])

    def _decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

    @functools.cached_property
    def _eos_id(self) -> int | None:
        if (token := self._special_tokens.get("eos_token")) is None:
            return None
        ids = self._encode(token["content"], add_start=False)
        return int(ids[0]) if len(ids) == 1 else None

    @functools.cached_property
    def _settings(self) -> Json:
        settings = self._json(_SETTINGS)
        return settings if "added_tokens_decoder" in settings else settings | self._json(_SPECIAL)

    @functools.cached_property
    def _special_tokens(self) -> dict[str, Json]:
        found = {name: _as_token(self._settings.get(name)) for name in _SPECIAL_NAMES}
        return {name: token for name, token in found.items() if token}

    def _listed_tokens(self) -> list[Json]:
        """The whole tokens that the files beside tokenizer.json name, in the order in which they get their ids."""
        settings = self._settings
        extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
        extra = extra.values() if isinstance(extra, dict) else extra
        special = [*self._special_tokens.values(), *filter(None, map(_as_token, extra))]
        numbered: Any = settings.get("added_tokens_decoder")
        if numbered is None:
            names = {token["content"] for token in special}
            numbered = {
                number: {"content": name, "special": name in names} for name, number in self._json(_ADDED).items()
            }
        return [*(numbered[number] for number in sorted(numbered, key=int)), *special]

    def _json(self, name: str) -> Json:
        try:
            found = json.loads(self._files.get(name, "{}"))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"this model's {name} is not valid JSON: {error}") from None
        if not isinstance(found, dict):
            raise ValueError(f"this model's {name} must hold a JSON object, got {type(found).__name__}")
        return found

    @functools.cached_property
    def _backend(self) -> Any:
        if _MAIN not in self._files:
            raise ValueError("this model came without a tokenizer.json, so it takes token ids and not text")
        tokenizers = require("tokenizers", "lm")
        # A length limit or padding left in the file would silently change a long text.
        described = self._json(_MAIN) | {"truncation": None, "padding": None}
        try:
            loaded = tokenizers.Tokenizer.from_str(json.dumps(described))
        except Exception as error:  # the package raises plain Exception
            raise ValueError(f"this model's tokenizer.json cannot be read: {error}") from None
        known = {token["content"] for token in described.get("added_tokens") or ()}
        try:
            for token in self._listed_tokens():
                if token["content"] not in known:
                    known.add(token["content"])
                    options = {name: token[name] for name in _TOKEN_OPTIONS if name in token}
                    loaded.add_tokens([tokenizers.AddedToken(token["content"], **options)])
        except (TypeError, KeyError, ValueError) as error:
            raise ValueError(f"the added tokens in this model's {_SETTINGS} cannot be read: {error!r}") from None
        return loaded.compile() if hasattr(loaded, "compile") else loaded


def _as_token(given: object) -> Json | None:
    """A special token, which the files give as its text or as a dict."""
    token = given if isinstance(given, dict) else {"content": given}
    return token | {"special": True} if isinstance(token.get("content"), str) and token["content"] else None


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _in_parts(text: str) -> Iterator[str]:
    """Encoding takes hundreds of bytes per character, so a long text is cut, where possible between two words."""
    start = 0
    while len(text) - start > 2 * _PART_CHARACTERS:
        gap = _GAP.search(text, start + _PART_CHARACTERS, start + 2 * _PART_CHARACTERS)
        end = gap.start() if gap else start + _PART_CHARACTERS
        yield text[start:end]
        start = end
    yield text[start:]


class ByteTokenizer(Tokenizer):
    """A token is one byte of UTF-8."""

    def __init__(self, files: Mapping[str, str] | None = None) -> None:
        """Of a saved model's `files`, only a chat template can differ from the usual ones."""
        super().__init__(
            _byte_level_files() | {name: text for name, text in (files or {}).items() if name == _TEMPLATE}
        )

    def _encode(self, text: str, *, add_start: bool = True) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8).astype(np.int32)

    def _decode(self, ids: list[int]) -> str:
        return bytes(each if each < BYTE_VALUES else _NOT_UTF8 for each in ids).decode(errors="replace")


def _byte_level_files() -> dict[str, str]:
    """The same mapping for transformers: byte-level BPE with no merges, which names each byte by a visible letter."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    hidden = [byte for byte in range(BYTE_VALUES) if byte not in visible]
    names = {chr(byte if byte in visible else BYTE_VALUES + hidden.index(byte)): byte for byte in range(BYTE_VALUES)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    settings = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": names, "merges": []},
    }
    return {
        _MAIN: json.dumps(settings),
        _SETTINGS: json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}),
    }
