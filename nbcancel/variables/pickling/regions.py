"""The memory under arrays and tensors, which travels beside a pickle and not in it.

Arrays whose bytes overlap share one *region*, whatever their library, so views stay views.
Invariant: a region keeps alive the objects that own its addresses.
"""

from __future__ import annotations

import bisect
import ctypes
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import xxhash

from nbcancel._util import spawn

#: Changes are found, and sent, a chunk at a time.
CHUNK = 1 << 20
_CHUNKS_PER_THREAD = 16


@dataclass(slots=True)
class Span:
    """The addresses that one array can reach."""

    start: int
    end: int
    #: The array that it is ultimately a view of, or the tensor.
    root: Any
    writable: bool
    #: A tensor's storage, which can be swapped or moved under the tensor.
    storage: Any = None


@dataclass(slots=True, eq=False)
class Region:
    """A stretch of memory that one or more arrays lie in."""

    start: int
    size: int
    writable: bool
    roots: list[Any]
    #: Each with the address that it had.
    storages: list[tuple[Any, int]] = field(default_factory=list)
    #: False for memory that was made only for pickling, where a change would reach nobody.
    shared: bool = True
    #: Of each chunk, as it was when it arrived.
    digests: list[bytes] | None = None
    #: What each library builds its views on.
    bases: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_buffer(cls, buffer: Any, *, writable: bool = True, shared: bool = True) -> Region:
        import numpy

        memory = numpy.frombuffer(buffer, numpy.uint8)
        if not memory.flags.writeable:
            memory = memory.copy()
        return cls(memory.ctypes.data, memory.size, writable, [memory], shared=shared)

    def has_moved(self) -> bool:
        return any(storage.data_ptr() != address for storage, address in self.storages)

    def view(self) -> memoryview:
        """Its bytes. The view keeps them alive."""
        return memoryview(self.as_array())

    def as_array(self) -> Any:
        import numpy

        return numpy.asarray(_Addresses(self))

    def write(self, offset: int, data: Any) -> None:
        view = memoryview(data).cast("B")
        self.view()[offset : offset + len(view)] = view

    def hash_chunks(self) -> list[bytes]:
        return hash_chunks(self.view())


class _Addresses:
    """Shows a region to NumPy, and keeps its owners alive."""

    def __init__(self, region: Region) -> None:
        self.owners = (tuple(region.roots), tuple(region.storages))
        layout = {"shape": (region.size,), "typestr": "|u1", "data": (region.start, False)}
        self.__array_interface__ = {"version": 3, **layout}


def merge_into_regions(spans: Sequence[Span]) -> tuple[list[Region], list[tuple[int, int]]]:
    """The regions that cover the spans, and for each span its region's index and its offset."""
    regions: list[Region] = []
    locations = [(0, 0)] * len(spans)
    roots: set[int] = set()
    for index in sorted(range(len(spans)), key=lambda index: spans[index].start):
        span = spans[index]
        if not regions or span.start >= regions[-1].start + regions[-1].size:
            regions.append(Region(span.start, 0, False, []))
            roots.clear()
        region = regions[-1]
        region.size = max(region.size, span.end - region.start)
        region.writable |= span.writable
        if id(span.root) not in roots:
            roots.add(id(span.root))
            region.roots.append(span.root)
            if span.storage is not None:
                region.storages.append((span.storage, span.storage.data_ptr()))
        locations[index] = (len(regions) - 1, span.start - region.start)
    return regions, locations


class RegionIndex:
    """Finds the shared region that an array lies in."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self.count = len(regions)
        self._sorted = sorted(
            (region.start, region.start + region.size, index)
            for index, region in enumerate(regions)
            if region.shared and not region.has_moved()
        )
        self._starts = [start for start, _, _ in self._sorted]

    def find(self, span: Span) -> tuple[int, int] | None:
        if position := bisect.bisect_right(self._starts, span.start):
            start, end, index = self._sorted[position - 1]
            if span.end <= end:
                return index, span.start - start
        return None


def bytes_at(span: Span) -> memoryview:
    """The span's bytes, valid only while it is alive."""
    return memoryview((ctypes.c_char * (span.end - span.start)).from_address(span.start)).cast("B")


def hash_chunks(data: memoryview) -> list[bytes]:
    if len(data) <= CHUNK:
        return [xxhash.xxh3_128_digest(data)]
    digests = [b""] * -(-len(data) // CHUNK)
    indices = iter(range(len(digests)))

    def hash_some() -> None:
        for index in indices:
            hasher = xxhash.xxh3_128()
            hasher.update(data[index * CHUNK : (index + 1) * CHUNK])  # releases the GIL
            digests[index] = hasher.digest()

    extra = min(os.cpu_count() or 1, 8, len(digests) // _CHUNKS_PER_THREAD) - 1
    helpers = [spawn("hash", hash_some) for _ in range(extra)]
    hash_some()
    for thread in helpers:
        thread.join()
    return digests


def differing_runs(old: Sequence[bytes], new: Sequence[bytes]) -> list[tuple[int, int]]:
    """The byte ranges of the chunks that differ. The last may reach past the end."""
    runs: list[tuple[int, int]] = []
    for index, (before, after) in enumerate(zip(old, new, strict=True)):
        if before != after:
            start = runs.pop()[0] if runs and runs[-1][1] == index * CHUNK else index * CHUNK
            runs.append((start, (index + 1) * CHUNK))
    return runs


def swap(one: memoryview, other: memoryview) -> None:
    """Exchange their contents, with little memory to spare. A second call undoes the first."""
    step = 1 << 17  # stays in the processor's cache
    spare = memoryview(bytearray(min(step, len(one))))
    for start in range(0, len(one), step):
        ours, theirs = one[start : start + step], other[start : start + step]
        kept = spare[: len(ours)]
        kept[:] = ours
        ours[:] = theirs
        theirs[:] = kept
