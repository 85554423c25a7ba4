"""Saving so that a crash or a full disk leaves the old thing or the new one, and reading text as people save it."""

import contextlib
import io
import json
import os
import re
import secrets
import shutil
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from workbench_kernels.interrupts import uninterrupted

PathLike = str | os.PathLike[str]

_UNFINISHED = re.compile(r"\.saving-[0-9a-f]{12}")
_COMMITTED = ".saved"
_FILES, _STALE_LIST = "files", "stale.json"

UNICODE = ("utf_8", "utf_16", "utf_32")  # the last two need a byte-order mark

_held_locks: set[tuple[int, int, Path]] = set()  # the process, the thread and the folder


def as_path(path: PathLike, name: str = "path") -> Path:
    """A path that a user gave, with a leading ~ meaning their home."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a path, got {type(path).__name__} {path!r:.60}")
    return Path(os.path.expanduser(path))  # noqa: PTH111  (Path's own method raises for a file named "~draft")


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a hidden path of the same name to write a file at; it takes the place of `path` on success.

    As with `open`, a link is written through, and a file keeps its permissions.
    """
    given = as_path(path)
    target = given.resolve()
    with _staging(target.parent) as staging:
        temporary = staging / given.name
        yield temporary
        _flush(temporary)
        _inherit_permissions(temporary, target)
        temporary.replace(target)


@contextlib.contextmanager
def replacing_files(folder: PathLike, replaces: Iterable[str] = ()) -> Iterator[Path]:
    """Yield an empty folder to write files in; all of them then join `folder`, or none does.

    Files in `folder` that match a pattern in `replaces`, and have no successor, are deleted in the same step. Any
    other file stays. One rename commits the save. If the process is killed after it, `reading` or the next save moves
    the remaining files into place.

    `folder` may be a link, and files keep their permissions. A link inside it is replaced, and not written through: in
    a downloaded folder it may point at any file of the user's, or at one that a cache shares between models.
    """
    target = as_path(folder, "folder").resolve()
    is_new = not target.exists()
    # A folder that exists may be a mount point, or lie in one that cannot be written.
    with _staging(target.parent if is_new else target) as staging:
        files = staging / _COMMITTED / _FILES
        files.mkdir(parents=True)
        yield files
        for file in _files_in(files):
            _flush(file)
        if is_new and not target.exists():
            files.rename(target)
            return
        with _locked(target), uninterrupted():
            _finish_saving(target)
            old = {path.relative_to(target) for pattern in replaces for path in target.glob(pattern) if path.is_file()}
            stale = [path for path in old if not (files / path).exists() and not _UNFINISHED.match(path.parts[0])]
            _refuse_obstacles(files, target)
            for file in _files_in(files):
                _inherit_permissions(file, target / file.relative_to(files))
            listing = files.with_name(_STALE_LIST)
            listing.write_text(json.dumps([path.as_posix() for path in stale]), encoding="utf-8")
            _flush(listing)
            files.parent.rename(target / _COMMITTED)
            _finish_saving(target)


@contextlib.contextmanager
def reading(folder: PathLike) -> Iterator[Path]:
    """Yield a folder that `replacing_files` wrote, whole, and keep saves from changing it meanwhile."""
    target = as_path(folder, "folder")
    with _locked(target):
        if _is_committed(target):
            try:
                with uninterrupted():
                    _finish_saving(target)
            except OSError as error:
                raise OSError(
                    f"a save to {target} was cut short, and cannot be finished there ({error.strerror}). "
                    "Copy the folder, with its hidden files, to a place where you can write"
                ) from error
        yield target


def _is_committed(target: Path) -> bool:
    """Whether a save waits to be finished. No save makes a link here, so one that is found is not followed."""
    committed = target / _COMMITTED
    if committed.is_symlink() or (committed / _FILES).is_symlink():
        return False
    return (committed / _STALE_LIST).is_file()


def _finish_saving(target: Path) -> None:
    """Every step can be repeated, so this can itself be cut short."""
    committed = target / _COMMITTED
    listing, files = committed / _STALE_LIST, committed / _FILES
    if _is_committed(target):
        for name in json.loads(listing.read_text(encoding="utf-8")):
            _inside(target, target / name).unlink(missing_ok=True)
        for file in _files_in(files):
            destination = target / file.relative_to(files)
            _inside(target, file)
            _inside(target, destination).parent.mkdir(parents=True, exist_ok=True)
            file.replace(destination)
        listing.unlink()
    if committed.is_symlink():
        committed.unlink()
    shutil.rmtree(committed, ignore_errors=True)


def _inside(folder: Path, path: Path) -> Path:
    """A folder can come from anyone, so what it says about an unfinished save must not reach other places."""
    if path.name == ".." or not path.parent.resolve().is_relative_to(folder.resolve()):
        raise ValueError(f"{path} lies outside {folder}, so a save there must not change it")
    return path


def _refuse_obstacles(files: Path, target: Path) -> None:
    """After the commit there is no way back, so find out before it whether every file can move."""
    for path in files.rglob("*"):
        destination = _inside(target, target / path.relative_to(files))
        if destination.exists() and destination.is_dir() != path.is_dir():
            raise FileExistsError(f"{destination} is in the way: a {'folder' if path.is_dir() else 'file'} goes there")
        if destination.is_dir() and not os.access(destination, os.W_OK):
            raise PermissionError(f"{destination} cannot be written")


@contextlib.contextmanager
def _staging(parent: Path) -> Iterator[Path]:
    """A hidden folder that is locked while in use, so that those left by killed processes can be told and removed."""
    parent.mkdir(parents=True, exist_ok=True)
    for other in parent.glob(".saving-*"):
        with _locked(other, wait=False) as is_abandoned:
            if is_abandoned and _UNFINISHED.fullmatch(other.name):
                shutil.rmtree(other, ignore_errors=True)
    while True:
        staging = parent / f".saving-{secrets.token_hex(6)}"
        try:
            staging.mkdir(mode=0o700)
            with _locked(staging):
                if staging.is_dir():  # another process may have cleared it away before it was locked
                    yield staging
                    return
        finally:
            shutil.rmtree(staging, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path, *, wait: bool = True) -> Iterator[bool]:
    """Yield whether this call took the lock. Windows and some network file systems cannot lock a folder.

    The lock is on the folder itself, so it needs no right to write and leaves no file behind.
    """
    import filelock

    holder = os.getpid(), threading.get_ident(), folder.resolve()
    with contextlib.ExitStack() as stack:
        is_taken = False
        if holder not in _held_locks and folder.is_dir():  # a thread must not wait for itself
            with contextlib.suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                is_taken = filelock.lock_descriptor(descriptor, blocking=wait, poll_interval=0.005)
        if is_taken:
            stack.callback(filelock.unlock_descriptor, descriptor)  # a forked child may hold a copy
            stack.callback(_held_locks.discard, holder)
            _held_locks.add(holder)
        yield is_taken


def _inherit_permissions(new: Path, old: Path) -> None:
    if new.is_symlink() or not old.is_file():
        return
    status = old.stat()
    with contextlib.suppress(OSError):  # some file systems have no permissions
        new.chmod(status.st_mode & 0o777)
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):  # only root may give a file away
            os.chown(new, -1, status.st_gid)
            os.chown(new, status.st_uid, -1)


def _files_in(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.rglob("*")) if path.is_file()]


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def read_text(path: PathLike, limit_bytes: int, *, encodings: Iterable[str] = UNICODE) -> str:
    """The text of a file, in the first of `encodings` that can decode all of it, with newlines as "\\n"."""
    import charset_normalizer

    with as_path(path).open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        data = b"" if size > limit_bytes else file.read(size or limit_bytes + 1)
    if max(size, len(data)) > limit_bytes:
        raise ValueError(f"{path} is larger than the limit of {limit_bytes:,} bytes")
    # With no sample to judge, the library cannot reject valid text for looking odd.
    match = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=list(encodings), preemptive_behaviour=False
    ).best()
    if match is None:
        lines = enumerate(io.BytesIO(data), 1)
        number = next((number for number, line in lines if line.decode(errors="ignore").encode() != line), 1)
        raise ValueError(f"{path}, line {number}: this is not UTF-8 or UTF-16 text; save the file as UTF-8")
    text = str(match)
    if "\0" in text:
        raise ValueError(f"{path} is binary, or UTF-16 without a byte-order mark; save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
