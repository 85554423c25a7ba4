"""Real processes that are killed, and real disks that fill."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab.samples import python_output, start_python, wait_until
from workbench import lab

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals and limits")

HANGING = """
    import os, pathlib, time
    from workbench import lab

    def hanging():
        for step in range(100):
            yield {"step": step, "loss": 1 / (step + 1)}
        if (child := os.fork()) == 0:  # as a data loader's worker, which outlives its parent
            time.sleep(60)
            os._exit(0)
        pathlib.Path("child").write_text(str(child))
        time.sleep(60)

    lab.run(hanging)
"""

FILLING = """
    import itertools, json
    from workbench import lab

    def filling():
        global step
        for step in itertools.count():
            yield {"step": step, "text": "x" * 100}

    try:
        lab.run(filling, directory="disk")
    except OSError:
        [row] = lab.runs("disk").itertuples()
        print(json.dumps([row.status, row.error, lab.load(row.path).metrics["step"].tolist() == [*range(step)], step]))
"""


def test_a_killed_run_keeps_its_rows_and_says_so():
    process = start_python(HANGING)
    try:
        child = int(wait_until(lambda: Path("child").exists() and Path("child").read_text()))
        assert lab.runs()["status"].tolist() == ["running"]
    finally:
        process.kill()
        process.wait()
    try:
        [row] = lab.runs().itertuples()
    finally:
        os.kill(child, signal.SIGKILL)
    assert (row.status, row.step, row.loss) == ("interrupted", 99, 0.01)
    assert lab.load(row.path).metrics["step"].tolist() == [*range(100)]


def test_a_full_disk_keeps_the_rows_and_says_so():
    Path("disk").mkdir()
    on_a_small_disk = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64k none disk && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*on_a_small_disk, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a private disk here")
    status, error, has_every_row, rows = json.loads(python_output(FILLING, on_a_small_disk))
    assert (status, has_every_row) == ("failed", True)
    assert "No space left" in error and rows > 300


def test_a_row_cut_short_by_a_quota_is_left_out():
    limit = "\n    import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))"
    status, error, has_every_row, rows = json.loads(python_output(limit + FILLING))
    assert (status, has_every_row) == ("failed", True)
    assert "File too large" in error and rows > 30


def test_leaving_python_stops_a_panels_run():
    python_output("""
        from tests.lab.samples import endless, wait_until
        from workbench import lab

        panel = lab.panel(endless)
        panel.start()
        wait_until(lambda: panel._picture.png)
    """)
    assert lab.runs()["status"].tolist() == ["stopped"]
