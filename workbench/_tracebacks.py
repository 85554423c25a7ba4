"""Errors and warnings that point at the user's code, and not at ours.

A public call drops our frames from an error that one of our `raise` statements made, or that came from the user's own
function. Any other error is our bug, and keeps them. So does every error under `python -X dev`.
"""

import dis
import functools
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_OURS = "workbench", "workbench_kernels"
_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<frozen ")
# Compiled code has no frames, so the errors of a user's quote their line instead.
_QUOTED_LINE = re.compile(r'^(In a cell|File ".*"), line \d+', re.MULTILINE)


def short_traceback(function: Callable[P, R]) -> Callable[P, R]:
    """For a public call. One that cannot afford a wrapper has the same `except` clause itself, which costs nothing."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            drop_our_frames(error)
            raise

    return call


def drop_our_frames(error: Exception) -> None:
    """Follow it with a bare `raise`, which does not put the caller's frame back."""
    if isinstance(error.__cause__, Exception) and error.__cause__ is not error and error.__cause__.__traceback__:
        drop_our_frames(error.__cause__)
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    after_ours = max((number + 1 for number, each in enumerate(entries) if _is_ours(each.tb_frame)), default=0)
    if called := entries[after_ours:]:
        is_mistake = any(_is_users(each.tb_frame) for each in called)
    else:
        is_mistake = _is_raise_statement(entries[-1]) or bool(_QUOTED_LINE.search(str(error)))
    # An inner public call may already have dropped the frame that raised.
    if sys.flags.dev_mode or not (is_mistake or hasattr(error, "_has_short_traceback")):
        return
    kept = None
    for each in reversed([each for each in entries[:after_ours] if _is_users(each.tb_frame)] + called):
        kept = TracebackType(kept, each.tb_frame, each.tb_lasti, each.tb_lineno)
    error.__traceback__ = kept
    vars(error)["_has_short_traceback"] = True


def users_stacklevel() -> int:
    """The `stacklevel` at which the caller's warning names the user's line."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    return next((level for level, frame in enumerate(frames, 1) if _is_users(frame)), 1)


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _OURS


def _is_users(frame: FrameType) -> bool:
    return not (_is_ours(frame) or frame.f_code.co_filename.startswith(_LIBRARIES))


def _is_raise_statement(entry: TracebackType) -> bool:
    return dis.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"
