"""Model folders in transformers' layout: config.json, safetensors weights and the tokenizer's files."""

import contextlib
import dataclasses
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from workbench import _files
from workbench._files import PathLike
from workbench.device import Device
from workbench.lm import _activation
from workbench.lm._activation import Activation, SavedActivation
from workbench.lm._storage import families, hub, tensor_files
from workbench.lm._storage.families import Settings
from workbench.lm._storage.tensor_files import TensorFile
from workbench.lm._tokenizer_files import BYTE_VALUES, TOKENIZER_CONFIG, TOKENIZER_FILES, TOKENIZER_JSON, json_object
from workbench.lm._weights import EMBEDDING, HEAD, Weights, zeros_on_host
from workbench.lm.config import Config
from workbench.lm.tokenizer import ByteTokenizer, Tokenizer

# The version of the "workbench" entry that `write` adds to config.json.
FORMAT_VERSION = 1
_WEIGHTS, _INDEX, _GENERATION = "model.safetensors", "model.safetensors.index.json", "generation_config.json"
# What an earlier model may have left in the folder, and we or transformers would take for part of the new one.
_SUPERSEDED = *TOKENIZER_FILES, _INDEX, "model-*-of-*.safetensors"
_UNREAD_TOKENIZERS = "tokenizer.model", "merges.txt"
_MAX_JSON_BYTES = 90 << 20
# transformers has a "relu2" and a "gelu" of its own, which a user's function of that name need not be.
_OWN_ACTIVATION = "workbench:"


class Description(NamedTuple):
    """Everything about a model except its weights."""

    config: Config
    tokenizer: Tokenizer
    family: str | None = None  # the model_type that it was loaded as
    generation: Settings = {}  # noqa: RUF012 (never changed); generation_config.json, which is passed on whole
    activation: SavedActivation | None = None
    is_edited: bool = False  # 0.1 could save a model whose architecture the user had changed


class _OwnEntry(msgspec.Struct, omit_defaults=True):
    """The "workbench" entry of config.json."""

    version: int
    tokenizer: str | None = None  # "bytes", "files" or "none"
    activation_values: tuple[float, ...] = ()
    tokenizer_checksum: tuple[int, int] | None = None  # the length and the CRC-32 of tokenizer.json
    edited: bool = False


def find(source: PathLike, revision: str | None = None) -> Path:
    """The folder that `source` names, after a download if it is a Hugging Face name."""
    if folder := hub.local_folder(source, revision):
        return folder
    # A model that would be refused is refused before its weights are fetched.
    read_description(hub.download(str(source), revision, ["config.json"]))
    return hub.download(str(source), revision, ["*config.json", *TOKENIZER_FILES, _INDEX, "model*.safetensors"])


def _read_json(path: Path) -> Settings:
    return json_object(_files.read_text(path, _MAX_JSON_BYTES), path)


def require_version(entry: object, newest: int, path: Path) -> None:
    found = entry.get("version") if isinstance(entry, dict) else None
    if type(found) is not int or not 1 <= found <= newest:
        raise ValueError(f"{path} has format version {found!r}, and this workbench reads up to {newest}; upgrade it")


def read_description(folder: Path) -> Description:
    path = folder / "config.json"
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no config.json, so it is not a model's folder")
    settings = _read_json(path)
    generation = _read_json(folder / _GENERATION) if (folder / _GENERATION).is_file() else {}
    if (ends := generation.get("eos_token_id")) is not None:
        settings["eos_token_id"] = ends
    present = [name for name in TOKENIZER_FILES if (folder / name).is_file()]
    files = {name: _files.read_text(folder / name, _MAX_JSON_BYTES) for name in present}
    description = from_json(settings, files, generation, path)
    unread = [folder / name for name in _UNREAD_TOKENIZERS if (folder / name).is_file()]
    if unread and isinstance(description.tokenizer, ByteTokenizer):
        raise ValueError(
            f"{unread[0]} is a tokenizer in a form that is not read, so this model would read text as bytes. "
            f"Save that tokenizer as {TOKENIZER_JSON}, or remove the file"
        )
    return description


def from_json(settings: Settings, files: Mapping[str, str], generation: Settings, path: Path) -> Description:
    """The model that the contents of a config.json and of its tokenizer's files describe."""
    entry = settings.get("workbench", {"version": FORMAT_VERSION})
    require_version(entry, FORMAT_VERSION, path)
    try:
        config, ours = families.from_json(settings), msgspec.convert(entry, _OwnEntry)
    except (TypeError, ValueError, OverflowError, msgspec.ValidationError) as error:
        raise ValueError(f"{path}: {error}") from None
    name, activation = settings.get("hidden_act"), None
    if name not in (None, "silu", "swish"):
        activation = SavedActivation(str(name).removeprefix(_OWN_ACTIVATION), ours.activation_values)
    if TOKENIZER_JSON in files:
        _require_undamaged(files[TOKENIZER_JSON], ours.tokenizer_checksum, path)
        is_bytes = _are_those_of_bytes(files, path.parent)
    else:
        is_bytes = ours.tokenizer == "bytes" or (ours.tokenizer != "files" and config.vocab_size == BYTE_VALUES)
    as_written = settings["model_type"] == "mistral"
    tokenizer = (
        ByteTokenizer(files) if is_bytes else Tokenizer(files if TOKENIZER_JSON in files else {}, as_written=as_written)
    )
    return Description(config, tokenizer, settings["model_type"], generation, activation, ours.edited)


def _checksum(text: str) -> tuple[int, int]:
    data = text.encode()
    return len(data), zlib.crc32(data)


def _require_undamaged(tokenizer: str, saved: tuple[int, int] | None, config_path: Path) -> None:
    """A user may put in another tokenizer. Flipped bits, unlike that, leave the length as it was."""
    length, crc = _checksum(tokenizer)
    if saved is not None and length == saved[0] and crc != saved[1]:
        raise ValueError(
            f"{config_path.with_name(TOKENIZER_JSON)} is damaged: it does not match its checksum. Copy the file again; "
            f'or, if you changed it on purpose, remove "tokenizer_checksum" from {config_path.name}'
        )


def _are_those_of_bytes(files: Mapping[str, str], folder: Path) -> bool:
    """The files decide, and not config.json, as a user may have put in others. Bytes need no `tokenizers` package."""
    usual = ByteTokenizer(files)._files.texts
    return all(
        text == usual.get(name) or (name in usual and json_object(text, folder / name) == json.loads(usual[name]))
        for name, text in files.items()
    )


def require_same_code(folder: Path, saved: Description, activation: Activation | None, device: Device) -> None:
    """A saved model holds no code, so this is what keeps it from running as another model."""
    if saved.is_edited:
        raise ValueError(
            f"{folder} was saved with an edited lm/transformer.py, whose changes it does not hold. "
            "Give strict=False to run its weights in the standard architecture"
        )
    if _activation.differs(saved.activation, activation, device):
        name = saved.activation.name if saved.activation else "SiLU"
        raise ValueError(
            f"{folder} was saved with the hidden_act {name}, and {activation.name if activation else 'SiLU'} is not "
            f"the function of that model. Give the @tensor.elementwise function {name} as activation=, or give "
            "strict=False to change it"
        )


def _family(description: Description) -> str:
    """transformers chooses a tokenizer's rules by the family too, so some families would read text differently."""
    tokenizer, excluded = description.tokenizer, set()
    if description.family != "qwen2" and tokenizer._files.texts and not _tokenizer_class(tokenizer).startswith("Qwen2"):
        excluded.add("qwen2")  # which gets Qwen2's rules, whatever the files say
    if tokenizer._files.follows_llama_class:
        excluded.add("mistral")  # which gets those of tokenizer.json, and not Llama's
    return families.choose(description.config, description.family, excluded)


def _tokenizer_class(tokenizer: Tokenizer) -> str:
    return str(tokenizer._files.parsed(TOKENIZER_CONFIG).get("tokenizer_class") or "")


def tokenizer_files(description: Description) -> dict[str, str]:
    """Such that transformers reads text as the model does."""
    tokenizer, files = description.tokenizer, dict(description.tokenizer._files.texts)
    family, named = _family(description), _tokenizer_class(tokenizer)
    gets_llamas_rules = named.startswith("Llama") and family != "mistral"
    if isinstance(tokenizer, ByteTokenizer) and family == "qwen2":
        # It has no way to read bytes for this family, so it gets no tokenizer instead of a wrong one.
        del files[TOKENIZER_JSON], files[TOKENIZER_CONFIG]
    elif TOKENIZER_JSON in files and (not named or (gets_llamas_rules and tokenizer._files.is_as_written)):
        # Otherwise it would take only the vocabulary from tokenizer.json, and the rules from elsewhere.
        settings = tokenizer._files.parsed(TOKENIZER_CONFIG) | {"tokenizer_class": "PreTrainedTokenizerFast"}
        files[TOKENIZER_CONFIG] = json.dumps(settings, indent=2)
    return files


def to_json(description: Description, dtype: np.dtype) -> Settings:
    """The contents of config.json."""
    tokenizer, activation = description.tokenizer, description.activation
    kind = "bytes" if isinstance(tokenizer, ByteTokenizer) else "files" if tokenizer._files.texts else "none"
    checksum = _checksum(tokenizer._files.texts[TOKENIZER_JSON]) if TOKENIZER_JSON in tokenizer._files.texts else None
    ours = _OwnEntry(FORMAT_VERSION, kind, activation.values if activation else (), checksum)
    return families.to_json(description.config, _family(description)) | {
        "hidden_act": _OWN_ACTIVATION + activation.name if activation else "silu",
        "torch_dtype": dtype.name,
        "workbench": msgspec.to_builtins(ours),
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
            # transformers keeps both tables too.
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
        **tokenizer_files(description),
    }
    for name, text in texts.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
