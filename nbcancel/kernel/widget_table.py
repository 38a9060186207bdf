"""Retries ipywidgets' walks of its table of widgets, which has no lock against our threads."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from nbcancel._util import Patches
from nbcancel.cancel import transparent

_MOST_TRIES = 20


def retried(walk: Callable[..., Any]) -> Callable[..., Any]:
    """``walk``, begun again if another thread makes or closes a widget meanwhile."""

    @functools.wraps(walk)
    @transparent
    def walk_until_undisturbed(*args: Any, **kwargs: Any) -> Any:
        for _ in range(_MOST_TRIES):
            with contextlib.suppress(RuntimeError):
                return walk(*args, **kwargs)
        return walk(*args, **kwargs)

    return walk_until_undisturbed


def guard(widget_class: Any) -> Patches:
    """Let a cell export all widgets while a panel is being drawn."""
    patches, walk = Patches(), retried(widget_class.get_manager_state)
    patches.replace(widget_class, "get_manager_state", staticmethod(walk))
    return patches
