"""The scope around a block of code: a cell, a function's step, or ``with timeout():``."""

from __future__ import annotations

import sys
import threading
import types
from collections.abc import Awaitable, Callable, Generator
from types import FrameType
from typing import Any

from nbcancel._util import call_and_log, on_main_thread

from . import context
from .children import lookup
from .children.awaited import is_chosen_wait
from .children.owners import owned
from .children.stopper import ChildStopper
from .deadline import main_thread_deadlines
from .delivery import frames, tasks
from .delivery.scope import Scope, deliveries, new_error
from .delivery.signals import private_signal
from .errors import Cancelled
from .state import CancelState, Level


class BlockScope(Scope):
    """A scope that is opened and closed on the thread or task that does the work.

    If it was cancelled, call ``settle`` once it has closed, to wait for what it had started.
    """

    _layer: context.CancelContext | None = None

    def open(self) -> None:
        outer = context.live()
        self.thread_id = threading.get_ident()
        self.task = tasks.current_task()
        self.on_main_thread = on_main_thread()
        same_thread = outer.scope is not None and outer.scope.thread_id == self.thread_id
        self.outer = outer.scope if same_thread or not outer.scope else owned.here()
        if self.outer:
            self.outer.inner.append(self)
        if self.step and self.step.manager is self.manager:
            self.step.scope = self
        self.step = self.step or outer.step
        if self.on_main_thread:
            private_signal.listen(deliveries.on_signal)
            deliveries.main_scopes.append(self)
            if main_thread_deadlines:  # which may be older than the handler
                private_signal.refresh_alarm()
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
            self.outer.inner.remove(self)
        self._stop_delivering()
        if self.task:
            for _ in range(self.task_cancels):
                self.task.uncancel()
        if self.children:
            lookup.hand_on(self)

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Open the scope, call ``fn`` and close it."""
        self.open()
        try:
            self.raise_if_owed()
            return frames.call_interruptibly(fn, *args, **kwargs)
        except KeyboardInterrupt as error:
            if type(error) is KeyboardInterrupt and self.children:  # Ctrl-C in a script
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
            return await self.relay(fn(*args, **kw), boundary=True)
        finally:
            self.close()

    @types.coroutine
    def relay(self, awaitable: Awaitable[Any], *, boundary: bool) -> Generator[Any, Any, Any]:
        """Await ``awaitable``, turning our cancel of the task into a ``Cancelled``."""
        relayed: Any = awaitable if hasattr(awaitable, "send") else awaitable.__await__()
        resume, value = relayed.send, None
        while True:
            try:
                request = frames.call_interruptibly(resume, value) if boundary else resume(value)
            except StopIteration as stop:
                return stop.value
            try:
                resume, value = relayed.send, (yield request)
            except BaseException as error:
                if self.is_owed and not self.delivered and tasks.is_task_cancellation(error):
                    self.count_as_delivered()  # from a child task that found out first
                ours = self.delivered and tasks.is_task_cancellation(error)
                resume = relayed.throw
                value = tasks.task_cancelled()(*error.args) if ours else error

    def settle(self) -> None:
        """Wait until what the cancelled work started is gone, or has been reported."""
        if stopper := _stopper_of(self):
            stopper.note_blocked_thread()
            while not stopper.finished.is_set():
                try:
                    stopper.finished.wait()
                except KeyboardInterrupt as error:
                    if type(error) is KeyboardInterrupt:  # Ctrl-C in a script
                        self.manager.escalate(Level.FORCE)

    async def settle_async(self) -> None:
        """``settle`` for a scope whose event loop must keep running meanwhile."""
        import asyncio  # slow to import, and few scripts need it

        own, pause = _stopper_of(self), 0.001
        # The loop may stop after this, so the tasks of the scopes around must have ended too.
        around = [] if owned.here() else [s for s in self.enclosing() if not s.is_shielded]
        others = [stopper for stopper in map(_stopper_of, around) if stopper]
        while (own and not own.finished.is_set()) or not all(s.tasks_are_gone for s in others):
            await asyncio.sleep(pause)
            pause = min(0.02, pause * 1.2)

    def kill_processes(self) -> None:
        """Kill the processes of a scope that will never close. Any thread may call this."""
        for root in filter(None, map(lookup.started_by, (self, *self.nested()))):
            for work in (root, *root.protected.values()):
                for member in list(work.members.values()):
                    call_and_log(member.kill)

    def _note_waits(self, stack: list[FrameType]) -> None:
        if self.children or any(map(is_chosen_wait, stack)):
            lookup.ensure(self).note_waits(stack)


def _stopper_of(scope: Scope) -> ChildStopper | None:
    work = lookup.started_by(scope)
    if work is None or work.trigger is None:
        return None
    work.wake_stopper()
    return work.stopper if isinstance(work.stopper, ChildStopper) else None


def cancellation(manager: CancelState) -> Cancelled:
    """The exception for code that has found out by itself that ``manager`` is cancelled."""
    scope = scope_here()
    if scope:
        scope.prepare(frames.outwards(sys._getframe()))
    return new_error(manager, scope)


def scope_here() -> Scope | None:
    """The innermost scope of this very thread or task. An inherited context may show another's."""
    task = tasks.current_task()
    for scope in (context.live().scope, owned.here()):
        if scope and scope.thread_id == threading.get_ident() and scope.task is task:
            return scope
    return None
