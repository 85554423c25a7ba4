"""Which code a run could have used besides its own function, so that a sweep can tell when that has been edited.

A source is one part of the workbench (such as workbench_kernels.tensor), or one module of the user's that is not
installed. Each source that has been imported by the end of a run is noted with a digest of its files.

A file that was edited after it was imported no longer says what this process runs. Its digest then takes in a secret
of this process, so that no other process mistakes those runs for runs of the edited file.
"""

import contextlib
import functools
import hashlib
import importlib
import os
import secrets
import site
import stat
import sys
import sysconfig
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

_PACKAGES = {name: Path(importlib.import_module(name).__path__[0]) for name in ("workbench", "workbench_kernels")}
_NEVER_SHAPE_A_RESULT = {f"workbench.{part}" for part in ("lab", "cli", "doctor", "_jupyter", "_complaints")}
_SCRIPTS = ("__main__", "__mp_main__")


@dataclass
class _Imported:
    """A source, which was first imported after one moment and last imported or reloaded before another."""

    path: Path
    after: float
    before: float
    secret: str = field(default_factory=secrets.token_hex)


def _process_start() -> float:
    with contextlib.suppress(OSError, ValueError, IndexError, AttributeError):  # only Linux says
        start_ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        return time.time() - (time.clock_gettime(time.CLOCK_BOOTTIME) - start_ticks / os.sysconf("SC_CLK_TCK"))
    return time.time()


class _Stamp(NamedTuple):
    file: str
    modified: float
    size: int


class _ImportClock:
    """Notes when each module is asked for, and leaves finding it to the other finders. Python keeps no such record."""

    def __init__(self) -> None:
        self.times: dict[str, float] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if target is None:  # after a reload, names that were imported from the module still hold the old code
            self.times[name] = time.time()


_clock = _ImportClock()
sys.meta_path.insert(0, _clock)
_imported: dict[str, _Imported] = {}
_specs: dict[str, object] = {}  # by module; reloading a module gives it a new one
_started = _process_start()
_looking = threading.Lock()


def in_use(home: str) -> dict[str, dict[str, str]]:
    """The digest of each imported source but the experiment's `home` module, whose code is in the run's key."""
    found = {}
    for name, source in _look().items():
        if name != home and (digest := _digest(source.path, source)):
            found[name] = {"digest": digest} if _is_ours(name) else {"digest": digest, "file": str(source.path)}
    return found


class Present:
    """The sources as they are now, for comparing with any number of runs."""

    def __init__(self) -> None:
        self._imported = _look()
        self._digests: dict[Path, str | None] = {}

    def changed_since(self, noted: dict[str, dict[str, str]]) -> list[str]:
        """A module of the user's that is not on this machine does not count, since nothing can be said of it."""
        changed = []
        for name, then in noted.items():
            source = self._imported.get(name)
            path = source.path if source else _our_path(name) if _is_ours(name) else Path(str(then.get("file")))
            if path not in self._digests:
                self._digests[path] = _digest(path, source) if _is_ours(name) or path.suffix == ".py" else None
            if self._digests[path] != then.get("digest") and (self._digests[path] or _is_ours(name)):
                changed.append(name)
        return changed

    def edited_but_not_reloaded(self, home: str) -> list[str]:
        now = time.time()
        return [
            name
            for name, source in self._imported.items()
            if name != home and any(source.before < stamp.modified <= now for stamp in _stamps(source.path))
        ]


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), *site.getsitepackages()]
    return tuple(folder + os.sep for folder in [*folders, site.getusersitepackages()])


def _is_ours(name: str) -> bool:
    return name.partition(".")[0] in _PACKAGES


def _our_path(name: str) -> Path:
    package, _, part = name.partition(".")
    folder = _PACKAGES[package] / Path(part).name
    return folder if folder.is_dir() else folder.with_name(f"{folder.name}.py")


def _look() -> dict[str, _Imported]:
    with _looking:
        now = time.time()
        for name, module in sys.modules.copy().items():
            # Asking a lazy module for an attribute in the usual way would import it.
            namespace = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
            spec = namespace.get("__spec__")
            if name in _specs and _specs[name] is spec:
                continue
            is_reloaded, _specs[name] = name in _specs, spec
            if located := _locate(name, namespace.get("__file__")):
                source, path = located
                if source not in _imported:
                    _imported[source] = _Imported(path, _clock.times.get(source, _started), now)
                elif is_reloaded:
                    _imported[source] = _Imported(path, _imported[source].after, now)
        return {source: each for source, each in _imported.items() if source in sys.modules}


def _locate(module: str, file: object) -> tuple[str, Path] | None:
    """The source that a module belongs to, if any."""
    if _is_ours(module):
        source = ".".join(module.split(".")[:2])
        is_result_shaping = "." in source and source not in _NEVER_SHAPE_A_RESULT and not source.endswith("__main__")
        return (source, _our_path(source)) if is_result_shaping else None
    if not isinstance(file, str) or not file.endswith(".py") or module in _SCRIPTS:
        return None
    return None if file.startswith(_library_folders()) else (module, Path(file).absolute())


def _stamps(path: Path) -> tuple[_Stamp, ...]:
    """Every run takes these for hundreds of files, for which pathlib is too slow."""
    files = [] if path.is_dir() else [str(path)]
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        files += [f"{folder}/{name}" for name in names if name.endswith(".py")]
    stamps = []
    for file in sorted(files):
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := os.stat(file)).st_mode):  # noqa: PTH116
                stamps.append(_Stamp(file, status.st_mtime, status.st_size))
    return tuple(stamps)


def _digest(path: Path, imported: _Imported | None) -> str | None:
    if not (stamps := _stamps(path)):
        return None
    digest = hashlib.sha256(_contents_digest(stamps))
    if imported and any(stamp.modified > imported.after for stamp in stamps):
        digest.update(imported.secret.encode())
    return digest.hexdigest()[:20]


@functools.lru_cache(maxsize=4096)
def _contents_digest(stamps: tuple[_Stamp, ...]) -> bytes:
    digest = hashlib.sha256()
    for stamp in stamps:
        with contextlib.suppress(OSError):
            digest.update(Path(stamp.file).read_bytes())
    return digest.digest()
