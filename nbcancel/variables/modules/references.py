"""Objects that belong to a module, and so travel by name though pickle would copy them.

A copy of ``rcParams`` sets nothing, and a copy of a sentinel is not the sentinel.
"""

from __future__ import annotations

import importlib
import sys
from typing import Any, NamedTuple

from . import paths
from .paths import ABSENT, Path


class Reference(NamedTuple):
    """Where an object is in a module. It loads as that object."""

    module: str
    path: Path

    def __reduce__(self) -> Any:
        return _resolve, tuple(self)

    def leads_to(self, value: object) -> bool:
        return paths.get(sys.modules.get(self.module), self.path) is value


#: By the object's id, which may have become another object's: ask ``to``.
known: dict[int, Reference] = {}
#: What a module had under a name before this process assigned it on another's behalf.
displaced: dict[Reference, Any] = {}


def to(value: object) -> Reference | None:
    reference = known.get(id(value))
    return reference if reference and reference.leads_to(value) else None


def to_displaced(function: Any) -> Reference | None:
    """For the native function that a patch has replaced and still calls."""
    try:
        module, name = function.__module__, function.__name__
    except Exception:
        return None
    if type(name) is not str or type(module) is not str or module not in sys.modules:
        return None
    if vars(sys.modules[module]).get(name, function) is function:
        return None
    return Reference(module, (name,)) if function.__reduce_ex__(5) == name else None


def _resolve(module: str, path: Path) -> Any:
    reference = Reference(module, path)
    value = paths.get(importlib.import_module(module), path)
    if callable(original := displaced.get(reference)) and hasattr(original, "__name__"):
        return original
    if value is ABSENT:
        raise AttributeError(f"there is no {paths.describe(module, path)}")
    known[id(value)] = reference
    return value
