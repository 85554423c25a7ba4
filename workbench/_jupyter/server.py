"""Becoming a JupyterLab server that knows the workbench: its manual, its plots, its running jobs and its command."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from jupyter_core.paths import jupyter_config_dir, jupyter_runtime_dir

from workbench._files import replacing
from workbench._jupyter.folder import WorkingFolder

_SETTINGS = Path(__file__).resolve().parent / "settings"
_FIRST_NOTEBOOK = "00_start_here.ipynb"


def serve(folder: WorkingFolder, ip: str, port: int | None, opens_browser: bool, passed_on: list[str]) -> int:
    """`passed_on` are the user's own options for JupyterLab, which take the place of ours."""
    settings: dict[str, object] = {"--ip": ip, "--port": port, "--ServerApp.root_dir": folder.root}
    settings["--LabApp.extra_labextensions_path"] = _SETTINGS / "labextensions"
    if (first := folder.notebooks / _FIRST_NOTEBOOK).exists():
        settings["--LabApp.default_url"] = f"/lab/tree/{first.relative_to(folder.root).as_posix()}"
    if not Path(jupyter_config_dir(), "custom", "custom.css").exists():  # JupyterLab loads only one style sheet
        settings["--LabApp.custom_css"] = True
        settings["--ServerApp.tornado_settings"] = {"static_custom_path": [str(_SETTINGS)]}
    if sys.platform != "win32" and not sys.stdout.isatty():
        # Jupyter would start a login shell, whose profile resets the PATH.
        shell = os.environ.get("SHELL") or shutil.which("bash") or "sh"
        settings["--ServerApp.terminado_settings"] = {"shell_command": [shell]}

    passed = {argument.partition("=")[0] for argument in passed_on}
    command = [sys.executable, "-m", "jupyterlab"]
    command += [f"{name}={value}" for name, value in settings.items() if value is not None and name not in passed]
    if not opens_browser:
        command.append("--no-browser")
    if hasattr(os, "geteuid") and os.geteuid() == 0 and "--allow-root" not in passed:
        command.append("--allow-root")  # GPU containers seldom have another user

    os.environ.setdefault("JUPYTER_PREFER_ENV_PATH", "1")  # or another environment's "python3" kernel may be chosen
    os.environ["JUPYTER_CONFIG_PATH"] = _search_path(os.environ.get("JUPYTER_CONFIG_PATH"), _SETTINGS)
    os.environ["PATH"] = _search_path(*_command_folders(), os.environ.get("PATH"))
    if sys.platform == "win32":
        return subprocess.call([*command, *passed_on])
    os.execv(sys.executable, [*command, *passed_on])


def _search_path(*folders: object) -> str:
    return os.pathsep.join(str(folder) for folder in folders if folder)


def _command_folders() -> list[Path]:
    """Where this environment's `python` and `workbench` are. A checkout that is not installed gets a small script."""
    scripts = Path(sysconfig.get_path("scripts"))
    if sys.platform == "win32" or (scripts / "workbench").exists():
        return [scripts]
    checkout = Path(__file__).resolve().parents[2]
    imports = shlex.quote(_search_path(checkout, checkout / "kernels"))
    text = f'#!/bin/sh\nPYTHONPATH={imports} exec {shlex.quote(sys.executable)} -m workbench "$@"\n'
    script = Path(jupyter_runtime_dir(), f"workbench-{hashlib.sha256(text.encode()).hexdigest()[:12]}", "workbench")
    with replacing(script) as temporary:
        temporary.write_text(text, encoding="utf-8")
        temporary.chmod(0o700)
    return [script.parent, scripts]
