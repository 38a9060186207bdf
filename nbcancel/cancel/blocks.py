"""``with shield():`` and ``with timeout(...):``."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

from nbcancel._util import Duration, parse_timeout

from . import context
from .block_scope import BlockScope, cancellation
from .children.lookup import end_protection
from .children.owners import owned
from .deadline import Deadline
from .delivery import tasks
from .delivery.frames import without_our_frames
from .errors import Cancelled, DeadlineExceeded
from .manager import CancellationManager, adapters, join
from .state import GracePeriods, Level


class shield:
    """Defer cancels, and a second Stop, until the block ends.

    A third Stop, the Force stop button and ``force=True`` break it. A deadline waits for it
    no longer than the session's ``shield_limit``.
    """

    __module__ = "nbcancel"

    def __enter__(self) -> None:
        outer = context.live()
        self._outer_owner = context.owner()
        self._manager = manager = CancellationManager()
        if self._outer_owner:
            self._manager.follow(self._outer_owner, Level.BREAK_SHIELD)
        here = outer.scope is not None and outer.scope.thread_id == threading.get_ident()
        self._scopes = list(outer.scope.enclosing()) if outer.scope and here else []
        # An owned task, or a thread that runs in a copied context, is not in its own layer.
        self._child = owned.here() if outer.scope else None
        if self._child and self._child not in self._scopes:
            self._scopes.append(self._child)
        for scope in self._scopes:
            scope.shields += 1
        self._steps = list(outer.step.lineage()) if outer.step else []
        for step in self._steps:
            step.set_shielded(self, True)
        self._layer = context.push(outer.visible, manager, manager, outer.scope, outer.step)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        context.pop(self._layer)
        for scope in self._scopes:
            scope.shields -= 1
        for step in self._steps:
            step.set_shielded(self, False)
        if self._outer_owner:
            end_protection(self._layer.scope, self._manager)
            self._manager.follow(self._outer_owner)
        try:
            for scope in self._scopes:
                if error is None and scope.task is tasks.current_task():
                    scope.raise_if_owed()
            child, owner = self._child, self._outer_owner
            # Tasks that take turns in shields would otherwise hold their cell's cancel for ever.
            due = child and child.task and not (child.shields or child.has_been_told)
            if due and error is None and owner and owner.is_cancelled:
                raise cancellation(owner)
        finally:
            for scope in self._scopes:
                scope.attempt()


class timeout:
    """Cancel the block when ``duration`` is over, and raise ``DeadlineExceeded`` once it stops.

    It can only shorten a deadline around it. None and 0 mean never.
    """

    __module__ = "nbcancel"

    def __init__(self, duration: Duration | None) -> None:
        self._seconds = parse_timeout(duration)
        self._scope: BlockScope | None = None

    def __enter__(self) -> CancellationManager:
        if self._scope is not None:
            raise RuntimeError("this timeout is in use already: make one for each block")
        self._holds_adapters = context.live().scope is None
        if self._holds_adapters:  # there may be no session
            adapters.registry.acquire()
        self._outer_owner = context.owner()
        manager = join(self._outer_owner)
        self._scope = scope = BlockScope(manager)
        scope.open()
        grace_periods = scope.step.grace_periods if scope.step else GracePeriods()
        self._deadline = Deadline(manager, self._seconds, grace_periods) if self._seconds else None
        return manager

    def _exit(self, error: BaseException | None) -> None:
        scope, self._scope = self._scope, None
        assert scope is not None
        scope.close()
        try:
            if scope.manager.is_cancelled:
                scope.settle()
        finally:
            if self._deadline:
                self._deadline.lift()
            if self._holds_adapters:
                adapters.registry.release()
        if not self._deadline or scope.manager.reason is not self._deadline.reason:
            return
        if self._outer_owner and self._outer_owner.is_cancelled:
            raise cancellation(self._outer_owner) from error
        if isinstance(error, SystemExit | GeneratorExit) or type(error) is KeyboardInterrupt:
            return
        if error is not None or scope.was_stopped:
            cause = error and without_our_frames(error)
            raise DeadlineExceeded(str(self._deadline.reason)) from cause

    if TYPE_CHECKING:

        def __exit__(self, *exc_info: object) -> None: ...

    else:

        class _Exit:
            def __get__(self, block, owner=None):
                if block is None:
                    return lambda block, kind, error, traceback: block._exit(error)
                return _exit_that_always_runs(block._exit)

        __exit__ = _Exit()


def _exit_that_always_runs(finish: Callable[[BaseException | None], None]) -> Callable[..., Any]:
    """An ``__exit__`` that an asynchronous exception cannot skip.

    One sent during a block's last operation, such as ``a @ b``, is raised on entering the next
    Python function, before any ``try`` in it. Resuming a generator enters *inside* a ``try``, and
    ``max`` is a C function that feeds one the three arguments and returns the first item, False.
    """

    def receive() -> Generator[int, Any, None]:
        late = None
        try:
            yield 0
        except Cancelled as cancelled:
            late = cancelled
        yield 0
        error = yield 0
        yield 0
        finish(error or late)
        if late and not error:
            raise late
        yield 0

    receiver = receive()
    next(receiver)
    return functools.partial(max, False, key=receiver.send)
