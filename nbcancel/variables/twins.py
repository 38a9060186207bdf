"""The objects that exist on both sides of a step, under the same number.

A pickle's memo also holds objects that were made only for pickling, or only for loading. A change
to one of those would reach nobody, so it is no twin: it counts as part of the object above it.
"""

from __future__ import annotations

import collections
import sys
from collections.abc import Sequence
from typing import Any

from .packing import Packer, Unpacker

SHORT_TEXT = 256


def of_packer(packer: Packer, first: int = 1) -> dict[int, Any]:
    """Those that it packed, from number ``first`` on. Also settles which regions are shared."""
    objects = {
        number: value
        for number, value in packer.memo.copy().values()
        if number >= first and (type(value) is not str or len(value) > SHORT_TEXT)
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
