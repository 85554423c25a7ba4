"""Model folders in transformers' layout: config.json, safetensors weights and the tokenizer's files."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from workbench import _files
from workbench._extras import require
from workbench._files import PathLike
from workbench.lm import config as configs
from workbench.lm import tokenizer as tokenizers
from workbench.lm.config import Config
from workbench.lm.tokenizer import ByteTokenizer, Tokenizer

# The version of the "workbench" entry that `write` adds to config.json.
FORMAT_VERSION = 1
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_MAX_JSON_BYTES = 90 << 20
_FLOAT_FORMATS = "F64", "F32", "F16", "BF16"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def find(source: PathLike) -> Path:
    """The folder that `source` names, after a download if it is a Hugging Face name."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f'the model must be a folder or a Hugging Face name like "owner/model", got {source!r}')
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise ValueError(f"{path} is a file; give the folder that holds config.json and the weights")
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(source):
        raise FileNotFoundError(f'{path} is neither a folder nor a Hugging Face name like "owner/model"')
    # A model that would be refused is refused before its weights are fetched.
    read_description(_download(source, ["config.json"]))
    return _download(source, ["*config.json", *tokenizers.FILES, _INDEX, "model*.safetensors"])


def _download(name: str, patterns: list[str]) -> Path:
    hub = require("huggingface_hub", "lm")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the client's own errors and those of its HTTP library share no other base
        reason = str(error).strip().partition("\n")[0]
        raise OSError(f"{name} is not a folder here, and downloading it from Hugging Face failed: {reason}") from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(_files.read_text(path, _MAX_JSON_BYTES))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(found).__name__}")
    return found


def require_version(found: Any, newest: int, path: Path) -> None:
    if type(found) is not int or not 1 <= found <= newest:
        raise ValueError(f"{path} has format version {found!r}, and this workbench reads up to {newest}; upgrade it")


def read_description(folder: Path) -> tuple[Config, Tokenizer]:
    path = folder / "config.json"
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no config.json, so it is not a model's folder")
    settings = _read_json(path)
    generation = folder / "generation_config.json"
    if generation.is_file() and (ends := _read_json(generation).get("eos_token_id")) is not None:
        settings["eos_token_id"] = ends
    found = [folder / name for name in tokenizers.FILES]
    files = {each.name: _files.read_text(each, _MAX_JSON_BYTES) for each in found if each.is_file()}
    return interpret(settings, files, path)


def interpret(settings: Mapping[str, Any], files: Mapping[str, str], path: Path) -> tuple[Config, Tokenizer]:
    """The model that the contents of a config.json and of its tokenizer's files describe."""
    ours = settings.get("workbench", {"version": FORMAT_VERSION})
    require_version(ours.get("version") if isinstance(ours, dict) else None, FORMAT_VERSION, path)
    try:
        config = configs.from_json(settings)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None
    kind = ours.get("tokenizer", "files" if "tokenizer.json" in files else "none")
    if kind == "bytes" or (kind == "none" and config.vocab_size == tokenizers.BYTE_VALUES):
        return config, ByteTokenizer()
    return config, Tokenizer(files if kind == "files" else {})


def describe(config: Config, tokenizer: Tokenizer, dtype: np.dtype) -> dict[str, Any]:
    """The contents of config.json. It names the kind of tokenizer, as the folder may hold an earlier model's."""
    kind = "bytes" if isinstance(tokenizer, ByteTokenizer) else "files" if tokenizer._files else "none"
    return configs.to_json(config, dtype.name) | {"workbench": {"version": FORMAT_VERSION, "tokenizer": kind}}


@contextlib.contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    import safetensors

    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file ({error}); copy or download it again") from None


def read_tensor(file: Any, name: str, view: np.ndarray, path: Path) -> None:
    stored = file.get_slice(name)
    if stored.get_dtype() not in _FLOAT_FORMATS:
        raise ValueError(f"{path}: {name} is {stored.get_dtype()}; quantised weights are not implemented")
    if (shape := tuple(stored.get_shape())) != view.shape:
        raise ValueError(f"{path}: {name} has shape {shape}, but the configuration calls for {view.shape}")
    try:
        with np.errstate(over="raise"):
            np.copyto(view, file.get_tensor(name), casting="unsafe")
    except FloatingPointError:
        raise ValueError(f"{path}: {name} holds values too large for {view.dtype}; choose another dtype") from None


def _weight_files(folder: Path) -> list[Path]:
    if (folder / _WEIGHTS).is_file():
        return [folder / _WEIGHTS]
    if not (folder / _INDEX).is_file():
        raise FileNotFoundError(f"{folder} holds neither {_WEIGHTS} nor {_INDEX}; pickled .bin weights are not read")
    shards = _read_json(folder / _INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(s, str) and Path(s).name == s for s in shards.values()):
        raise ValueError(f"{folder / _INDEX}: weight_map must map each tensor to the name of a file in that folder")
    return [folder / name for name in sorted(set(shards.values()))]


def read_weights(folder: Path, views: Mapping[str, np.ndarray]) -> None:
    """Fill every view from the tensor of its name. A tensor that the model has no use for is an error."""
    embedding, missing, tied_head = views["model.embed_tokens.weight"], dict(views), None
    for path in _weight_files(folder):
        with open_tensors(path) as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                if name in missing:
                    read_tensor(file, name, missing.pop(name), path)
                elif name == "lm_head.weight" and name not in views:
                    read_tensor(file, name, tied_head := np.empty_like(embedding), path)
                elif not name.endswith("rotary_emb.inv_freq"):
                    raise ValueError(f"{path}: {name} is no part of the Llama model that config.json describes")
    if tied_head is not None and missing.pop("model.embed_tokens.weight", None) is not None:
        embedding[...] = tied_head
    if missing:
        raise ValueError(f"{folder}: {next(iter(missing))} is missing from the weights ({len(missing)} in all)")
    if tied_head is not None and tied_head.tobytes() != embedding.tobytes():
        raise ValueError(f"{folder}: tie_word_embeddings is true, but lm_head.weight differs from the embedding")


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> None:
    import safetensors.numpy

    # safetensors makes files that only their owner can read, so the usual permissions are taken from an empty one.
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.numpy.save_file(dict(tensors), path, dict(metadata))
    except safetensors.SafetensorError as error:
        raise OSError(f"{path.name} could not be written: {error}") from None
    path.chmod(mode)


def as_folder(folder: PathLike) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder must be a path, got {folder!r}")
    path = Path(folder).expanduser()
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"folder must be a folder, but {path} is a file")
    return path


def writing(folder: PathLike) -> contextlib.AbstractContextManager[Path]:
    """Yields a scratch folder, whose files move into `folder` once all of them are whole."""
    return _files.replacing_files(as_folder(folder))


def write(folder: Path, config: Config, tokenizer: Tokenizer, tensors: Mapping[str, np.ndarray]) -> None:
    write_tensors(folder / _WEIGHTS, tensors, {"format": "pt"})
    special_ids = {name: value for name, value in dataclasses.asdict(config).items() if name.endswith("_token_id")}
    texts = {
        "config.json": json.dumps(describe(config, tokenizer, tensors["model.norm.weight"].dtype), indent=2) + "\n",
        "generation_config.json": json.dumps(special_ids, indent=2) + "\n",
        # transformers would add the special tokens that an earlier model left in the folder.
        **({"special_tokens_map.json": "{}\n"} if tokenizer._files else {}),
        **tokenizer._files,
    }
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
