"""``on_reset``: a library's own clean-up and start-up."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TypeVar

_F = TypeVar("_F", bound=Callable[[], object])

#: The hooks of this process: libraries register theirs before there is any session.
registered: dict[Hashable, Callable[[], object]] = {}


def on_reset(fn: _F) -> _F:
    """Have ``fn()`` called in this process at every reset, before the workers end.

    If it is a generator, what follows its ``yield`` runs once the devices have started again.
    Defining a top-level function anew, as running its cell again does, replaces the old hook.
    """
    if not callable(fn):
        raise TypeError(f"on_reset needs a function, but got {fn!r}")
    name = getattr(fn, "__qualname__", "")
    is_top_level = name.isidentifier() and name != "_" and hasattr(fn, "__code__")
    registered[(fn.__module__, name) if is_top_level else id(fn)] = fn
    return fn
