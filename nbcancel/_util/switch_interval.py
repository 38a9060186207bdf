"""Shortens the GIL's turns: with busy threads about, each step of a stop would wait for one."""

from __future__ import annotations

import sys

_INTERVAL = 0.0002


class _SwitchInterval:
    """Python's switch interval, kept short while anybody is between ``begin`` and ``end``."""

    def __init__(self) -> None:
        self._users: set[object] = set()
        self._replaced = 0.0

    def begin(self, user: object) -> None:
        self._users.add(user)
        if (interval := sys.getswitchinterval()) > 2 * _INTERVAL:
            self._replaced = interval
            sys.setswitchinterval(_INTERVAL)

    def end(self, user: object) -> None:
        self._users.discard(user)
        if not self._users and self._replaced:
            replaced, self._replaced = self._replaced, 0.0
            if sys.getswitchinterval() <= 2 * _INTERVAL:
                sys.setswitchinterval(replaced + 5e-7)  # it is cut down to whole microseconds


_interval = _SwitchInterval()
begin, end = _interval.begin, _interval.end
