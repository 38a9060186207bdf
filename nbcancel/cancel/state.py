"""Whether work has been asked to stop, and how hard: the inside of a cancellation manager.

Managers form a graph in which a cancel flows from parents to children. A manager's level only
rises, and a whole subtree is marked under one lock before any callback runs. No foreign code runs
under that lock, so a callback may use any manager freely.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Self

from nbcancel._util import ForkSafeLock, call_and_log, spawn

# Callbacks run before the work is interrupted, but a stuck one must not keep it going.
_CALLBACK_HEAD_START = 0.1


class Level(IntEnum):
    """How hard work has been asked to stop."""

    NONE = 0
    CANCEL = 1
    FORCE = 2
    BREAK_SHIELD = 3


@dataclass(eq=False, repr=False)
class GracePeriods:
    """How many seconds cancelled work gets when nobody is there to press Stop again."""

    grace: float = 2.0
    shield_limit: float = 60.0


class Expired(str):
    """The reason of a manager that was cancelled by a deadline."""


@dataclass(slots=True, eq=False, repr=False)
class _Registration:
    callback: Callable[[], object]
    level: Level
    runner: int | None = None


class _GraphLock(ForkSafeLock):
    """The one lock of all managers."""

    def after_fork(self, is_snapshot: bool) -> None:
        super().after_fork(is_snapshot)
        self.callback_ended = threading.Condition(self.lock)
        #: For each thread in ``deregister_callback``, the thread whose callback it waits for.
        self.waits_for: dict[int, int] = {}


_graph = _GraphLock()


class CancelState:
    """A thread-safe, one-way switch with callbacks. Each is in fact a ``CancellationManager``.

    From ``escalate`` on, the methods are nbcancel's internal interface. ``level`` is read-only.
    """

    def __init__(self, parent: CancelState | None = None) -> None:
        self.level = Level.NONE
        self._reason: Any = None
        #: The work is not interrupted before this monotonic time.
        self.callbacks_due_by = 0.0
        self._registrations: dict[_Registration, None] = {}
        self._watchers: list[Callable[[], object]] = []
        self._parents: list[CancelState] = []
        # Children are held weakly, unless something listens to them: then they are pinned too.
        self._children: weakref.WeakKeyDictionary[CancelState, Level] | None = None
        self._pinned: set[CancelState] = set()
        self._cleanup_manager: Self | None = None
        if parent is not None:
            if not isinstance(parent, CancelState):
                raise TypeError(f"parent must be a CancellationManager or None, not {parent!r}")
            self.follow(parent)

    @property
    def is_cancelled(self) -> bool:
        """Whether the work has been asked to stop. It may not have stopped yet."""
        return self.level > 0

    @property
    def is_forced(self) -> bool:
        """Whether the work's time for cleaning up is over."""
        return self.level >= Level.FORCE

    @property
    def reason(self) -> Any:
        """The reason given with the first cancel."""
        return self._reason

    def start_cancel(self, reason: object = None) -> None:
        """Ask the work to stop, from any thread. Runs the callbacks; does not wait for the work."""
        self.escalate(Level.CANCEL, reason, wait=True)

    def register_callback(
        self, fn: Callable[[], object], *, on_force: bool = False
    ) -> object | None:
        """Have ``fn()`` called once, on some thread, when this is cancelled (or forced).

        Returns a token, or None if that has already happened; ``fn`` is then not called.
        """
        if not callable(fn):
            raise TypeError(f"a callback must be callable, but got {fn!r}")
        registration = _Registration(fn, Level.FORCE if on_force else Level.CANCEL)
        with _graph.lock:
            if self.level >= registration.level:
                return None
            self._registrations[registration] = None
            self._repin()
        return registration

    def deregister_callback(self, token: object | None) -> None:
        """Once this returns, the callback is not running and never will.

        It waits for a running callback, unless that callback is the caller or waits for it.
        """
        if token is None:
            return
        if not isinstance(token, _Registration):
            raise TypeError(f"{token!r} is not a token from register_callback")
        me = threading.get_ident()
        with _graph.lock:
            self._registrations.pop(token, None)
            self._repin()
            while token.runner is not None and not _leads_to(token.runner, me):
                _graph.waits_for[me] = token.runner
                try:
                    _graph.callback_ended.wait()
                finally:
                    del _graph.waits_for[me]

    def __repr__(self) -> str:
        state = f"cancelled: {self._reason!r}" if self.level else "not cancelled"
        return f"<CancellationManager {state}>"

    def escalate(self, level: Level, reason: object = None, *, wait: bool = False) -> None:
        """Raise the subtree to ``level``. Callbacks get a thread of their own unless ``wait``."""
        with _graph.lock:
            marked = self._mark(level, reason)
            due = [(m, r) for m in marked for r in list(m._registrations) if r.level <= level]
            watchers = [watcher for manager in marked for watcher in manager._watchers]
            if due:
                for manager in marked:
                    manager.callbacks_due_by = time.monotonic() + _CALLBACK_HEAD_START
        for watcher in watchers:
            call_and_log(watcher)
        if due and wait:
            _run_callbacks(due, marked)
        elif due:
            spawn("callbacks", _run_callbacks, due, marked)

    def _mark(self, level: Level, reason: object) -> list[CancelState]:
        marked, todo = [], [self]
        while todo:
            manager = todo.pop()
            if manager.level >= level:
                continue
            if not manager.level:
                manager._reason = reason
            manager.level = level
            marked.append(manager)
            if manager._children:
                todo += [child for child, at in list(manager._children.items()) if at <= level]
        return marked

    def follow(self, parent: CancelState, at: Level = Level.CANCEL) -> None:
        """Take on ``parent``'s level whenever that is ``at`` or higher."""
        with _graph.lock:
            if parent._children is None:
                parent._children = weakref.WeakKeyDictionary()
            parent._children[self] = at
            if parent not in self._parents:
                self._parents.append(parent)
            self._repin()
        if parent.level >= at:
            self.escalate(parent.level, parent._reason)

    def detach(self) -> None:
        """Stop following all parents."""
        if not self._parents:
            return
        with _graph.lock:
            parents, self._parents = self._parents, []
            for parent in parents:
                if parent._children is not None:
                    parent._children.pop(self, None)
                if self in parent._pinned:
                    parent._pinned.discard(self)
                    parent._repin()

    def watch(self, watcher: Callable[[], object]) -> None:
        """Call ``watcher``, which must not block, at every rise, and now if there has been one."""
        with _graph.lock:
            self._watchers.append(watcher)
            self._repin()
            cancelled = self.level
        if cancelled:
            watcher()

    def unwatch(self, watcher: Callable[[], object]) -> None:
        with _graph.lock:
            if watcher in self._watchers:
                self._watchers.remove(watcher)
                self._repin()

    def for_cleanup(self) -> Self:
        """The owner of work that is started in answer to a cancel: only a force ends that."""
        if self._cleanup_manager is None:
            manager = type(self)()
            manager.follow(self, Level.FORCE)
            self._cleanup_manager = manager
        return self._cleanup_manager

    def _repin(self) -> None:
        todo = [self] if self._parents else None
        while todo:
            manager = todo.pop()
            listened_to = bool(manager._registrations or manager._watchers or manager._pinned)
            for parent in manager._parents:
                if listened_to != (manager in parent._pinned):
                    parent._pinned ^= {manager}
                    todo.append(parent)


def describe_reason(manager: CancelState) -> str:
    return "the work was cancelled" if manager.reason is None else str(manager.reason)


def _run_callbacks(due: list[tuple[CancelState, _Registration]], marked: list[CancelState]) -> None:
    for manager, registration in due:
        with _graph.lock:
            if registration not in manager._registrations:
                continue
            del manager._registrations[registration]
            manager._repin()
            registration.runner = threading.get_ident()
        call_and_log(registration.callback)
        with _graph.lock:
            registration.runner = None
            _graph.callback_ended.notify_all()
    for manager in marked:
        manager.callbacks_due_by = 0.0


def _leads_to(thread: int | None, me: int) -> bool:
    while thread is not None and thread != me:
        thread = _graph.waits_for.get(thread)
    return thread == me
