"""The product as people get it: from a wheel, from a git URL, and through conda."""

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
SHORT_CHECKS = ROOT / "tests" / "short_checks.py"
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


@pytest.fixture
def source(tmp_path):
    """A copy of the checkout."""
    source = tmp_path / "source"
    source.mkdir()
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", "runs"))
        else:
            shutil.copy(ROOT / name, source)
    return source


@pytest.fixture
def scripts(tmp_path, monkeypatch):
    """Those of an empty environment. The test runs in an empty folder, `home`."""
    (tmp_path / "home").mkdir()
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.chdir(tmp_path / "home")
    call(sys.executable, "-m", "venv", "--without-pip", tmp_path / "environment")
    yield tmp_path / "environment" / "bin"
    shutil.rmtree(tmp_path / "environment")


def install(scripts, *arguments):
    pytest.importorskip("uv")
    call(sys.executable, "-m", "uv", "pip", "install", "--python", scripts / "python", *arguments)


def run_experiments(scripts, names):
    for name in names:
        call(scripts / "workbench", "run", name, "--set", *SMALL_RUNS[name])
    assert len(list(Path().glob("runs/*/figure.png"))) == len(names)


def extras_of_make_lab():
    return re.search(r'"\.\[(.*)\]"', call("make", "--dry-run", "--always-make", "lab", cwd=ROOT))[1]


@pytest.mark.slow
def test_what_make_lab_installs_runs_the_experiments_and_a_chat(source, scripts):
    """The test tools would hold some versions down, and bring packages that the product forgot to ask for."""
    install(scripts, f"{source}[{extras_of_make_lab()}]")
    run_experiments(scripts, SMALL_RUNS)
    call(scripts / "python", SHORT_CHECKS, "chat")


@pytest.mark.slow
@pytest.mark.parametrize("checks", ["launch tensor chat spiking mining operators lab", "torch"])
def test_the_lowest_versions_that_it_allows_work(checks, source, scripts):
    """The oldest PyTorch brings CUDA 12's libraries, so it has an environment of its own."""
    extras = "torch" if checks == "torch" else extras_of_make_lab()
    install(
        scripts,
        "--resolution",
        "lowest-direct",
        "--requirements",
        source / "pyproject.toml",
        *(f"--extra={each}" for each in extras.split(",")),
    )
    install(scripts, "--no-deps", source)
    call(scripts / "python", SHORT_CHECKS, *checks.split())


@pytest.mark.slow
@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_it_works_in_a_clean_environment_away_from_the_checkout(package, source, scripts):
    home = Path.cwd()
    install(scripts, package(source))
    shutil.rmtree(source)

    diagnosis = call(scripts / "workbench", "doctor")
    assert "test launch: correct" in diagnosis
    assert "Simulator: compiled" in diagnosis or (sys.platform, platform.machine()) != ("linux", "x86_64")
    run_experiments(scripts, SMALL_RUNS if package is as_wheel else ["mining"])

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
