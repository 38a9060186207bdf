"""The one counter of presses of Stop."""

from __future__ import annotations

import math
import time

from .state import Level

#: A press this soon after one that counted does not, so this is also when to ask for a second.
PRESS_SECONDS = 0.5


class Presses:
    """The presses aimed at one step. Each asks for one level more than the one before."""

    def __init__(self, apart: float = PRESS_SECONDS) -> None:
        self.level = Level.NONE
        self._apart = apart
        self._last = -math.inf

    def count(self, reached: int = Level.NONE) -> bool:
        """Note a press, and say whether it counts. The Cancel button has ``reached`` that level."""
        if (now := time.monotonic()) - self._last < self._apart:
            return False
        self._last = now
        self.level = Level(min(max(self.level, reached) + 1, Level.BREAK_SHIELD))
        return True
