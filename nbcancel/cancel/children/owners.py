"""Whose work each thread and asyncio task is doing, and a scope for one when it needs that.

A thread is in ``running`` exactly while ``run_owned`` is ready for ``Cancelled``. A lock would cost
every pool task too much. Instead, entering, leaving and making a scope each change the tables with
no call between check and change, so no other thread can run in between.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from nbcancel._util import Participant, participants
from nbcancel.cancel.context import reset_current, set_current
from nbcancel.cancel.delivery import frames, tasks
from nbcancel.cancel.delivery.scope import Scope
from nbcancel.cancel.errors import Cancelled, StepCancelled
from nbcancel.cancel.state import describe_reason

from .child_work import ChildWork

if TYPE_CHECKING:
    import asyncio

_get_ident = threading.get_ident


class OwnedScope(Scope):
    """The scope of a child thread or task. It is open from the start, and a stopper drives it."""

    children: ChildWork

    def __init__(
        self, work: ChildWork, thread_id: int, task: asyncio.Task[Any] | None = None
    ) -> None:
        super().__init__(work.manager, work.context.step)
        self.children = work
        self.thread_id = thread_id
        self.task = task
        self.on_main_thread = thread_id == threading.main_thread().ident
        self.outer = None
        self.is_open = True

    @property
    def is_cancelled(self) -> bool:
        return self.children.is_cancelling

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

    def _note_waits(self, stack: list[FrameType]) -> None:
        self.children.note_waits(stack)


class Owners(Participant):
    """The owner of each thread and task in this process. The adapters fill the tables."""

    def __init__(self) -> None:
        #: By thread id: whose work each thread is doing, and its scope if it has needed one.
        self.running: dict[int, ChildWork] = {}
        self.scopes: dict[int, OwnedScope] = {}
        #: Threads that are child work as a whole, unlike those of a pool.
        self.threads: dict[threading.Thread, ChildWork] = {}
        #: Whose each asyncio task is. Make a key with ``weakref.ref(task, task_owners.pop)``.
        self.task_owners: dict[weakref.ref[asyncio.Task[Any]], ChildWork] = {}
        #: The event loops that have such tasks.
        self.loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()
        #: Each is offered what the user's code was waiting on, and describes it if it takes it.
        self.claimers: list[Callable[[ChildWork, object], str | None]] = []
        #: Each looks for more of some cancelled work, whenever there may be more.
        self.sweepers: list[Callable[[ChildWork], None]] = []
        self._attaching: dict[asyncio.Task[Any], OwnedScope] = {}
        participants.add(self)

    def claim_thread(self, thread_id: int, work: ChildWork) -> bool:
        """Move a running thread to ``work``. False if it was started outside all steps."""
        if scope := self.of_thread(thread_id):
            scope.children, scope.manager = work, work.manager
            if scope.is_open:
                self.running[thread_id] = work
                return True
        return False

    def of_thread(self, ident: int) -> OwnedScope | None:
        running, scopes = self.running, self.scopes
        if ident not in scopes and (work := running.get(ident)):
            scope = OwnedScope(work, ident)
            if ident in running and running[ident] is work and ident not in scopes:
                scopes[ident] = scope
        return scopes.get(ident)

    def of_task(self, task: asyncio.Task[Any], thread_id: int) -> OwnedScope | None:
        scope: OwnedScope | None = getattr(task, "_nbcancel_scope", None)
        if scope is None and (work := self.task_owners.get(weakref.ref(task))):
            made = OwnedScope(work, thread_id, task)
            scope = self._attaching.setdefault(task, made)  # the stopper may be doing the same
            scope = task._nbcancel_scope = getattr(task, "_nbcancel_scope", scope)  # type: ignore[attr-defined]
            self._attaching.pop(task, None)
        return scope

    def here(self) -> OwnedScope | None:
        """The scope of the owned task, or else of the owned thread, that is calling."""
        task = tasks.current_task()
        return (task and self.of_task(task, _get_ident())) or self.of_thread(_get_ident())

    def after_fork(self, is_snapshot: bool) -> None:
        for table in (self.running, self.scopes):
            for thread_id in set(table) - {_get_ident()}:
                del table[thread_id]
        self.threads.clear()


owned = Owners()
_running, _scopes = owned.running, owned.scopes


def run_owned(
    work: ChildWork, fn: Callable[..., Any], args: Any = (), kwargs: dict[str, Any] | None = None
) -> Any:
    """Call ``fn`` as part of ``work``. A cancel comes out as ``StepCancelled``.

    Unlike ``Cancelled``, that ends no pool thread and no event loop that gets it as a result.
    """
    me, scope = _get_ident(), None
    token = set_current(work.context)
    try:
        try:
            _running[me] = work
            if work.manager.level:
                raise Cancelled
            return fn(*args, **kwargs) if kwargs else fn(*args)
        finally:
            del _running[me]
            if me in _scopes:
                scope = _scopes[me]
                del _scopes[me]
                scope.is_open = False
            reset_current(token)  # one that is still on its way is raised here at the latest
            if scope is not None:
                scope.close()
    except BaseException as error:
        if scope is not None:
            scope.close()
            work = scope.children
        frames.without_our_frames(error)
        told = isinstance(error, Cancelled) or tasks.is_task_cancellation(error)
        if not (told and work.is_cancelling):
            raise
        stopped = StepCancelled(f"the task was cancelled: {describe_reason(work.manager)}")
        raise stopped.with_traceback(error.__traceback__) from None


frames.add_boundary(run_owned.__code__)
