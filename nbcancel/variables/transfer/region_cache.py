"""Large regions that a worker keeps between steps, so that only their changed chunks travel.

Invariant: an entry's digests describe its bytes. Anything else that still refers to the memory
when a step starts could have written to it, so that entry is dropped.
"""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from nbcancel.variables.pickling.packing import Block
from nbcancel.variables.pickling.regions import CHUNK, Region

from .payloads import MemoryKey, MemoryQuestion

SMALLEST = CHUNK
_WORTH_COLLECTING = 64 * CHUNK

_entries: dict[MemoryKey, tuple[Any, list[bytes]]] = {}


def drop_those_in_use(wanted: Iterable[MemoryKey]) -> None:
    if any(key in _entries and key[1] >= _WORTH_COLLECTING and _is_in_use(key) for key in wanted):
        gc.collect()  # the last step's objects may form a cycle, as a traceback does
    for key in list(filter(_is_in_use, _entries)):
        del _entries[key]


def _is_in_use(key: MemoryKey) -> bool:
    return sys.getrefcount(_entries[key][0]) > 2


def forget(key: MemoryKey) -> None:
    _entries.pop(key, None)


def fetch(key: MemoryKey, block: Block, ask: Callable[[Any], Any]) -> Region:
    memory, digests = _entries.pop(key, (None, None))
    parts = ask(MemoryQuestion(key, digests))
    if memory is None or (parts and memoryview(parts[0][1]).nbytes == block.size):
        return Region.of_buffer(parts[0][1], writable=block.writable)
    region = Region(memory.ctypes.data, block.size, block.writable, [memory])
    for offset, data in parts:
        region.write(offset, data)
    region.digests = None if parts else digests
    return region


def store(key: MemoryKey, region: Region) -> None:
    """The region's digests, if it has any, must be up to date."""
    _entries[key] = (region.roots[0], region.digests or region.hash_chunks())
    room = _room()
    while len(_entries) > 1 and sum(size for _, size in _entries) > room:
        del _entries[next(iter(_entries))]


def _room() -> int:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 8
    except (AttributeError, ValueError):
        return 1 << 31
