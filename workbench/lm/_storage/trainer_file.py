"""trainer.safetensors, the one file that holds everything from which a run goes on.

Its tensors are the float32 weights and AdamW's two moments, and the rest is JSON in its metadata. Format 2 adds
checksums, `accumulate`, the generation settings, and the forms of data other than plain text.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from workbench.lm._storage import checkpoint, tensor_files
from workbench.lm._storage.tensor_files import TensorFile
from workbench.lm._training.settings import Settings
from workbench.lm._weights import Weights, zeros_on_host
from workbench.lm.config import Config

FORMAT_VERSION = 2
NAME = "trainer.safetensors"
PARTS = "master", "m", "v"


class Record(msgspec.Struct, kw_only=True):
    """The JSON in the file's metadata."""

    version: int = FORMAT_VERSION
    step: Annotated[int, msgspec.Meta(ge=0)]
    settings: Settings
    text_sha256: str
    model: dict[str, Any]  # config.json
    tokenizer: dict[str, str]  # the text of each file
    generation: dict[str, Any] = {}  # generation_config.json


def write(folder: Path, record: Record, parts: Mapping[str, Weights]) -> None:
    tensors = {f"{part}.{name}": view for part in PARTS for name, view in parts[part].named().items()}
    tensor_files.write(folder / NAME, tensors, {"workbench": json.dumps(msgspec.to_builtins(record))})


def read_record(file: TensorFile) -> Record:
    try:
        saved = json.loads(file.metadata.get("workbench", ""))
        checkpoint.require_version(saved, FORMAT_VERSION, file.path)
        return msgspec.convert(saved, Record)
    except (json.JSONDecodeError, RecursionError, msgspec.ValidationError) as error:
        raise ValueError(f"{file.path} was not written by Trainer.save, or has been damaged: {error}") from None


def read_part(file: TensorFile, part: str, config: Config) -> np.ndarray:
    """One of `PARTS`, as a flat array on the host."""
    weights = zeros_on_host(config, np.dtype(np.float32))
    for name, view in weights.named().items():
        file.read_into(view, f"{part}.{name}")
    return np.asarray(weights.flat)
