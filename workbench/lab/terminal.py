"""An experiment in a terminal, as `workbench run` shows it: typed settings in, a report and an exit status out."""

import os
import shlex
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

from workbench._complaints import USERS_ERRORS, complain
from workbench._files import PathLike
from workbench.device import resolve
from workbench.lab import _signals, _wording, running
from workbench.lab._continuing import Resume
from workbench.lab._recording import Recording
from workbench.lab.definition import Experiment, labels_of, module_of, summary_of
from workbench.lab.parameters import Signature, as_text


def main(
    experiment: Experiment,
    settings: Sequence[str] = (),
    *,
    device: str | None = None,
    directory: PathLike = "runs",
    resume: Resume = False,
) -> int:
    """Run `experiment` as `workbench run` does, print a report, and return the exit status.

    `settings` are texts such as "rate=0.2", so a script can pass on `sys.argv[1:]`. `device` sets the experiment's
    `device` parameter, or else what "auto" means. `directory` and `resume` are as in `lab.run`. The status is 0, or 1
    if the run failed, or 130 after Ctrl-C. A mistake in the arguments raises ValueError.

    >>> def double(x: int = 1):
    ...     yield {"y": 2 * x}
    >>> lab.main(double, ["x=1,000"])
    Finished after ...
      y  2,000
    Stored in ...
    0
    """
    params = _parse_settings(Signature(experiment), settings, device)
    try:
        recording = running.prepare(experiment, params, directory, figures=True, resume=resume)
    except TypeError as error:
        raise ValueError(f"{error}; give it with --set NAME=VALUE") from None
    try:
        with _signals.stopping(recording):
            return _play_and_report(recording)
    except KeyboardInterrupt:
        return 130


def _play_and_report(recording: Recording) -> int:
    try:
        running.play(recording)
    except KeyboardInterrupt:
        _report(recording)
        raise
    except (Exception, SystemExit) as error:
        is_built_in = module_of(recording.request.function).startswith("workbench.")
        if isinstance(error, USERS_ERRORS) and (is_built_in or not recording.path):
            complain("run", error, f" (stored in {recording.path})" if recording.rows else "")
        else:
            print(recording.traceback or _wording.users_traceback(error), end="", file=sys.stderr)
            _report(recording)
        return 1
    _report(recording)
    return 0


def describe(experiment: Experiment) -> str:
    """The summary and parameters of `experiment`, as `workbench run NAME --help` lists them."""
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
    record = recording.record
    place = f" on {record.device} ({record.device_model})" if record.device else ""
    lines = [f"{recording.status.capitalize()} after {_wording.duration(recording.elapsed_s)}{place}"]
    if recording.continued and recording.rows:
        lines.append(f"The run was {_wording.continued(recording.continued)}")
    shown = _wording.labelled(recording.last, labels_of(recording.request.function))
    width = max((len(name) for name, _ in shown), default=0)
    for name, value in shown:
        lines.append(f"  {name:<{width}}  " + _wording.number(value).replace("\n", "\n" + " " * (width + 4)))
    lines.append(f"Stored in {recording.path}")
    if recording.has_checkpoint and recording.status != "finished":
        lines.append(f"To continue from its checkpoint, add: --resume {shlex.quote(str(recording.path))}")
    text = _wording.printable("\n".join(lines))
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding))
