"""KNP's `activity_time`. It depends only on the steps taken, so it is worked out when asked for, and never stepped."""

from typing import NamedTuple

import numpy as np

_FOR_EVER = np.iinfo(np.int64).max


class ActivityTimes(NamedTuple):
    values: np.ndarray  # as they were before the step `since`
    since: int

    def at(self, step: int) -> np.ndarray:
        """Each step moves a value one towards zero, and zero becomes the largest int64."""
        moves, room = step - self.since, self._moves_short_of_zero()
        counting = self.values - np.sign(self.values) * np.minimum(moves, room)
        return np.where(moves <= room, counting, _FOR_EVER - np.maximum(moves - 1 - room, 0))

    def silent_until(self) -> np.ndarray:
        """The first step whose spike gets out."""
        return np.where(
            self.values < 0, np.minimum(self._moves_short_of_zero(), _FOR_EVER - self.since) + self.since, 0
        )

    def _moves_short_of_zero(self) -> np.ndarray:
        return np.where(self.values < 0, ~self.values, np.maximum(self.values, 1) - 1)
