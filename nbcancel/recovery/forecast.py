"""Says after a first Stop, by name, what a force would lose.

The answer comes from the code that would do the recovery, so that the two agree. Finding it pickles
the variables and asks the user's databases, so a snapshot leaves that to a fork of its own.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
from collections.abc import Callable

from nbcancel._util import debug, describe_error

from .link import Link

_MOST_SECONDS = 60
_LONGEST_TEXT = 8000
_PR_SET_PDEATHSIG = 1


def tell(link: Link, step_id: int, make: Callable[[], str]) -> None:
    try:
        link.tell("forecast", step_id, make()[:_LONGEST_TEXT])
    except Exception as error:
        debug("no forecast for step %d: %s", step_id, describe_error(error))


class ForecastProcess:
    """That fork. It ends with the snapshot, at the latest."""

    def __init__(self) -> None:
        self._pid = 0

    def start(self, link: Link, step_id: int, make: Callable[[], str]) -> None:
        libc, parent = ctypes.PyDLL(None), os.getpid()
        # Without any handlers, if possible: a snapshot has one thread, so it needs none.
        self._pid = self._pid or getattr(libc, "_Fork", libc.fork)()
        if self._pid == 0:
            try:
                libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
                libc.signal(signal.SIGALRM, None)
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
                signal.alarm(_MOST_SECONDS)
                if os.getppid() == parent:
                    tell(link, step_id, make)
            finally:
                os._exit(0)

    def end(self) -> None:
        pid, self._pid = self._pid, 0
        if pid > 0:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitid(os.P_PID, pid, os.WEXITED)
