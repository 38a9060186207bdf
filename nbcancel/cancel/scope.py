"""Delivers a manager's cancel to the thread or asyncio task that does the work.

Invariant: while a scope is open and no shield covers it, a cancel raises ``Cancelled`` in it
exactly once, a force raises it again and again, and nothing is raised once it has closed.

Raising blindly would land in nbcancel's own code, in an event loop or in the next cell. So every
attempt first looks at the stack, and the clock repeats the attempt until one succeeds.

Gaps: nothing reaches native code before it returns, and only the main thread can be woken from
``sleep`` or a socket.
"""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from nbcancel._util import call_and_log, clock, on_main_thread

from . import context, deadline, hooks
from .children.awaited import name_of
from .deadline import GracePeriods
from .delivery import alarm, frames, interrupts, tasks
from .delivery.loop_breaker import LoopBreaker, raise_on_return
from .errors import Cancelled
from .manager import CancellationManager, Level, describe_reason

if TYPE_CHECKING:
    from nbcancel.steps import Step

    from .children.child_work import ChildWork

_REPEAT_SECONDS = 0.05
_FRAGILE_SECONDS = 0.1

#: Each is told when a scope is owed a ``Cancelled``, before that is sent. They must not block.
owed_hooks: list[Callable[[Scope], None]] = []
#: Each is shown the error that the main thread's signal handler is about to raise.
raise_hooks: list[Callable[[FrameType, Cancelled], None]] = []
#: (module, function) of library code that eats an interrupt which was meant for its caller too.
swallowers: set[tuple[str, str]] = set()

_main_scopes: list[Scope] = []
_in_flight: dict[int, Scope] = {}
_release_when_idle = False


class Scope:
    """A stretch of work on one thread or task. Open and close it there."""

    def __init__(self, manager: CancellationManager, step: Step | None = None) -> None:
        self.manager = manager
        self.step = step
        self.is_open = False
        self.delivered = False
        self.took_item = False
        self.shields = 0
        self.task_cancels = 0
        # Code that proves the scope is running when a nested event loop hides its task.
        self.code: CodeType | None = None
        self.last_raised = 0.0
        self.family: ChildWork | None = None
        self._inner: list[Scope] = []
        self._held_until = 0.0
        self._owed_since = 0.0
        self._sent_at = 0.0
        self._retry: clock.Timer | None = None
        self._ejector: LoopBreaker | None = None
        self._layer: context.CancelContext | None = None

    def open(self) -> None:
        outer = context.live()
        self.thread_id = threading.get_ident()
        self.task = tasks.current_task()
        self.on_main_thread = on_main_thread()
        same_thread = outer.scope is not None and outer.scope.thread_id == self.thread_id
        self.outer = outer.scope if same_thread or not outer.scope else hooks.owned_work_here()
        if self.outer:
            self.outer._inner.append(self)
        if self.step and self.step.manager is self.manager:
            self.step.scope = self
        self.step = self.step or outer.step
        if self.on_main_thread:
            interrupts.listen(lambda _, frame: deliver_on_main_thread(frame))
            _main_scopes.append(self)
            if deadline.on_main_thread:  # which may be older than the handler
                alarm.refresh()
        self.is_open = True
        self._layer = context.push(self.manager, self.manager, self.manager, self, self.step)
        self.manager.watch(self.attempt)

    def close(self) -> None:
        self.is_open = False
        layer, self._layer = self._layer, None
        if layer is None:
            return
        context.pop(layer)
        if self.step and self.step.scope is self:
            self.step.scope = None
        self.manager.unwatch(self.attempt)
        if self.outer:
            self.outer._inner.remove(self)
        self._stop_delivering()
        if self.task:
            for _ in range(self.task_cancels):
                self.task.uncancel()
        if self.family:
            self.family.scope_closed(self)

    def listen_on_main_thread(self) -> None:
        if self.on_main_thread and self not in _main_scopes:
            _main_scopes.append(self)

    def stop_listening_on_main_thread(self) -> None:
        with contextlib.suppress(ValueError):
            _main_scopes.remove(self)
            if alarm.is_set:
                alarm.refresh()
            if _release_when_idle:
                release_signal()

    def _stop_delivering(self) -> None:
        self._stop_tracing()
        self.stop_listening_on_main_thread()

    def _stop_tracing(self) -> None:
        if ejector := self._ejector:
            self._ejector = None
            ejector.remove()

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Open the scope, call ``fn`` and close it."""
        self.open()
        try:
            self.raise_if_owed()
            return frames.call_interruptibly(fn, *args, **kwargs)
        except KeyboardInterrupt as error:
            if type(error) is KeyboardInterrupt and self.family:  # Ctrl-C in a script
                self.is_open = False
                self.manager.escalate(Level.CANCEL, "interrupted")
            raise
        finally:
            self.is_open = False
            try:
                self.close()
            except Cancelled:  # sent during the work's last operation, raised on entering close()
                self.close()
                raise

    async def run_async(self, fn: Callable[..., Awaitable[Any]], /, *args: Any, **kw: Any) -> Any:
        """Open the scope, await ``fn(...)`` and close it."""
        self.open()
        try:
            self.raise_if_owed()
            return await self.relay(fn(*args, **kw), landing=True)
        finally:
            self.close()

    def relay(self, awaitable: Awaitable[Any], *, landing: bool) -> Awaitable[Any]:
        """``awaitable``, in which our cancel of the task is also a ``Cancelled``."""
        return tasks.relay(self, awaitable, landing)

    @property
    def is_cancelled(self) -> bool:
        return self.manager.level > 0

    @property
    def grace(self) -> float:
        return (self.step.grace_periods if self.step else GracePeriods()).grace

    @property
    def is_shielded(self) -> bool:
        return self.shields > 0 and self.manager.level < Level.BREAK_SHIELD

    @property
    def is_owed(self) -> bool:
        """Whether ``Cancelled`` should be raised in the work."""
        level = self.manager.level
        wanted = level >= Level.FORCE or (level > 0 and not self.delivered)
        return wanted and self.is_open and not self.is_shielded

    @property
    def was_stopped(self) -> bool:
        """Whether work that ended normally counts as cancelled.

        It does not if it took an item from a queue and got away: that item would be lost.
        """
        return self.manager.level > 0 and (self.delivered or not self.took_item)

    @property
    def blocked_for(self) -> float:
        """How long an exception sent to the thread has been waiting for it to run Python."""
        return time.monotonic() - self._sent_at if self._sent_at else 0.0

    def enclosing(self) -> Iterator[Scope]:
        """This scope and the open ones around it on its thread."""
        scope: Scope | None = self
        while scope is not None:
            if scope.is_open:
                yield scope
            scope = scope.outer

    def raise_if_owed(self) -> None:
        if self.is_owed:
            raise self._error(sys._getframe())

    def count_as_delivered(self) -> None:
        """Note that the work has been told some other way, so that it is not told twice."""
        self._mark_delivered(list(frames.outwards(interrupts.top_frame(self.thread_id))))

    def deliver_again(self) -> None:
        """The ``Cancelled`` that was raised has not reached the work after all."""
        self.delivered = False
        self.attempt()

    def hold_off(self, seconds: float) -> None:
        """Send nothing for a while, because an adapter is about to raise the error itself."""
        self._held_until = time.monotonic() + seconds
        if _in_flight.get(self.thread_id) is self:
            interrupts.withdraw_async_error(self.thread_id)
            if _in_flight.pop(self.thread_id, None):
                self._sent_at = 0.0
        clock.call_later(seconds, self.attempt)

    def attempt(self) -> None:
        """Try to deliver what is owed, and go on trying. Any thread may call this."""
        if self._retry:
            self._retry.cancel()
        if not self.is_owed:
            return
        now = time.monotonic()
        self._owed_since = self._owed_since or now
        for hook in owed_hooks:
            call_and_log(hook, self)
        if self._is_due(now):
            self._send()
        if self.is_owed and not self._sent_at:
            delay = min(_REPEAT_SECONDS, 0.001 + (now - self._owed_since) / 8)
            self._retry = clock.call_later(delay, self.attempt)

    def _is_due(self, now: float) -> bool:
        pause_ends = max(self.last_raised + _REPEAT_SECONDS, self._held_until)
        return now >= max(self.manager.callbacks_due_by, pause_ends)

    def _send(self) -> None:
        if self.task:
            with contextlib.suppress(RuntimeError):  # its loop is closed
                self.task.get_loop().call_soon_threadsafe(self._cancel_task)
        if self.on_main_thread and interrupts.signal_main_thread():
            return
        if self._sent_at or self.thread_id == threading.get_ident():
            return
        raise_in_thread = interrupts.async_raiser()
        frame = interrupts.top_frame(self.thread_id)
        if frame is None or not self._may_raise_at(frame):
            return
        wake = interrupts.waker(frame)
        now = time.monotonic()
        unmoved = interrupts.top_frame(self.thread_id) is frame
        # No call stands between this check and the raise, so the thread cannot run in between.
        if unmoved and self.is_open and self.thread_id not in _in_flight:
            _in_flight[self.thread_id] = self
            self._sent_at = now
            raise_in_thread(self.thread_id, _Incoming)
            interrupts.calm_interpreter()
            if wake:
                wake()

    def _may_raise_at(self, frame: FrameType) -> bool:
        if not (self.is_owed and self._is_interruptible(frame) and self._is_running_at(frame)):
            return False
        if frames.is_asking_after_a_thread(frame):
            return False
        patient = time.monotonic() - max(self._owed_since, self.last_raised) < _FRAGILE_SECONDS
        return not (patient and frames.is_fragile(frame))

    def _is_interruptible(self, frame: FrameType) -> bool:
        return frames.is_interruptible(frame)

    def _is_its_cancel(self, handled: BaseException | None) -> bool:
        """Whether the work is handling an error that a quicker party raised for this cancel."""
        return type(handled) is KeyboardInterrupt  # from a library with a handler of its own

    def _is_running_at(self, frame: FrameType) -> bool:
        if self.task is None or tasks.is_executing(self.task):
            return True
        return any(outer.f_code is self.code for outer in frames.outwards(frame))

    def _cancel_task(self) -> None:
        due = time.monotonic() >= self.last_raised + _REPEAT_SECONDS
        if self.task and self.is_owed and due and not self._is_running_at(sys._getframe()):
            self._prepare(list(tasks.suspended_frames(self.task.get_coro()))[::-1])
            self.task_cancels += 1
            self.task.cancel(describe_reason(self.manager))

    def _error(self, frame: FrameType | None) -> Cancelled:
        """The exception to raise now, on the scope's own thread."""
        self._prepare(frames.outwards(frame))
        return _new_error(self.manager, self)

    def _prepare(self, stack: Iterable[FrameType]) -> None:
        stack = list(stack)
        self._mark_delivered(stack)
        if self.manager.is_forced and self.is_open:
            self._ejector = self._ejector or LoopBreaker(self._error_at_jump)
            self._ejector.trace(frames.of_the_work(stack))
            return
        self._stop_tracing()
        if eaters := [frame for frame in stack if name_of(frame) in swallowers]:
            raise_on_return(eaters[-1], lambda: _new_error(self.manager, self))

    def _note_miss(self, frame: FrameType, now: float) -> None:
        if (
            self.is_owed
            and now - self._owed_since > _REPEAT_SECONDS / 2
            and self._is_running_at(frame)
        ):
            self._ejector = self._ejector or LoopBreaker(self._error_at_jump)
            if self._ejector.keeps_missing(frame):
                self._ejector.trace(frames.of_the_work(list(frames.outwards(frame))))

    def _mark_delivered(self, stack: list[FrameType]) -> None:
        for scope in (*self.enclosing(), *self._nested()):
            if scope.is_cancelled and not scope.is_shielded and scope.task is self.task:
                if not scope.delivered:
                    hooks.note_waits(scope, stack)
                scope.delivered = True
                scope.last_raised = time.monotonic()

    def _nested(self) -> Iterator[Scope]:
        for scope in list(self._inner):
            yield scope
            yield from scope._nested()

    def _error_at_jump(self, frame: FrameType) -> Cancelled | None:
        if not self._may_raise_at(frame):
            return None
        return _new_error(self.manager, self) if self.delivered else self._error(frame)


class _Incoming(Cancelled):
    """Only a class can be sent to a thread. Python calls it there, to get the real exception."""

    def __new__(cls, *args: object) -> Any:
        scope = _in_flight.pop(threading.get_ident(), None)
        if scope is None:
            return args[0] if args and isinstance(args[0], Cancelled) else Cancelled()
        scope._sent_at = 0.0
        error = scope._error(sys._getframe())
        scope.attempt()
        return error


def cancellation(manager: CancellationManager) -> Cancelled:
    """The exception for code that has found out by itself that ``manager`` is cancelled."""
    scope = scope_here()
    if scope:
        scope._prepare(frames.outwards(sys._getframe()))
    return _new_error(manager, scope)


def scope_here() -> Scope | None:
    """The innermost scope of this very thread or task. An inherited context may show another's."""
    task = tasks.current_task()
    for scope in (context.live().scope, hooks.owned_work_here()):
        if scope and scope.thread_id == threading.get_ident() and scope.task is task:
            return scope
    return None


def deliver_on_main_thread(frame: FrameType | None) -> None:
    """Raise what is owed, if ``frame`` may be interrupted. For signal handlers."""
    try:
        _raise_what_is_owed(frame)
    finally:
        alarm.refresh()  # the clock's next attempt might never get the GIL


def _raise_what_is_owed(frame: FrameType | None) -> None:
    now = time.monotonic()
    for scope in _main_scopes[::-1]:
        if frame is None or not scope._is_due(now):
            continue
        if not scope._may_raise_at(frame):
            scope._note_miss(frame, now)
            continue
        if scope._is_its_cancel(sys.exception()) and not scope.manager.is_forced:
            scope.count_as_delivered()
            continue
        error = scope._error(frame)
        for hook in raise_hooks:
            call_and_log(hook, frame, error)
        raise error


def release_signal() -> None:
    """Give the private signal back as soon as the main thread is in no scope."""
    global _release_when_idle
    _release_when_idle = bool(_main_scopes) or not on_main_thread()
    if not _release_when_idle:
        interrupts.stop_listening(alarm.refresh)


def _new_error(manager: CancellationManager, scope: Scope | None) -> Cancelled:
    return tasks.kind_of_cancelled(scope)(describe_reason(manager))


def _forget_scopes() -> None:
    _main_scopes.clear()
    _in_flight.clear()


alarm.wishes.append(lambda: 0 if any(scope.is_owed for scope in _main_scopes[:]) else math.inf)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_scopes)
