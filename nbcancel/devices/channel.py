"""Messages over a stream socket, with big buffers out of band.

A buffer goes from the sender's own memory straight into the memory that the receiver then uses,
so a transfer takes one extra copy and no more. Shared memory was tried and is slower: its pages
are small, and must all be faulted in twice. It would also stay shared with forked children.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import pickle
import socket
import struct
import threading
import weakref
from typing import Any, NamedTuple

_HEADER = struct.Struct("<QQQ")  # tag, size of the pickle, number of buffers
_SMALL = 1 << 16
_HUGE_PAGE = 2 << 20
_SOCKET_BUFFER = 1 << 20
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)

_private: weakref.WeakSet[Any] = weakref.WeakSet()


class Parcel(NamedTuple):
    """A pickled message. Pickling is apart from sending, as only it can fail harmlessly."""

    data: bytes | memoryview
    buffers: list[memoryview]

    @classmethod
    def of(cls, message: object) -> Parcel:
        buffers: list[pickle.PickleBuffer] = []
        data = pickle.dumps(message, 5, buffer_callback=buffers.append)
        return cls(data, [buffer.raw() for buffer in buffers])

    def open(self) -> Any:
        return pickle.loads(self.data, buffers=self.buffers)


class Channel:
    """Any thread may send; one at a time may receive. A lost peer is ``OSError``."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)  # whatever socket.setdefaulttimeout() says
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
        self.socket = connection
        self._sending = threading.RLock()
        keep_from_children(connection)

    def send(self, message: object, tag: int = 0) -> None:
        self.send_parcel(Parcel.of(message), tag)

    def offer(self, message: object) -> None:
        """Send, unless the peer is gone."""
        with contextlib.suppress(OSError):
            self.send(message)

    def send_parcel(self, parcel: Parcel, tag: int = 0) -> None:
        data, buffers = parcel
        head = _HEADER.pack(tag, len(data), len(buffers))
        if buffers:
            head += struct.pack(f"<{len(buffers)}Q", *map(len, buffers))
        with self._sending:
            if len(data) < _SMALL:
                self.socket.sendall(head + data, _NO_SIGPIPE)
            else:
                self.socket.sendall(head, _NO_SIGPIPE)
                self.socket.sendall(data, _NO_SIGPIPE)
            for buffer in filter(len, buffers):
                self.socket.sendall(buffer, _NO_SIGPIPE)

    def receive(self) -> Any:
        return self.receive_parcel()[1].open()

    def receive_parcel(self) -> tuple[int, Parcel]:
        tag, size, count = _HEADER.unpack(self._read(_HEADER.size))
        sizes = struct.unpack(f"<{count}Q", self._read(8 * count)) if count else ()
        data = self._read(size)
        return tag, Parcel(data, [self._read(size) for size in sizes])

    def hang_up(self) -> None:
        """Wake whoever is blocked on either end."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()

    def _read(self, size: int) -> memoryview:
        view = memoryview(bytearray(size) if size < _HUGE_PAGE else _allocate(size))
        done = 0
        while done < size:
            count = self.socket.recv_into(
                view[done:], min(size - done, 1 << 30), socket.MSG_WAITALL
            )
            if not count:
                raise ConnectionAbortedError("the other process has gone")
            done += count
        return view


def _allocate(size: int) -> mmap.mmap:
    """Ordinary private memory, in huge pages if there are any: those fill three times as fast."""
    try:
        if not hasattr(mmap, "MAP_PRIVATE"):
            return mmap.mmap(-1, size)
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"there is no memory to receive {size:,} bytes") from error
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def keep_from_children(closable: Any) -> None:
    """Close this in forked children. A copy there would hide this process's death from its peer."""
    _private.add(closable)


def _close_private() -> None:
    for closable in list(_private):
        with contextlib.suppress(OSError):
            closable.close()
    _private.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_private)
