"""``on_reset``: a library's own clean-up and start-up."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from typing import TypeVar

from nbcancel._util import Participant, Recovery, participants

_F = TypeVar("_F", bound=Callable[[], object])


class ResetHooks(Participant):
    """The hooks of this process: libraries register theirs before there is any session."""

    def __init__(self) -> None:
        self.registered: dict[Hashable, Callable[[], object]] = {}
        participants.add(self)

    def before_recovery(self, recovery: Recovery) -> None:
        top_level = [key for key in self.registered if isinstance(key, tuple)]
        recovery.carried["hooks"] = [name for module, name in top_level if module == "__main__"]

    def after_recovery(self, recovery: Recovery) -> None:
        """A library registers its hooks again on import, but nothing runs the notebook's cells."""
        for name in recovery.carried.get("hooks", ()):
            if callable(hook := getattr(sys.modules["__main__"], name, None)):
                on_reset(hook)


reset_hooks = ResetHooks()


def on_reset(fn: _F) -> _F:
    """Have ``fn()`` called in this process at every reset, before the workers end.

    If it is a generator, what follows its ``yield`` runs once the devices have started again.
    Defining a top-level function anew, as running its cell again does, replaces the old hook.
    """
    if not callable(fn):
        raise TypeError(f"on_reset needs a function, but got {fn!r}")
    name = getattr(fn, "__qualname__", "")
    is_top_level = name.isidentifier() and name != "_" and hasattr(fn, "__code__")
    reset_hooks.registered[(fn.__module__, name) if is_top_level else id(fn)] = fn
    return fn
