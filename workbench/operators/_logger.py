"""Writing to the runtime's log."""

import logging
import sys
from collections.abc import Callable
from ctypes import c_int

from workbench.operators._native.api import api, check, fetch, to_c_text

_PYTHON_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)
_VERBOSE, _INFO, _WARNING, _ERROR, _FATAL = range(5)


class Logger:
    """The log of a session or a run, which goes to the process's standard error, and not through `logging`.

    If it is kept for longer than that session or run lasts, it writes to `logging` instead.
    """

    def __init__(self, handle: int, is_alive: Callable[[], object]) -> None:
        self._handle, self._is_alive = handle, is_alive

    @property
    def level(self) -> int:
        """The least severity that is shown, as in `log_severity_level`: 0 is verbose and 4 is fatal."""
        return fetch(c_int, api.Logger_GetLoggingSeverityLevel, self._handle) if self._is_alive() else _WARNING

    def verbose(self, message: object) -> None:
        self._write(_VERBOSE, message)

    def info(self, message: object) -> None:
        self._write(_INFO, message)

    def warning(self, message: object) -> None:
        self._write(_WARNING, message)

    def error(self, message: object) -> None:
        self._write(_ERROR, message)

    def fatal(self, message: object) -> None:
        """Only writes; raise an exception to fail the run."""
        self._write(_FATAL, message)

    def _write(self, level: int, message: object) -> None:
        caller = sys._getframe(2)
        text, file, function = map(to_c_text, (str(message), caller.f_code.co_filename, caller.f_code.co_name))
        if self._is_alive():
            check(api.Logger_LogMessage(self._handle, level, text, file, caller.f_lineno, function))
        else:
            logging.getLogger(__package__).log(_PYTHON_LEVELS[level], "%s", message, stacklevel=3)
