"""The byte streams under a channel."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import socket
import sys
import weakref
from typing import Any, Protocol

from nbcancel._util import Participant, participants, platform

_SOCKET_BUFFER = 1 << 20
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_PIPE_BYTES = 1 << 20
_Piece = ctypes.c_size_t * 2


class Transport(Protocol):
    """A reliable stream of bytes. Both methods block, and raise ``OSError`` if the peer is lost."""

    def write(self, data: bytes | memoryview, may_lend: bool = False) -> None:
        """Send all of ``data``. With ``may_lend``, the peer may read it from where it lies."""

    def read_into(self, view: memoryview) -> None:
        """Fill all of ``view``."""


class SocketTransport(Transport):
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
    return pair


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
