"""Where a value is kept that is no variable of the notebook, but belongs to it all the same."""

from __future__ import annotations

import reprlib
import sys
from typing import Any, NamedTuple

from . import paths, references
from .modules.loaded import registry
from .settings import LIBRARIES

#: A module, and its entry in ``LIBRARIES`` or else "" for its attributes.
Group = tuple[str, str]


class Place(NamedTuple):
    """A library's setting, or an attribute somewhere in a module."""

    module: str
    library: str
    #: The setting's name, or the attribute's path.
    key: Any

    @property
    def group(self) -> Group:
        return self.module, self.library

    def read(self) -> Any:
        """For an attribute. The module must have been imported."""
        return paths.get(sys.modules[self.module], self.key)

    def write(self, value: Any) -> None:
        """The module must have been imported."""
        module = sys.modules[self.module]
        if self.library:
            LIBRARIES[self.library].write(module, self.key, value)
            return
        if (loaded := registry.get(self.module)) is None:
            reference = references.Reference(self.module, self.key)
            references.displaced.setdefault(reference, paths.get(module, self.key))
        elif value is paths.Marker.AS_DEFINED:
            value = loaded.made.get(self.key, paths.ABSENT)
        if paths.get(module, self.key) is not value:
            paths.put(module, self.key, value)

    def __str__(self) -> str:
        return (
            f"{self.library} {self.key}" if self.library else paths.describe(self.module, self.key)
        )


#: A variable's name, or a place.
Name = str | Place


def show(value: object) -> str:
    """A value in a few words."""
    return _short.repr(value)


_short = reprlib.Repr()
_short.maxstring = _short.maxother = 60
