"""The HTML and style of the panel and the browser. All text goes through `element`, which keeps it text."""

import html
from collections.abc import Mapping
from typing import Any

from workbench.lab import _wording

_MOST_TILES = 12
_LONGEST_TILE_TEXT = 24
_LONGEST_TEXT = 4000

# The colours are JupyterLab's own where it defines them, so that dark themes work.
STYLE = """<style>
.wb-card { --wb-line: var(--jp-border-color2, #e0e3e8); --wb-soft: var(--jp-ui-font-color2, #69727d);
  --wb-wash: color-mix(in srgb, var(--wb-line) 30%, transparent);
  box-sizing: border-box; width: 100%; max-width: 960px; padding: 14px 18px; gap: 8px;
  border: 1px solid var(--wb-line); border-radius: 8px; }
.wb-card .wb-card { border: 0; border-top: 1px solid var(--wb-line); border-radius: 0; padding: 12px 0 0; }
.wb-card .jupyter-widgets { margin: 0; }
.wb-card .widget-box { overflow: visible; }
.wb-card .widget-html-content { line-height: 1.4 !important; min-width: 0; }
.wb-title { font-size: 17px; font-weight: 600; margin-right: 10px; }
.wb-soft, .wb-help, .wb-name { color: var(--wb-soft); overflow-wrap: anywhere; }
.wb-help, .wb-name { font-size: 11px; }
.wb-controls { grid-template-columns: repeat(auto-fill, minmax(200px, 1fr)); gap: 8px 18px; }
.wb-control { min-width: 0; position: relative; padding-top: 19px; }
.wb-control .widget-label { position: absolute; top: 0; left: 0; width: 100% !important; height: 18px;
  line-height: 18px; text-align: left !important; font-size: 12px; font-weight: 600; }
.wb-control .widget-inline-hbox { position: static; }
.wb-control .widget-readout { min-width: 48px; }
.wb-card input, .wb-card select, .wb-card textarea, .wb-card button { border-radius: 4px; }
.wb-actions { align-items: center; gap: 8px; flex-wrap: wrap; }
.wb-status { display: inline-block; padding: 2px 10px; margin: 0 8px 0 4px; border-radius: 10px; font-weight: 600;
  background: var(--wb-wash); }
.wb-running, .wb-compiling { color: #fff; background: #1f6fc4; }
.wb-finished { color: #fff; background: #2b7d3f; }
.wb-stopping, .wb-stopped, .wb-interrupted { color: #3d2c00; background: #f5cd66; }
.wb-failed { color: #fff; background: #c2362f; }
.wb-card .widget-hprogress { height: 5px; width: 100%; }
.wb-card .widget-hprogress .progress { height: 5px; margin: 0; border-radius: 3px; overflow: hidden; }
.wb-picture { width: 100%; height: auto; border-radius: 4px; }
.wb-empty { display: grid; place-items: center; height: 72px; color: var(--wb-soft); background: var(--wb-wash);
  border-radius: 4px; }
.wb-tiles { display: grid; grid-template-columns: repeat(auto-fit, minmax(105px, 1fr)); gap: 6px; }
.wb-tile { padding: 5px 10px; border-radius: 4px; background: var(--wb-wash); }
.wb-value { font-size: 16px; font-variant-numeric: tabular-nums; overflow-wrap: anywhere; }
.wb-card pre { margin: 0; padding: 8px 10px; max-height: 16em; overflow: auto; white-space: pre-wrap;
  word-break: normal; overflow-wrap: anywhere; font-size: 12px; line-height: 1.4; border-radius: 4px;
  background: var(--wb-wash); }
.wb-block { margin-top: 8px; }
.wb-problem { padding: 8px 10px; border-left: 3px solid #c2362f; background: rgb(194 54 47 / 9%);
  white-space: pre-wrap; overflow-wrap: anywhere; }
.wb-card summary { cursor: pointer; color: var(--wb-soft); }
.wb-list select { width: 100%; font: 12px var(--jp-code-font-family, monospace); }
.wb-list option { padding: 2px 4px; }
</style>"""


def element(tag: str, classes: str, text: str) -> str:
    names = " ".join(f"wb-{name}" for name in classes.split())
    shown = text if len(text) <= _LONGEST_TEXT else f"…{text[-_LONGEST_TEXT:]}"
    return f'<{tag} class="{names}">{html.escape(_wording.printable(shown))}</{tag}>'


def heading(title: str, subtitle: str) -> str:
    return STYLE + element("span", "title", title) + element("span", "soft", subtitle)


def status_line(status: str, facts: list[str]) -> str:
    return element("span", f"status {status}", status.capitalize()) + element("span", "soft", " · ".join(facts))


def latest_values(last: Mapping[str, Any]) -> str:
    """A tile for each number or word, then a block for each longer text."""
    tiles: list[str] = []
    blocks = []
    for name, value in last.items():
        caption = element("div", "name", name)
        if isinstance(value, str) and (len(value) > _LONGEST_TILE_TEXT or "\n" in value):
            blocks.append(f'<div class="wb-block">{caption}{element("pre", "", value)}</div>')
        elif len(tiles) < _MOST_TILES:
            tiles.append(f'<div class="wb-tile">{caption}{element("div", "value", _wording.number(value))}</div>')
    return f'<div class="wb-tiles">{"".join(tiles)}</div>{"".join(blocks[:_MOST_TILES])}' if last else ""


def problem(summary: str, details: str | None = None) -> str:
    folded = f"<details><summary>Traceback</summary>{element('pre', '', details)}</details>" if details else ""
    return element("div", "problem", summary) + folded


def put(widget: Any, value: str | bytes) -> None:
    """Set an HTML or Image widget, which takes no room while it is empty."""
    widget.value = value
    widget.layout.display = None if value else "none"
