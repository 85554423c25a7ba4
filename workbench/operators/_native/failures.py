"""Exceptions as text, which is all that can cross the runtime."""

import traceback
from pathlib import Path

from workbench.operators._native.api import to_c_text

# The runtime cuts a message off after 2,048 bytes, even inside a character.
_MAX_BYTES = 2000
_MAX_HEADLINE = 1200
_OUR_FOLDER = Path(__file__).parents[2]

_last_traceback: str | None = None


class Failure(Exception):
    """Carries a finished message to the trampoline."""


def last_traceback() -> str | None:
    """The whole Python traceback behind the latest load or run that an operator made fail, on any thread."""
    return _last_traceback


def summarize(error: BaseException, where: str) -> BaseException:
    """A stand-in to raise for `error`, which holds neither it nor the arrays in its frames."""
    global _last_traceback
    report = traceback.TracebackException.from_exception(error)
    _clear_frames(error, set())
    if isinstance(error, KeyboardInterrupt):
        return KeyboardInterrupt()
    _last_traceback = "".join(report.format())
    headline = "".join(report.format_exception_only()).strip()
    if len(headline) > _MAX_HEADLINE:
        headline = f"{headline[:_MAX_HEADLINE]} ..."
    theirs = [frame for frame in report.stack if not Path(frame.filename).is_relative_to(_OUR_FOLDER)]
    place = "".join(traceback.format_list(theirs[-1:]))
    return Failure(f"{where}: {headline}\n{place}workbench.operators.last_traceback() has the whole traceback")


def explain(error: BaseException) -> bytes:
    """The text of the status for whatever reaches a trampoline. A signal handler can raise anything there."""
    text = str(error) if isinstance(error, Failure) else "".join(traceback.format_exception_only(error)).strip()
    return to_c_text(text)[:_MAX_BYTES].decode(errors="ignore").encode()


def _clear_frames(error: BaseException | None, seen: set[int]) -> None:
    """Whoever keeps an exception keeps its frames' variables, and with them views of memory that is about to go."""
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    traceback.clear_frames(error.__traceback__)
    grouped = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for linked in (error.__cause__, error.__context__, *grouped):
        _clear_frames(linked, seen)
