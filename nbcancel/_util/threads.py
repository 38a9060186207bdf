"""nbcancel's own threads."""

from __future__ import annotations

import threading
from collections.abc import Callable

from .participation import Participant, participants


class HelperThread(threading.Thread):
    """A thread that belongs to no step, whichever step happened to start it."""


class ForkSafeLock(Participant):
    """Holds a reentrant ``lock`` that is free in a forked child, whoever had it in the parent."""

    def __init__(self) -> None:
        self.after_fork(False)
        participants.add(self)

    def after_fork(self, is_snapshot: bool) -> None:
        self.lock = threading.RLock()


def spawn(name: str, target: Callable[..., object], *args: object) -> HelperThread:
    """Start a helper thread, which does not keep the process alive."""
    thread = HelperThread(target=target, args=args, name=f"nbcancel-{name}", daemon=True)
    thread.start()
    return thread


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident
