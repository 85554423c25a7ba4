"""Writing files so that a crash or a full disk never leaves half of one, and reading text as people save it."""

import codecs
import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{secrets.token_hex(6)}.{path.name[-100:]}")


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a hidden path with the same suffix to write a file at; it takes the place of `path` on success."""
    temporary = _beside(Path(path))
    try:
        yield temporary
        _flush(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing_files(folder: PathLike) -> Iterator[Path]:
    """Yield an empty folder to write files in; they move into `folder`, beside its others, once all are whole."""
    target = Path(folder).resolve()
    # A folder that exists may be a mount point, or lie in one that cannot be written.
    temporary = _beside(target / "saving" if target.is_dir() else target)
    temporary.mkdir()
    try:
        yield temporary
        files = [path for path in sorted(temporary.rglob("*")) if path.is_file()]
        for file in files:
            _flush(file)
        if not target.exists():
            temporary.rename(target)
            return
        for file in files:
            destination = target / file.relative_to(temporary)
            destination.parent.mkdir(parents=True, exist_ok=True)
            file.replace(destination)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def read_text(path: PathLike, limit_bytes: int, *, fallback: str | None = None) -> str:
    """The text of a UTF-8 file, or of a UTF-16 or UTF-32 one with a byte-order mark, with newlines as "\\n".

    Where a wrong letter can do no harm, `fallback` is the encoding to guess for a file that is none of those.
    """
    with Path(path).open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        data = b"" if size > limit_bytes else file.read(size or limit_bytes + 1)
    if max(size, len(data)) > limit_bytes:
        raise ValueError(f"{path} is larger than the limit of {limit_bytes:,} bytes")
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if fallback is None:
            line = data.count(b"\n", 0, error.start) + 1
            raise ValueError(f"{path}, line {line}: this is not UTF-8 or UTF-16 text; save the file as UTF-8") from None
        text = data.decode(fallback, "replace")
    if "\0" in text:
        raise ValueError(f"{path} is binary, or UTF-16 without a byte-order mark; save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
