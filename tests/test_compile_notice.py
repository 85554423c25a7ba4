"""A wait of over a second for the compiler is announced, and the notice is then taken away."""

import contextlib
import os
import pty
import subprocess
import sys

import nbformat
from nbclient import NotebookClient

from workbench._compile_notice import TEXT

ERASE = "\x1b[K"
# Typing a call of `pause` keeps the real compiler waiting for a known time.
SLOWLY = """
import time
import numba
from numba.extending import overload
from workbench._compile_notice import compiling

def pause():
    pass

overload(pause)(lambda: time.sleep(1.5) or (lambda: None))

def short_waits(count):
    for _ in range(count):
        with compiling():
            time.sleep(0.3)
"""


def in_a_terminal(code):
    reader, writer = pty.openpty()
    subprocess.run([sys.executable, "-c", SLOWLY + code], stdout=writer, stderr=writer, check=True)
    os.close(writer)
    with os.fdopen(reader, "rb", buffering=0) as screen, contextlib.suppress(OSError):
        return screen.read(1 << 16).decode()


def test_a_terminal_says_so_only_during_a_long_wait():
    code = "short_waits(1); print('A'); time.sleep(1.1); numba.njit(lambda: pause())(); print('B')"
    code += "; time.sleep(1.1); short_waits(5); print('C')"
    short, _, rest = in_a_terminal(code).partition("A")
    long, _, many = rest.partition("B")
    assert short == ""
    assert long.count(TEXT) == 1 and long.endswith(ERASE)
    assert TEXT in many and f"{ERASE}C" in many


def test_a_pipe_gets_no_notice():
    assert subprocess.run([sys.executable, "-c", SLOWLY + "short_waits(5)"], capture_output=True).stderr == b""


def test_a_notebook_says_so_while_a_kernel_compiles_and_keeps_no_trace(tmp_path):
    kernel = """
from numba.cuda.extending import overload as cuda_overload
import numpy as np
from workbench import launch

def stall():
    pass

cuda_overload(stall)(lambda: time.sleep(1.5) or (lambda: None))

@launch.kernel
def slow(x: launch.Out[np.float32]):
    stall()

slow.launch(np.zeros(1, np.float32), over=1)
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(each) for each in (SLOWLY, kernel)])
    shown = []

    class Watching(NotebookClient):
        def process_message(self, message, cell, index):
            shown.append((index, message["content"].get("data", {}).get("text/plain")))
            return super().process_message(message, cell, index)

    Watching(notebook).execute(env=os.environ | {"WORKBENCH_CACHE": str(tmp_path)})
    assert (1, TEXT) in shown
    assert [output.data for output in notebook.cells[1].outputs] == [{}]
