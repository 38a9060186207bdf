"""Writes groups to files and reads them back. Each byte is copied once, and no whole is built.

A large group has a file of its own, so that its memory is freed as soon as it has been loaded, and
so that a second restart can pass it on unread. The others, and the index, share the first file.
"""

from __future__ import annotations

import bisect
import functools
import mmap
import os
import pickle
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from nbcancel._util import Participant, participants
from nbcancel._util.own_descriptors import read_into, write_at
from nbcancel.variables.pickling.packing import Pickled
from nbcancel.variables.pickling.whole import DeviceData

from .contents import Header, ValueGroup

_SMALL_BYTES = 1 << 16
_AT_ONCE_BYTES = 64 << 20


class Extent(NamedTuple):
    """A stretch of a group's bytes."""

    start: int
    size: int


class Stored(NamedTuple):
    """A written archive: the descriptors of its files, and where in the first the index is."""

    descriptors: list[int]
    contents: Extent


class MemoryStore:
    """A group's bytes, in this process."""

    def __init__(self, data: bytearray) -> None:
        self.data = data

    def read(self, extent: Extent) -> Any:
        target = _empty(extent.size)
        memoryview(target)[:] = memoryview(self.data)[extent.start : extent.start + extent.size]
        return target


class FileStore(Participant):
    """The same in a file, which it closes when it is freed. Nothing ever changes that file."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        os.set_inheritable(descriptor, False)
        weakref.finalize(self, os.close, descriptor).atexit = False
        participants.add(self)

    def before_snapshot(self) -> set[int]:
        return {self.descriptor}

    def read(self, extent: Extent, target: Any = None) -> Any:
        target = _empty(extent.size) if target is None else target
        view, done = memoryview(target), 0
        while done < extent.size:
            piece = view[done : done + _AT_ONCE_BYTES]
            if not (count := read_into(self.descriptor, piece, extent.start + done)):
                raise EOFError("the file of saved variables is cut short")
            done += count
        return target


class MappedStore:
    """A ``FileStore`` whose bytes are copied only if they are written to."""

    def __init__(self, file: FileStore) -> None:
        self._bytes = memoryview(mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_COPY))

    def read(self, extent: Extent) -> Any:
        return self._bytes[extent.start : extent.start + extent.size]


def _empty(size: int) -> Any:
    if size < _SMALL_BYTES:
        return bytearray(size)
    import numpy  # whose memory needs no zeroing, and comes in huge pages

    return numpy.empty(size, numpy.uint8)


class Layout:
    """Gives each part of a group its place. Memory that several pickles refer to gets one."""

    def __init__(self, group: ValueGroup) -> None:
        self._parts: list[tuple[int, Any]] = []
        self._size = 0
        self._device_data: dict[DeviceData, Extent] = {}
        # Sorted: the address, the size and the place of each block of the main pickle.
        self._memory: list[tuple[int, int, int]] = []
        pickled = self._place(group.pickled)
        blocks = zip(group.pickled.blocks, pickled.blocks, strict=True)
        self._memory = sorted((_address(old.data), old.size, new.data.start) for old, new in blocks)
        spares, on_host = (
            {name: self._place(each) for name, each in table.items()}
            for table in (group.spares, group.on_host)
        )
        self.group = replace(
            group, pickled=pickled, spares=spares, on_host=on_host, size=self._size
        )
        self.reads_devices = bool(self._device_data)
        #: The bytes that ``pieces`` has given.
        self.done = 0

    def pieces(self) -> Iterator[tuple[int, memoryview]]:
        """Its bytes in order, each with its place. It lets go of each part as it goes on."""
        self._parts.reverse()
        self._device_data.clear()
        while self._parts:
            start, part = self._parts.pop()
            for piece in part.read() if type(part) is DeviceData else [part]:
                view = memoryview(piece).cast("B") if len(piece) else memoryview(b"")
                for at in range(0, len(view), _AT_ONCE_BYTES):
                    yield start + at, view[at : at + _AT_ONCE_BYTES]
                start += len(view)
                self.done += len(view)

    def _place(self, pickled: Pickled) -> Pickled:
        start = self._size
        for part in pickled.pickles:
            self._add(part)
        return pickled._replace(
            pickles=Extent(start, self._size - start),
            buffers=[self._add(buffer) for buffer in pickled.buffers],
            blocks=[block._replace(data=self._add_block(block.data)) for block in pickled.blocks],
            device_data=[self._add_device_data(data) for data in pickled.device_data],
        )

    def _add(self, part: Any) -> Extent:
        size = part.size if type(part) is DeviceData else memoryview(part).nbytes
        self._parts.append((self._size, part))
        self._size += size
        return Extent(self._size - size, size)

    def _add_block(self, view: memoryview) -> Extent:
        address = _address(view)
        if position := bisect.bisect_right(self._memory, address, key=lambda block: block[0]):
            first, size, start = self._memory[position - 1]
            if address + len(view) <= first + size:
                return Extent(start + address - first, len(view))
        return self._add(view)

    def _add_device_data(self, data: DeviceData) -> Extent:
        if data not in self._device_data:
            self._device_data[data] = self._add(data)
        return self._device_data[data]

    def in_memory(self) -> MemoryStore:
        data = bytearray(self.group.size)
        for start, piece in self.pieces():
            data[start : start + len(piece)] = piece
        return MemoryStore(data)

    def write(self, descriptor: int, offset: int) -> None:
        for start, piece in self.pieces():
            write_at(descriptor, piece, offset + start)


def _address(view: memoryview) -> int:
    return int(view.obj.__array_interface__["data"][0])  # type: ignore[attr-defined]


def read_pickled(pickled: Pickled, read: Callable[[Extent], Any]) -> Pickled:
    """One that is ready to load. Device data is read only as it is needed, a piece at a time."""
    return pickled._replace(
        pickles=read(pickled.pickles),
        buffers=list(map(read, pickled.buffers)),
        blocks=[block._replace(data=read(block.data)) for block in pickled.blocks],
        device_data=[functools.partial(read, extent) for extent in pickled.device_data],
    )


def open_archive(stored: Stored) -> tuple[Header, list[ValueGroup]]:
    """It takes the descriptors over. In the index, a store is a file's number and an offset."""
    first, *_ = files = list(map(FileStore, stored.descriptors))

    def from_first(extent: Extent) -> Any:
        return first.read(extent, bytearray(extent.size))

    header, groups = pickle.loads(from_first(stored.contents))
    for group in groups:
        number, offset = group.store
        extent = Extent(offset, group.size)
        group.store = files[number] if number else MemoryStore(from_first(extent))
    return header, groups
