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
import select
import socket
import struct
import threading
import time
import weakref
from typing import Any, NamedTuple

from nbcancel._util import format_bytes, memory, participants, platform

from . import transport

_HEADER = struct.Struct("<QQQ")  # tag, size of the pickle, number of buffers
_SMALL = 1 << 16
_HUGE_PAGE = 2 << 20
_WORTH_CHECKING = 32 << 20
_SOCKET_BUFFER = 1 << 20
_BRISK_SECONDS = 0.0005
_YIELD_SECONDS = 0.00003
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

    @property
    def size(self) -> int:
        return len(self.data) + sum(map(len, self.buffers))


class Unreceived(Parcel):
    """In place of a message that there was no memory for. Opening it raises ``MemoryError``."""


class _Refusal(str):
    def __reduce__(self) -> Any:
        return _refuse, (str(self),)


def _refuse(text: str) -> None:
    raise MemoryError(text)


class Channel:
    """Any thread may send; one at a time may receive. A lost peer is ``OSError``."""

    #: What to say of a message that does not fit, given its size.
    no_room = "there is no memory left to receive {}"

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)  # whatever socket.setdefaulttimeout() says
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
        self.socket = connection
        self._can_lend = platform.LINUX and isinstance(connection, socket.socket)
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
                lend = len(buffer) > _HUGE_PAGE and self._can_lend
                sent = transport.send_most(self.socket, buffer) if lend else 0
                self.socket.sendall(buffer[sent:], _NO_SIGPIPE)

    def receive(self) -> Any:
        return self.receive_parcel()[1].open()

    def receive_parcel(self) -> tuple[int, Parcel]:
        tag, size, count = _HEADER.unpack(self._read(_HEADER.size))
        sizes = struct.unpack(f"<{count}Q", self._read(8 * count)) if count else ()
        total = size + sum(sizes)
        try:
            if total > _WORTH_CHECKING and memory.would_be_fatal(total):
                raise MemoryError
            data, *buffers = map(_allocate, (size, *sizes))
        except MemoryError:
            self._skip(total)  # so that the connection, and the worker's values, outlive it
            refusal = _Refusal(self.no_room.format(format_bytes(total)))
            return tag, Unreceived(*Parcel.of(refusal))
        for view in (data, *buffers):
            self._fill(view)
        return tag, Parcel(data, buffers)

    def receive_whole(self) -> Any:
        """Take a message without buffers in one system call, so that it is never left half read."""
        if not platform.LINUX:
            return self.receive()
        head = self.socket.recv(_HEADER.size, socket.MSG_PEEK)
        if len(head) < _HEADER.size:
            return self.receive()
        return pickle.loads(self._read(_HEADER.size + _HEADER.unpack(head)[1])[_HEADER.size :])

    def take_over(self) -> None:
        """In a fork that goes on in its parent's place."""
        self._sending = threading.RLock()

    def hang_up(self) -> None:
        """Wake whoever is blocked on either end."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()

    def _read(self, size: int) -> memoryview:
        view = _allocate(size)
        self._fill(view)
        return view

    def _skip(self, size: int) -> None:
        scrap = _allocate(_SMALL)
        for done in range(0, size, _SMALL):
            self._fill(scrap[: size - done])

    def _fill(self, view: memoryview, done: int = 0) -> None:
        size = len(view)
        while done < size:
            count = self.socket.recv_into(
                view[done:], min(size - done, 1 << 30), socket.MSG_WAITALL
            )
            if not count:
                raise ConnectionAbortedError("the other process has gone")
            done += count


class JobChannel(Channel):
    """A channel for quick exchanges. It reads ahead, so its socket cannot be selected on.

    Waking a process takes longer than a short call does. So while messages have been coming at
    once, it looks for the next one for an instant before it sleeps.
    """

    no_room = (
        "the step ran, but this process has no memory left for the {} that it sends back. "
        "Your variables are unchanged"
    )

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection)
        self._ahead = b""
        self._is_brisk = False
        self._crowded_until = 0.0
        self._poll = None
        if platform.LINUX:
            self._poll = select.poll()
            self._poll.register(connection, select.POLLIN)

    @property
    def can_wait(self) -> bool:
        return bool(self._poll and not self._ahead)

    def wait(self) -> None:
        """Wait for a message, and take none of it."""
        if self._poll:
            self._poll.poll()

    def take_over(self) -> None:
        super().take_over()
        self._ahead = b""
        if self._poll:  # the old one may count as being in use, by a thread that is gone
            self._poll = select.poll()
            self._poll.register(self.socket, select.POLLIN)

    def receive_parcel(self) -> tuple[int, Parcel]:
        if not self._ahead:
            began = time.perf_counter()
            if self._is_brisk and began > self._crowded_until:
                self._look_out(began)
            self._ahead = data = self.socket.recv(4096)
            self._is_brisk = time.perf_counter() - began < _BRISK_SECONDS
            if len(data) > _HEADER.size:
                tag, size, count = _HEADER.unpack_from(data)
                if not count and len(data) == _HEADER.size + size:
                    self._ahead = b""
                    return tag, Parcel(data[_HEADER.size :], [])
        return super().receive_parcel()

    def _look_out(self, began: float) -> None:
        now = began
        while self._poll and not self._poll.poll(0) and now - began < _BRISK_SECONDS:
            os.sched_yield()
            before, now = now, time.perf_counter()
            if now - before > _YIELD_SECONDS:  # something else wants this core
                self._crowded_until = now + 20 * (now - before)
                return

    def _fill(self, view: memoryview, done: int = 0) -> None:
        start, self._ahead = self._ahead[: len(view)], self._ahead[len(view) :]
        view[: len(start)] = start
        super()._fill(view, len(start))


def _allocate(size: int) -> memoryview:
    """Ordinary private memory, in huge pages if there are any: those fill three times as fast."""
    if size < _HUGE_PAGE:
        return memoryview(bytearray(size))
    try:
        if not hasattr(mmap, "MAP_PRIVATE"):
            return memoryview(mmap.mmap(-1, size))
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"there is no memory to receive {size:,} bytes") from error
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)


def keep_from_children(closable: Any) -> None:
    """Close this in forked children. A copy there would hide this process's death from its peer."""
    _private.add(closable)


def _close_private() -> None:
    if participants.is_forking_snapshot:
        return
    for closable in list(_private):
        with contextlib.suppress(OSError):
            closable.close()
    _private.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_private)
