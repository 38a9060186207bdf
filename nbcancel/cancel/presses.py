"""The one counter of presses of Stop."""

from __future__ import annotations

import math
import time

from .state import Level

#: Two presses closer than this count as one, so this is also when to ask for a second.
PRESS_SECONDS = 0.5


class Presses:
    """The presses aimed at one step. Each asks for one level more than the one before."""

    def __init__(self, apart: float = PRESS_SECONDS) -> None:
        self.level = Level.NONE
        self._apart = apart
        self._last = -math.inf

    def count(self, reached: int = Level.NONE) -> bool:
        """Note a press, and say whether it counts. The Cancel button has ``reached`` that level."""
        last, self._last = self._last, time.monotonic()
        if self._last - last < self._apart:
            return False
        self.level = Level(min(max(self.level, reached) + 1, Level.BREAK_SHIELD))
        return True
