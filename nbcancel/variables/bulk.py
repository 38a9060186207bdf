"""Large containers of plain data, such as a million small lists, in a foreground step.

Numbering a twin costs several times as much as pickling it. Plain data makes no temporary objects
as it is pickled, so all of it are twins, in the order of the memo. Both sides can therefore put
the numbering off until a reply needs it, which that of a step that only reads does not.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

from nbcancel.cancel import call_interruptibly

from .packing import Packer, Unpacker
from .twins import SHORT_TEXT

_MANY = 10_000
_CONTAINERS = (list, tuple, dict, set)
_NUMBERS = (type(None), bool, int, float)


class NotPlain(Exception):
    """The values must be sent in the usual way."""


class _PlainPacker(Packer):
    def reducer_override(self, value: Any) -> Any:
        raise NotPlain


def seems_plain(value: Any) -> bool:
    if type(value) not in _CONTAINERS or len(value) < _MANY:
        return False
    items = itertools.islice(value.values() if type(value) is dict else value, 100)
    return all(type(item) in (*_CONTAINERS, *_NUMBERS, str) for item in items)


def pack(namespace: dict[str, Any], values: Iterable[Any], twins: list[Any]) -> Packer:
    packer = _PlainPacker(namespace, is_outbound=True, keeps_views=True, twins=twins, copies=2)
    try:
        for value in values:
            packer.file.expect(value)
            call_interruptibly(packer.dump, value)
    except Exception:  # the usual way names the variable and the cause
        raise NotPlain from None
    return packer


def packed_by(packer: Packer, first: int) -> list[Any]:
    """The objects of its memo in their order, from number ``first`` on."""
    entries = packer.memo.copy()
    objects: list[Any] = [None] * len(entries)
    for number, value in entries.values():
        objects[number] = value
    return objects[first:]


def loaded_by(unpacker: Unpacker, first: int) -> list[Any]:
    """The same on the other side."""
    return list(unpacker.memo.copy().values())[first:]


def is_no_twin(value: Any) -> bool:
    return type(value) in _NUMBERS or (type(value) is str and len(value) <= SHORT_TEXT)


def twins_in(objects: list[Any]) -> list[Any]:
    return [value for value in objects if type(value) is not str or len(value) > SHORT_TEXT]
