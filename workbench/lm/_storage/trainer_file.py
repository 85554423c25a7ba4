"""trainer.safetensors, the one file that holds everything from which a run goes on.

Its tensors are the float32 weights and AdamW's two moments, and the rest is JSON in its metadata. Format 2 adds
checksums, `accumulate`, the generation settings, and the forms of data other than plain text.
"""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.lm._storage import checkpoint, tensor_files
from workbench.lm._storage.checkpoint import Description
from workbench.lm._storage.tensor_files import TensorFile
from workbench.lm._training.settings import Settings
from workbench.lm._weights import Weights, zeros_on_host
from workbench.lm.config import Config

FORMAT_VERSION = 2
NAME = "trainer.safetensors"
PARTS = "master", "m", "v"
_KINDS = {"step": int, "settings": dict, "text_sha256": str, "model": dict, "tokenizer": dict, "generation": dict}


class Record(NamedTuple):
    model: Description
    dtype: Any
    settings: Settings
    step: int
    data_digest: str
    reads_plain_text: bool  # the run began in format 1, which read any file as text and hashed every token


def write(folder: Path, record: Record, parts: Mapping[str, Weights]) -> None:
    saved = {
        "version": FORMAT_VERSION,
        "step": record.step,
        "settings": dataclasses.asdict(record.settings),
        "text_sha256": record.data_digest,
        "plain_text": record.reads_plain_text,
        "model": checkpoint.to_json(record.model, record.dtype),
        "tokenizer": record.model.tokenizer._files,
        "generation": record.model.generation,
    }
    tensors = {f"{part}.{name}": view for part in PARTS for name, view in parts[part].named().items()}
    tensor_files.write(folder / NAME, tensors, {"workbench": json.dumps(saved)})


def read_record(file: TensorFile, *, has_activation: bool) -> Record:
    damaged = f"{file.path} was not written by Trainer.save, or has been damaged"
    try:
        saved = {"generation": {}} | json.loads(file.metadata.get("workbench", ""))
    except (TypeError, ValueError, RecursionError):
        raise ValueError(damaged) from None
    checkpoint.require_version(saved.get("version"), FORMAT_VERSION, file.path)
    if not all(isinstance(saved.get(key), kind) for key, kind in _KINDS.items()) or saved["step"] < 0:
        raise ValueError(damaged)
    try:
        settings = Settings(**saved["settings"])
    except (TypeError, ValueError) as error:
        raise ValueError(f"{damaged}: {error}") from None
    described = saved["model"], saved["tokenizer"], saved["generation"]
    model = checkpoint.from_json(*described, file.path, has_activation=has_activation)
    is_plain = saved["version"] == 1 or saved.get("plain_text") is True
    return Record(model, saved["model"].get("torch_dtype"), settings, saved["step"], saved["text_sha256"], is_plain)


def read_part(file: TensorFile, part: str, config: Config) -> np.ndarray:
    """One of `PARTS`, as a flat array on the host."""
    weights = zeros_on_host(config, np.dtype(np.float32))
    for name, view in weights.named().items():
        file.read_into(view, f"{part}.{name}")
    return np.asarray(weights.flat)
