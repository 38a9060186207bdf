"""Replacing other projects' attributes, and putting them back."""

from __future__ import annotations

from typing import Any

_ABSENT = object()


class Patches:
    """A set of replaced attributes, to be undone together."""

    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []

    def replace(self, target: Any, name: str, replacement: Any) -> None:
        """Set an attribute that ``target`` must already have, by itself or by inheritance."""
        if not hasattr(target, name):
            raise AttributeError(f"{getattr(target, '__name__', target)} has no {name!r}")
        original = vars(target).get(name, _ABSENT)
        setattr(target, name, replacement)
        self._made.append((target, name, original, replacement))

    def undo(self) -> None:
        """Put back what is still ours. A hook that somebody has wrapped since stays in place."""
        while self._made:
            target, name, original, replacement = self._made.pop()
            if vars(target).get(name) is not replacement:
                continue
            if original is _ABSENT:
                delattr(target, name)
            else:
                setattr(target, name, original)
