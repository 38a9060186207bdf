"""Bounds the memory that waits for a front end which has fallen behind.

ZeroMQ limits a subscriber's queue to 1,000 messages, however large they are. So the large ones are
counted here until all subscribers have them. Beyond a budget the kernel's output waits. If that
does not help, the slow front end is disconnected, which frees its queue. It connects again by
itself.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import fcntl
import socket
import termios
import time

import zmq

from nbcancel._util import debug

from . import connections

_LARGE_BYTES = 32 * 1024
_BUDGET_BYTES = 128 * 2**20
_STALL_SECONDS = 3.0


class Backlog:
    """The large frames that ZeroMQ has yet to send on the socket that listens at ``address``."""

    def __init__(self, address: int | str) -> None:
        self.address = address
        self._sent: collections.deque[tuple[zmq.MessageTracker, int]] = collections.deque()
        self._bytes = 0
        self._progress_at = 0.0

    def __bool__(self) -> bool:
        return bool(self._sent)

    @property
    def is_full(self) -> bool:
        return self._bytes > _BUDGET_BYTES

    def counted(self, frames: list[zmq.Frame]) -> list[zmq.Frame]:
        """The frames to send in their place."""
        return [self._track(frame) if len(frame) >= _LARGE_BYTES else frame for frame in frames]

    def _track(self, frame: zmq.Frame) -> zmq.Frame:
        tracked = zmq.Frame(frame.buffer, track=True, copy=False)
        assert tracked.tracker is not None
        self._sent.append((tracked.tracker, len(frame)))
        self._bytes += len(frame)
        self._progress_at = time.monotonic()
        return tracked

    def tidy(self) -> None:
        """Call it now and then, while there is a backlog."""
        while self._sent and self._sent[0][0].done:
            self._bytes -= self._sent.popleft()[1]
            self._progress_at = time.monotonic()
        if not self._sent:
            ctypes.CDLL(None).malloc_trim(0)
        elif self.is_full and time.monotonic() - self._progress_at > _STALL_SECONDS:
            self._progress_at = time.monotonic()
            self._disconnect_stalled()

    def _disconnect_stalled(self) -> None:
        for peer in connections.sockets_at(self.address, listening=False):
            with contextlib.suppress(OSError):
                if any(fcntl.ioctl(peer, termios.TIOCOUTQ, bytes(4))):
                    debug("disconnecting a front end that reads no output")
                    peer.shutdown(socket.SHUT_RDWR)
