"""nbcancel's own threads, and how its own callbacks fail."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable

log = logging.getLogger("nbcancel")


class HelperThread(threading.Thread):
    """A thread that belongs to no step, whichever step happened to start it."""


def spawn(name: str, target: Callable[..., object], *args: object) -> HelperThread:
    thread = HelperThread(target=target, args=args, name=f"nbcancel-{name}", daemon=True)
    thread.start()
    return thread


def call_and_log(callback: Callable[..., object], *args: object) -> None:
    """Call one of several callbacks, so that its failure is shown and skips no other."""
    try:
        callback(*args)
    except BaseException:
        log.exception("nbcancel: the callback %r failed", callback)
