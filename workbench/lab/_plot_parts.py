"""The pieces that the laboratory's plots are made of. `lab.plots` hands them out for users' own figures."""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from workbench._checks import integer
from workbench.lab import _fonts
from workbench.lab._wording import printable
from workbench_kernels.arithmetic import ceil_div

_CURVE_BINS = 1000
X_LABEL_COLUMNS, Y_LABEL_COLUMNS = 80, 36
_MOST_DOTS = 25
INK, FRAME, GRID = "#444b54", "#aab1ba", "#e9ecf0"


def styled(ax: Axes) -> Axes:
    """Give `ax` the laboratory's light frame and grid, and return it. The axes of a run's figure have them already."""
    if ax.name == "rectilinear":
        ax.spines[["top", "right"]].set_visible(False)
        ax.spines[["left", "bottom"]].set_color(FRAME)
        ax.tick_params(color=FRAME, labelcolor=INK, labelsize=9)
        ax.grid(color=GRID, linewidth=0.8)
        ax.set_axisbelow(True)
    return ax


def drawable(text: str) -> str:
    """`printable(text)`, with a code such as [U+4E2D] for each letter that no installed font has.

    Matplotlib would draw a box for such a letter, and warn of each one.

    >>> lab.plots.drawable("Привет\\U0010fffd")
    'Привет[U+10FFFD]'
    """
    return _fonts.with_codes(printable(text))


def wrapped(text: str, columns: int, most_lines: int = 4) -> str:
    """`drawable(text)` in lines about `columns` wide, with an ellipsis if `most_lines` do not hold it all.

    A Chinese letter takes two columns, and a code is never cut in two.

    >>> lab.plots.wrapped("the loss on text that it has never seen", 16, most_lines=2)
    'the loss on text\\nthat it has…'
    """
    columns, most_lines = integer("columns", columns, 1), integer("most_lines", most_lines, 1)
    paragraphs = printable(text).expandtabs().rstrip().split("\n")
    lines = list(itertools.islice((line for each in paragraphs for line in _lines(each, columns)), most_lines + 1))
    return _fonts.with_codes("\n".join(lines[:most_lines]) + "…" * (len(lines) > most_lines))


def _lines(paragraph: str, columns: int) -> Iterator[str]:
    # textwrap would count letters, whatever their width.
    while paragraph:
        ends = list(itertools.accumulate(map(_fonts.columns_of, paragraph[:columns])))
        cut = max(1, bisect.bisect_right(ends, columns))
        if cut < len(paragraph) and (space := paragraph.rfind(" ", 1, cut + 1)) > 0:
            cut = space
        yield paragraph[:cut].rstrip()
        paragraph = paragraph[cut:].lstrip()


def label(ax: Axes, x: str, y: str) -> Axes:
    """Label the axes of `ax` with the texts `x` and `y`, in which a dollar sign is not mathematics, and return it.

    A long text is wrapped, and cut after four lines.
    """
    ax.set_xlabel(wrapped(str(x), X_LABEL_COLUMNS), parse_math=False)
    ax.set_ylabel(wrapped(str(y), Y_LABEL_COLUMNS), parse_math=False)
    return ax


def legend(ax: Axes, **options: Any) -> None:
    """A legend of the labelled lines in `ax`, with their labels as plain text. `options` go to `ax.legend`."""
    # Named lines are passed by hand: Matplotlib would hide a user's name that begins with an underscore.
    lines = [line for line in ax.get_lines() if not str(line.get_label()).startswith("_child")]
    options = {"frameon": False, "fontsize": 9, "loc": "upper right", **options}
    box = ax.legend(lines, [" "] * len(lines), **options)
    for text, line in zip(box.get_texts(), lines, strict=True):
        text.set(text=drawable(str(line.get_label())), parse_math=False)


def curve(ax: Axes, x: ArrayLike, y: ArrayLike, **style: Any) -> Line2D:
    """Draw a line in `ax` through the finite points of `x` and `y` (both [n]), and return it.

    Few points get dots. Many are thinned to about 2,000, keeping the peaks. `style` goes to `ax.plot`.

    >>> from matplotlib.figure import Figure
    >>> lab.plots.curve(Figure().subplots(), [0, 1, 2], [5, np.nan, 3], color="C1").get_ydata()
    array([5., 3.])
    """
    x, y = thinned(np.asarray(x, float), np.asarray(y, float))
    style = {"marker": "o" if len(y) <= _MOST_DOTS else "", "markersize": 3.5, "linewidth": 1.5} | style
    return ax.plot(x, y, **style)[0]


def thinned(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The finite points; of many, the ends and each bin's lowest and highest, which draw the same picture."""
    finite = np.isfinite(x) & np.isfinite(y)
    x, y = x[finite], y[finite]
    if len(y) <= 2 * _CURVE_BINS:
        return x, y
    width = ceil_div(len(y), _CURVE_BINS)
    bins = np.pad(y, (0, -len(y) % width), mode="edge").reshape(-1, width)
    starts = np.arange(0, len(y), width)
    kept = np.unique(np.concatenate([[0, len(y) - 1], starts + bins.argmin(1), starts + bins.argmax(1)]))
    return x[kept], y[kept]
