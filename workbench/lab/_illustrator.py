"""Keeping a run's picture up to date without holding up its work.

The experiment's draw function runs between two rows, when the data stand still. That is about a seventh of the cost of
a picture. For a panel, the rest (layout, pixels and PNG) is done by another process while the experiment goes on.
"""

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from workbench.lab import _wording
from workbench.lab.definition import Experiment, Row, figure_of, labels_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

LIVE_EVERY_S = 0.3
STORED_EVERY_S = 20.0
_DRAWING_SHARE = 0.05  # of the experiment's time, at most


class Illustrator:
    """Any thread may read `png` and `error`. If the experiment's own figure fails, the plain plots stand in."""

    def __init__(self, experiment: Experiment, is_live: bool) -> None:
        self.png: bytes | None = None
        self.error: str | None = None
        self._own, self._labels = figure_of(experiment), labels_of(experiment)
        self._every_s = LIVE_EVERY_S if is_live else STORED_EVERY_S
        self._due = time.monotonic() + (0 if is_live else STORED_EVERY_S)
        self._uses_painter = is_live
        self._is_painting = False
        self._pictures_begun = 0
        self._publishing = threading.Lock()

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due and not self._is_painting

    def draw(self, metrics: Callable[[], "DataFrame"], latest_row: Row, *, is_last: bool = False) -> None:
        """Begin a new picture. The last one is finished before this returns."""
        from workbench.lab import _figures  # Matplotlib takes a second to import

        began, error = time.monotonic(), None
        with self._publishing:
            self._pictures_begun += 1
        for draw in filter(None, (self._own, _figures.plain_drawing(self._labels))):
            try:
                figure = _figures.compose(draw, metrics(), dict(latest_row))
                if is_last or not self._hand_to_painter(figure):
                    self.png = _figures.to_png(figure)
                break
            except Exception as failure:
                error = error or _wording.users_traceback(failure)
        self.error = error
        self._due = began + max(self._every_s, (time.monotonic() - began) / _DRAWING_SHARE)

    def _hand_to_painter(self, figure: "Figure") -> bool:
        from workbench.lab import _painter

        order = _painter.order_for(figure) if self._uses_painter else None
        if order is None:
            self._uses_painter = False
            return False

        def paint(number: int) -> None:
            png = _painter.paint(order)
            with self._publishing:
                if png is None:  # the next picture is made here, which also shows any error in it
                    self._uses_painter, self._due = False, 0.0
                elif number == self._pictures_begun:
                    self.png = png
                self._is_painting = False

        self._is_painting = True
        threading.Thread(target=paint, args=[self._pictures_begun], name="lab picture", daemon=True).start()
        return True
