"""Scopes for the threads and asyncio tasks of a family, made only when one is needed.

Invariant: a thread is in ``running`` exactly while ``run_owned`` is ready for ``Cancelled``.
Entering, leaving and attaching each change these tables with no call between check and change,
so no other thread can run in between. A lock would cost every pool task too much.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from nbcancel.cancel import context
from nbcancel.cancel.delivery import frames, tasks
from nbcancel.cancel.errors import Cancelled, StepCancelled
from nbcancel.cancel.manager import CancellationManager, describe_reason
from nbcancel.cancel.scope import Scope

if TYPE_CHECKING:
    import asyncio

    from nbcancel.steps import Step

    from .child_work import ChildWork

#: By thread id: whose work each thread is doing.
running: dict[int, ChildWork] = {}
#: Threads that are their family's as a whole, unlike those of a pool.
threads: dict[threading.Thread, ChildWork] = {}
#: Whose each asyncio task is. Make a key with ``weakref.ref(task, task_owners.pop)``.
task_owners: dict[weakref.ref[asyncio.Task[Any]], ChildWork] = {}
#: The event loops that have such tasks.
loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()

_scopes: dict[int, OwnedScope] = {}
_attaching: dict[asyncio.Task[Any], OwnedScope] = {}
_get_ident = threading.get_ident
_set_layer = context._current.set
_reset_layer = context._current.reset


class OwnedScope(Scope):
    """Open from the start. It does not watch its manager: the family's reaper drives it."""

    family: ChildWork

    def __init__(
        self, family: ChildWork, thread_id: int, task: asyncio.Task[Any] | None = None
    ) -> None:
        super().__init__(family.manager, family.layer.step)
        self.family = family
        self.thread_id = thread_id
        self.task = task
        self.on_main_thread = thread_id == threading.main_thread().ident
        self.outer = None
        self.is_open = True

    @property
    def is_cancelled(self) -> bool:
        return self.family.is_doomed

    @property
    def has_been_told(self) -> bool:
        """Whoever awaits a task passes a cancel on to it, and that one counts."""
        return self.delivered or bool(self.task and self.task.cancelling())

    def close(self) -> None:
        self.is_open = False
        self._stop_delivering()

    def _is_its_cancel(self, handled: BaseException | None) -> bool:
        # The scope around an event loop raises in whichever task holds that loop.
        return super()._is_its_cancel(handled) or bool(self.task and isinstance(handled, Cancelled))

    def _is_interruptible(self, frame: FrameType) -> bool:
        task_frame = getattr(self.task.get_coro(), "cr_frame", None) if self.task else None
        if task_frame and task_frame not in frames.outwards(frame):
            return False  # in the event loop's own code
        return frames.is_interruptible(frame, task_frame)


class ChildContext(context.CancelContext):
    """The one layer that all threads of a family share."""

    __slots__ = ("family",)

    def __init__(self, family: ChildWork, visible: CancellationManager, step: Step | None) -> None:
        self.family = family
        self.visible = visible
        self.checked = self.owner = family.manager
        self.step = step
        self.chosen = None
        self.outer = context.NOTHING

    @property
    def scope(self) -> Scope | None:  # type: ignore[override]
        starter = self.family.scope
        return starter and (of_thread(_get_ident()) or starter)

    def clear(self) -> None:
        self.step = None
        if not self.family.manager.level:  # a thread that was left behind stays cancelled
            self.visible = self.checked = self.owner = None


def run_owned(
    family: ChildWork, fn: Callable[..., Any], args: Any = (), kwargs: dict[str, Any] | None = None
) -> Any:
    """Call ``fn`` as ``family``'s work. A cancel comes out as ``StepCancelled``.

    Unlike ``Cancelled``, that ends no pool thread and no event loop that gets it as a result.
    """
    me, scope = _get_ident(), None
    token = _set_layer(family.layer)
    try:
        try:
            running[me] = family
            if family.manager.level:
                raise Cancelled
            return fn(*args, **kwargs) if kwargs else fn(*args)
        finally:
            del running[me]
            if me in _scopes:
                scope = _scopes[me]
                del _scopes[me]
                scope.is_open = False
            _reset_layer(token)  # one that is still on its way is raised here at the latest
            if scope is not None:
                scope.close()
    except BaseException as error:
        if scope is not None:
            scope.close()
            family = scope.family
        frames.without_our_frames(error)
        told = isinstance(error, Cancelled) or tasks.is_task_cancellation(error)
        if not (told and family.is_doomed):
            raise
        stopped = StepCancelled(f"the task was cancelled: {describe_reason(family.manager)}")
        raise stopped.with_traceback(error.__traceback__) from None


frames.add_boundary(run_owned.__code__)


def claim_thread(thread_id: int, family: ChildWork) -> bool:
    """Move a running thread to ``family``. False if it was started outside all steps."""
    if scope := of_thread(thread_id):
        scope.family, scope.manager = family, family.manager
        if scope.is_open:
            running[thread_id] = family
            return True
    return False


def of_thread(thread_id: int) -> OwnedScope | None:
    scope = _scopes.get(thread_id)
    if scope is None and (family := running.get(thread_id)):
        scope = OwnedScope(family, thread_id)
        if thread_id in running and running[thread_id] is family and thread_id not in _scopes:
            _scopes[thread_id] = scope
        return _scopes.get(thread_id)
    return scope


def of_task(task: asyncio.Task[Any], thread_id: int) -> OwnedScope | None:
    scope: OwnedScope | None = getattr(task, "_nbcancel_scope", None)
    if scope is None and (family := task_owners.get(weakref.ref(task))):
        made = OwnedScope(family, thread_id, task)
        scope = _attaching.setdefault(task, made)  # the reaper may be doing the same
        scope = task._nbcancel_scope = getattr(task, "_nbcancel_scope", scope)  # type: ignore[attr-defined]
        _attaching.pop(task, None)
    return scope


def here() -> OwnedScope | None:
    """The scope of the owned task, or else of the owned thread, that is calling."""
    task = tasks.current_task()
    return (task and of_task(task, _get_ident())) or of_thread(_get_ident())


def _forget_other_threads() -> None:
    for table in (running, _scopes):
        for thread_id in set(table) - {_get_ident()}:
            del table[thread_id]
    threads.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
