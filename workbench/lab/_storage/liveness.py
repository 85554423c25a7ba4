"""Telling a live run from one whose process died, by a file lock that the system drops when its holder goes."""

import contextlib
import os
import sys
import weakref
from pathlib import Path
from typing import IO

_held: "weakref.WeakSet[IO[bytes]]" = weakref.WeakSet()

if sys.platform == "win32":

    def hold(file: IO[bytes]) -> None:
        """Nothing to do: Windows lets nobody rename a file that is open."""

    def is_held(path: Path) -> bool:
        try:
            path.rename(path)
        except OSError as error:
            return isinstance(error, PermissionError)
        return False

else:
    import fcntl

    def hold(file: IO[bytes]) -> None:
        """Lock an open file until it is closed."""
        with contextlib.suppress(OSError):  # some cluster file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
            _held.add(file)

    def is_held(path: Path) -> bool:
        """Whether a writer has the file; True too where the file system cannot tell."""
        try:
            with path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return False

    def _close_inherited() -> None:
        for file in list(_held):
            file.close()

    # A forked child shares its parent's locks, and would keep a dead run looking alive.
    os.register_at_fork(after_in_child=_close_inherited)
