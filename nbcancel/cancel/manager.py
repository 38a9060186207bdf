"""The cancellation manager, as users see it."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from . import context
from .block_scope import BlockScope, cancellation
from .errors import Cancelled
from .state import CancelState

_P = ParamSpec("_P")
_T = TypeVar("_T")


class CancellationManager(CancelState):
    """A thread-safe, one-way switch with callbacks.

    Cancelling a manager cancels its descendants, never its parent or siblings.
    ``with manager:`` makes it the current one for this thread or asyncio task.
    """

    __module__ = "nbcancel"

    def get_cancelable_function(self, fn: Callable[_P, _T]) -> Callable[_P, _T]:
        """Wrap any callable, so that cancelling this manager raises ``Cancelled`` in its calls."""
        if not callable(fn):
            raise TypeError(f"get_cancelable_function needs a callable, but got {fn!r}")
        return _make_cancelable(self, fn)

    def __enter__(self) -> CancellationManager:
        outer = context.live()
        owner = join(self, context.owner()) if outer.scope else self
        context.push(self, self, owner, outer.scope, outer.step, chosen=self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        entered: context.CancelContext | None = context.current()
        while entered and entered.chosen is not self:
            entered = entered.outer
        if entered:
            context.pop(entered)


class AdapterSwitch:
    """Turns the adapters on, which a cancelable function or a ``timeout`` needs with no session."""

    @property
    def is_on(self) -> bool:
        return True

    def acquire(self) -> None:
        """Keep them on until the matching ``release``."""

    def release(self) -> None: ...


class _Adapters:
    #: The adapters are built on this package, so ``nbcancel._api`` hands their switch down.
    #: Until then every manager has come from a session, which has turned them on itself.
    registry = AdapterSwitch()


adapters = _Adapters()


def join(*parents: CancelState | None) -> CancellationManager:
    """A new manager that is cancelled with any of ``parents``."""
    manager = CancellationManager()
    for parent in parents:
        if parent is not None:
            manager.follow(parent)
    return manager


def _make_cancelable(manager: CancellationManager, fn: Callable[..., Any]) -> Callable[..., Any]:
    def new_scope() -> BlockScope:
        if not adapters.registry.is_on:  # no session, and installing them for each call is slow
            adapters.registry.acquire()
            weakref.finalize(lifetime, adapters.registry.release)
        return BlockScope(join(manager, context.owner()))

    def lifetime() -> None:
        """Lives as long as the wrapper, with no cycle that would keep it longer."""

    def call(*args: Any, **kwargs: Any) -> Any:
        scope = new_scope()
        try:
            result = scope.run(fn, *args, **kwargs)
        except Exception as error:
            _raise_if_stopped(scope, error)
            raise
        except Cancelled:
            scope.settle()
            raise
        _raise_if_stopped(scope, None)
        return result

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        scope = new_scope()
        result = await scope.run_async(fn, *args, **kwargs)
        _raise_if_stopped(scope, None)
        return result

    wrapper = call_async if inspect.iscoroutinefunction(fn) else call
    return functools.update_wrapper(wrapper, fn, updated=())


def _raise_if_stopped(scope: BlockScope, error: Exception | None) -> None:
    if scope.was_stopped:
        scope.settle()
        raise cancellation(scope.manager) from error
