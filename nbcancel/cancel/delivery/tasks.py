"""The little that the core needs of asyncio, without importing it for those who do not use it."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Awaitable, Generator, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

from nbcancel.cancel.errors import Cancelled

from . import frames

if TYPE_CHECKING:
    import asyncio

    from nbcancel.cancel.scope import Scope


def current_task(loop: asyncio.AbstractEventLoop | None = None) -> asyncio.Task[Any] | None:
    """The task that is running on this thread, or on ``loop`` if one is given."""
    module = sys.modules.get("asyncio")
    try:
        task: asyncio.Task[Any] | None = module.current_task(loop) if module else None
    except (RuntimeError, AttributeError):  # no loop here, or asyncio is half imported
        return None
    return task


def is_executing(task: asyncio.Task[Any]) -> bool:
    """A task is also current while asyncio schedules its next turn, where an error would end it."""
    is_current = current_task(task.get_loop()) is task
    return is_current and bool(getattr(task.get_coro(), "cr_running", True))


@functools.cache
def task_cancelled() -> type[Cancelled]:
    """``Cancelled`` for use in a task: a bare ``KeyboardInterrupt`` would end the event loop."""
    import asyncio

    namespace = {"__module__": "nbcancel", "__reduce__": lambda self: (Cancelled, self.args)}
    return type("Cancelled", (Cancelled, asyncio.CancelledError), namespace)


def kind_of_cancelled(scope: Scope | None) -> type[Cancelled]:
    """What to raise here and now, in work that ``scope`` covers."""
    # A cell runs in a task too, but IPython catches what it raises.
    in_cell = scope is not None and any(
        outer.code and outer.task is scope.task for outer in scope.enclosing()
    )
    # Work that runs a whole event loop needs an error that ends the loop, not just one task.
    runs_the_loop = scope is not None and scope.task is not current_task()
    return task_cancelled() if current_task() and not (in_cell or runs_the_loop) else Cancelled


def is_task_cancellation(error: BaseException | None) -> bool:
    module = sys.modules.get("asyncio")
    return module is not None and isinstance(error, module.CancelledError)


def suspended_frames(awaitable: Any) -> Iterator[FrameType]:
    """The frames of a suspended coroutine and of all that it awaits, outermost first."""
    while frame := getattr(awaitable, "cr_frame", None) or getattr(awaitable, "gi_frame", None):
        yield frame
        relayed = frame.f_locals.get("relayed") if frame.f_code.co_name == "relay" else None
        awaitable = (
            relayed
            or getattr(awaitable, "cr_await", None)
            or getattr(awaitable, "gi_yieldfrom", None)
        )


@types.coroutine
def relay(scope: Scope, awaitable: Awaitable[Any], landing: bool) -> Generator[Any, Any, Any]:
    """Await ``awaitable``, turning the scope's cancel of the task into a ``Cancelled``."""
    relayed: Any = awaitable if hasattr(awaitable, "send") else awaitable.__await__()
    resume, value = relayed.send, None
    while True:
        try:
            request = frames.call_interruptibly(resume, value) if landing else resume(value)
        except StopIteration as stop:
            return stop.value
        try:
            resume, value = relayed.send, (yield request)
        except BaseException as error:
            if scope.is_owed and not scope.delivered and is_task_cancellation(error):
                scope.count_as_delivered()  # from a child task that found out first
            ours = scope.delivered and is_task_cancellation(error)
            resume, value = relayed.throw, task_cancelled()(*error.args) if ours else error
