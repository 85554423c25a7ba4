"""The `workbench` command. Each subcommand imports what it needs, so that help and typos are answered at once."""

import argparse
import importlib.util
import inspect
import os
import shutil
import subprocess
import sys
import textwrap
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import workbench
from workbench import bench, device, experiments
from workbench._files import replacing

_PACKAGE = Path(__file__).resolve().parent
_WORKING_FOLDER = "workbench-notebooks"
_FIRST_NOTEBOOK = "00_start_here.ipynb"
_DEVICE_HELP = "auto (the default), cpu, cuda or cuda:N"

# What a user can put right without reading code.
_USERS_ERRORS = (ValueError, OSError, ModuleNotFoundError, MemoryError, device.DeviceError)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {' '.join(message.split())}\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, unknown = parser.parse_known_args(arguments)
    if options.command == "lab":
        options.for_jupyter = unknown
    elif unknown:
        helper = " ".join(filter(None, ["workbench", options.command, "--help"]))
        parser.error(f"unrecognized arguments: {' '.join(unknown)}; see `{helper}`")
    if options.command is None:
        parser.print_help()
        return 0
    try:
        return options.act(options)
    except _USERS_ERRORS as error:
        _complain(options.command, error)
        return 2
    except KeyboardInterrupt:
        return 130


def _complain(command: str, error: Exception, note: str = "") -> None:
    message = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.filename and error.strerror:
        message = f"{error.filename}: {error.strerror}"
    print(f"workbench {command}: {' '.join(message.split())}{note}", file=sys.stderr)


def _parser() -> _Parser:
    parser = _Parser(prog="workbench", description="Readable GPU kernels, and a live laboratory around them.")
    parser.add_argument("--version", action="version", version=f"gpu-workbench {workbench.__version__}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")

    lab = commands.add_parser(
        "lab",
        help="open JupyterLab on the notebooks",
        description="Open JupyterLab on the notebooks. Other options, written --name=value, are passed on to it.",
        allow_abbrev=False,
    )
    lab.add_argument(
        "folder",
        nargs="?",
        metavar="FOLDER",
        help=f"where to work (default: ./{_WORKING_FOLDER}, or a checkout's own notebooks). "
        "Notebooks that are missing there are copied in; none is ever overwritten",
    )
    lab.add_argument("--no-browser", action="store_true", help="only print the address")
    lab.add_argument("--port", type=int, help="the port to listen on (default: the first free one from 8888)")
    lab.add_argument("--ip", default="127.0.0.1", help="the address to listen on (default: this machine only)")
    lab.set_defaults(act=_lab)

    run = commands.add_parser("run", help="run an experiment and store it", add_help=False)
    run.add_argument(
        "name",
        nargs="?",
        metavar="EXPERIMENT",
        help=f"{', '.join(experiments.__all__)}, or FILE.py:FUNCTION for your own",
    )
    run.add_argument("-h", "--help", action="store_true", help="show this and, after a name, its parameters")
    run.add_argument("--set", action="extend", nargs="+", default=[], metavar="NAME=VALUE", help="set parameters")
    run.add_argument("--device", metavar="D", help=_DEVICE_HELP)
    run.add_argument("--directory", default="runs", metavar="DIR", help="where runs are stored (default: runs)")
    run.set_defaults(act=_run, usage=run.format_help)

    timing = commands.add_parser("bench", help="check and time the kernels")
    timing.add_argument(
        "areas",
        nargs="*",
        metavar="AREA",
        help=f"any of {', '.join(bench.AREAS)} (default: all), or one of their cases, as in tensor:softmax",
    )
    timing.add_argument("--list", action="store_true", help="only show the names of the cases")
    timing.add_argument("--json", type=Path, metavar="FILE", help="also write the results to this file")
    timing.add_argument("--device", default="auto", metavar="D", help=_DEVICE_HELP)
    timing.set_defaults(act=_bench)

    commands.add_parser("doctor", help="show the devices, and why a GPU cannot be used").set_defaults(act=_doctor)
    return parser


def _doctor(options: argparse.Namespace) -> int:
    from workbench import doctor

    return doctor.main()


def _bench(options: argparse.Namespace) -> int:
    if options.list:
        print("\n".join(bench.cases(options.areas or bench.AREAS)))
        return 0
    if options.json:  # found out now, and not after minutes of timing
        nearest = next(folder for folder in options.json.absolute().parents if folder.exists())
        if options.json.is_dir() or not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise ValueError(f"--json must name a file that can be written, not {options.json}")
    return bench.main(options.areas or list(bench.AREAS), options.device, options.json)


def _lab(options: argparse.Namespace) -> int:
    packaged = _PACKAGE / "notebooks"
    source = packaged if packaged.is_dir() else _PACKAGE.parent / "notebooks"
    default = Path(_WORKING_FOLDER) if source == packaged else source
    folder = (Path(options.folder).expanduser() if options.folder else default).absolute()
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"FOLDER must be a folder, but {folder} is a file")
    copied = _copy_missing_notebooks(source, folder)
    print(f"Working in {folder}" + (f" ({copied} notebooks copied in)" if copied else ""), flush=True)

    settings = {"--ip": options.ip, "--port": options.port, "--ServerApp.root_dir": folder}
    if (folder / _FIRST_NOTEBOOK).exists():
        settings["--LabApp.default_url"] = f"/lab/tree/{_FIRST_NOTEBOOK}"
    passed = {argument.partition("=")[0] for argument in options.for_jupyter}
    command = [sys.executable, "-m", "jupyterlab"]
    command += [f"{name}={value}" for name, value in settings.items() if value is not None and name not in passed]
    command += ["--no-browser"] if options.no_browser else []
    if hasattr(os, "geteuid") and os.geteuid() == 0 and "--allow-root" not in passed:
        command.append("--allow-root")  # GPU containers seldom have another user
    os.environ.setdefault("JUPYTER_PREFER_ENV_PATH", "1")  # or another environment's "python3" kernel may be chosen
    if sys.platform == "win32":
        return subprocess.call([*command, *options.for_jupyter])
    os.execv(sys.executable, [*command, *options.for_jupyter])


def _copy_missing_notebooks(source: Path, folder: Path) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    missing = [path for path in sorted(source.glob("*.ipynb")) if not os.path.lexists(folder / path.name)]
    for path in missing:
        with replacing(folder / path.name) as temporary:
            shutil.copyfile(path, temporary)
    return len(missing)


def _run(options: argparse.Namespace) -> int:
    from workbench.lab import running
    from workbench.lab.parameters import Signature

    if options.name is None and options.set and "=" not in options.set[-1]:  # `run --set seed=1 spiking`
        options.name = options.set.pop()
    if options.help:
        print(options.usage() + (_describe(_find_experiment(options.name)) if options.name else ""), end="")
        return 0
    experiment = _find_experiment(options.name)
    params = _parse_settings(Signature(experiment), options.set, options.device)
    try:
        recording = running.prepare(experiment, params, options.directory)
    except TypeError as error:
        raise ValueError(f"{error}; give it with --set NAME=VALUE") from None
    try:
        running.play(recording)
    except KeyboardInterrupt:
        _report(recording)
        return 130
    except (Exception, SystemExit) as error:
        if isinstance(error, _USERS_ERRORS) and (options.name in experiments.__all__ or not recording.path):
            _complain("run", error, f" (stored in {recording.path})" if recording.rows else "")
        else:
            print(recording.traceback, end="", file=sys.stderr)
            _report(recording)
        return 1
    _report(recording)
    return 0


def _find_experiment(name: str | None) -> Any:
    if name in experiments.__all__:
        return getattr(experiments, name)
    file, _, function = (name or "").rpartition(":")
    if not file.endswith(".py"):
        problem = f"there is no experiment {name!r}" if name else "name an experiment"
        raise ValueError(f"{problem}; choose from {', '.join(experiments.__all__)}, or give FILE.py:FUNCTION")
    path = Path(file).expanduser().absolute()
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if not (path.is_file() and spec and spec.loader):
        raise ValueError(f"there is no file {file!r}")
    module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # as for a script, so that it can import its neighbours
    sys.modules.setdefault(path.stem, module)
    try:
        spec.loader.exec_module(module)
    except Exception as error:  # the user's own code, so they need its line
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is not vars(module):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        raise ValueError(f"{file} could not be imported") from None
    if not callable(getattr(module, function, None)):
        generators = [name for name, _ in inspect.getmembers(module, inspect.isgeneratorfunction)]
        choices = f"choose from {', '.join(generators)}" if generators else "it defines no generator function"
        raise ValueError(f"{file} has no experiment {function!r}; {choices}")
    return getattr(module, function)


def _parse_settings(signature: Any, settings: list[str], chosen_device: str | None) -> dict[str, Any]:
    params = {}
    for setting in settings:
        name, equals, text = setting.partition("=")
        if not equals:
            raise ValueError(
                f"--set takes NAME=VALUE, not {setting!r}; the names are {', '.join(signature.parameters)}"
            )
        name = name.strip().replace("-", "_")
        params[name] = signature[name].parse(text)
    if chosen_device is not None:
        if params.get("device", chosen_device) != chosen_device:
            raise ValueError(f"--device {chosen_device} and --set device={params['device']} disagree; give one of them")
        chosen = device.resolve(chosen_device)
        if "device" in signature.parameters:
            params["device"] = chosen_device
        else:
            os.environ["WORKBENCH_DEVICE"] = chosen.name
    return params


def _describe(experiment: Any) -> str:
    from workbench.lab.definition import summary_of
    from workbench.lab.parameters import Signature, as_text

    signature = Signature(experiment)
    lines = ["", textwrap.fill(f"{signature.name}: {summary_of(experiment)}", 100), "", "parameters and defaults:"]
    for name, parameter in signature.parameters.items():
        setting = f"{name}={'auto' if parameter.default is None else as_text(parameter.default)}"
        meaning = _DEVICE_HELP if name == "device" else "; ".join(filter(None, [parameter.help, parameter.wanted]))
        lines.append(f"  {setting:<26} {meaning}")
    return "\n".join(lines) + "\n"


def _report(recording: Any) -> None:
    from workbench.lab import wording

    if recording.path is None:
        return
    place = (
        f" on {recording.place['device']} ({recording.place['device_model']})" if "device" in recording.place else ""
    )
    lines = [f"{recording.status.capitalize()} after {wording.duration(recording.elapsed_s)}{place}"]
    width = max(map(len, recording.last), default=0)
    for name, value in recording.last.items():
        lines.append(f"  {name:<{width}}  " + wording.number(value).replace("\n", "\n" + " " * (width + 4)))
    text = wording.printable("\n".join([*lines, f"Stored in {recording.path}"]))
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding))
