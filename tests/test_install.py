"""The product as people get it: from a wheel, from a git URL, and through conda."""

import importlib.util
import platform
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.jupyterlab import serving

ROOT = Path(__file__).parent.parent
SOURCES = [
    "pyproject.toml",
    "setup.py",
    "MANIFEST.in",
    "README.md",
    "LICENSE",
    "workbench",
    "kernels",
    "notebooks",
    "docs",
]
SMALL_RUNS = {"mining": ["duration=1"], "spiking": ["neurons=500", "duration_s=0.1"], "train": ["steps=3"]}


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def as_wheel(source):
    """By way of a source archive, so that one is checked too."""
    call(sys.executable, "-m", "build", "--outdir", source.parent, source)
    return next(source.parent.glob("*.whl"))


def as_git_url(source):
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "Everything"]):
        call("git", *arguments, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize(("package", "names"), [(as_wheel, [*SMALL_RUNS]), (as_git_url, ["mining"])])
def test_it_works_in_a_clean_environment_away_from_the_checkout(package, names, tmp_path, monkeypatch):
    source, home, scripts = tmp_path / "source", tmp_path / "home", tmp_path / "environment" / "bin"
    source.mkdir()
    home.mkdir()
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", "runs"))
        else:
            shutil.copy(ROOT / name, source)
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.chdir(home)
    call(sys.executable, "-m", "venv", scripts.parent)
    if importlib.util.find_spec("uv"):  # ten times as quick
        call(sys.executable, "-m", "uv", "pip", "install", "--python", scripts / "python", package(source))
    else:
        call(scripts / "python", "-m", "pip", "install", package(source))
    shutil.rmtree(source)

    diagnosis = call(scripts / "workbench", "doctor")
    assert "test launch: correct" in diagnosis
    assert "Simulator: compiled" in diagnosis or (sys.platform, platform.machine()) != ("linux", "x86_64")
    for name in names:
        call(scripts / "workbench", "run", name, "--set", *SMALL_RUNS[name])
    assert len(list(home.glob("runs/*/figure.png"))) == len(names)

    edited = home / "work" / "00_start_here.ipynb"
    edited.parent.mkdir()
    edited.write_text("my edits")
    with serving(edited.parent, home, scripts / "python") as server:
        assert server["hostname"] == "127.0.0.1" and len(server["token"]) > 20
    assert {path.name for path in (ROOT / "notebooks").glob("*.ipynb")} <= {p.name for p in edited.parent.iterdir()}
    assert edited.read_text() == "my edits"
    assert (edited.parent / "workbench-docs" / "lab.md").is_file()


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(("extra", "has_cuda_13"), [("cu12", False), ("cu13", True), ("", True)])
def test_make_installs_a_pytorch_that_suits_the_driver(extra, has_cuda_13):
    commands = call("make", "--dry-run", "--always-make", "test", f"CUDA={extra}", cwd=ROOT)
    (version,) = re.findall(r"torch==(\S+)", commands)
    assert (Version(version) >= Version("2.11")) == has_cuda_13


def test_make_finds_a_python_that_has_wheels_or_says_which_is_needed(monkeypatch, tmp_path):
    tool = runpy.run_path(str(ROOT / "tools" / "find_python.py"))
    assert tool["find_python"]() == sys.executable
    monkeypatch.setattr(sys, "version_info", (3, 15, 0))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match=r"Python 3\.15, .* 3\.11 to 3\.14"):
        tool["find_python"]()
    (tmp_path / "python3.12").symlink_to(sys.executable)
    assert tool["find_python"]() == str(tmp_path / "python3.12")
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    with pytest.raises(SystemExit, match="Intel"):
        tool["find_python"]()


def test_the_conda_environment_asks_for_what_the_package_does():
    def bounds(lines):
        aliases = {"matplotlib-base": "matplotlib"}
        return {
            canonicalize_name(aliases.get(each.name, each.name)): each.specifier for each in map(Requirement, lines)
        }

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for name in ("cu13", "lm", "spiking", "dask") for line in project["optional-dependencies"][name]]
    _python, *from_conda, from_pip = yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"]
    _checkout, *from_pip = from_pip["pip"]
    assert bounds(project["dependencies"] + extras).items() <= bounds(from_conda + from_pip).items()
