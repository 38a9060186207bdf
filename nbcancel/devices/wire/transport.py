"""On Linux, lends a big buffer's pages to a socket, so that only the receiver copies them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import socket
import sys
from typing import Any

_PIPE_BYTES = 1 << 20
_Piece = ctypes.c_size_t * 2


@functools.cache
def _vmsplice() -> Any:
    function = ctypes.CDLL(None).vmsplice
    function.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint]
    function.restype = ctypes.c_ssize_t
    return function


def send_most(connection: socket.socket, buffer: memoryview) -> int:
    """Send as much as can be sent this way, perhaps nothing, and return how much that was.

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
