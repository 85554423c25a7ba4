"""Reading what a user gives as data: texts, lists, files and folders."""

import enum
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np

from workbench import _files
from workbench.lm._data.records import Document, Item, as_item, is_conversation, is_sharegpt_message
from workbench.lm._data.tokens import open_tokens

MAX_TEXT_BYTES = 1 << 30
_TOKEN_SUFFIXES, _JSON_LINES_SUFFIXES = (".npy", ".bin"), (".jsonl", ".ndjson")
_SUFFIXES = ".txt", ".md", ".json", *_JSON_LINES_SUFFIXES, *_TOKEN_SUFFIXES
_SYSTEM_FILES = "thumbs.db", "desktop.ini", "__macosx", "__pycache__"
_SURROGATE_ESCAPE, _SURROGATE = re.compile(r"\\u[dD]"), re.compile(r"[\ud800-\udfff]")
_OBJECT = re.compile(r'[\s\ufeff\[]*\{\s*"')
_LINE, _LINES_SAMPLED = re.compile(r"\S.*"), 20
# Joined files leave byte-order marks between records, spreadsheets commas or semicolons, and `copy` a Ctrl-Z. People
# leave comments and Markdown's fences.
_BETWEEN_RECORDS = re.compile(r"(?:[\s\ufeff,;\x1a]+|(?:#|//|```).*)*+")
_SPREADSHEET_CELL = re.compile(r'^"(\[?\{""(?:[^"\n]|"")*+)"(?=[,;\t]*$)', re.MULTILINE)
_RELEASE_FIELDS = "messages", "conversations", "prompt", "completion", "text"


class Reading(enum.Enum):
    """A resumed run must see its data as it did when it began."""

    CURRENT = enum.auto()
    RELEASE_0_1 = enum.auto()  # it knew fewer fields, and took JSON that it could not read for text
    PLAIN_TEXT = enum.auto()  # checkpoints of format 1, for which any file was text


def read(name: str, data: Any, vocab_size: int, reading: Reading) -> Any:
    """`data` as one text, as token ids, as `Tokens`, or as an iterator of items."""
    if is_path(data):
        path = _existing(data)
        if path.is_dir():
            return _read_files(_files_in(path), reading)
        if path.suffix.lower() in _TOKEN_SUFFIXES and reading is not Reading.PLAIN_TEXT:
            return open_tokens(path, vocab_size)
        return _read_file(path, reading)
    if isinstance(data, str):
        return data.removeprefix("\ufeff")
    if isinstance(data, Mapping) or is_conversation(data):
        return iter([_item(data, name, reading)])
    if not isinstance(data, list | tuple) or not data or isinstance(data[0], int | float | np.number):
        return data
    if all(map(is_path, data)):
        paths = [_existing(each) for each in data]
        return _read_files([file for path in paths for file in (_files_in(path) if path.is_dir() else [path])], reading)
    if any(map(_is_data_file, data)) and reading is Reading.CURRENT:
        other = next(each for each in data if not is_path(each))
        raise ValueError(
            f'{name} holds paths, but {other!r:.80} is not one. If all are texts, give each as {{"text": ...}}'
        )
    return (_item(each, f"{name}[{index}]", reading) for index, each in enumerate(data))


def listed(data: Any) -> Any:
    """A DataFrame, a column of texts, a generator or a data set as a list. Arrays of numbers stay as they are."""
    if hasattr(data, "columns") and hasattr(data, "itertuples"):
        return data.to_dict("records")
    if hasattr(data, "dtype"):
        return data.tolist() if getattr(data.dtype, "kind", None) in ("O", "U", "T") else data
    is_sequence = isinstance(data, Iterable) and not isinstance(data, str | Mapping | Set | bytes | bytearray | list)
    return list(data) if is_sequence else data


def is_path(value: object) -> bool:
    if not isinstance(value, str):
        return isinstance(value, os.PathLike)
    if not value or "\n" in value:
        return False
    # Unlike Path.exists, this answers False for a name that the system refuses.
    return value.lower().endswith(_SUFFIXES) or os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111


def _existing(given: _files.PathLike) -> Path:
    if not os.path.exists(path := _files.as_path(given)):  # noqa: PTH110
        start = "" if path.is_absolute() else f"; a relative path starts at {Path.cwd()}"
        raise FileNotFoundError(f"there is no file or folder {str(path)!r:.300}{start}")
    return path


def _is_data_file(value: object) -> bool:
    """Whether a list's item is surely meant as a path, where a word may name a folder by chance."""
    if isinstance(value, str) and value[-10:].lower().endswith(_SUFFIXES):
        return os.path.isfile(_files.as_path(value))  # noqa: PTH113
    return isinstance(value, os.PathLike)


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


def _read_files(paths: Sequence[Path], reading: Reading) -> Iterator[Item]:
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
    for path in paths:
        content = _read_file(path, reading)
        yield from [Document(content, str(path))] if isinstance(content, str) else content


def _read_file(path: Path, reading: Reading) -> str | Iterator[Item]:
    text, suffix = _files.read_text(path, MAX_TEXT_BYTES), path.suffix.lower()
    items = (_item(value, f"{path}, line {line}", reading) for line, value in _json_records(text, path))
    if reading is Reading.CURRENT:
        return items if suffix in (*_JSON_LINES_SUFFIXES, ".json") or _is_json(text) else text
    if reading is Reading.RELEASE_0_1 and suffix == ".json":
        try:
            return iter(list(items))
        except ValueError:
            return text
    return items if reading is Reading.RELEASE_0_1 and suffix in _JSON_LINES_SUFFIXES else text


def _item(value: Any, origin: str, reading: Reading) -> Item:
    return as_item(value if reading is Reading.CURRENT else _fields_of_release_0_1(value), origin)


def _fields_of_release_0_1(value: Any) -> Any:
    if is_conversation(value):
        return [{"from": each["from"], "value": each["value"]} if is_sharegpt_message(each) else each for each in value]
    if not isinstance(value, Mapping):
        return value
    known = (key for key in value if str(key).strip().lower() in _RELEASE_FIELDS)
    return {key: _fields_of_release_0_1(value[key]) for key in known}


def _is_json(text: str) -> bool:
    """Whether a text begins and ends as JSON objects do, or most of its first lines do."""
    lines = [each[0] for each in itertools.islice(_LINE.finditer(text), _LINES_SAMPLED)]
    return _is_object(text) or 2 * sum(map(_is_object, lines)) > len(lines)


def _is_object(text: str) -> bool:
    return bool(_OBJECT.match(text) or _SPREADSHEET_CELL.match(text)) and text[-100:].rstrip('\n\t ,;"]').endswith("}")


def _json_records(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each record and the line on which it starts. Records may span lines, and may stand in an array.

    They are parsed one at a time, as all of them together would take many times the memory of their text.
    """
    text = _SPREADSHEET_CELL.sub(lambda cell: cell[1].replace('""', '"'), text)
    decoder = json.JSONDecoder(strict=False)  # a tab that was typed into a string is a tab

    def next_start(position: int) -> int:
        return _BETWEEN_RECORDS.match(text, position).end()  # type: ignore[union-attr]

    def parse(position: int) -> tuple[Any, int]:
        try:
            return decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {line}: this is not valid JSON ({error})") from None

    def opens_array_of_records() -> bool:
        """A list of messages or of token ids is itself one record."""
        if text[start] != "[" or text.startswith("]", first := next_start(start + 1)):
            return False
        value = parse(first)[0]
        return not (isinstance(value, int) or is_conversation([value]))

    line, start, end, is_in_array = 1, 0, 0, False
    while (following := next_start(end)) < len(text):
        line, start = line + text.count("\n", start, following), following
        if text[start] == "]" if is_in_array else opens_array_of_records():
            end, is_in_array = start + 1, not is_in_array
            continue
        value, end = parse(start)
        if isinstance(value, str) and text.startswith('"', end):
            raise ValueError(f"{path}, line {line}: this is not valid JSON (its quotation marks are doubled)")
        if _SURROGATE_ESCAPE.search(text, start, end) and _SURROGATE.search(json.dumps(value, ensure_ascii=False)):
            raise ValueError(
                f"{path}, line {line}: a text holds half of an escaped character, as if cut inside an emoji"
            )
        yield line, value
    if is_in_array:
        raise ValueError(f"{path}, line {line}: this is not valid JSON (the file ends inside an array)")
