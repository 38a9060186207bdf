"""Deadlines: cancel, force after the grace, and at last break any shield."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from nbcancel._util import Participant, clock, debug, format_duration, on_main_thread, participants

from .delivery.signals import private_signal
from .state import CancelState, Expired, GracePeriods, Level


class Deadline:
    """Raises a manager's level step by step, from ``seconds`` after it is made until ``lift``."""

    def __init__(
        self,
        manager: CancelState,
        seconds: float,
        grace_periods: GracePeriods,
        reason: str = "",
        *,
        background: bool = False,
    ) -> None:
        self.when = time.monotonic() + seconds
        self.reason = reason or Expired(f"timed out after {format_duration(seconds)}")
        self._manager = manager
        self.grace_periods = grace_periods
        self._level = Level.NONE
        self._lifted = False
        self._timer = clock.call_later(seconds, self._tighten)
        # One that is due at once is a way to escalate, and no limit on the caller.
        if seconds and not background and on_main_thread():
            main_thread_deadlines.add(self)

    def lift(self) -> None:
        self._lifted = True
        self._timer.cancel()
        main_thread_deadlines.discard(self)

    def next_due(self) -> float:
        """When the manager should reach its next level."""
        delays = (0.0, self.grace_periods.grace, self.grace_periods.shield_limit, math.inf)
        return self.when + delays[self._manager.level]

    def _tighten(self) -> None:
        if self._lifted:
            return
        self._level = Level(self._level + 1)
        if self._level < Level.BREAK_SHIELD:
            grace, limit = self.grace_periods.grace, self.grace_periods.shield_limit
            delay = grace if self._level is Level.CANCEL else max(0.0, limit - grace)
            self._timer = clock.call_later(delay, self._tighten)
        debug("a deadline raises its work to %s", self._level.name)
        self._manager.escalate(self._level, self.reason)


class MainThreadDeadlines(Participant):
    """The deadlines of work that the main thread does or waits for.

    They must hold although that work keeps the GIL from the clock. So the alarm follows them, and
    ``observers``, which must not block, pass them on to the supervisor.
    """

    def __init__(self) -> None:
        self.observers: list[Callable[[], None]] = [private_signal.refresh_alarm]
        self._all: set[Deadline] = set()
        private_signal.ring_at(self._next_due)
        participants.add(self)

    def first(self) -> Deadline | None:
        return min(self._all.copy(), key=lambda deadline: deadline.when, default=None)

    def __bool__(self) -> bool:
        return bool(self._all)

    def add(self, deadline: Deadline) -> None:
        self._all.add(deadline)
        self._tell_observers()

    def discard(self, deadline: Deadline) -> None:
        if deadline in self._all:
            self._all.discard(deadline)
            self._tell_observers()

    def after_fork(self, is_snapshot: bool) -> None:
        if not is_snapshot:  # any other child has no timers for them
            self._all.clear()

    def _next_due(self) -> float:
        return min(map(Deadline.next_due, self._all.copy()), default=math.inf)

    def _tell_observers(self) -> None:
        for observer in self.observers:
            observer()


main_thread_deadlines = MainThreadDeadlines()
