"""Text to token ids and back: UTF-8 bytes, or a checkpoint's own tokenizer."""

import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from workbench._checks import describe, integer
from workbench._extras import require

BYTE_VALUES = 256
# Only tokenizer.json is read here; the others travel with a model so that transformers finds them.
FILES = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"
_UNFINISHED = "\ufffd"
_NOT_UTF8 = 0xFF
_MAX_ID = 2**31 - 1
_PART_CHARACTERS = 1 << 19
_GAP = re.compile(r"(?<=\w) (?=\w)")


class Tokenizer:
    """A checkpoint's tokenizer, kept as the text of its files. The `tokenizers` package is imported on first use."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self._files = dict(files)

    def __getstate__(self) -> dict[str, Any]:
        return {"_files": self._files}

    def encode(self, text: str) -> np.ndarray:
        """The ids as int32, after any start token that the tokenizer adds."""
        if not isinstance(text, str):
            raise TypeError(f"text must be one string, got {describe(text)}")
        return self._encode(text)

    def decode(self, ids: Any) -> str:
        """The text of a sequence of ids, or of an array of them from any library."""
        if not np.iterable(ids := _plain(ids)):
            raise TypeError(f"ids must be a sequence of token ids, got {describe(ids)}")
        return self._decode([integer("each of ids", _plain(each), 0, _MAX_ID) for each in ids])

    def _encode(self, text: str) -> np.ndarray:
        parts = (self._backend.encode(each, add_special_tokens=not i).ids for i, each in enumerate(_in_parts(text)))
        return np.concatenate([np.array(each, np.int32) for each in parts])

    def _decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

    @functools.cached_property
    def _backend(self) -> Any:
        if "tokenizer.json" not in self._files:
            raise ValueError("this model came without a tokenizer.json, so it takes token ids and not text")
        tokenizers = require("tokenizers", "lm")
        try:
            # A length limit or padding left in the file would silently change a long text.
            settings = json.loads(self._files["tokenizer.json"]) | {"truncation": None, "padding": None}
            loaded = tokenizers.Tokenizer.from_str(json.dumps(settings))
            return loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # the package raises plain Exception
            raise ValueError(f"this model's tokenizer.json cannot be read: {error}") from None


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _in_parts(text: str) -> Iterator[str]:
    """Encoding takes hundreds of bytes a character, so a long text is cut, where possible between two words."""
    start = 0
    while len(text) - start > 2 * _PART_CHARACTERS:
        gap = _GAP.search(text, start + _PART_CHARACTERS, start + 2 * _PART_CHARACTERS)
        end = gap.start() if gap else start + _PART_CHARACTERS
        yield text[start:end]
        start = end
    yield text[start:]


class ByteTokenizer(Tokenizer):
    """A token is one byte of UTF-8."""

    def __init__(self) -> None:
        super().__init__(_byte_level_files())

    def _encode(self, text: str) -> np.ndarray:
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
        "tokenizer.json": json.dumps(settings),
        "tokenizer_config.json": json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}),
    }


class TextStream:
    """Decodes token by token, holding back the first part of a character that spans several.

    Some tokenizers drop the space that opens a text, so new tokens are decoded after those just before them.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._decode = tokenizer._decode
        # All of it, as a tail could begin inside a character, which byte fallback spreads to the bytes that follow.
        self._given = list(prompt)
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        piece = self._piece()
        return "" if not piece or piece.endswith(_UNFINISHED) else self.flush()

    def flush(self) -> str:
        piece = self._piece()
        self._given, self._held = self._held, []
        return piece

    def _piece(self) -> str:
        return self._decode(self._given + self._held)[len(self._decode(self._given)) :]
