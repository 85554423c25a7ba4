"""Reading what a user gives as data: texts, lists, files and folders."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench import _files
from workbench._checks import describe

MAX_TEXT_BYTES = 1 << 30
_TOKEN_SUFFIXES, _JSON_SUFFIXES = (".npy", ".bin"), (".jsonl", ".ndjson", ".json")
_SUFFIXES = ".txt", ".md", *_JSON_SUFFIXES, *_TOKEN_SUFFIXES
_JSON_START = re.compile(r'\s*(\[\s*)*\{\s*"')
_SYSTEM_FILES = "thumbs.db", "desktop.ini", "__macosx", "__pycache__"
# llm.c begins its .bin files with 256 int32 words, of which the first tells the tokens' type.
_LLM_C_TYPES, _LLM_C_HEADER_BYTES = {20240520: "<u2", 20240801: "<u4"}, 1024
_SURROGATE_ESCAPE, _SURROGATE = re.compile(r"\\u[dD]"), re.compile(r"[\ud800-\udfff]")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}

Message = Mapping[str, Any]


class Document(NamedTuple):
    content: Any  # text or token ids
    origin: str  # for error messages


class Conversation(NamedTuple):
    messages: list[Message]
    origin: str


class Completion(NamedTuple):
    """Text of which only the second part is to be learnt."""

    prompt: str
    completion: str
    origin: str


Item = Document | Conversation | Completion


class Items(list[Item]):
    """Unlike a user's list, which may be token ids."""


def read(name: str, data: Any, vocab_size: int, *, plain_text: bool = False) -> Any:
    """`data` as one text, as token ids, or as `Items`. With `plain_text`, any file is read as text."""
    if _is_path(data):
        path = _files.as_path(data)
        if plain_text:
            return _files.read_text(path, MAX_TEXT_BYTES)
        if path.is_dir():
            return _read_files(_files_in(path))
        return _map_tokens(path, vocab_size) if path.suffix.lower() in _TOKEN_SUFFIXES else _read_file(path)
    if isinstance(data, str):
        return data.removeprefix("\ufeff")
    data = _listed(data)
    if isinstance(data, Mapping) or _is_conversation(data):
        return Items([_as_item(data, name)])
    if not isinstance(data, list | tuple) or not data or isinstance(data[0], int | float | np.number):
        return data
    if all(map(_is_path, data)):
        paths = [_files.as_path(each) for each in data]
        return _read_files([file for path in paths for file in (_files_in(path) if path.is_dir() else [path])])
    return Items(_as_item(each, f"{name}[{index}]") for index, each in enumerate(data))


def _listed(data: Any) -> Any:
    """A DataFrame, a column of texts, a generator or a data set as a list. Arrays of numbers stay as they are."""
    if hasattr(data, "columns") and hasattr(data, "itertuples"):
        return data.to_dict("records")
    if hasattr(data, "dtype"):
        return data.tolist() if getattr(data.dtype, "kind", None) in ("O", "U", "T") else data
    is_sequence = isinstance(data, Iterable) and not isinstance(data, Mapping | Set | bytes | bytearray | list)
    return list(data) if is_sequence else data


def _is_path(value: object) -> bool:
    if not isinstance(value, str):
        return isinstance(value, os.PathLike)
    if not value or "\n" in value:
        return False
    # Unlike Path.exists, this answers False for a name that the system refuses.
    return value.lower().endswith(_SUFFIXES) or os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111


def _files_in(folder: Path) -> list[Path]:
    """In an order that is the same on every system, and without hidden files."""
    found = []
    for parent, folders, files in os.walk(folder):
        folders[:] = filter(_is_visible, folders)
        found += [Path(parent, name) for name in files if _is_visible(name)]
    if not found:
        raise ValueError(f"{folder} holds no files to train on")
    return sorted(found, key=lambda path: path.parts)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_FILES


def _read_files(paths: Sequence[Path]) -> Items:
    for path in paths:
        if path.suffix.lower() in _TOKEN_SUFFIXES:
            raise ValueError(
                f"{path} holds token ids, which cannot be joined with other files. Give the path of that file alone, "
                "and that of any held-out one as validation="
            )
    if (size := sum(path.stat().st_size for path in paths)) > MAX_TEXT_BYTES:
        raise ValueError(
            f"these files hold {size:,} bytes, and the limit for text is {MAX_TEXT_BYTES:,}; "
            "save their token ids as one .npy file, which may have any size"
        )
    items = Items()
    for path in paths:
        content = _read_file(path)
        items += content if isinstance(content, Items) else [Document(content, str(path))]
    return items


def _read_file(path: Path) -> str | Items:
    text, suffix = _files.read_text(path, MAX_TEXT_BYTES), path.suffix.lower()
    return _read_json(text, path) if suffix in _JSON_SUFFIXES or _JSON_START.match(text) else text


def _read_json(text: str, path: Path) -> Items:
    items = Items()
    for line, value in _json_values(text, path):
        origin = f"{path}, line {line}"
        is_array = isinstance(value, list) and not _is_conversation(value) and value and not isinstance(value[0], int)
        if is_array:
            items += [_as_item(each, f"{origin}, item {index + 1}") for index, each in enumerate(value)]
        else:
            items.append(_as_item(value, origin))
    return items


def _json_values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each value and the line on which it starts. A value may be indented over several lines."""
    decoder, not_blank = json.JSONDecoder(), re.compile(r"[^\s\ufeff]")
    line, start, end = 1, 0, 0
    while found := not_blank.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {line}: this is not valid JSON ({error})") from None
        if _SURROGATE_ESCAPE.search(text, start, end) and _SURROGATE.search(json.dumps(value, ensure_ascii=False)):
            raise ValueError(
                f"{path}, line {line}: a text holds half of an escaped character, as if cut inside an emoji"
            )
        yield line, value


def _is_conversation(value: object) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Mapping) and ("role" in first or {"from", "value"} <= set(first))


def _as_item(value: Any, origin: str) -> Item:
    if _is_conversation(value):
        return Conversation([_as_message(each, origin) for each in value], origin)
    if isinstance(value, str | list | tuple) or hasattr(value, "shape"):
        return Document(value, origin)
    if not isinstance(value, Mapping):
        raise ValueError(f"{origin} must be a text, a list of messages or a record, got {describe(value)}")
    fields = {str(key).strip().lower(): each for key, each in value.items()}
    for key in ("messages", "conversations"):
        if _is_conversation(fields.get(key)):
            return _as_item(fields[key], origin)
    prompt, completion = fields.get("prompt"), fields.get("completion")
    if isinstance(prompt, str) and isinstance(completion, str):
        return Completion(prompt, completion, origin)
    if isinstance(fields.get("text"), str):
        return Document(fields["text"], origin)
    raise ValueError(
        f'{origin} must have a string as "text", or a list of messages as "messages", or strings as "prompt" and '
        f'"completion"; got {describe(value)}'
    )


def _as_message(value: Any, origin: str) -> Message:
    if isinstance(value, Mapping) and isinstance(value.get("from"), str) and "value" in value:
        return {"role": _SHAREGPT_ROLES.get(value["from"], value["from"]), "content": value["value"]}
    if not isinstance(value, Mapping) or not isinstance(value.get("role"), str):
        raise ValueError(f'{origin}: each message must have a "role" and a "content", got {describe(value)}')
    return {**value, "role": value["role"].strip().lower()}


def _map_tokens(path: Path, vocab_size: int) -> np.ndarray:
    size = path.stat().st_size
    if path.suffix.lower() == ".npy":
        try:
            return np.lib.format.open_memmap(path, "r")  # type: ignore[no-any-return]
        except (ValueError, SyntaxError, OverflowError) as error:
            raise ValueError(f"{path} is not a whole .npy file of token ids ({error})") from None
    with path.open("rb") as file:
        magic = int.from_bytes(file.read(4), "little")
    dtype, offset = (_LLM_C_TYPES[magic], _LLM_C_HEADER_BYTES) if magic in _LLM_C_TYPES else ("<u2", 0)
    if not offset and vocab_size > 1 << 16:
        raise ValueError(
            f"{path} is taken to hold uint16 ids, which cannot cover a vocabulary of {vocab_size:,}. "
            'Say what it holds: np.memmap(path, np.uint32, "r")'
        )
    if size <= offset or (size - offset) % np.dtype(dtype).itemsize:
        raise ValueError(f"{path} has {size:,} bytes, which are no whole number of {np.dtype(dtype)} token ids")
    return np.memmap(path, dtype, "r", offset)
