"""A tokenizer's files, read as transformers reads them."""

import functools
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workbench import _files
from workbench._checks import describe
from workbench._extras import require
from workbench.lm._chat import Json

BYTE_VALUES = 256
TOKENIZER_JSON, TOKENIZER_CONFIG, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
# Older versions of transformers kept parts of the settings in these.
_SPECIAL, _ADDED = "special_tokens_map.json", "added_tokens.json"
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
TOKENIZER_FILES = TOKENIZER_JSON, TOKENIZER_CONFIG, _SPECIAL, _ADDED, TEMPLATE, _TOOL_TEMPLATE
_LLAMA_CLASSES = "LlamaTokenizer", "LlamaTokenizerFast"
_SPECIAL_NAMES = "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"
_TOKEN_OPTIONS = "single_word", "lstrip", "rstrip", "normalized", "special"
_MAX_FILE_BYTES = 1 << 28


class TokenizerFiles:
    """The arguments are those of `Tokenizer`. `texts` has the files by name, each parsed when it is first needed."""

    def __init__(self, source: object, as_written: bool) -> None:
        self.texts, self.is_as_written = _texts_of(source), as_written

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenizerFiles, (self.texts, self.is_as_written)

    def named_templates(self) -> dict[str, str]:
        found = self.texts.get(TEMPLATE) or self.settings.get("chat_template")
        if isinstance(found, list):
            found = {each.get("name"): each.get("template") for each in found if isinstance(each, dict)}
        named = found if isinstance(found, dict) else {"default": found}
        named = named | {"tool_use": self.texts[_TOOL_TEMPLATE]} if _TOOL_TEMPLATE in self.texts else named
        return {name: text for name, text in named.items() if isinstance(text, str)}

    @functools.cached_property
    def settings(self) -> Json:
        settings = self.parsed(TOKENIZER_CONFIG)
        return settings if "added_tokens_decoder" in settings else settings | self.parsed(_SPECIAL)

    @functools.cached_property
    def special_tokens(self) -> dict[str, Json]:
        found = {name: _as_token(self.settings.get(name)) for name in _SPECIAL_NAMES}
        return {name: token for name, token in found.items() if token}

    def _listed_tokens(self) -> list[Json]:
        """The whole tokens that the files beside tokenizer.json name, in the order in which they get their ids."""
        settings = self.settings
        extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
        extra = extra.values() if isinstance(extra, dict) else extra
        special = [*self.special_tokens.values(), *filter(None, map(_as_token, extra))]
        numbered: Any = settings.get("added_tokens_decoder")
        if numbered is None:
            names = {token["content"] for token in special}
            numbered = {
                number: {"content": name, "special": name in names} for name, number in self.parsed(_ADDED).items()
            }
        return [*(numbered[number] for number in sorted(numbered, key=int)), *special]

    def parsed(self, name: str) -> Json:
        return json_object(self.texts.get(name, "{}"), f"this model's {name}")

    @property
    def follows_llama_class(self) -> bool:
        return not self.is_as_written and self.settings.get("tokenizer_class") in _LLAMA_CLASSES

    @functools.cached_property
    def has_decoder(self) -> bool:
        """Without one, decoding gives the tokens' names and not the text."""
        return self.follows_llama_class or self.parsed(TOKENIZER_JSON).get("decoder") is not None

    @functools.cached_property
    def backend(self) -> Any:
        if TOKENIZER_JSON not in self.texts:
            raise ValueError("this model came without a tokenizer.json, so it takes token ids and not text")
        tokenizers = require("tokenizers", "lm")
        # A length limit or padding left in the file would silently change a long text.
        described = self.parsed(TOKENIZER_JSON) | {"truncation": None, "padding": None}
        if self.follows_llama_class and "ByteLevel" not in str(described.get("decoder")):
            described |= _llama_rules(self.settings)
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
            raise ValueError(f"the added tokens in this model's {TOKENIZER_CONFIG} cannot be read: {error!r}") from None
        return loaded.compile() if hasattr(loaded, "compile") else loaded


def json_object(text: str, origin: object) -> Json:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{origin} is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{origin} must hold a JSON object, got {type(found).__name__}")
    return found


def _texts_of(source: Any) -> dict[str, str]:
    if isinstance(source, Mapping):
        return dict(source)
    if hasattr(source, "save_pretrained"):
        with tempfile.TemporaryDirectory() as folder:
            source.save_pretrained(folder)
            return _texts_of(folder)
    if hasattr(source, "to_str"):
        return {TOKENIZER_JSON: source.to_str()}
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            "a tokenizer must be the path of a tokenizer.json or of its folder, or a tokenizer of the tokenizers or "
            f"transformers package, got {describe(source)}"
        )
    path = _files.as_path(source)
    paths: dict[str, Path] = {TOKENIZER_JSON: path}
    if path.is_dir():
        paths = {name: path / name for name in TOKENIZER_FILES if name == TOKENIZER_JSON or (path / name).is_file()}
    return {name: _files.read_text(each, _MAX_FILE_BYTES) for name, each in paths.items()}


def _llama_rules(settings: Json) -> Json:
    """transformers puts these in place of the file's own, which may add a space after each special token."""
    adds_space = settings.get("add_prefix_space") is not False
    scheme = ("always" if settings.get("legacy") else "first") if adds_space else "never"
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": int(adds_space), "stop": 0},
    ]
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _as_token(given: object) -> Json | None:
    """A special token, which the files give as its text or as a dict."""
    token = given if isinstance(given, dict) else {"content": given}
    return token | {"special": True} if isinstance(token.get("content"), str) and token["content"] else None


def byte_level_files() -> dict[str, str]:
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
        TOKENIZER_JSON: json.dumps(settings),
        TOKENIZER_CONFIG: json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}),
    }
