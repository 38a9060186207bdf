"""Deadlines: cancel, force after the grace, and at last break any shield."""

from __future__ import annotations

import time
from dataclasses import dataclass

from . import clock
from .durations import format_duration
from .manager import CancellationManager, Level


@dataclass
class Patience:
    """How many seconds cancelled work gets when nobody is there to press Stop again."""

    grace: float = 2.0
    shield_limit: float = 60.0


class Expired(str):
    """The reason of a manager that was cancelled by a deadline."""


class Deadline:
    def __init__(
        self, manager: CancellationManager, seconds: float, patience: Patience, reason: str = ""
    ) -> None:
        self.when = time.monotonic() + seconds
        self.reason = reason or Expired(f"timed out after {format_duration(seconds)}")
        self._manager = manager
        self._patience = patience
        self._level = Level.NONE
        self._lifted = False
        self._timer = clock.call_later(seconds, self._tighten)

    def lift(self) -> None:
        self._lifted = True
        self._timer.cancel()

    def _tighten(self) -> None:
        if self._lifted:
            return
        self._level = Level(self._level + 1)
        if self._level < Level.BREAK_SHIELD:
            grace, limit = self._patience.grace, self._patience.shield_limit
            delay = grace if self._level is Level.CANCEL else max(0.0, limit - grace)
            self._timer = clock.call_later(delay, self._tighten)
        self._manager._escalate(self._level, self.reason)
