import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab.samples import hearing_ctrl_c, python_output, wait_until
from workbench import cli, experiments, lab

MINE = '''
import time
from typing import Annotated, Literal

def count(to: Annotated[int, "where to end"] = 3, way: Literal["up", "down"] = "up", pause_s: float = 0.0):
    """Counts."""
    for step in range(to):
        yield {"step": step, "value": step if way == "up" else -step}
        time.sleep(pause_s)

def broken():
    yield {"step": 1 / 0}
'''


@pytest.fixture(autouse=True)
def beside_an_experiment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(os, "environ", os.environ.copy())
    Path("mine.py").write_text(MINE)
    yield
    sys.modules.pop("mine", None)


@pytest.fixture
def workbench(capsys):
    def call(line):
        try:
            code = cli.main(line.split())
        except SystemExit as leaving:
            code = leaving.code
        return code, *capsys.readouterr()

    return call


@pytest.fixture
def started(monkeypatch):
    """The command lines that would have become JupyterLab."""
    commands = []
    monkeypatch.setattr(os, "execv", lambda program, command: commands.append(command))
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(Path("runtime").absolute()))
    monkeypatch.setattr(subprocess, "call", commands.append)
    return commands


def test_help_imports_nothing_heavy():
    loaded = python_output("import sys; from workbench import cli; cli.main([]); print(*sys.modules)").split()
    assert "doctor" in loaded
    assert not {"numpy", "numba", "pandas", "matplotlib", "ipywidgets", "cupy"} & set(loaded)


def test_run_stores_a_users_experiment_with_its_figure(workbench):
    code, output, errors = workbench("run mine.py:count --set to=4 --set way=down --device cpu --directory kept")
    [row] = lab.runs("kept").itertuples()
    assert (code, row.status, row.value, row.ran_on) == (0, "finished", -3, "cpu")
    assert row.path in output and "100%" in errors and Path(row.path, "figure.png").exists()


def test_help_after_a_name_lists_its_parameters(workbench):
    code, output, _ = workbench("run mine.py:count --help")
    assert code == 0 and "to=3" in output and "where to end" in output and "one of up, down" in output


@pytest.mark.parametrize("name", experiments.__all__)
def test_every_built_in_experiment_describes_itself(workbench, name):
    code, output, _ = workbench(f"run {name} --help")
    assert code == 0 and "device=auto" in output


@pytest.mark.parametrize(
    ("line", "choices"),
    [
        ("rnu", "doctor"),
        ("run", "mining, spiking, train"),
        ("run spikng", "mining, spiking, train"),
        ("run mine.py:cont", "broken, count"),
        ("run absent.py:count", "there is no file"),
        ("run mine.py:count --set too=1", "to, way, pause_s"),
        ("run mine.py:count --set to", "NAME=VALUE"),
        ("run mine.py:count --set to=three", "a whole number"),
        ("run mine.py:count --set way=left", "up, down"),
        ("run mine.py:count --device gpu", '"cuda:N"'),
        ("run mine.py:count --device cuda:99", "cannot be used"),
        ("run mine.py:count --directory mine.py", "is a file"),
        ("run mine.py:count --to 3", "workbench run --help"),
        ("bench tensors", "launch, tensor"),
        ("lab mine.py", "is a file"),
    ],
)
def test_a_mistake_gets_one_line_with_the_choices(workbench, line, choices):
    code, output, errors = workbench(line)
    assert (code, output, errors.count("\n")) == (2, "", 1)
    assert choices in errors and not Path("runs").exists()


@pytest.mark.parametrize(
    ("line", "reason"),
    [("spiking --set neurons=5", "neurons must be from"), ("train --set text=absent.txt", "absent.txt")],
)
def test_a_value_that_the_experiment_refuses_gets_one_line_too(workbench, line, reason):
    code, output, errors = workbench(f"run {line}")
    assert (code, output, len(errors.splitlines())) == (1, "", 1) and reason in errors


def test_a_failure_in_the_users_code_shows_its_traceback(workbench):
    code, output, errors = workbench("run mine.py:broken")
    assert code == 1 and "1 / 0" in errors and "recording.py" not in errors and output.startswith("Failed")


@pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")
@hearing_ctrl_c()
def test_ctrl_c_keeps_the_run():
    command = [sys.executable, "-m", "workbench", "run", "mine.py:count", "--set", "to=1e5", "pause_s=0.01"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            wait_until(lambda: any(path.stat().st_size for path in Path().glob("runs/2*/metrics.jsonl")))
        finally:
            process.send_signal(signal.SIGINT)
        output, _ = process.communicate()
    assert process.returncode == 130 and "Stopped" in output and "Traceback" not in output
    assert lab.runs()["status"].tolist() == ["stopped"]


def test_lab_copies_missing_notebooks_and_never_overwrites(workbench, started):
    workbench("lab work")
    edited, deleted, *_ = sorted(Path("work").glob("*.ipynb"))
    edited.write_text("my edits")
    deleted.unlink()
    workbench("lab work")
    assert edited.read_text() == "my edits" and deleted.exists()


def test_lab_listens_on_loopback_keeps_its_token_and_passes_options_on(workbench, started):
    workbench("lab work --no-browser --port 9123 --ServerApp.base_url=/mine")
    [command] = started
    assert {"--ip=127.0.0.1", "--port=9123", "--no-browser", "--ServerApp.base_url=/mine"} <= set(command)
    assert not any("token" in word for word in command if str(Path.cwd()) not in word)


@pytest.mark.parametrize("line", ["def count(:", "int('three')"])
def test_a_file_that_cannot_be_imported_is_reported_with_its_line(line, capsys):
    Path("faulty.py").write_text(f"\n{line}\n")
    assert cli.main(["run", "faulty.py:count"]) == 2
    message = capsys.readouterr().err
    assert 'faulty.py", line 2' in message and "importlib" not in message


def test_an_experiment_that_exits_is_reported_as_the_failure_that_is_stored(capsys):
    Path("quitter.py").write_text("def quit():\n    raise SystemExit(0)\n    yield\n")
    assert cli.main(["run", "quitter.py:quit"]) == 1
    assert "Failed after" in capsys.readouterr().out


@pytest.mark.parametrize("path", [".", "mine.py/results.json"])
def test_bench_refuses_an_unwritable_file_before_it_times_anything(path, capsys):
    assert cli.main(["bench", "launch", "--json", path]) == 2
    output = capsys.readouterr()
    assert "--json must name a file" in output.err and not output.out


def test_resume_continues_the_newest_run_with_its_parameters(workbench):
    Path("mine.py").write_text("from tests.lab.samples import counting")
    assert workbench("run mine.py:counting --resume")[0] == 2
    workbench("run mine.py:counting --set to=2 pause_s=0")
    code, _, _ = workbench("run --resume mine.py:counting --set to=4")
    assert (code, lab.latest().metrics["count"].tolist(), lab.latest().params["pause_s"]) == (0, [1, 2, 3, 4], 0)


@pytest.mark.parametrize("folder", ["", "work"])
def test_every_link_in_the_notebooks_leads_to_a_file_that_jupyterlab_can_open(workbench, started, folder):
    workbench(f"lab {folder}")
    settings = dict(word.partition("=")[::2] for word in started[0])
    root = Path(settings["--ServerApp.root_dir"])
    notebooks = (root / settings["--LabApp.default_url"].removeprefix("/lab/tree/")).parent
    texts = "\n".join(path.read_text(encoding="utf-8") for path in notebooks.glob("*.ipynb"))
    links = set(re.findall(r"\]\((?!http)([^)#]+\.(?:md|ipynb|py))", texts))
    targets = {link: (notebooks / link).resolve() for link in links}
    assert any(link.endswith(".md") for link in links)
    in_reach = {link for link, path in targets.items() if path.is_file() and path.is_relative_to(root.resolve())}
    assert links == in_reach
