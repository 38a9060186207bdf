"""Channels, which send messages over a transport, with big buffers out of band.

A buffer goes from the sender's own memory straight into the memory that the receiver then uses,
so a transfer takes one extra copy and no more. Shared memory was tried and is slower: its pages
are small, and must all be faulted in twice. It would also stay shared with forked children.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import pickle
import queue
import select
import socket
import struct
import sys
import threading
import time
import weakref
from typing import Any, NamedTuple, Protocol

from nbcancel._util import Participant, debug, format_bytes, memory, participants, platform

_HEADER = struct.Struct("<QQQ")  # tag, size of the pickle, number of buffers
_SMALL = 1 << 16
_HUGE_PAGE = 2 << 20
_WORTH_CHECKING = 32 << 20
_SOCKET_BUFFER = 1 << 20
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_PIPE_BYTES = 1 << 20
_Piece = ctypes.c_size_t * 2
_RAPID_SECONDS = 0.0005
_YIELD_SECONDS = 0.00003


class Transport(Protocol):
    """A reliable stream of bytes. Both methods block, and raise ``OSError`` if the peer is lost."""

    def write(self, data: bytes | memoryview, may_lend: bool = False) -> None:
        """Send all of ``data``. With ``may_lend``, the peer may read it from where it lies."""

    def read_into(self, view: memoryview) -> None:
        """Fill all of ``view``."""


class SocketTransport(Transport):
    """A transport over a stream socket."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)  # whatever socket.setdefaulttimeout() says
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
        self._socket = connection

    def write(self, data: bytes | memoryview, may_lend: bool = False) -> None:
        if may_lend and platform.LINUX:
            data = data[_lend_pages(self._socket, data) :]
        self._socket.sendall(data, _NO_SIGPIPE)

    def read_into(self, view: memoryview) -> None:
        while view:
            count = self._socket.recv_into(view, min(len(view), 1 << 30), socket.MSG_WAITALL)
            if not count:
                raise ConnectionAbortedError("the other process has gone")
            view = view[count:]


class ClosedInForks(Participant):
    """Descriptors that a forked child closes, as its copies would hide this process's death from
    their peers. A snapshot keeps them: it may have to go on with the workers."""

    def __init__(self) -> None:
        self._files: weakref.WeakSet[Any] = weakref.WeakSet()
        self.add = self._files.add
        participants.add(self)

    def after_fork(self, is_snapshot: bool) -> None:
        while self._files and not is_snapshot:
            with contextlib.suppress(OSError, KeyError):
                self._files.pop().close()


closed_in_forks = ClosedInForks()


def blocking_pair() -> tuple[socket.socket, socket.socket]:
    """Connected sockets that ``socket.setdefaulttimeout`` has no hold on."""
    pair = socket.socketpair()
    for end in pair:
        end.settimeout(None)
        if sys.platform == "win32":  # where they are TCP's, which holds small messages back
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return pair


class Packet(NamedTuple):
    """A pickled message. Pickling is apart from sending, as only it can fail harmlessly."""

    data: bytes | memoryview
    buffers: list[memoryview]

    @classmethod
    def encode(cls, message: object) -> Packet:
        buffers: list[pickle.PickleBuffer] = []
        data = pickle.dumps(message, 5, buffer_callback=buffers.append)
        return cls(data, [buffer.raw() for buffer in buffers])

    def decode(self) -> Any:
        return pickle.loads(self.data, buffers=self.buffers)

    @property
    def size(self) -> int:
        return len(self.data) + sum(map(len, self.buffers))


class Unreceived(Packet):
    """In place of a message that there was no memory for. Decoding it raises ``MemoryError``."""


class _Refusal(str):
    def __reduce__(self) -> Any:
        return _refuse, (str(self),)


def _refuse(text: str) -> None:
    raise MemoryError(text)


class Channel:
    """Sends and receives tagged messages. Any thread may send; one at a time may receive."""

    #: What to say of a message that does not fit, given its size.
    no_room = "there is no memory left to receive {}"

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self._sending = threading.RLock()

    def send(self, message: object, tag: int = 0) -> None:
        self.send_packet(Packet.encode(message), tag)

    def offer(self, message: object, tag: int = 0) -> None:
        """Send, unless the peer is gone."""
        with contextlib.suppress(OSError):
            self.send(message, tag)

    def offer_all(self, outbox: queue.SimpleQueue[Any]) -> None:
        """Offer each item of the queue, until one is None."""
        while (item := outbox.get()) is not None:
            self.offer(item)
            del item

    def send_packet(self, packet: Packet, tag: int = 0) -> None:
        data, buffers = packet
        head = _HEADER.pack(tag, len(data), len(buffers))
        if buffers:
            head += struct.pack(f"<{len(buffers)}Q", *map(len, buffers))
        with self._sending:
            if len(data) < _SMALL:
                self.transport.write(head + data)
            else:
                self.transport.write(head)
                self.transport.write(data)
            for buffer in filter(len, buffers):
                self.transport.write(buffer, len(buffer) > _HUGE_PAGE)

    def receive(self) -> Any:
        return self.receive_packet()[1].decode()

    def receive_packet(self) -> tuple[int, Packet]:
        tag, sizes, _ = self.receive_head()
        total = sum(sizes)
        try:
            if total > _WORTH_CHECKING and memory.would_be_fatal(total):
                raise MemoryError
            data, *buffers = map(_allocate, sizes)
        except MemoryError:
            debug("no memory for a message of %d bytes", total)
            scrap = _allocate(_SMALL)
            for done in range(0, total, _SMALL):  # so the connection and the worker's values stay
                self._fill(scrap[: total - done])
            refusal = _Refusal(self.no_room.format(format_bytes(total)))
            return tag, Unreceived(*Packet.encode(refusal))
        for view in (data, *buffers):
            self._fill(view)
        return tag, Packet(data, buffers)

    def receive_head(self) -> tuple[int, tuple[int, ...], bytes]:
        """The next message's tag, the sizes of its parts, and the bytes that said so."""
        tag, size, count = _HEADER.unpack(head := self.read(_HEADER.size))
        rest = self.read(8 * count)
        return tag, (size, *struct.unpack(f"<{count}Q", rest)), b"".join((head, rest))

    def read(self, size: int) -> memoryview:
        view = _allocate(size)
        self._fill(view)
        return view

    def _fill(self, view: memoryview) -> None:
        self.transport.read_into(view)


class SocketChannel(Channel):
    """A channel to another process on this machine."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(SocketTransport(connection))
        self.socket = connection
        closed_in_forks.add(connection)

    def receive_whole(self) -> Any:
        """Take a message without buffers in one system call, so that it is never left half read."""
        if not platform.LINUX:
            return self.receive()
        head = self.socket.recv(_HEADER.size, socket.MSG_PEEK)
        if len(head) < _HEADER.size:
            return self.receive()
        return pickle.loads(self.read(_HEADER.size + _HEADER.unpack(head)[1])[_HEADER.size :])

    def after_recovery(self) -> None:
        self._sending = threading.RLock()

    def hang_up(self) -> None:
        """Wake whoever is blocked on either end."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()


class JobChannel(SocketChannel):
    """A channel for quick exchanges. It reads ahead, so its socket cannot be selected on.

    Waking a process takes longer than a short call does. So while messages have been coming at
    once, it looks for the next one for an instant before it sleeps.
    """

    no_room = (
        "the work ran, but this process has no memory left for the {} that it sends back. "
        "Your variables are unchanged"
    )

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection)
        self._is_rapid = False
        self._crowded_until = 0.0
        self._start_reading()

    @property
    def can_wait(self) -> bool:
        return bool(self._poll and not self._ahead)

    def wait(self) -> None:
        """Wait for a message, and take none of it."""
        if self._poll:
            self._poll.poll()

    def after_recovery(self) -> None:
        super().after_recovery()
        self._start_reading()  # the old poll may count as being in use, by a thread that is gone

    def _start_reading(self) -> None:
        self._ahead = b""
        self._poll = select.poll() if platform.LINUX else None
        if self._poll:
            self._poll.register(self.socket, select.POLLIN)

    def receive_packet(self) -> tuple[int, Packet]:
        if not self._ahead:
            began = time.perf_counter()
            if self._is_rapid and began > self._crowded_until:
                self._spin(began)
            self._ahead = data = self.socket.recv(4096)
            self._is_rapid = time.perf_counter() - began < _RAPID_SECONDS
            if len(data) > _HEADER.size:
                tag, size, count = _HEADER.unpack_from(data)
                if not count and len(data) == _HEADER.size + size:
                    self._ahead = b""
                    return tag, Packet(data[_HEADER.size :], [])
        return super().receive_packet()

    def _spin(self, began: float) -> None:
        now = began
        while self._poll and not self._poll.poll(0) and now - began < _RAPID_SECONDS:
            with contextlib.suppress(OSError):
                os.sched_yield()
            before, now = now, time.perf_counter()
            if now - before > _YIELD_SECONDS:  # something else wants this core
                self._crowded_until = now + 20 * (now - before)
                return

    def _fill(self, view: memoryview) -> None:
        start, self._ahead = self._ahead[: len(view)], self._ahead[len(view) :]
        view[: len(start)] = start
        self.transport.read_into(view[len(start) :])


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


def _lend_pages(connection: socket.socket, buffer: bytes | memoryview) -> int:
    """Lend a buffer's pages to a socket, so that only the receiver copies them. Returns how much.

    The caller must copy the rest. It is more than the socket holds, so once that is done the
    receiver has taken all the lent pages, and the buffer may change again.
    """
    import fcntl

    end = len(buffer) - 2 * connection.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
    numpy = sys.modules.get("numpy")  # ctypes gives no address of a read-only buffer
    if end <= 0 or numpy is None:
        return 0
    address, sent = numpy.frombuffer(buffer, "u1").ctypes.data, 0
    with contextlib.suppress(OSError, AttributeError), contextlib.ExitStack() as stack:
        outlet, inlet = os.pipe()
        stack.callback(os.close, outlet)
        stack.callback(os.close, inlet)
        fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        while sent < end:
            piece = _Piece(address + sent, end - sent)
            lent = sent + _vmsplice()(inlet, piece, 1, os.SPLICE_F_NONBLOCK)
            if lent <= sent:
                break
            while sent < lent:
                sent += os.splice(outlet, connection.fileno(), lent - sent)
    return sent


@functools.cache
def _vmsplice() -> Any:
    function = ctypes.CDLL(None).vmsplice
    function.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint]
    function.restype = ctypes.c_ssize_t
    return function
