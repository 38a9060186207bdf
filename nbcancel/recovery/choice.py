"""Chooses, in a snapshot, between a rollback and a restart.

| The evidence | The choice |
| A runtime, or a library that is known not to go on in a fork | Restart |
| The cell hung or crashed in a library whose threads an earlier rollback had lost | Restart |
| Threads of a library in doubt | Restart, unless that loses more than the library's own objects |
| None of these | Rollback |
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbcancel._util import Loss, Recovery, participants, procfs

from .reports import CannotRestart, in_use
from .restart.leave import Restart
from .restore.live_objects import reach
from .snapshot.native_threads import Library, NativeThreads

_LOOKS, _LOOK_SECONDS = 3, 0.002


@dataclass
class Choice:
    """A restart that is ready and the reason for it, or else what a rollback puts at risk."""

    restart: Restart | None = None
    why: str = ""
    risks: list[Loss] = field(default_factory=list)


@dataclass
class Chooser:
    """For one abandoned cell. ``prepare`` makes a restart ready, or raises ``CannotRestart``."""

    threads: NativeThreads
    recovery: Recovery
    namespace: dict[str, Any]
    prepare: Callable[[], Restart]

    def choose(
        self, why_no_rollback: str | None, used: list[Any], mentioned: list[Any], kernel: int
    ) -> Choice:
        """``used`` is what the cell's variables lead to, and ``mentioned`` what its last statement
        names. ``kernel`` is 0 after a crash.
        """
        if why_no_rollback:
            return Choice(self.prepare(), why_no_rollback)
        earlier = self.threads.without_threads
        has_failed = bool(earlier) and not _is_computing(kernel)
        failed = {
            library
            for library in earlier
            if (has_failed and any(map(library.has_made, mentioned)))
            or (not library.goes_on and (has_failed or any(map(library.has_made, used))))
        }
        doubted = self.threads.in_doubt | {each for each in earlier if not each.goes_on} | failed
        if not doubted:
            return Choice()
        if fatal := {each for each in doubted if each.cannot_go_on}:
            why = in_use(_names(fatal))
        elif failed:
            why = f"an earlier force or crash left {_names(failed)} without its threads"
        else:
            why = f"{_names(doubted)} might hang otherwise"
        rollbacks_losses = len(participants.losses(self.recovery))
        with contextlib.suppress(CannotRestart):
            restart = self.prepare()
            others = [name for name in restart.lost if not self._belongs(name, doubted)]
            if fatal or failed or not (others or len(restart.ended) > rollbacks_losses):
                return Choice(restart, why)
            restart.abandon()
        return Choice(risks=[risk for library in doubted for risk in self._risks(library)])

    def _belongs(self, name: str, libraries: set[Library]) -> bool:
        parts = reach([self.namespace.get(name)]).values()
        return any(library.has_made(part) for library in libraries for part in parts)

    def _risks(self, library: Library) -> list[Loss]:
        what = f"the threads of {library.name}, which may now hang"
        remedy = (
            "If it does, force that cell to stop: Python is then restarted with your variables."
        )
        own = [value for value in self.namespace.values() if library.has_made(value)]
        return [Loss(what, remedy, value, is_always_told=True) for value in own or [None]]


def _names(libraries: set[Library]) -> str:
    return " and ".join(sorted({library.name for library in libraries}))


def _is_computing(kernel: int) -> bool:
    for _ in range(_LOOKS):
        if not procfs.is_running(kernel, kernel):
            return False
        time.sleep(_LOOK_SECONDS)
    return True
