"""Calls, loops and waits that notice a cancel by themselves."""

from __future__ import annotations

import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from types import FrameType
from typing import Any, TypeVar

from nbcancel._util import suppress_and_log

from . import context
from .block_scope import cancellation, scope_here
from .delivery.frames import transparent
from .state import CancelState

_T = TypeVar("_T")
_current_context = context.current  # one look-up fewer, as checkpoints stand in tight loops


def checkpoint() -> None:
    """Raise ``Cancelled`` if the current manager is cancelled and no shield is up."""
    manager = _current_context().checked
    if manager and manager.level and (manager := context.live().checked) and manager.level:
        raise cancellation(manager)


def deliver_to(caller: FrameType) -> None:
    """Raise what is owed, on entering a function of ours in which a loop may spend all its time.

    The main thread would be traced in the end, but another thread can do that only to itself.
    """
    owner = context.current().owner
    if owner and owner.level and (scope := scope_here()) and scope.may_raise_at(caller):
        raise scope.error_at(caller)


def track(items: Iterable[_T], total: int | None = None) -> Iterator[_T]:
    """Yield ``items``, with a checkpoint before each, and show the progress in the panel."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    count = as_count(total)
    if count is None and total is not None and total != math.inf:
        raise TypeError(f"track's total must be a number of items, but is {total!r}")
    return _track(iter(items), count)


def as_count(value: Any) -> float | None:
    """A plain number, as a panel's thread must not compute with a framework's."""
    if value is not None:
        with suppress_and_log():
            number = value if type(value) is int else float(value)
            return number if math.isfinite(number) else None
    return None


@transparent
def _track(items: Iterator[_T], total: float | None) -> Iterator[_T]:
    step = context.live().step
    done = 0
    while True:
        if step:
            step.progress = (done, total)
        checkpoint()  # before taking an item, so that a cancel loses none
        try:
            item = next(items)
        except StopIteration:
            return
        yield item
        done += 1


class Queue(queue.Queue[_T]):
    """A ``queue.Queue`` whose waits can be cancelled, on any thread.

    A cancelled ``get`` takes no item, and a cancelled ``put`` adds none.
    """

    __module__ = "nbcancel"

    def get(self, block: bool = True, timeout: float | None = None) -> _T:
        with self.not_empty:
            if block:
                self._wait(self.not_empty, self._qsize, timeout)
            if not self._qsize():
                raise queue.Empty
            if scope := context.live().scope:
                for enclosing in scope.enclosing():
                    enclosing.took_item = True
            self.not_full.notify()
            return self._get()

    def put(self, item: _T, block: bool = True, timeout: float | None = None) -> None:
        with self.not_full:
            # With room there is no wait to cancel, so clean-up code can still hand things over.
            if block and not self._has_room():
                self._wait(self.not_full, self._has_room, timeout)
            if not self._has_room():
                raise queue.Full
            self._put(item)
            self.unfinished_tasks += 1
            self.not_empty.notify()

    def join(self) -> None:
        with self.all_tasks_done:
            self._wait(self.all_tasks_done, lambda: not self.unfinished_tasks, None)

    def _has_room(self) -> bool:
        return self.maxsize <= 0 or self._qsize() < self.maxsize

    def _wait(
        self, condition: threading.Condition, ready: Callable[[], object], timeout: float | None
    ) -> None:
        if timeout is not None and timeout < 0:
            raise ValueError("'timeout' must be a non-negative number")
        end = None if timeout is None else time.monotonic() + timeout
        manager = context.owner()
        while not (manager and manager.is_cancelled):
            left = None if end is None else end - time.monotonic()
            if ready() or (left is not None and left <= 0):
                return
            _wait_once(condition, manager, left)
        condition.notify()  # the wake-up that this waiter got may have been meant for an item
        raise cancellation(manager)


def _wait_once(
    condition: threading.Condition, manager: CancelState | None, timeout: float | None
) -> None:
    if manager is None:
        condition.wait(timeout)
        return
    waiter = threading.get_ident()

    def wake() -> None:
        if threading.get_ident() != waiter:  # which holds the lock, and checks before it waits
            with condition:
                condition.notify_all()

    manager.watch(wake)
    try:
        if not manager.is_cancelled:
            condition.wait(timeout)
    finally:
        manager.unwatch(wake)
