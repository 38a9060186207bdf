"""Shortens the GIL's turns: with busy threads about, each step of a stop would wait for one."""

from __future__ import annotations

import sys

_INTERVAL = 0.0002

_users: set[object] = set()
_replaced = 0.0


def begin(user: object) -> None:
    global _replaced
    _users.add(user)
    if (interval := sys.getswitchinterval()) > 2 * _INTERVAL:
        _replaced = interval
        sys.setswitchinterval(_INTERVAL)


def end(user: object) -> None:
    global _replaced
    _users.discard(user)
    if not _users and _replaced:
        replaced, _replaced = _replaced, 0.0
        if sys.getswitchinterval() <= 2 * _INTERVAL:
            sys.setswitchinterval(replaced + 5e-7)  # it is cut down to whole microseconds
