"""The browser's list of runs: which runs a filter keeps, and the line that each one gets."""

import contextlib
import itertools
import operator
import re
from collections.abc import Mapping
from typing import Any

from workbench.lab import _wording, stored
from workbench.lab.parameters import FLAG_WORDS, read_number
from workbench.lab.stored import Run

_COMPARISONS = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}
_SIGN = "|".join(_COMPARISONS)
_TERM = r"""(?:"[^"]*"|'[^']*'|\[[^\]]*\]|\([^)]*\)|\S)+"""  # spaces end a term, except in quotes or brackets
_LONGEST_SETTING = 40
_MOST_RESULTS = 6


def filtered(runs: list[Run], text: str) -> list[Run]:
    """The runs that meet every term: a comparison with a parameter or last value, or a word to look for."""
    facts = {run: stored.last_values(run) | run.params for run in runs}
    names = dict.fromkeys(name for each in facts.values() for name in each)
    for run in runs:
        facts[run].setdefault("status", run.status)
    for term in re.findall(_TERM, re.sub(rf"\s*({_SIGN})\s*", r"\1", text)):
        if comparison := re.fullmatch(rf"(.+?)({_SIGN})(.*?),?", term):
            name, sign, wanted = comparison.groups()
            if names and name not in (*names, "status"):
                raise ValueError(f"These runs have no {name!r}; choose from {', '.join(names)}")
            values = {run: facts[run][name] for run in runs if name in facts[run]}
            kept = [run for run, value in values.items() if _holds(value, sign, wanted)]
            seen = list(dict.fromkeys(map(_wording.setting, values.values())))
            advice = f"; {name} is {', '.join(seen[:_MOST_RESULTS])}{', …' * (len(seen) > _MOST_RESULTS)}" * bool(seen)
        else:
            kept, advice = [run for run in runs if term.strip("'\",").lower() in _searched_text(run)], ""
        if runs and not kept:
            raise ValueError(f"No run {'that is left ' * (len(runs) < len(facts))}matches {term}{advice}")
        runs = kept
    return runs


def _searched_text(run: Run) -> str:
    settings = " ".join(f"{name}={_wording.setting(value)}" for name, value in run.params.items())
    return f"{run.path.name} {run.status} {run.device or ''} {run.error or ''} {settings}".lower()


def _holds(value: Any, sign: str, wanted: str) -> bool:
    compare, asks_for_order = _COMPARISONS[sign], sign not in ("=", "==", "!=")
    wanted = wanted.strip("'\"").lower()
    if value is None:  # which controls show as "auto", and which is neither above nor below anything
        return not asks_for_order and compare(wanted in ("auto", "none", ""), True)
    if isinstance(value, bool):
        value, wanted = int(value), str(int(FLAG_WORDS[wanted])) if wanted in FLAG_WORDS else wanted
    number = None
    with contextlib.suppress(ValueError, ArithmeticError):
        number = read_number(wanted, whole=True)
    if isinstance(value, int | float):
        if number is None and asks_for_order:
            raise ValueError(f"The filter compares a number with {wanted!r}; write it like loss<0.5")
        return sign == "!=" if number is None else compare(value, number)
    if asks_for_order and number is not None:
        return False
    if isinstance(value, list):
        return compare(re.sub(r"[][() ]", "", str(value).lower()), re.sub(r"[][() ]", "", wanted))
    return compare(str(value).lower(), wanted)


def differences(runs: list[Run]) -> list[str]:
    """For each run, the parameters in which these runs differ."""
    names = dict.fromkeys(name for run in runs for name in run.params)
    varying = [name for name in names if len({repr(run.params.get(name)) for run in runs}) > 1]
    shortened = {name: _without_common_start([run.params.get(name) for run in runs]) for name in varying}
    return [" ".join(f"{name}={shortened[name][row]}" for name in varying) for row in range(len(runs))]


def in_common(runs: list[Run]) -> str:
    """The parameters that all these runs share."""
    first = runs[0].params if runs else {}
    same = [name for name in first if all(repr(run.params.get(name)) == repr(first[name]) for run in runs)]
    return " ".join(f"{name}={_without_common_start([first[name]])[0]}" for name in same)


def _without_common_start(values: list[Any]) -> list[str]:
    """Long texts, such as paths, are shortened to the part where they begin to differ."""
    texts = [_wording.setting(value) for value in values]
    long = [text for text in texts if len(text) > _LONGEST_SETTING]
    first_difference = next((at for at, letters in enumerate(itertools.zip_longest(*long)) if len(set(letters)) > 1), 0)
    start = max(0, first_difference - _LONGEST_SETTING // 4)

    def shortened(text: str) -> str:
        end = start + _LONGEST_SETTING
        return f"{'…' if start else ''}{text[start:end]}{'…' if len(text) > end else ''}"

    return [shortened(text) if len(text) > _LONGEST_SETTING else text for text in texts]


def lines(runs: list[Run], numbers: Mapping[str, int]) -> list[str]:
    """Aligned columns. ipywidgets makes every space unbreakable, so each gets a place to wrap after it."""
    columns: list[list[str]] = [
        [f"#{numbers[run.path.name]}" for run in runs],
        [when(run) for run in runs],
        [run.status for run in runs],
        differences(runs),
        [" ".join((run.error or "").split())[:60] or _results(run) for run in runs],
        [_wording.continued(run._record.continued) for run in runs],
    ]
    widths = [max(map(len, column), default=0) for column in columns]
    rows = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True))
    return [_wording.printable(row).replace(" ", " \N{ZERO WIDTH SPACE}") for row in rows]


def _results(run: Run) -> str:
    """Under the names that the filter takes."""
    labels = run._record.labels
    last = {name: value for name, value in stored.last_values(run).items() if labels.get(name, name) is not None}
    numbers = [f"{name}\xa0{_wording.number(value)}" for name, value in last.items() if type(value) is not str]
    return ", ".join(numbers[:_MOST_RESULTS])


def when(run: Run) -> str:
    return f"{run._record.started:%d %b %H:%M:%S}"
