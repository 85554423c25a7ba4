"""Spikes as text: tables as people, spreadsheets, NEST and BMTK save them, and KNP's one line a step."""

import array
import csv
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from workbench.spiking import _spike_times
from workbench.spiking._limits import MAX_STEP

_HEADER_LINES = 100  # titles and notes may take this many lines
_SEPARATORS = "\t;,| "
_NEST_ROUNDING_MS = 0.0005  # it prints three decimals
_NUMBERING = "(ids?|idx|index|no|nr|num|number)?"
_UNITS = "|".join(_spike_times.MS_PER_UNIT)
_COLUMNS = {
    "trial": re.compile(f"trials?{_NUMBERING}"),
    "step": re.compile(f"(time)?steps?{_NUMBERING}|timestamps?"),
    "time": re.compile(f"(spike)?times?((in)?({_UNITS}))?|timestamps?({_UNITS})"),
    "neuron": re.compile(f"(input|(input)?line|neuron|node|channel|sender|gid)s?{_NUMBERING}"),
    "population": re.compile("populations?"),
}
# Columns that only count the rows or describe a spike, and a time beside a step.
_DESCRIPTIVE = re.compile(
    "unnamed|row|(row|spike)?(id|idx|index|no|nr|number)|(note|comment|remark|description|amplitude)s?|timeoffset|"
    + _COLUMNS["time"].pattern
)
_UNIT = re.compile(rf"^\D*(?<![^\W_])({_UNITS})[)\]]?$")
_COMMENT = re.compile(r"#+\s|#$")  # not a spreadsheet's #N/A or ####
_NUMBER = re.compile(r"\+?\d+([.,]\d*)?([eE][+-]?\d{1,2})?", re.ASCII)
_ANY_NUMBER = re.compile(r"[-+−]?([.,]?\d[\d.,\s]*(e[-+]?\d+)?|inf|nan)", re.IGNORECASE)
_GROUPED = re.compile(  # in thousands
    r"(?P<whole>[1-9]\d{0,2}(?P<mark>[\s'’_,.])\d{3}((?P=mark)\d{3})*)(?P<decimals>(?!(?P=mark))[.,]\d*)?"
)
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


class _Layout(NamedTuple):
    skipped: int  # the lines above the first row
    separator: str
    columns: dict[str, int]  # by the names of _COLUMNS; it has "step" or "time", but not both
    names: list[str]  # the header's cells, if there is one
    ms_per_unit: float = 1.0
    is_nest: bool = False


class Choices(NamedTuple):
    """What the caller of `read_spikes` has stated."""

    time_per_step: float | None
    population: str | None
    ignored_columns: set[str]


def from_table(text: str, choices: Choices, *, needs_header: bool) -> np.ndarray:
    """Rows of [step, neuron] or [trial, step, neuron]. Without a header, the columns are taken in that order."""
    head = list(itertools.islice(_lines(text), 2 * _HEADER_LINES))
    if (layout := _find_header(head)) is None:
        if needs_header:
            raise ValueError(
                'it has no header with "step" and "neuron", so it may be a table (format="csv"), NEST\'s senders and '
                'times (format="nest") or KNP\'s one line of indices a step (format="text"); say which'
            )
        layout = _find_bare_columns(head)
    return _read_rows(text, layout, choices)


def from_nest(text: str, choices: Choices) -> np.ndarray:
    """NEST 2 wrote senders and times without a header."""
    head = list(itertools.islice(_lines(text), 2 * _HEADER_LINES))
    return _read_rows(text, _find_header(head) or _Layout(0, " ", {"time": 1, "neuron": 0}, [], is_nest=True), choices)


def choose_population(names: list[str], wanted: str | None) -> str:
    if wanted in names or (wanted is None and len(names) == 1):
        return wanted or names[0]
    listed = ", ".join(map(repr, names[:20])) or "none"
    problem = "say which with population=" if wanted is None else f"there is no {wanted!r}"
    raise ValueError(f"its populations are {listed}; {problem}")


def _read_rows(text: str, layout: _Layout, choices: Choices) -> np.ndarray:
    columns = layout.columns
    if "time" not in columns and not layout.is_nest:
        _spike_times.refuse_for_steps(choices.time_per_step)
    for column in _unknown_columns(layout, choices.ignored_columns):
        _check_column(text, layout, column)
    counted = [columns[name] for name in ("trial", "step", "neuron") if name in columns]
    decimal_mark = _decimal_mark(text, layout) if "time" in columns else None
    values, times, populations = array.array("q"), array.array("d"), []
    for number, cells in _rows(text, layout):
        values.extend([_whole(cells[column], number) for column in counted])
        if "time" in columns:
            times.append(_time(cells[columns["time"]], number, decimal_mark))
        if "population" in columns:
            populations.append(sys.intern(cells[columns["population"]]))
    rows = np.array(values, np.int64).reshape(-1, len(counted))
    if "time" in columns:
        step = _spike_times.required(choices.time_per_step) / layout.ms_per_unit
        printed_error = _NEST_ROUNDING_MS if layout.is_nest and step > 4 * _NEST_ROUNDING_MS else 0
        rows = np.insert(rows, -1, _spike_times.steps_ending_at(np.array(times), step, printed_error), axis=1)
    elif layout.is_nest:
        rows[:, -2] -= 1  # its time_step counts to the end of the step
    if populations or (choices.population is not None and rows.size):
        chosen = choose_population(list(dict.fromkeys(populations)), choices.population)
        rows = rows[np.array(populations, object) == chosen]
    return rows


def _unknown_columns(layout: _Layout, ignored: set[str]) -> list[int]:
    others = [column for column in range(len(layout.names)) if column not in layout.columns.values()]
    # pandas, R and spreadsheets count the rows in a first column with no name. Two such may be trials and rows.
    if others[:1] == [0] and [any(map(str.isalpha, name)) for name in layout.names[:2]] == [False, True]:
        del others[0]
    return [i for i in others if layout.names[i] not in ignored and not _DESCRIPTIVE.fullmatch(_word(layout.names[i]))]


def _check_column(text: str, layout: _Layout, column: int) -> None:
    """Numbers may be samples, counts or trials, and labels that vary within a neuron may be trials or populations."""
    neuron = layout.columns["neuron"]
    pairs = {(cells[neuron], cells[column] if column < len(cells) else "") for _, cells in _rows(text, layout)}
    values = {value for _, value in pairs}
    holds_numbers = any(values) and all(_ANY_NUMBER.fullmatch(value) for value in values if value)
    splits_a_neuron = all(values) and len(pairs) > len(dict(pairs))
    if holds_numbers or splits_a_neuron:
        name = layout.names[column]
        raise ValueError(
            f"line {layout.skipped}: the column {name!r} may change what a row means. If it tells trials or "
            f'populations apart, call it "trial" or "population"; if each row is a spike whatever it says, pass '
            f"ignore_columns=[{name!r}]"
        )


def _decimal_mark(text: str, layout: _Layout) -> str | None:
    """A time such as 2,5 shows what the mark in 1,500 means. Else a point is decimal, except among semicolons."""
    for _, cells in _rows(text, layout):
        cell = cells[layout.columns["time"]]
        if _NUMBER.fullmatch(cell) and not _AMBIGUOUS.fullmatch(cell) and (mark := re.search("[.,]", cell)):
            return mark[0]
    return None if layout.separator == ";" else "."


def _rows(text: str, layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    """Each row of spikes, with its line's number. Anything that might be one, but is not clearly so, is refused."""
    used = set(layout.columns.values())
    width = len(layout.names) or max(used) + 1
    lines = itertools.islice(_lines(text), layout.skipped, None)
    for number, cells in _cells(lines, layout.separator, layout.skipped, strict=True):
        if _COMMENT.match(cells[0]):
            if 0 not in used and len(cells) > max(used) and _NUMBER.fullmatch(cells[layout.columns["neuron"]]):
                raise ValueError(f"line {number} may be a comment or a spike; remove the line or its #")
        elif cells != layout.names:
            unexpected = cells[width:] if layout.names else [cell for i, cell in enumerate(cells) if i not in used]
            if len(cells) <= max(used) or any(unexpected):
                expected, line = len(layout.names) or len(used), layout.separator.join(cells)
                raise ValueError(f"line {number} does not have the table's {expected} columns: {line[:80]!r}")
            yield number, cells


def from_knp_text(text: str) -> np.ndarray:
    rows = [
        (step, _whole(cell.strip(), step + 1))
        for step, line in enumerate(_lines(text))
        for cell in line.split(",")
        if cell.strip()
    ]
    return np.array(rows, np.int64).reshape(-1, 2)


def _lines(text: str) -> Iterator[str]:
    """One at a time, since a list of short lines takes many times the memory of their text."""
    return (match[0] for match in re.finditer(".*\n|.+", text))


def _cells(
    lines: Iterable[str], separator: str, skipped: int = 0, strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and its cells, leaving out empty rows. Without `strict`, comments are left out too."""
    if separator == " ":
        lines = (" ".join(line.split()) + "\n" for line in lines)
    reader, first = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
    try:
        for row in reader:
            # A quoted note may span lines, but a stray quote would swallow the rows after it in the same way.
            if strict and reader.line_num > first + 1 and any(_holds_rows(cell, separator) for cell in row):
                raise ValueError(f"line {skipped + first + 1} opens a quote that takes in the rows after it")
            cells, first = [cell.strip() for cell in row], reader.line_num
            if any(cells) and (strict or not _COMMENT.match(cells[0])) and cells != ["\x1a"]:
                yield skipped + reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"line {skipped + first + 1}: {error}") from None


def _holds_rows(quoted: str, separator: str) -> bool:
    rows = (line.split(separator) for line in quoted.split("\n")[1:])
    return any(sum(bool(_NUMBER.fullmatch(cell.strip(' "'))) for cell in row) >= 2 for row in rows)


def _word(heading: str) -> str:
    """Its Latin letters in lower case, without a unit or remark in brackets."""
    return re.sub(r"\(.*?\)|\[.*?\]|[^a-z]", "", heading.lower())


def _roles(cells: list[str]) -> dict[str, list[int]]:
    """The cells that could head each of the columns."""
    words = [_word(cell) for cell in cells]
    found = {name: [i for i, word in enumerate(words) if form.fullmatch(word)] for name, form in _COLUMNS.items()}
    return {name: places for name, places in found.items() if places}


def _find_header(lines: list[str]) -> _Layout | None:
    # Spaces come last, and only above a row of numbers, because a title may well mention steps and neurons.
    for separator, (number, line) in itertools.product(_SEPARATORS, enumerate(lines[:_HEADER_LINES], 1)):
        for _, cells in _cells([line.lstrip("#")], separator):
            found = _roles(cells)
            if "neuron" not in found or not found.keys() & {"step", "time"}:
                continue
            below = next(_cells(lines[number : number + _HEADER_LINES], separator), (0, cells))[1]
            if separator == " " and len(below) != len(cells):
                continue
            for above, earlier in _cells(lines[: number - 1], separator):
                if len(earlier) == len(cells) and all(map(_NUMBER.fullmatch, earlier)):
                    raise ValueError(f"line {above} looks like a spike, but stands above the header in line {number}")
            return _layout_of(number, separator, cells, found)
    return None


def _layout_of(number: int, separator: str, cells: list[str], found: dict[str, list[int]]) -> _Layout:
    if "step" in found:
        found.pop("time", None)
    for name, places in found.items():
        if len(places) > 1:
            both = " and ".join(repr(cells[i]) for i in places)
            raise ValueError(f"line {number}: {both} could each be the {name}; rename or remove one")
    columns = {name: places[0] for name, places in found.items()}
    when = columns["step"] if "step" in columns else columns["time"]
    heading, is_nest = cells[when].lower(), cells[columns["neuron"]] == "sender"
    unit = _UNIT.search(heading)
    is_sonata = heading == "timestamps" and "population" in columns
    if "step" in columns and not (is_sonata or re.search(r"stamps?\W*[(\[](?!step)", heading)):
        return _Layout(number, separator, columns, cells, is_nest=is_nest and heading == "time_step")
    if not (unit or is_sonata):
        raise ValueError(f'line {number}: {cells[when]!r} may hold steps or times; call it "step" or "time_ms"')
    columns.pop("step", None)
    ms_per_unit = _spike_times.MS_PER_UNIT[unit[1] if unit else "ms"]
    return _Layout(number, separator, columns | {"time": when}, cells, ms_per_unit, is_nest)


def _find_bare_columns(lines: list[str]) -> _Layout:
    """A title is one cell; more may be a header that was not understood, and are not skipped."""
    for separator in _SEPARATORS:
        for number, cells in _cells(lines[:_HEADER_LINES], separator):
            places = [i for i, cell in enumerate(cells) if cell]
            if len(places) in (2, 3) and any(_NUMBER.fullmatch(cells[i]) for i in places):
                _refuse_unknown_header(lines[: number - 1], separator, len(places))
                columns = dict(zip(["trial", "step", "neuron"][-len(places) :], places, strict=True))
                return _Layout(number - 1, separator, columns, [])
            if len(places) > 1 or not cells[places[0]][0].isalpha():
                break
    first = next((line.rstrip() for line in lines if line.strip()), "")
    raise ValueError(
        'a table of spikes has a header with "step" and "neuron" (or "line"), or only two or three columns of numbers; '
        + (f"this one begins {first[:80]!r}" if first else "this file is empty")
    )


def _refuse_unknown_header(above: list[str], separator: str, width: int) -> None:
    """np.savetxt writes its header as a comment, and it may give the columns another order than we assume."""
    for number, line in enumerate((each.rstrip("\n") for each in above), 1):
        words = [word for word in re.split(f"[#{_SEPARATORS}]", line) if word]
        if len(words) == width and (_roles(words) or (separator != " " and separator in line.strip(separator))):
            raise ValueError(f'line {number} may name the columns, but not as "step" and "neuron": {line[:80]!r}')


def _time(cell: str, line: int, decimal_mark: str | None) -> float:
    if _AMBIGUOUS.fullmatch(cell) and cell[-4] != decimal_mark:
        raise ValueError(f"line {line}: the mark in {cell!r} may part thousands or decimals; add a fourth decimal")
    if not (plain := _plain(cell)):
        raise ValueError(f"line {line}: times are numbers from 0, got {cell[:40]!r}")
    return float(plain)


def _whole(cell: str, line: int) -> int:
    if cell.isascii() and cell.isdigit() and len(cell) < 16:
        return int(cell)
    if _AMBIGUOUS.fullmatch(cell):
        raise ValueError(f"line {line}: the mark in {cell!r} may part thousands or decimals; write plain whole numbers")
    if (plain := _plain(cell)) and (value := Decimal(plain)) <= MAX_STEP and value == int(value):
        return int(value)
    raise ValueError(f"line {line}: trials, steps and neurons are whole numbers from 0, got {cell[:40]!r}")


def _plain(cell: str) -> str | None:
    """A number as Python writes it, or None for anything else. A single point or comma is taken for the decimals'."""
    if not _NUMBER.fullmatch(cell):
        if not (grouped := _GROUPED.fullmatch(cell)):
            return None
        cell = grouped["whole"].replace(grouped["mark"], "") + (grouped["decimals"] or "")
    return cell.replace(",", ".")
