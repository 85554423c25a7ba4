"""An experiment in a terminal, as `workbench run` shows it: typed settings in, a report and an exit status out."""

import os
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

from workbench._complaints import USERS_ERRORS, complain
from workbench._files import PathLike
from workbench.device import resolve
from workbench.lab import _wording, running
from workbench.lab._recording import Recording
from workbench.lab.definition import Experiment, summary_of
from workbench.lab.parameters import Signature, as_text


def main(
    experiment: Experiment, settings: Sequence[str] = (), *, device: str | None = None, directory: PathLike = "runs"
) -> int:
    """Run an experiment with settings such as "rate=0.2", print a report, and return the exit status."""
    params = _parse_settings(Signature(experiment), settings, device)
    try:
        recording = running.prepare(experiment, params, directory)
    except TypeError as error:
        raise ValueError(f"{error}; give it with --set NAME=VALUE") from None
    try:
        running.play(recording)
    except KeyboardInterrupt:
        _report(recording)
        return 130
    except (Exception, SystemExit) as error:
        is_built_in = getattr(experiment, "__module__", "").startswith("workbench.")
        if isinstance(error, USERS_ERRORS) and (is_built_in or not recording.path):
            complain("run", error, f" (stored in {recording.path})" if recording.rows else "")
        else:
            print(recording.traceback, end="", file=sys.stderr)
            _report(recording)
        return 1
    _report(recording)
    return 0


def describe(experiment: Experiment) -> str:
    """An experiment's summary and parameters, as `workbench run NAME --help` lists them."""
    signature = Signature(experiment)
    lines = [textwrap.fill(f"{signature.name}: {summary_of(experiment)}", 100), "", "parameters and defaults:"]
    for name, parameter in signature.parameters.items():
        setting = f"{name}={'auto' if parameter.default is None else as_text(parameter.default)}"
        wanted = "auto, cpu, cuda or cuda:N" if name == "device" else parameter.wanted
        lines.append(f"  {setting:<26} {'; '.join(filter(None, [parameter.help, wanted]))}")
    return "\n".join(lines)


def _parse_settings(signature: Signature, settings: Sequence[str], chosen_device: str | None) -> dict[str, Any]:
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
        chosen = resolve(chosen_device)
        if "device" in signature.parameters:
            params["device"] = chosen_device
        else:
            os.environ["WORKBENCH_DEVICE"] = chosen.name
    return params


def _report(recording: Recording) -> None:
    if recording.path is None:
        return
    place = (
        f" on {recording.place['device']} ({recording.place['device_model']})" if "device" in recording.place else ""
    )
    lines = [f"{recording.status.capitalize()} after {_wording.duration(recording.elapsed_s)}{place}"]
    width = max(map(len, recording.last), default=0)
    for name, value in recording.last.items():
        lines.append(f"  {name:<{width}}  " + _wording.number(value).replace("\n", "\n" + " " * (width + 4)))
    text = _wording.printable("\n".join([*lines, f"Stored in {recording.path}"]))
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding))
