"""The kernel's sockets to its front ends, seen as plain descriptors.

Invariant: a front end is answered only once it has reconnected, as ZeroMQ drops a message for a
peer that is not there.
"""

from __future__ import annotations

import collections
import contextlib
import fcntl
import socket
import struct
import termios
import time
from collections.abc import Iterator

from nbcancel._util import debug
from nbcancel.kernel.application import KernelApp

from .snapshot import descriptors

_CHANNELS = ("shell", "iopub", "stdin", "control", "hb")
_RECONNECT_SECONDS = 3.0
# A ZeroMQ subscriber's greeting and handshake. More means that it has subscribed, too.
_HANDSHAKE_BYTES = 91
_BYTES_RECEIVED = struct.Struct("128xQ")  # in Linux's tcp_info


class Connections:
    """Finds, counts and ends the front ends' connections, by the ports that they use."""

    def __init__(self, app: KernelApp) -> None:
        ports = {channel: getattr(app.stock, f"{channel}_port") for channel in _CHANNELS}
        self._app = app
        self._harmless: set[str] = set()
        ip, by_path = app.stock.ip, app.stock.transport == "ipc"
        self._channels = {(f"{ip}-{p}" if by_path else p): name for name, p in ports.items()}

    def owns(self, number: int, target: str) -> bool:
        if not target.startswith("socket:"):
            return False
        with _borrowed(number) as borrowed:
            return borrowed is not None and self._channel_of(borrowed) is not None

    def is_harmless(self, number: int, target: str) -> bool:
        """Whether it is the kernel's own, or half of a nameless pair. Neither ever changes."""
        if target not in self._harmless and target.startswith("socket:"):
            with _borrowed(number) as borrowed, contextlib.suppress(OSError):
                if borrowed and (self._channel_of(borrowed) or self._is_plumbing(borrowed)):
                    self._harmless = {*list(self._harmless)[-500:], target}
        return target in self._harmless

    def _is_plumbing(self, borrowed: socket.socket) -> bool:
        if borrowed.family == socket.AF_UNIX:
            return not borrowed.getsockname() and not borrowed.getpeername()
        return borrowed.getpeername()[1] in self._channels  # the debugger's link to the kernel

    def count(self, *, ready_only: bool = False) -> collections.Counter[str]:
        """How many peers each channel has. The heartbeat's and children's need no answer."""
        return collections.Counter(
            channel
            for channel, peer in self._sockets(listening=False)
            if channel not in ("hb", "children") and (not ready_only or _is_ready(peer))
        )

    def numbers(self, *, listening: bool) -> list[int]:
        return [borrowed.fileno() for _, borrowed in self._sockets(listening=listening)]

    def hang_up(self, *, listening: bool) -> None:
        """End them also in the forked children that hold copies, which closing would not do."""
        for _, borrowed in self._sockets(listening=listening):
            with contextlib.suppress(OSError):
                borrowed.shutdown(socket.SHUT_RDWR)

    def wait_for(self, peers: collections.Counter[str]) -> None:
        give_up = time.monotonic() + _RECONNECT_SECONDS
        while not self.count(ready_only=True) >= peers and time.monotonic() < give_up:
            time.sleep(0.005)
        debug("front ends are %s", "back" if time.monotonic() < give_up else "still missing")
        time.sleep(0.015)  # for ZeroMQ's own thread to pass on what it has read

    def _sockets(self, *, listening: bool) -> Iterator[tuple[str, socket.socket]]:
        for number, target in descriptors.open_now().items():
            if not target.startswith("socket:"):
                continue
            with _borrowed(number) as borrowed, contextlib.suppress(OSError):
                channel = borrowed and self._channel_of(borrowed)
                if borrowed and channel:
                    accepts = borrowed.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                    if bool(accepts) == listening:
                        yield channel, borrowed

    def _channel_of(self, borrowed: socket.socket) -> str | None:
        try:
            address = borrowed.getsockname()
        except OSError:
            return None
        if borrowed.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) != socket.SOCK_STREAM:
            return None
        if address == ("127.0.0.1", self._app.children_output_port()):
            return "children"  # a forked child connects for each thing that it prints
        return self._channels.get(address[1] if isinstance(address, tuple) else address)


@contextlib.contextmanager
def _borrowed(number: int) -> Iterator[socket.socket | None]:
    try:
        # The flag keeps a default timeout from changing the descriptor's blocking mode.
        borrowed = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=number)
    except OSError:
        yield None
        return
    try:
        yield borrowed
    finally:
        borrowed.detach()


def _is_ready(peer: socket.socket) -> bool:
    if any(fcntl.ioctl(peer, termios.FIONREAD, bytes(4))):  # ZeroMQ's thread has yet to read it
        return False
    if peer.family == socket.AF_UNIX:
        return True
    info = peer.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
    return len(info) < _BYTES_RECEIVED.size or _BYTES_RECEIVED.unpack(info)[0] > _HANDSHAKE_BYTES
