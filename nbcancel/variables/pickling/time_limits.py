"""Lets Stop and deadlines end a slow ``__reduce__`` or ``__setstate__``, at the cost of its value.

A cancel that comes meanwhile stops the value at once. One that came earlier does not, as what a
stopped cell had done is still wanted. After a force, or once a value has been stopped, each
further value gets a moment.
"""

from __future__ import annotations

import pickle
import weakref
from collections.abc import Callable
from typing import Any

from nbcancel.cancel import Cancelled, Scope, call_interruptibly, scope_here

_FORCED_SECONDS = 1.0
_AFTER_A_STOP_SECONDS = 0.3

_have_stopped: weakref.WeakSet[Scope] = weakref.WeakSet()


class Stopped(pickle.PickleError):
    """One value was given up. The cancel itself is still to be raised in the cell."""


def hurry() -> None:
    """From now on, each value gets only a moment."""
    if scope := scope_here():
        _have_stopped.update(each for each in scope.enclosing() if each.is_cancelled)


def go_on_as_clean_up() -> None:
    """Work that starts from now on is reached by a force, but not by the cancel that has come."""
    if (scope := scope_here()) and scope.is_cancelled:
        scope.count_as_delivered()


def call(fn: Callable[..., Any], *args: Any) -> Any:
    """Call a value's own code. Raises ``Stopped`` if a cancel ends it."""
    if (scope := scope_here()) is None:
        return fn(*args)
    was_delivered = scope.delivered
    if scope in _have_stopped or scope.manager.is_forced:
        seconds = _AFTER_A_STOP_SECONDS if scope in _have_stopped else _FORCED_SECONDS
        for each in scope.enclosing():
            each.hold_off(seconds)
        scope.deliver_again()
    elif scope.is_cancelled:
        scope.count_as_delivered()
    try:
        return call_interruptibly(fn, *args)
    except Cancelled:
        hurry()
        raise Stopped("it took too long, and was stopped") from None
    finally:
        if was_delivered:
            scope.delivered = True
        elif scope.is_cancelled:
            scope.deliver_again()
