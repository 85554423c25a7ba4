"""Spikes as text: tables as people and spreadsheets save them, and KNP's one line a step."""

import array
import csv
import itertools
import re
from collections.abc import Iterator
from decimal import Decimal

import numpy as np

from workbench.spiking._limits import MAX_STEP

_HEADER_LINES = 100  # titles and notes may take this many lines
_SEPARATORS = "\t;,| "
_COLUMNS = {
    "trial": re.compile(r"trials?(id|index|no|number)?"),
    "step": re.compile(r"(time)?steps?(id|index|no|number)?|timestamps?"),
    "neuron": re.compile(r"(input|(input)?line|neuron|node|channel)s?(ids?|index|no|number)?"),
}
_COMMENT = re.compile(r"#+\s|#$")  # not a spreadsheet's #N/A or ####
_NUMBER = re.compile(r"\+?\d+([.,]\d*)?([eE][+-]?\d{1,2})?", re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2}([\s'’_]\d{3})+([.,]0*)?|[1-9]\d{0,2}(,\d{3}){2,}|[1-9]\d{0,2}(\.\d{3}){2,}")
_GROUPED_WITH_DECIMALS = re.compile(r"[1-9]\d{0,2}((,\d{3})+\.0+|(\.\d{3})+,0+)")
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


def from_table(text: str, *, needs_header: bool) -> np.ndarray:
    """Rows of [step, neuron] or [trial, step, neuron]. Without a header, the columns are taken in that order."""
    lines = text.split("\n")
    if header := _find_header(lines):
        skipped, separator, columns = header
        names = next(_cells([lines[skipped - 1].lstrip("#")], separator))[1]
    elif needs_header:
        raise ValueError(
            'it has no header with "step" and "neuron", so it may be a table (format="csv") or '
            'KNP\'s one line of indices a step (format="text"); say which'
        )
    else:
        skipped, separator, columns, names = *_find_bare_columns(lines), []
    values = array.array("q")
    for number, cells in _cells(lines[skipped:], separator, skipped):
        if cells == names:
            continue
        width = len(names) or columns[-1] + 1
        if len(cells) <= max(columns) or any(cells[width:]):
            raise ValueError(f"line {number} does not have the table's {width} columns: {lines[number - 1][:80]!r}")
        values.extend(_whole(cells[column], number) for column in columns)
    return np.array(values, np.int64).reshape(-1, len(columns))


def from_knp_text(text: str) -> np.ndarray:
    rows = [
        (step, _whole(cell.strip(), step + 1))
        for step, line in enumerate(text.split("\n"))
        for cell in line.split(",")
        if cell.strip()
    ]
    return np.array(rows, np.int64).reshape(-1, 2)


def _cells(lines: list[str], separator: str, skipped: int = 0) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and its cells, leaving out empty rows and comments."""
    if separator == " ":
        lines = [" ".join(line.split()) for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and not _COMMENT.match(cells[0]) and cells != ["\x1a"]:
                yield skipped + reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"line {skipped + reader.line_num}: {error}") from None


def _find_header(lines: list[str]) -> tuple[int, str, list[int]] | None:
    """The header's line number, the separator, and the positions of the columns."""
    # Spaces come last, and only above a row of numbers, because a title may well mention steps and neurons.
    for separator, (number, line) in itertools.product(_SEPARATORS, enumerate(lines[:_HEADER_LINES], 1)):
        for _, cells in _cells([line.lstrip("#")], separator):
            words = [re.sub(r"\(.*?\)|\[.*?\]|[^a-z]", "", cell.lower()) for cell in cells]
            found = {
                name: [i for i, word in enumerate(words) if form.fullmatch(word)] for name, form in _COLUMNS.items()
            }
            below = next(_cells(lines[number : number + _HEADER_LINES], separator), (0, cells))[1]
            if found["step"] and found["neuron"] and (separator != " " or len(below) == len(cells)):
                if twice := [name for name, places in found.items() if len(places) > 1]:
                    both = " and ".join(repr(cells[i]) for i in found[twice[0]])
                    raise ValueError(f"line {number}: {both} could each be the {twice[0]}; rename or remove one")
                return number, separator, [places[0] for places in found.values() if places]
    return None


def _find_bare_columns(lines: list[str]) -> tuple[int, str, list[int]]:
    """As `_find_header`. A title is one cell; more may be a header that was not understood, and are not skipped."""
    for separator in _SEPARATORS:
        for number, cells in _cells(lines[:_HEADER_LINES], separator):
            columns = [i for i, cell in enumerate(cells) if cell]
            if len(columns) in (2, 3) and any(_NUMBER.fullmatch(cells[i]) for i in columns):
                return number - 1, separator, columns
            if len(columns) > 1 or not cells[columns[0]][0].isalpha():
                break
    first = next((line for line in lines if line.strip()), "")
    raise ValueError(
        'a table of spikes has a header with "step" and "neuron" (or "line"), or only two or three columns of numbers; '
        + (f"this one begins {first[:80]!r}" if first else "this file is empty")
    )


def _whole(cell: str, line: int) -> int:
    if cell.isascii() and cell.isdigit() and len(cell) < 16:
        return int(cell)
    if _AMBIGUOUS.fullmatch(cell):
        raise ValueError(f"line {line}: the mark in {cell!r} may part thousands or decimals; write plain whole numbers")
    plain = cell
    if _GROUPED.fullmatch(cell) or _GROUPED_WITH_DECIMALS.fullmatch(cell):
        has_decimals = not re.fullmatch(r"\d+(\D)\d{3}(\1\d{3})*", cell)
        plain = re.sub(r"\D", "", re.sub(r"[.,]0*$", "", cell) if has_decimals else cell)
    if _NUMBER.fullmatch(plain) and (value := Decimal(plain.replace(",", "."))) <= MAX_STEP and value == int(value):
        return int(value)
    raise ValueError(f"line {line}: trials, steps and neurons are whole numbers from 0, got {cell[:40]!r}")
