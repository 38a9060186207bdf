"""Deadlines: cancel, force after the grace, and at last break any shield."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from nbcancel._util import clock, format_duration, participants, threads

from .delivery import alarm
from .manager import CancellationManager, Level


@dataclass
class GracePeriods:
    """How many seconds cancelled work gets when nobody is there to press Stop again."""

    grace: float = 2.0
    shield_limit: float = 60.0


class Expired(str):
    """The reason of a manager that was cancelled by a deadline."""


#: The deadlines of work that the main thread does or waits for, and who is told of changes.
on_main_thread: set[Deadline] = set()
observers: list[Callable[[], None]] = [alarm.refresh]


class Deadline:
    def __init__(
        self,
        manager: CancellationManager,
        seconds: float,
        patience: GracePeriods,
        reason: str = "",
        *,
        background: bool = False,
    ) -> None:
        self.when = time.monotonic() + seconds
        self.reason = reason or Expired(f"timed out after {format_duration(seconds)}")
        self._manager = manager
        self.patience = patience
        self._level = Level.NONE
        self._lifted = False
        self._timer = clock.call_later(seconds, self._tighten)
        # One that is due at once is a way to escalate, and no limit on the caller.
        if seconds and not background and threads.on_main_thread():
            on_main_thread.add(self)
            _tell_observers()

    def lift(self) -> None:
        self._lifted = True
        self._timer.cancel()
        if self in on_main_thread:
            on_main_thread.discard(self)
            _tell_observers()

    def _next_due(self) -> float:
        delays = (0.0, self.patience.grace, self.patience.shield_limit, math.inf)
        return self.when + delays[self._manager.level]

    def _tighten(self) -> None:
        if self._lifted:
            return
        self._level = Level(self._level + 1)
        if self._level < Level.BREAK_SHIELD:
            grace, limit = self.patience.grace, self.patience.shield_limit
            delay = grace if self._level is Level.CANCEL else max(0.0, limit - grace)
            self._timer = clock.call_later(delay, self._tighten)
        self._manager.escalate(self._level, self.reason)


def _tell_observers() -> None:
    for observer in observers:
        observer()


def _forget_deadlines() -> None:
    if not participants.is_forking_snapshot:  # any other child has no timers for them
        on_main_thread.clear()


alarm.wishes.append(lambda: min(map(Deadline._next_due, on_main_thread.copy()), default=math.inf))

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_deadlines)
