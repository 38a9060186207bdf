"""Numbers the *twins*: the objects that exist on both sides of a step, as original and copy.

Both sides number the objects of a pickle alike, in their memos. A later pickle whose memo starts
with the twins therefore refers to them and does not copy them. A memo also holds objects that were
made only for pickling, or only for loading. A change to one of those would reach nobody, so it is
no twin: it counts as part of the object above it.

Numbering a twin costs several times as much as pickling it, which matters for *bulk* data such as
a million small lists. Plain data makes no temporary objects as it is pickled, so all of it are
twins, in the order of the memo. Both sides of a foreground step can therefore put the numbering
off until a reply needs it, which that of a step that only reads does not.
"""

from __future__ import annotations

import collections
import itertools
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from nbcancel.cancel import call_interruptibly

from .packing import Packer, Unpacker

_SHORT_TEXT = 256
_MANY = 10_000
_CONTAINERS = (list, tuple, dict, set)
_NUMBERS = (type(None), bool, int, float)


def of_packer(packer: Packer, first: int = 1) -> dict[int, Any]:
    """The twins that it packed, from number ``first`` on. Settles which regions are shared."""
    objects = {
        number: value
        for number, value in packer.memo.copy().values()
        if number >= first and (type(value) is not str or len(value) > _SHORT_TEXT)
    }
    packer.clear_memo()
    packer.generators.clear()
    packer.merge_spans()
    held = collections.Counter(id(root) for region in packer.regions for root in region.roots)
    _drop_temporaries(objects, held)
    held.update(map(id, objects.values()) if packer.regions else ())
    for region in packer.regions:
        roots = region.roots
        region.shared = any(
            sys.getrefcount(roots[index]) > 1 + held[id(roots[index])]
            for index in range(len(roots))
        )
    return objects


def of_unpacker(unpacker: Unpacker, numbers: Sequence[int]) -> dict[int, Any]:
    """Those of the sender's twins that are in use here too."""
    memo = unpacker.memo.copy()
    objects = {number: memo[number] for number in numbers}
    del memo
    unpacker.memo.clear()
    _drop_temporaries(objects, {})
    return objects


def _drop_temporaries(objects: dict[int, Any], held: dict[int, int]) -> None:
    """Drop what only we refer to: ``objects`` once, and ``held`` times elsewhere."""
    count, is_forwards = -1, True
    while count != len(objects):
        count = len(objects)
        # A container comes before its items in a memo, and a tuple after them.
        for number in list(objects) if is_forwards else list(reversed(objects)):
            references = sys.getrefcount(objects[number])
            if references <= 2 or (held and references <= 2 + held.get(id(objects[number]), 0)):
                del objects[number]
        is_forwards = not is_forwards


class NotPlain(Exception):
    """The values must be sent in the usual way."""


class _PlainPacker(Packer):
    """Refuses all but plain data."""

    def reducer_override(self, value: Any) -> Any:
        raise NotPlain


def seems_bulk(value: Any) -> bool:
    if type(value) not in _CONTAINERS or len(value) < _MANY:
        return False
    items = itertools.islice(value.values() if type(value) is dict else value, 100)
    return all(type(item) in (*_CONTAINERS, *_NUMBERS, str) for item in items)


def pack_bulk(namespace: dict[str, Any], values: Iterable[Any], twins: list[Any]) -> Packer:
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
    return type(value) in _NUMBERS or (type(value) is str and len(value) <= _SHORT_TEXT)


def twins_in(objects: list[Any]) -> list[Any]:
    return [value for value in objects if type(value) is not str or len(value) > _SHORT_TEXT]
