"""Reads and sets what is stored on any object, and tells atoms and native classes from the rest."""

from __future__ import annotations

import contextlib
import functools
import operator
import types
from typing import Any

#: The types whose values cannot change and refer to nothing.
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
#: Bits of a class's ``__flags__``.
HEAP_TYPE, IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_constant(value: object) -> bool:
    """Whether it is immutable, and means the same in every process."""
    kind = type(value)
    return kind in ATOMS or (kind in (tuple, frozenset) and all(map(is_constant, value)))  # type: ignore[call-overload]


def is_native(cls: type) -> bool:
    """Whether it is written in C, and so may keep state that no attribute shows."""
    new = vars(cls).get("__new__")
    return not cls.__flags__ & HEAP_TYPE or isinstance(new, types.BuiltinFunctionType)


def is_pure_python(cls: type) -> bool:
    return not any(map(is_native, cls.__mro__[:-1]))


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> dict[str, Any]:
    return {
        name: slot
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if isinstance(slot, types.MemberDescriptorType)
    }


def _instance_dict(target: Any) -> Any:
    try:
        return object.__getattribute__(target, "__dict__")
    except AttributeError:
        return {}


def attributes_of(target: Any) -> dict[str, Any]:
    """What is stored on the object itself, whatever its class does about attribute access."""
    attributes = dict(_instance_dict(target))
    for name, slot in _slots(type(target)).items():  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):
            attributes[name] = slot.__get__(target)
    return attributes


def set_attributes(target: Any, change: tuple[dict[str, Any], list[str]]) -> Any:
    values, deleted = change
    old, slots = attributes_of(target), _slots(type(target))  # type: ignore[arg-type]
    for name in deleted:
        if name in old and name in slots:
            slots[name].__delete__(target)
        elif name in old:
            del _instance_dict(target)[name]
    for name, value in values.items():
        if name == "__class__":
            object.__setattr__(target, name, value)
        elif name in slots:
            slots[name].__set__(target, value)
        else:
            _instance_dict(target)[name] = value
    return old, [name for name in values if name not in old]


def update_dict(target: Any, attributes: dict[str, Any]) -> None:
    if attributes:
        vars(target).update(attributes)


def set_state(target: Any, state: Any, setter: Any, call: Any = operator.call) -> None:
    """Do with a reduced object's state as pickle does. The object's own code runs in ``call``."""
    if setter is not None:
        call(setter, target, state)
    elif hasattr(type(target), "__setstate__"):
        call(target.__setstate__, state)
    else:
        for part in state if isinstance(state, tuple) else (state,):
            set_attributes(target, (part or {}, []))
