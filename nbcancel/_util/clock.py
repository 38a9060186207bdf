"""One thread that runs every timer. Actions must not block: they would delay all deadlines."""

from __future__ import annotations

import heapq
import itertools
import threading
import time
from collections.abc import Callable

from .log import call_and_log
from .participation import Participant, Recovery, Stage, participants
from .threads import spawn

_IDLE_SECONDS = 0.5


class Timer:
    """An action that ``call_later`` has scheduled."""

    __slots__ = ("action",)

    def __init__(self, action: Callable[[], object]) -> None:
        self.action: Callable[[], object] | None = action

    def cancel(self) -> None:
        """Does not wait: the action may be running already."""
        self.action = None


class _Clock(Participant):
    """The timers, and their thread, which runs only while there are any."""

    stage = Stage.TIMERS

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Timer]] = []
        self.after_fork(False)
        participants.add(self)

    def after_fork(self, is_snapshot: bool) -> None:
        # A snapshot may become the kernel, whose deadlines still hold.
        self._parked, self._heap = self._heap if is_snapshot else [], []
        self._changed = threading.Condition()
        self._order = itertools.count()
        self._sweep_at = 64
        self._thread: threading.Thread | None = None

    def after_recovery(self, recovery: Recovery) -> None:
        parked, self._parked = self._parked, []
        for when, _, timer in parked:
            if timer.action:
                self._schedule(when - time.monotonic(), timer)

    def call_later(self, delay: float, action: Callable[[], object]) -> Timer:
        return self._schedule(delay, Timer(action))

    def _schedule(self, delay: float, timer: Timer) -> Timer:
        with self._changed:
            if len(self._heap) >= self._sweep_at:
                self._sweep()
            heapq.heappush(self._heap, (time.monotonic() + delay, next(self._order), timer))
            if self._thread is None:
                self._thread = spawn("clock", self._run)
            elif self._heap[0][2] is timer:
                self._changed.notify()
        return timer

    def tidy(self) -> None:
        """Forget cancelled timers, so that the thread can end if no others are left."""
        with self._changed:
            self._sweep()
            self._changed.notify()

    def _sweep(self) -> None:
        self._heap = sorted(entry for entry in self._heap if entry[2].action)
        self._sweep_at = 64 + 2 * len(self._heap)

    def _run(self) -> None:
        while timer := self._next_due():
            action, timer.action = timer.action, None
            if action:
                call_and_log(action)
            del action

    def _next_due(self) -> Timer | None:
        with self._changed:
            while self._heap or self._changed.wait(_IDLE_SECONDS) or self._heap:
                if self._heap:
                    delay = self._heap[0][0] - time.monotonic()
                    if delay <= 0:
                        return heapq.heappop(self._heap)[2]
                    self._changed.wait(min(delay, 3600))
            self._thread = None
            return None


_clock = _Clock()
call_later = _clock.call_later
tidy = _clock.tidy
