"""Following the notebook's cells, so that a running job always has a Stop button.

Running the cell that made a panel again stops the panel's job, even if the cell now fails. A running panel that is
out of sight for any other reason is shown again under the next cell that runs. Until then, the extension in
workbench/_jupyter shows its Stop button above the notebook.
"""

import functools
import weakref
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from IPython import get_ipython
from IPython.display import display
from traitlets import Bunch


@dataclass(frozen=True)
class Origin:
    """Where a panel was made. The cell and its execution are known only to front ends that name their cells."""

    experiment: str
    cell: str | None = None
    execution: str | None = None

    @classmethod
    def here(cls, experiment: str) -> "Origin":
        shell = get_ipython()
        request: Any = shell.get_parent() if hasattr(shell, "get_parent") else {}
        return cls(experiment, request.get("metadata", {}).get("cellId"), request.get("header", {}).get("msg_id"))

    def shares_execution(self, other: "Origin") -> bool:
        return self.execution is not None and self.execution == other.execution

    def replaces(self, other: "Origin") -> bool:
        if self.shares_execution(other):
            return False
        return self.cell == other.cell if self.cell and other.cell else self.experiment == other.experiment


class Tracked(Protocol):
    _view_count: int

    def stop(self) -> None: ...

    def _give_way_to(self, successor: Any) -> None: ...

    def _catch_up(self) -> None: ...

    @property
    def _can_be_stopped(self) -> bool: ...


P = TypeVar("P", bound=Tracked)


class PanelTracker(Generic[P]):
    """Where one panel was made, and where it can be seen."""

    def __init__(self, panel: P, origin: Origin) -> None:
        self.panel, self.origin = panel, origin
        self.is_replaced = False
        self.successor: PanelTracker[P] | None = None  # the panel of the same experiment that took its place
        self.shown_in: set[str | None] = set()
        self._is_on_screen = False  # this also knows of a panel that is shown inside another widget
        for earlier in list(_all):
            if origin.replaces(earlier.origin) and earlier.successor is None:
                earlier.replace()
                if earlier.origin.experiment == origin.experiment:
                    earlier.successor = self
        for earlier in list(_all):  # a notebook that was not saved since still shows the earlier panel after a reload
            if origin.cell and earlier.origin.cell == origin.cell and earlier._newest() is self:
                earlier.panel._give_way_to(panel)
        _all.add(self)
        _follow_cells()

    def replace(self) -> None:
        self.is_replaced = True
        self.panel.stop()

    def current_panel(self) -> P | None:
        """This panel or the one that has taken its place; None if its cell was run again and made none."""
        newest = self._newest()
        return None if newest.is_replaced and not newest.is_in_sight else newest.panel

    def _newest(self) -> "PanelTracker[P]":
        newest = self
        while newest.successor:
            newest = newest.successor
        return newest

    def note_display(self) -> None:
        self.shown_in.add(Origin.here("").cell)

    def note_rerun(self, cell: str) -> None:
        if cell in self.shown_in:
            self.shown_in.discard(cell)
            self._is_on_screen = False
        if cell == self.origin.cell:
            self.replace()

    @property
    def is_in_sight(self) -> bool:
        return bool(self.shown_in) or self._is_on_screen

    def note_view_count(self, change: Bunch) -> None:
        self._is_on_screen = change.new > 0
        if not self._is_on_screen and not self.is_replaced:  # its output was cleared, or its cell deleted
            self.shown_in.clear()


_all: "weakref.WeakSet[PanelTracker[Any]]" = weakref.WeakSet()
_running_request: dict[str, Any] | None = None


def running_request() -> dict[str, Any] | None:
    """The message that asked for the cell that is running now, if one is."""
    return _running_request


def note_new_page() -> None:
    """A page that is closed or reloaded does not say that its views are gone."""
    for each in list(_all):
        each.shown_in.clear()
        each.panel._view_count = 0


@functools.cache
def _follow_cells() -> None:
    global _running_request
    if hasattr(shell := get_ipython(), "kernel"):
        if shell.get_parent().get("msg_type") == "execute_request":
            _running_request = shell.get_parent()
        shell.events.register("pre_run_cell", _before_cell)
        shell.events.register("post_run_cell", _after_cell)


def _before_cell(request: Any) -> None:
    global _running_request
    _running_request = get_ipython().get_parent()
    if cell := getattr(request, "cell_id", None):
        for each in list(_all):
            each.note_rerun(cell)


def _after_cell(result: object) -> None:
    global _running_request
    _running_request = None
    for each in list(_all):
        if each.successor is None:
            each.panel._catch_up()
        if each.panel._can_be_stopped and not each.is_in_sight:
            display(each.panel)
