"""The way from a module to something in it, such as ``Model.layers`` or ``CONFIG["rate"]``."""

from __future__ import annotations

import contextlib
import enum
import importlib
import sys
from typing import Any, NamedTuple

from nbcancel._util import suppress_and_log

#: Each step is an attribute's name, an item's key in a tuple, or one of the two below.
Path = tuple[Any, ...]
#: As a last step: what a list or a set holds, which is then replaced in place.
CONTENTS = ()
#: As a last step: what has been registered with a ``functools.singledispatch`` function.
OVERLOADS = "registry.items()"


class Marker(enum.Enum):
    """What a path has in place of a value."""

    ABSENT = "not set"
    AS_DEFINED = "as its file defines it"

    def __repr__(self) -> str:
        return self.value


ABSENT = Marker.ABSENT


def get(owner: Any, path: Path) -> Any:
    try:
        for step in path:
            owner = _step(owner, step)
    except (AttributeError, LookupError, TypeError, ValueError):  # the last is an empty cell's
        return ABSENT
    return owner


def _step(owner: Any, step: Any) -> Any:
    if step == CONTENTS:
        return (frozenset if isinstance(owner, set) else tuple)(owner)
    if step == OVERLOADS:
        return {cls: each for cls, each in owner.registry.items() if cls is not object}
    if type(step) is tuple:
        if isinstance(owner, dict) and step[0] not in owner:  # a defaultdict would add it
            raise KeyError(step[0])
        return owner[step[0]]
    return vars(owner)[step] if isinstance(owner, type) else getattr(owner, step)


def put(root: Any, path: Path, value: Any) -> None:
    owner, step = get(root, path[:-1]), path[-1]
    if value is ABSENT:
        with contextlib.suppress(AttributeError, LookupError, TypeError):
            owner.__delitem__(step[0]) if type(step) is tuple else delattr(owner, step)
    elif owner is ABSENT:
        raise AttributeError(f"there is no {describe('', path[:-1])[1:]}")
    elif step == CONTENTS:
        owner.clear()
        (owner.update if isinstance(owner, set) else owner.extend)(value)
    elif step == OVERLOADS:
        for cls, function in value.items():
            owner.register(cls, function)
    elif type(step) is tuple:
        owner[step[0]] = value
    else:
        setattr(owner, step, value)


def describe(root: str, path: Path) -> str:
    steps = (f".{step}" if type(step) is str else f"[{step[0]!r}]" for step in path if step)
    return root + "".join(steps)


class Reference(NamedTuple):
    """Where an object is in a module. It loads as that object, where pickle would copy it.

    A copy of ``rcParams`` sets nothing, and a copy of a sentinel is not the sentinel.
    """

    module: str
    path: Path

    def __reduce__(self) -> Any:
        return _resolve, tuple(self)

    def leads_to(self, value: object) -> bool:
        return get(sys.modules.get(self.module), self.path) is value


#: The known ones, by the object's id, which may have become another object's: ask ``reference_to``.
references: dict[int, Reference] = {}
#: What a module had under a name before this process assigned it on another's behalf.
displaced: dict[Reference, Any] = {}


def reference_to(value: object) -> Reference | None:
    reference = references.get(id(value))
    return reference if reference and reference.leads_to(value) else None


def reference_to_displaced(function: Any) -> Reference | None:
    """For the native function that a patch has replaced and still calls."""
    module = name = None
    with suppress_and_log():
        module, name = function.__module__, function.__name__
    if type(name) is not str or type(module) is not str or module not in sys.modules:
        return None
    if vars(sys.modules[module]).get(name, function) is function:
        return None
    return Reference(module, (name,)) if function.__reduce_ex__(5) == name else None


def _resolve(module: str, path: Path) -> Any:
    reference = Reference(module, path)
    value = get(importlib.import_module(module), path)
    if callable(original := displaced.get(reference)) and hasattr(original, "__name__"):
        return original
    if value is ABSENT:
        raise AttributeError(f"there is no {describe(module, path)}")
    references[id(value)] = reference
    return value
