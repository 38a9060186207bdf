"""Cancels the asyncio tasks of some child work, each on its own loop and each once."""

from __future__ import annotations

import concurrent.futures
import contextlib
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from nbcancel.cancel.delivery import tasks
from nbcancel.cancel.delivery.scope import deliveries

from .child_work import ChildWork
from .owners import OwnedScope, owned

if TYPE_CHECKING:
    import asyncio

# A task that another one awaits gets its cancel from that one, if that comes within this time.
_SUPERVISOR_SECONDS = 0.02
# A loop that has not answered for this long is being held by the task that is running.
_HELD_SECONDS = 0.02


class TaskStopper:
    """The part of a ``ChildStopper`` that deals with event loops."""

    def __init__(self, work: ChildWork, note: Callable[[str], None]) -> None:
        self._work = work
        self._note = note
        self._asked_at: dict[asyncio.AbstractEventLoop, float] = {}
        self._first_pass = 0.0
        self._scopes: set[OwnedScope] = set()
        self._given_up: set[asyncio.Task[Any]] = set()

    def stop(self, late: bool, hopeless: bool, blocked_thread: int | None) -> bool:
        """Do what is due, and say whether there is no task left to wait for."""
        gone = True
        for loop in _open_loops():
            if not (mine := self._tasks_on(loop)):
                continue
            thread_id = getattr(loop, "_thread_id", None)
            if thread_id == blocked_thread is not None:
                continue
            silent_for = self._ask(loop)
            if thread_id is None:
                continue  # they are cancelled if the loop ever runs again
            holder = tasks.current_task(loop)
            scope = self._scope(holder, thread_id) if holder in mine and holder else None
            if scope and silent_for > _HELD_SECONDS:
                scope.delivered = scope.has_been_told
                deliveries.add_main_scope(scope)
                scope.attempt()
            stuck = late and silent_for > 0.5 and not (scope and scope.delivered)
            if (hopeless or stuck) and not any(each.is_shielded for each in list(self._scopes)):
                self._give_up(mine)
            else:
                gone = False
        return gone

    def cancel_on_this_thread(self) -> None:
        for loop in _open_loops():
            if getattr(loop, "_thread_id", None) == threading.get_ident():
                self._cancel_all(loop, supervised_too=True)

    def cancel_behind(self, awaited: Iterable[object]) -> None:
        """Cancel the tasks on other threads whose ``run_coroutine_threadsafe`` was awaited."""
        for future in list(awaited):
            if isinstance(future, concurrent.futures.Future) and not future.done():
                callbacks = getattr(future, "_done_callbacks", ())
                if any(getattr(fn, "__module__", "") == "asyncio.futures" for fn in callbacks):
                    future.cancel()

    def close(self) -> None:
        for scope in list(self._scopes):
            if scope.task and not scope.task.get_loop().is_closed():
                with contextlib.suppress(RuntimeError):
                    scope.task.get_loop().call_soon_threadsafe(scope.close)
            deliveries.remove_main_scope(scope)
        self._scopes.clear()
        self._given_up.clear()

    def _tasks_on(self, loop: asyncio.AbstractEventLoop) -> list[asyncio.Task[Any]]:
        pending = sys.modules["asyncio"].all_tasks(loop) - self._given_up
        owners = ((task, owned.task_owners.get(weakref.ref(task))) for task in pending)
        return [task for task, owner in owners if owner and owner.home is self._work]

    def _scope(self, task: asyncio.Task[Any], thread_id: int) -> OwnedScope:
        scope = owned.of_task(task, thread_id)
        assert scope is not None
        self._scopes.add(scope)
        return scope

    def _ask(self, loop: asyncio.AbstractEventLoop) -> float:
        """Have the loop cancel the tasks. Returns how long it has not been getting round to it."""
        now = time.monotonic()
        if loop not in self._asked_at:
            self._asked_at[loop] = now
            with contextlib.suppress(RuntimeError):  # it has just been closed
                loop.call_soon_threadsafe(self._answer, loop, loop.is_running())
        return now - self._asked_at.get(loop, now)

    def _answer(self, loop: asyncio.AbstractEventLoop, will_ask_again: bool) -> None:
        now = time.monotonic()
        self._first_pass = self._first_pass or now
        self._cancel_all(loop, not will_ask_again or now - self._first_pass > _SUPERVISOR_SECONDS)
        del self._asked_at[loop]

    def _cancel_all(self, loop: asyncio.AbstractEventLoop, supervised_too: bool) -> None:
        for task in self._tasks_on(loop):
            scope = self._scope(task, threading.get_ident())
            scope.delivered = scope.has_been_told
            if supervised_too or not getattr(task, "_callbacks", None):
                scope.cancel_task()

    def _give_up(self, left: list[asyncio.Task[Any]]) -> None:
        self._given_up.update(left)
        names = ", ".join(sorted(repr(task.get_name()) for task in left)[:5])
        self._note(
            f"{len(left)} asyncio task(s) left behind, because their event loop does not get to "
            f"end them: {names}. They are cancelled when it runs again."
        )


def _open_loops() -> list[asyncio.AbstractEventLoop]:
    while True:
        with contextlib.suppress(RuntimeError):  # another thread has just added one
            return [loop for loop in owned.loops if not loop.is_closed()]
