"""Marks new processes, so that their orphaned descendants can be found later.

The mark is the soft limit on file locks: Linux has not enforced it since 2.4.25, and every
descendant inherits it, through ``setsid``, a double fork and an emptied environment alike. It is
set on this process while it starts the child. If starts overlap that need different marks, a
child may get the wrong one, so those marks are never used.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import threading

from nbcancel._util import platform

if platform.LINUX:
    import resource

_RLIMIT_LOCKS = 10
NONE = 0

_lock = threading.RLock()
_serials = itertools.count(1)
_starting: list[int] = []
_spoiled: set[int] = set()
_stock_limits = (0, 0)


def new() -> int:
    return 1 << 62 | os.getpid() << 36 | next(_serials) if platform.LINUX else NONE


def begin(tag: int) -> None:
    """Call before starting a process, even one that is to have no mark."""
    global _stock_limits
    if not platform.LINUX:
        return
    with _lock:
        if not _starting:
            _stock_limits = resource.getrlimit(_RLIMIT_LOCKS)
        elif set(_starting) != {tag}:
            _spoiled.update(_starting, [tag])
        _starting.append(tag)
        if tag and _stock_limits[1] == resource.RLIM_INFINITY:
            resource.setrlimit(_RLIMIT_LOCKS, (tag, resource.RLIM_INFINITY))


def end(tag: int) -> None:
    with _lock:
        if tag in _starting:  # not in a forked child, which keeps its mark
            _starting.remove(tag)
            if not _starting and (tag or _spoiled):
                resource.setrlimit(_RLIMIT_LOCKS, _stock_limits)


def bearers(tags: set[int]) -> list[int]:
    """The ids of the other processes that have one of these marks."""
    found, wanted = [], tags - _spoiled - {NONE}
    for name in os.listdir("/proc") if wanted else ():
        if name.isdigit() and int(name) != os.getpid():
            with contextlib.suppress(OSError):
                if resource.prlimit(int(name), _RLIMIT_LOCKS)[0] in wanted:
                    found.append(int(name))
    return found


def _start_afresh() -> None:
    global _lock
    _lock = threading.RLock()
    _starting.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
