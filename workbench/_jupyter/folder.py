"""The folder that JupyterLab works in, with the notebooks and the manual that they link to."""

import os
from dataclasses import dataclass
from pathlib import Path

import workbench
from workbench._files import as_path, replacing

DEFAULT_FOLDER = "workbench-notebooks"
MANUAL_FOLDER = "workbench-docs"  # not "docs", which may be the user's own

_PACKAGE = Path(workbench.__file__).resolve().parent


@dataclass(frozen=True)
class WorkingFolder:
    root: Path  # all that JupyterLab can open
    notebooks: Path
    copied: int = 0


def prepare(chosen: str | None) -> WorkingFolder:
    """A checkout is used as it is, with its manual and its kernels' source in reach. Any other folder gets copies."""
    is_installed = (_PACKAGE / "notebooks").is_dir()
    source = _PACKAGE if is_installed else _PACKAGE.parent
    folder = as_path(chosen or (DEFAULT_FOLDER if is_installed else source)).absolute()
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"FOLDER must be a folder, but {folder} is a file")
    if folder.resolve() in (source, source / "notebooks"):
        return WorkingFolder(source, source / "notebooks")

    folder.mkdir(parents=True, exist_ok=True)
    missing = [path for path in sorted(source.glob("notebooks/*.ipynb")) if not os.path.lexists(folder / path.name)]
    for path in missing:
        _write(folder / path.name, path.read_bytes().replace(b"](../docs/", f"]({MANUAL_FOLDER}/".encode()))
    for path in sorted(source.glob("docs/*.md")):  # the manual must describe the version that is installed
        page, copy = path.read_bytes().replace(b"](../notebooks/", b"](../"), folder / MANUAL_FOLDER / path.name
        if not copy.is_file() or copy.read_bytes() != page:
            _write(copy, page)
    return WorkingFolder(folder, folder, len(missing))


def _write(path: Path, content: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)
