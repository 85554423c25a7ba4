"""How a command reports a mistake: in one line, without a traceback."""

import sys

from workbench.device import DeviceError

# What a user can put right without reading code.
USERS_ERRORS = (ValueError, OSError, ModuleNotFoundError, MemoryError, DeviceError)


def complain(command: str, error: BaseException, note: str = "") -> None:
    message = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.filename and error.strerror:
        message = f"{error.filename}: {error.strerror}"
    print(f"workbench {command}: {' '.join(message.split())}{note}", file=sys.stderr)
