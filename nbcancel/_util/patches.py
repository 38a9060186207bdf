"""Replacing other projects' attributes, and putting them back."""

from __future__ import annotations

import contextlib
from typing import Any

_ABSENT = object()


class Patches(contextlib.ExitStack):
    """Changes to other objects, to be undone together: by ``undo``, or as a ``with`` block ends."""

    def replace(self, target: Any, name: str, replacement: Any) -> None:
        """Set an attribute that ``target`` must already have, by itself or by inheritance."""
        if not hasattr(target, name):
            raise AttributeError(f"{getattr(target, '__name__', target)} has no {name!r}")
        original = vars(target).get(name, _ABSENT)
        setattr(target, name, replacement)
        self.callback(_put_back, target, name, original, replacement)

    def append(self, items: list[Any], item: object) -> None:
        items.append(item)
        self.callback(lambda: items.remove(item) if item in items else None)

    def undo(self) -> None:
        """Put back what is still ours. A hook that somebody has wrapped since stays in place."""
        self.close()


class LikeBuiltin(staticmethod):  # type: ignore[type-arg]
    """A replacement for a function of ``os``. Like that, it pickles, and no class binds it."""

    def __reduce__(self) -> Any:
        import pkgutil

        return pkgutil.resolve_name, (f"os:{self.__func__.__name__}",)


def _put_back(target: Any, name: str, original: Any, replacement: Any) -> None:
    if vars(target).get(name) is not replacement:
        return
    if original is _ABSENT:
        delattr(target, name)
    else:
        setattr(target, name, original)
