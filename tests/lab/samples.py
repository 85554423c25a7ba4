"""Small experiments, and ways to watch them."""

import contextlib
import math
import signal
import subprocess
import sys
import textwrap
import time

from workbench import lab

PATIENCE_S = 60


def decay(rate: float = 0.1, steps: int = 5, seed: int = 0):
    """Exponential decay."""
    for step in range(steps):
        yield {"step": step, "loss": math.exp(-rate * step), "progress": (step + 1) / steps}


def endless(rate: float = 0.1):
    step = 0
    while True:
        time.sleep(0.01)
        yield {"step": step, "wave": math.sin(rate * step)}
        step += 1


def counting(to: int = 10**9, pause_s: float = 0.01, every_s: float = 30):
    """Can be continued. Its state is torn in the middle of each step."""
    saved = lab.last_checkpoint()
    state = {"count": int(saved.read_text()) if saved else 0}
    checkpoint = lab.Checkpoint("count.txt", lambda path: path.write_text(str(state["count"])), every_s=every_s)
    while state["count"] < to:
        count = state.pop("count")
        time.sleep(pause_s)
        state["count"] = count + 1
        yield {"count": state["count"], "checkpoint": checkpoint}


def fragile(x: int = 0):
    yield {"step": 0, "value": x}
    yield {"step": 1, "value": 1 / x}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


@contextlib.contextmanager
def hearing_ctrl_c():
    """A shell starts background jobs with SIGINT ignored, and their children inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def start_python(code, prefix=()):
    command = [*prefix, sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def python_output(code, prefix=()):
    process = start_python(code, prefix)
    output, errors = process.communicate(timeout=3 * PATIENCE_S)
    assert process.returncode == 0, errors
    return output
