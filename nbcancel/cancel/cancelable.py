"""``get_cancelable_function``: any callable, tied to a manager."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from . import context, hooks
from .children import child_work
from .errors import Cancelled
from .manager import CancellationManager, join
from .scope import Scope, cancellation


def make_cancelable(manager: CancellationManager, fn: Callable[..., Any]) -> Callable[..., Any]:
    if not callable(fn):
        raise TypeError(f"get_cancelable_function needs a callable, but got {fn!r}")

    def new_scope() -> Scope:
        if not hooks.are_on():  # there is no session, and installing them for each call is slow
            hooks.acquire()
            weakref.finalize(lifetime, hooks.release)
        return Scope(join(manager, context.owner()))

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
            child_work.settle(scope)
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


def _raise_if_stopped(scope: Scope, error: Exception | None) -> None:
    if scope.was_stopped:
        child_work.settle(scope)
        raise cancellation(scope.manager) from error
