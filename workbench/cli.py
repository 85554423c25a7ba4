"""The `workbench` command. Each subcommand imports what it needs, so that help and typos are answered at once."""

import argparse
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import workbench
from workbench import bench, experiments
from workbench._complaints import USERS_ERRORS, complain

_DEVICE_HELP = "auto (the default), cpu, cuda or cuda:N"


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
    except USERS_ERRORS as error:
        complain(options.command, error)
        return 2
    except KeyboardInterrupt:
        return 130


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
        help="where to work (default: ./workbench-notebooks, or the checkout itself). "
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
    run.add_argument(
        "--resume",
        nargs="?",
        const=True,
        default=False,
        metavar="RUN",
        help="continue a stopped or killed run from its checkpoint, with its parameters (default: the newest run)",
    )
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
    options.json = options.json and options.json.expanduser()
    if options.json:  # found out now, and not after minutes of timing
        nearest = next(folder for folder in options.json.absolute().parents if folder.exists())
        if options.json.is_dir() or not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise ValueError(f"--json must name a file that can be written, not {options.json}")
    return bench.main(options.areas or list(bench.AREAS), options.device, options.json)


def _lab(options: argparse.Namespace) -> int:
    from workbench._jupyter import folder, server

    working = folder.prepare(options.folder)
    copied = f" ({working.copied} notebooks copied in)" if working.copied else ""
    print(f"Working in {working.notebooks}{copied}", flush=True)
    return server.serve(working, options.ip, options.port, not options.no_browser, options.for_jupyter)


def _run(options: argparse.Namespace) -> int:
    from workbench import lab

    if options.name is None and options.set and "=" not in options.set[-1]:  # `run --set seed=1 spiking`
        options.name = options.set.pop()
    if options.name is None and isinstance(options.resume, str) and not Path(options.resume).is_dir():
        options.name, options.resume = options.resume, True  # `run --resume train`
    if options.help:
        print(options.usage(), end="")
        if options.name:
            print(f"\n{lab.describe(_find_experiment(options.name))}")
        return 0
    experiment = _find_experiment(options.name)
    return lab.main(experiment, options.set, device=options.device, directory=options.directory, resume=options.resume)


def _find_experiment(name: str | None) -> Any:
    from workbench._files import as_path

    if name in experiments.__all__:
        return getattr(experiments, name)
    file, _, function = (name or "").rpartition(":")
    if not file.endswith(".py"):
        problem = f"there is no experiment {name!r}" if name else "name an experiment"
        raise ValueError(f"{problem}; choose from {', '.join(experiments.__all__)}, or give FILE.py:FUNCTION")
    path = as_path(file).absolute()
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
