"""The HTML of the panel and the browser. All text goes through `element`, which keeps it text."""

import base64
import html

import ipywidgets as widgets

from workbench.lab import _wording
from workbench.lab._widgets.style import STYLE
from workbench.lab.definition import Labels, Row

_MOST_TILES = 12
_LONGEST_TILE_TEXT = 24
_LONGEST_TEXT = 4000
# Shown by the style sheet once the kernel is gone, when no Python is left to say so.
_ORPHANED = (
    '<div class="wb-orphaned">The kernel was restarted or shut down, so nothing here is running. Your runs are stored: '
    "run this cell again, or open the newest one with <code>lab.latest()</code>.</div>"
)


def element(tag: str, classes: str, text: str) -> str:
    names = " ".join(f"wb-{name}" for name in classes.split())
    shown = text if len(text) <= _LONGEST_TEXT else f"…{text[-_LONGEST_TEXT:]}"
    return f'<{tag} class="{names}">{html.escape(_wording.printable(shown))}</{tag}>'


def heading(title: str, subtitle: str) -> str:
    return STYLE + element("span", "title", title) + element("span", "soft", subtitle) + _ORPHANED


def reminder(experiment: str) -> str:
    return STYLE + element("div", "title", experiment) + element("div", "help", "Run another cell to see its panel.")


def status_line(status: str, facts: list[str]) -> str:
    return element("span", f"status {status}", status.capitalize()) + element("span", "soft", " · ".join(facts))


def latest_values(last: Row, labels: Labels) -> str:
    """A tile for each number or word, then a block for each longer text."""
    tiles: list[str] = []
    blocks = []
    for name, value in _wording.labelled(last, labels):
        caption = element("div", "name", name)
        if isinstance(value, str) and (len(value) > _LONGEST_TILE_TEXT or "\n" in value):
            blocks.append(f'<div class="wb-block">{caption}{element("pre", "", value)}</div>')
        elif len(tiles) < _MOST_TILES:
            tiles.append(f'<div class="wb-tile">{caption}{element("div", "value", _wording.number(value))}</div>')
    return f'<div class="wb-tiles">{"".join(tiles)}</div>{"".join(blocks[:_MOST_TILES])}' if last else ""


def problem(summary: str, details: str | None = None) -> str:
    folded = f"<details><summary>Traceback</summary>{element('pre', '', details)}</details>" if details else ""
    return element("div", "problem", summary) + folded


def put(widget: widgets.HTML, value: str) -> None:
    """Set an HTML widget, which takes no room while it is empty."""
    widget.value = value
    widget.layout.display = None if value else "none"


class Picture(widgets.Box):
    """A PNG that scrolls sideways where shrinking it further would make it illegible."""

    def __init__(self) -> None:
        self._image = widgets.Image(format="png").add_class("wb-picture")
        super().__init__([self._image], layout={"display": "none"})
        self.add_class("wb-frame")

    @property
    def png(self) -> bytes:
        return bytes(self._image.value)

    def show(self, png: bytes) -> None:
        self._image.value = png
        self.layout.display = None if png else "none"

    def saved_copy(self) -> dict[str, str]:
        """For a display bundle: all that a saved notebook can show without this kernel."""
        return {"image/png": base64.b64encode(self.png).decode()} if self.png else {}
