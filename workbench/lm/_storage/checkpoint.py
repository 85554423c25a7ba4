"""Model folders in transformers' layout: config.json, safetensors weights and the tokenizer's files."""

import contextlib
import dataclasses
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from workbench import _files
from workbench._checks import real
from workbench._files import PathLike
from workbench.lm import tokenizer as tokenizers
from workbench.lm._gates import Gate
from workbench.lm._storage import families, hub, tensor_files
from workbench.lm._storage.families import Settings
from workbench.lm._storage.tensor_files import TensorFile
from workbench.lm._weights import EMBEDDING, HEAD, Weights, zeros_on_host
from workbench.lm.config import Config
from workbench.lm.tokenizer import ByteTokenizer, Tokenizer

# The version of the "workbench" entry that `write` adds to config.json.
FORMAT_VERSION = 1
_WEIGHTS, _INDEX, _GENERATION = "model.safetensors", "model.safetensors.index.json", "generation_config.json"
# What an earlier model may have left in the folder, and we or transformers would take for part of the new one.
_SUPERSEDED = *tokenizers.FILES, _INDEX, "model-*-of-*.safetensors"
_MAX_JSON_BYTES = 90 << 20
# transformers has a "relu2" and a "gelu" of its own, which a user's function of that name need not be.
_OWN_ACTIVATION = "workbench:"


class Description(NamedTuple):
    """Everything about a model except its weights."""

    config: Config
    tokenizer: Tokenizer
    family: str | None = None  # the model_type that it was loaded as
    generation: Settings = {}  # noqa: RUF012 (never changed); generation_config.json, which is passed on whole
    gate: Gate | None = None
    is_edited: bool = False  # whether it ran on a changed transformer.py


def find(source: PathLike, revision: str | None = None, *, has_activation: bool = False) -> Path:
    """The folder that `source` names, after a download if it is a Hugging Face name."""
    if folder := hub.local_folder(source, revision):
        return folder
    # A model that would be refused is refused before its weights are fetched.
    read_description(hub.download(str(source), revision, ["config.json"]), has_activation=has_activation)
    return hub.download(str(source), revision, ["*config.json", *tokenizers.FILES, _INDEX, "model*.safetensors"])


def _read_json(path: Path) -> Settings:
    text = _files.read_text(path, _MAX_JSON_BYTES)
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(found).__name__}")
    return found


def require_version(found: object, newest: int, path: Path) -> None:
    if type(found) is not int or not 1 <= found <= newest:
        raise ValueError(f"{path} has format version {found!r}, and this workbench reads up to {newest}; upgrade it")


def read_description(folder: Path, *, has_activation: bool = False) -> Description:
    path = folder / "config.json"
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no config.json, so it is not a model's folder")
    settings = _read_json(path)
    generation = _read_json(folder / _GENERATION) if (folder / _GENERATION).is_file() else {}
    if (ends := generation.get("eos_token_id")) is not None:
        settings["eos_token_id"] = ends
    found = [folder / name for name in tokenizers.FILES]
    files = {each.name: _files.read_text(each, _MAX_JSON_BYTES) for each in found if each.is_file()}
    return from_json(settings, files, generation, path, has_activation=has_activation)


def from_json(
    settings: Settings, files: Mapping[str, str], generation: Settings, path: Path, *, has_activation: bool
) -> Description:
    """The model that the contents of a config.json and of its tokenizer's files describe."""
    ours = settings.get("workbench", {"version": FORMAT_VERSION})
    require_version(ours.get("version") if isinstance(ours, dict) else None, FORMAT_VERSION, path)
    try:
        config, gate = families.from_json(settings), _gate(settings.get("hidden_act"), ours)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{path}: {error}") from None
    if gate and not has_activation:
        raise ValueError(
            f"{path}: hidden_act is {settings['hidden_act']!r}, and only SiLU is built in. "
            f"Define {gate.name} with @tensor.elementwise, and give it as activation="
        )
    kind = ours.get("tokenizer", "files" if "tokenizer.json" in files else "none")
    if kind == "bytes":
        tokenizer: Tokenizer = ByteTokenizer(files)
    elif kind == "none" and config.vocab_size == tokenizers.BYTE_VALUES:
        tokenizer = ByteTokenizer()
    else:
        tokenizer = Tokenizer(files if kind == "files" else {})
    return Description(config, tokenizer, settings["model_type"], generation, gate, ours.get("edited") is True)


def _gate(name: object, ours: Settings) -> Gate | None:
    if name in (None, "silu", "swish"):
        return None
    values = tuple(real("each of activation_values", each) for each in ours.get("activation_values", ()))
    return Gate(str(name).removeprefix(_OWN_ACTIVATION), values)


def to_json(description: Description, dtype: np.dtype) -> Settings:
    """The contents of config.json."""
    tokenizer, gate = description.tokenizer, description.gate
    kind = "bytes" if isinstance(tokenizer, ByteTokenizer) else "files" if tokenizer._files else "none"
    ours: Settings = {"version": FORMAT_VERSION, "tokenizer": kind}
    if gate:
        ours["activation_values"] = gate.values
    if description.is_edited:
        ours["edited"] = True
    return families.to_json(description.config, description.family) | {
        "hidden_act": _OWN_ACTIVATION + gate.name if gate else "silu",
        "torch_dtype": dtype.name,
        "workbench": ours,
    }


def _weight_files(folder: Path) -> list[Path]:
    if (folder / _WEIGHTS).is_file():
        return [folder / _WEIGHTS]
    if not (folder / _INDEX).is_file():
        raise FileNotFoundError(f"{folder} holds neither {_WEIGHTS} nor {_INDEX}; pickled .bin weights are not read")
    shards = _read_json(folder / _INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(s, str) and Path(s).name == s for s in shards.values()):
        raise ValueError(f"{folder / _INDEX}: weight_map must map each tensor to the name of a file in that folder")
    return [folder / name for name in sorted(set(shards.values()))]


def read_weights(folder: Path, config: Config, dtype: np.dtype) -> Weights:
    """On the host. A tensor that the model has no use for is an error."""
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(tensor_files.opened(path)) for path in _weight_files(folder)]
        holders = {name: file for file in files for name in file.names if not name.endswith("rotary_emb.inv_freq")}
        if config.tie_word_embeddings and _has_two_tables(holders, config):
            message = f"{folder}: tie_word_embeddings is true, but {HEAD} differs from the embedding, so both are kept"
            warnings.warn(message, stacklevel=3)
            config = dataclasses.replace(config, tie_word_embeddings=False)
        weights = zeros_on_host(config, dtype)
        views = weights.named()
        if config.tie_word_embeddings and HEAD in holders:
            holders.pop(EMBEDDING, None)
            views[HEAD] = views.pop(EMBEDDING)
        if unused := [name for name in holders if name not in views]:
            raise ValueError(f"{holders[unused[0]].path}: {unused[0]} is no part of the model in config.json")
        if missing := [name for name in views if name not in holders]:
            raise ValueError(f"{folder}: {missing[0]} is missing from the weights ({len(missing)} in all)")
        for name, view in views.items():
            holders[name].read_into(view, name)
    return weights


def _has_two_tables(holders: Mapping[str, TensorFile], config: Config) -> bool:
    if EMBEDDING not in holders or HEAD not in holders:
        return False
    embedding, head = (holders[name].read(name, (config.vocab_size, config.hidden_size)) for name in (EMBEDDING, HEAD))
    return not np.array_equal(embedding, head)


def as_folder(folder: PathLike) -> Path:
    path = _files.as_path(folder, "folder")
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"folder must be a folder, but {path} is a file")
    return path


def writing(folder: PathLike) -> contextlib.AbstractContextManager[Path]:
    """Yields a scratch folder, whose files all replace those in `folder`, or none does."""
    return _files.replacing_files(as_folder(folder), _SUPERSEDED)


def write(folder: Path, description: Description, weights: Weights) -> None:
    """For weights on the host."""
    tensor_files.write(folder / _WEIGHTS, weights.named(), {"format": "pt"})
    config = description.config
    generation = {"bos_token_id": config.bos_token_id, "pad_token_id": config.pad_token_id, **description.generation}
    texts = {
        "config.json": json.dumps(to_json(description, weights.flat.dtype), indent=2) + "\n",
        _GENERATION: json.dumps(generation | {"eos_token_id": config.eos_token_id}, indent=2) + "\n",
        **description.tokenizer._files,
    }
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
