"""A run's artefacts: putting one in place in a single step, and telling later whether it is as it was saved.

run.json lists each artefact with the checksums of its files. Just before a new version takes its place, the list is
given both versions, so whenever the process is killed, the files on disk match one of them.
"""

import contextlib
import os
import shutil
import stat
import zlib
from pathlib import Path

from workbench._files import reading, replacing_files
from workbench.lab._storage.record import DRAFT, LOCK, SCRATCH, Saved

_BLOCK_BYTES = 1 << 20


def checksums(folder: Path) -> dict[str, int]:
    return {path.relative_to(folder).as_posix(): _crc32(path) for path in sorted(folder.rglob("*")) if path.is_file()}


def _crc32(path: Path) -> int:
    crc32 = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            crc32 = zlib.crc32(block, crc32)
    return crc32


def move_in(scratch: Path, run_folder: Path) -> None:
    """Let the files and folders in `scratch` replace those of the same names in the run."""
    for path in scratch.rglob("*"):
        if not path.is_symlink():  # a copy of a read-only file could not be flushed to the disk
            path.chmod(path.stat().st_mode | stat.S_IWUSR)
    made = list(scratch.iterdir())
    for path in made:
        target = run_folder / path.name
        if target.is_dir() and not path.is_dir():
            shutil.rmtree(target)
        elif target.is_file() and path.is_dir():
            target.unlink()
    for folder in filter(Path.is_dir, made):
        _replace_folder(folder, run_folder / folder.name)
    files = [path for path in made if path.is_file()]
    if len(files) == 1:  # one rename is enough, and need not look through a folder of thousands
        replace_file(files[0], run_folder / files[0].name)
    elif files:
        with replacing_files(run_folder) as staging:
            for file in files:
                file.rename(staging / file.name)


def replace_file(new: Path, target: Path) -> None:
    with new.open("r+b") as file:
        os.fsync(file.fileno())
    new.replace(target)


def _replace_folder(new: Path, target: Path) -> None:
    """The save is committed inside the folder itself, where `lm.load` and its like will finish one that was killed."""
    subfolders = {path.relative_to(new) for path in new.rglob("*") if path.is_dir()}
    with replacing_files(target, replaces=["**/*"]) as staging:
        for path in list(new.iterdir()):
            path.rename(staging / path.name)
    for path in sorted(target.rglob("*"), reverse=True):
        if path.is_dir() and path.relative_to(target) not in subfolders:
            with contextlib.suppress(OSError):
                path.rmdir()


def tidy(run_folder: Path, *, has_surely_ended: bool = True) -> None:
    """Finish the saves that a killed process had committed and, if it is surely gone, remove the others."""
    with contextlib.suppress(OSError):  # the run may lie where it cannot be changed
        visible = [path for path in run_folder.iterdir() if not path.name.startswith(".")]
        for folder in [run_folder, *(path for path in visible if path.is_dir() and not path.is_symlink())]:
            with reading(folder):
                for pattern in (SCRATCH, ".saving-*", ".saved") if has_surely_ended else ():
                    for remains in list(folder.glob(pattern)):
                        shutil.rmtree(remains, ignore_errors=True)
        if has_surely_ended:
            (run_folder / DRAFT).unlink(missing_ok=True)
            (run_folder / LOCK).unlink(missing_ok=True)


def verified(run_folder: Path, versions: list[Saved], *, allow_edited_json: bool) -> Saved:
    """The version that is on disk. Raises ValueError if a file is missing or has changed."""
    files = {file for version in versions for file in version.crc32}
    found = {file: _crc32(run_folder / file) for file in files if (run_folder / file).is_file()}
    for version in reversed(versions):
        if version.crc32.items() <= found.items():
            return version
    for file, crc32 in versions[-1].crc32.items():
        if file not in found:
            raise ValueError(f"{run_folder / file} was saved with the run, but is missing")
        is_json = file.endswith(".json")
        if found[file] != crc32 and not (is_json and allow_edited_json):
            advice = ". If you edited it, pass resume=lab.load(path, salvage=True)" if is_json else ""
            raise ValueError(f"{run_folder / file} is damaged or was changed: it does not match its checksum{advice}")
    return versions[-1]


def path_of(run_folder: Path, filename: str, saved: Saved) -> Path:
    """The write function may have changed the name: np.save, for one, adds a suffix."""
    made = saved.top_level_names()
    return run_folder / (made[0] if made and filename not in made else filename)
