"""Finding a model's folder, on this machine or on Hugging Face."""

import os
import re
from pathlib import Path

from workbench import _files
from workbench._checks import describe
from workbench._extras import require
from workbench._files import PathLike

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
_REFUSALS = 401, 403, 404


def local_folder(source: PathLike, revision: str | None) -> Path | None:
    """The folder that `source` names, or None if it is a Hugging Face name."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f'the model must be a folder or a Hugging Face name like "owner/model", got {source!r}')
    if revision is not None and not isinstance(revision, str):
        raise TypeError(f"revision must be the name of a branch, tag or commit, got {describe(revision)}")
    path = _files.as_path(source)
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"revision= is for a Hugging Face name, but {path} is a folder here")
        return path
    if path.exists():
        raise ValueError(f"{path} is a file; give the folder that holds config.json and the weights")
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(source):
        raise FileNotFoundError(f'{path} is neither a folder nor a Hugging Face name like "owner/model"')
    return None


def download(name: str, revision: str | None, patterns: list[str]) -> Path:
    hub = require("huggingface_hub", "lm")
    try:
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the client's own errors and those of its HTTP library share no other base
        reason = _explain(error, name, revision)
        raise OSError(f"{name} is not a folder here, and downloading it from Hugging Face failed: {reason}") from error


def _explain(error: BaseException, name: str, revision: str | None) -> str:
    from huggingface_hub import errors

    # The client wraps some answers in a complaint about its cache.
    for each in filter(None, (error, error.__cause__)):
        if isinstance(each, errors.GatedRepoError):
            return f"the model is gated. Accept its terms at https://huggingface.co/{name}, then {_LOG_IN}"
        if isinstance(each, errors.RevisionNotFoundError):
            return f"the model has no branch, tag or commit called {revision!r}"
        if (status := getattr(getattr(each, "response", None), "status_code", None)) in _REFUSALS:
            return (
                f"no model of that name is open to you (HTTP {status}). Check the spelling; "
                f"if the model is private or gated, {_LOG_IN}"
            )
    return str(error).strip().partition("\n")[0]
