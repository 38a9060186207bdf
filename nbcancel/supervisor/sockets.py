"""Waits for, reads and writes ZeroMQ's sockets at little cost, as five messages pass for each cell.

pyzmq's poller asks every socket in turn, and its methods for whole messages are slow too. Here the
system watches each socket's descriptor. That signals only a change, and a send can swallow the
signal, so a socket is looked at once more after each use.
"""

from __future__ import annotations

import select
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import zmq
import zmq.backend

from nbcancel._util import report_failure

#: A flood on one socket must not keep the others waiting, nor be read far ahead.
BATCH = 32
_READABLE, _MORE = int(zmq.POLLIN), int(zmq.SNDMORE)
_send_frame = zmq.backend.Socket.send

Socket = zmq.Socket[bytes]


class Poller:
    """Calls the reader of each descriptor or socket that may have something to read."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._sources: dict[int, int | Socket] = {}
        self._readers: dict[int | Socket, Callable[[], None]] = {}
        self._due: dict[int | Socket, None] = {}

    def __contains__(self, source: int | Socket) -> bool:
        return source in self._readers

    def add(self, source: int | Socket, reader: Callable[[], None]) -> None:
        number = source if isinstance(source, int) else source.fileno()
        self._sources[number], self._readers[source] = source, reader
        self._epoll.register(number, select.EPOLLIN)
        if not isinstance(source, int):
            self.look_again(source)

    def remove(self, descriptor: int) -> None:
        if self._readers.pop(descriptor, None):
            self._epoll.unregister(descriptor)

    def look_again(self, each: Socket) -> None:
        self._due[each] = None

    def wait(self, seconds: float) -> None:
        for number, _ in self._epoll.poll(0 if self._due else max(0, seconds)):
            self._due[self._sources[number]] = None
        due, self._due = self._due, {}
        for source in due:
            try:
                if reader := self._readers.get(source):
                    reader()
            except Exception as error:  # one message is not worth the notebook
                report_failure("its helper process", error)
                if not isinstance(source, int):
                    self.look_again(source)

    def is_readable(self, each: Socket) -> bool:
        """Asking also takes the signal off its descriptor."""
        return bool(zmq.zmq_poll([(each, _READABLE)], 0))

    def receive(self, each: Socket) -> Iterator[list[zmq.Frame]]:
        """The messages that wait there. A caller that stops early must ``look_again``."""
        for _ in range(BATCH):
            if not self.is_readable(each):
                return
            frames = [each.recv(0, False)]
            while frames[-1].more:
                frames.append(each.recv(0, False))
            yield frames
        self.look_again(each)

    def send(self, each: Socket, frames: Sequence[Any]) -> None:
        for frame in frames[:-1]:
            _send_frame(each, frame, _MORE)
        _send_frame(each, frames[-1], 0)
        self.look_again(each)
