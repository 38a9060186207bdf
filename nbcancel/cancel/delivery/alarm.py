"""Sends the main thread's private signal at a set time, with no help from any thread.

Some native code, such as a regular expression, holds the GIL but looks for signals. The clock
cannot run then, until a signal's handler has made the main thread run Python.

It is a POSIX timer, so ``signal.alarm`` stays the user's. Only Linux has one here.
"""

from __future__ import annotations

import functools
import math
import os
import time
from collections.abc import Callable

from nbcancel._util import platform

from . import interrupts

# As a rule the clock is on time, and then the alarm never rings.
_LAG_SECONDS = 0.02

#: Each gives the monotonic time at which it wants the alarm, or infinity.
wishes: list[Callable[[], float]] = []
is_set = False


def refresh() -> None:
    """Set the alarm for the first wish. Any thread may call this, and so may a signal handler."""
    global is_set
    while (when := _first_wish()) < math.inf or is_set:
        is_set = when < math.inf
        seconds = max(when - time.monotonic(), 0) + _LAG_SECONDS if is_set else 0
        _timer_setter(os.getpid())(seconds)
        if _first_wish() == when:  # or another caller's newer time has just been overwritten
            return
        is_set = True


def _first_wish() -> float:
    when = min(wish() for wish in wishes)
    may_ring = when < math.inf and platform.LINUX and interrupts.listened_signal()
    return when if may_ring else math.inf


@functools.cache
def _timer_setter(pid: int) -> Callable[[float], None]:
    """``f(seconds)``, where 0 means never. A fork inherits no timers, hence the pid."""
    import ctypes

    libc = ctypes.PyDLL(None)
    libc = libc if hasattr(libc, "timer_create") else ctypes.PyDLL("librt.so.1")
    event, timer = (ctypes.c_int * 16)(), ctypes.c_void_p()  # a struct sigevent
    event[ctypes.sizeof(timer) // ctypes.sizeof(ctypes.c_int)] = interrupts.SIGNAL or 0
    exists = libc.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0

    def set_timer(seconds: float) -> None:
        whole, part = divmod(min(seconds, 1e9), 1)
        if exists:
            times = (ctypes.c_long * 4)(0, 0, int(whole), int(part * 1e9))  # a struct itimerspec
            libc.timer_settime(timer, 0, times, None)

    return set_timer
