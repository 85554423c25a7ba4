"""Interrupting a save at every one of its file operations."""

import errno
import itertools
import os
import shutil
import signal
import sys
import warnings

import pytest

CHANGES = {"os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.truncate", "shutil.copyfile"}
FINISHED, INTERRUPTED, WRONG_ERROR = 0, 1, 2


def _fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


INTERRUPTIONS = {
    "kill -9": lambda: signal.raise_signal(signal.SIGKILL),
    "Ctrl-C": lambda: signal.raise_signal(signal.SIGINT),
    "a full disk": _fill_the_disk,
}


def _save_in_a_child(save, place, interrupt, at):
    """Returns whether the save had fewer than `at` file operations."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # the child needs none of this process's threads
        child = os.fork()
    if child:
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (FINISHED, INTERRUPTED, -signal.SIGKILL), f"at operation {at}, the save ended with {code}"
        return code == FINISHED
    seen, code = [], WRONG_ERROR

    def hook(event, arguments):
        if event in CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            seen.append(event)
            if len(seen) == at:
                interrupt()

    try:
        sys.addaudithook(hook)
        save(place)
        code = FINISHED if len(seen) < at else INTERRUPTED
    except (KeyboardInterrupt, OSError):
        code = INTERRUPTED if len(seen) >= at else WRONG_ERROR
    finally:
        os._exit(code)


def assert_old_or_new(save_old, save_new, load, tmp_path, name="saved"):
    """However `save_new(place)` is cut short over what `save_old(place)` wrote, `load(place)` gives one or the other.

    `load` returns something that == can compare. `save_new` runs in a forked child, so it must not use a GPU. A later
    save must leave nothing hidden behind.
    """
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    original, work = tmp_path / "original", tmp_path / "work"
    original.mkdir()
    save_old(original / name)

    def fresh():
        shutil.rmtree(work, ignore_errors=True)
        return shutil.copytree(original, work) / name

    old = load(fresh())
    save_new(work / name)
    new = load(work / name)
    assert old != new
    for kind, interrupt in INTERRUPTIONS.items():
        for at in itertools.count(1):
            is_finished = _save_in_a_child(save_new, fresh(), interrupt, at)
            assert load(work / name) in ([new] if is_finished else [old, new]), f"{kind} at file operation {at}"
            if is_finished:
                assert at > 1
                break
            save_new(work / name)
            assert load(work / name) == new
            assert list(work.rglob(".sav*")) == [], f"{kind} at file operation {at}"
