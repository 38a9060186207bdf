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
from collections.abc import Container

from nbcancel._util import ForkSafeLock, platform

if platform.LINUX:
    import resource

_RLIMIT_LOCKS = 10
_SERIAL_BITS = 36
NO_MARK = 0


class ProcessMarks(ForkSafeLock):
    """Hands out marks, and sets one on this process between ``begin`` and ``end``."""

    def __init__(self) -> None:
        self._serials = itertools.count(1)
        self._ambiguous: set[int] = set()
        self._stock_limits = (0, 0)
        super().__init__()

    def after_fork(self, is_snapshot: bool) -> None:
        super().after_fork(is_snapshot)
        self._starting: list[int] = []

    def new(self) -> int:
        mark = 1 << 62 | os.getpid() << _SERIAL_BITS | next(self._serials)
        return mark if platform.LINUX else NO_MARK

    def begin(self, mark: int) -> None:
        """Call before starting a process, even one that is to have no mark."""
        if not platform.LINUX:
            return
        with self.lock:
            if not self._starting:
                self._stock_limits = resource.getrlimit(_RLIMIT_LOCKS)
            elif set(self._starting) != {mark}:
                self._ambiguous.update(self._starting, [mark])
            self._starting.append(mark)
            if mark and self._stock_limits[1] == resource.RLIM_INFINITY:
                resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.RLIM_INFINITY))

    def end(self, mark: int) -> None:
        with self.lock:
            if mark in self._starting:  # not in a forked child, which keeps its mark
                self._starting.remove(mark)
                if not self._starting and (mark or self._ambiguous):
                    resource.setrlimit(_RLIMIT_LOCKS, self._stock_limits)

    def find(self, wanted: set[int]) -> list[int]:
        """The ids of the other processes that have one of these marks."""
        wanted = wanted - self._ambiguous - {NO_MARK}
        return _marked(wanted) if wanted else []

    def find_since(self, mark: int) -> list[int]:
        """Those whose mark the same process has made after this one. A fork of it may ask."""
        return _marked(range(mark, (mark | (1 << _SERIAL_BITS) - 1) + 1))


def _marked(wanted: Container[int]) -> list[int]:
    found = []
    for name in os.listdir("/proc"):
        if name.isdigit() and int(name) != os.getpid():
            with contextlib.suppress(OSError):
                if resource.prlimit(int(name), _RLIMIT_LOCKS)[0] in wanted:
                    found.append(int(name))
    return found


marks = ProcessMarks()
