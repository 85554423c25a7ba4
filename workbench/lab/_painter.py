"""A helper process that turns finished Matplotlib figures into PNG files.

A thread would not do: Matplotlib holds the interpreter's lock, so it would slow the very steps that are being timed.
The helper reads only what this process has pickled, and ends when its input closes.
"""

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import threading
import warnings
from typing import IO, cast

import cloudpickle
import matplotlib
from matplotlib.figure import Figure

from workbench.lab import _figures

_LARGEST_ORDER_BYTES = 64 << 20
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as painter; painter.serve()"

_helper: subprocess.Popen[bytes] | None = None
_talking = threading.RLock()


def order_for(figure: Figure) -> bytes | None:
    """The figure and this process's settings as bytes, or None if it holds something that cannot be sent."""
    settings = {name: value for name, value in dict.items(matplotlib.rcParams) if not name.startswith("backend")}
    try:
        order = cloudpickle.dumps((figure, settings))
    except Exception:
        return None
    return order if len(order) <= _LARGEST_ORDER_BYTES else None


def start() -> None:
    """The helper takes a second to start, so a panel starts it when it is shown."""
    global _helper
    if not _talking.acquire(blocking=False):  # it is at work already
        return
    try:
        if _helper is None or _helper.poll() is not None:
            _helper = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"MPLBACKEND": "agg"},
                start_new_session=True,  # out of the reach of Ctrl-C
            )
    except OSError:
        _helper = None
    finally:
        _talking.release()


def paint(order: bytes) -> bytes | None:
    """The PNG, or None if the helper could not make it."""
    with _talking:
        start()
        if _helper is None:
            return None
        try:
            _send(cast(IO[bytes], _helper.stdin), order)
            return _receive(cast(IO[bytes], _helper.stdout)) or None
        except (OSError, ValueError, EOFError):
            _dismiss()
            return None


@atexit.register
def _dismiss() -> None:
    if _helper is not None:
        with contextlib.suppress(OSError), _helper:  # which closes the pipes, and waits
            _helper.kill()


def _send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(len(message).to_bytes(8))
    pipe.write(message)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes:
    header = pipe.read(8)
    if len(header) < 8 or (size := int.from_bytes(header)) > _LARGEST_ORDER_BYTES:
        raise EOFError
    if len(message := pipe.read(size)) < size:
        raise EOFError
    return message


def serve() -> None:
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    warnings.simplefilter("ignore")
    _figures.warm_up()
    with contextlib.suppress(EOFError, OSError):
        while True:
            order, png = _receive(sys.stdin.buffer), b""
            with contextlib.suppress(Exception):
                figure, settings = pickle.loads(order)
                dict.update(matplotlib.rcParams, settings)
                png = _figures.to_png(figure)
            _send(replies, png)
