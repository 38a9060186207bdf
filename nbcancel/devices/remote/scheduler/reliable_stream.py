"""A stream of items that outlives its connections, and the clock of a lease.

Invariant: each item is delivered once and in order, however often the connection is replaced. The
sender keeps it until the receiver's count says that it has arrived.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import itertools
import math
import time
from collections.abc import Callable
from typing import Any

#: How often a client renews its lease, and dials again while it gets no answer.
RENEW_SECONDS = 0.5
#: A lease lasts this much longer than was asked. An outage may begin just before a renewal was
#: due, and the next dial may come just after it has ended.
SLACK_SECONDS = 2 * RENEW_SECONDS + 0.25

_MOST_UNCONFIRMED = 64
_TICK_SECONDS = 0.25
_STALL_SECONDS = 0.5


class ReliableStream:
    """One end of the stream, for one event loop. Its users must bound what is in flight."""

    def __init__(self, deliver: Callable[..., None]) -> None:
        self.received = 0
        self._deliver = deliver
        self._kept: collections.deque[tuple[Any, ...]] = collections.deque()
        self._confirmed = self._told = 0
        self._comm: Any = None
        self._has_news = asyncio.Event()

    def put(self, *item: object) -> None:
        self._kept.append(item)
        self._has_news.set()

    def detach(self) -> None:
        """Once this returns, ``received`` stays as it is until the next ``run``."""
        comm, self._comm = self._comm, None
        if comm is not None:
            comm.abort()

    async def run(self, comm: Any, they_have: int) -> None:
        """Use ``comm`` until it breaks or is detached."""
        self.detach()
        self._comm = comm
        self._confirm(they_have)
        writer = asyncio.create_task(self._write(comm, they_have))
        try:
            with contextlib.suppress(OSError):
                while True:
                    they_have, items = await comm.read()
                    if self._comm is not comm:
                        return
                    self._confirm(they_have)
                    for item in items:
                        self.received += 1
                        self._deliver(*item)
                    if self.received - self._told > _MOST_UNCONFIRMED:
                        self._has_news.set()
        finally:
            writer.cancel()
            comm.abort()

    def _confirm(self, count: int) -> None:
        while self._confirmed < count:
            self._kept.popleft()
            self._confirmed += 1

    async def _write(self, comm: Any, sent: int) -> None:
        with contextlib.suppress(OSError):
            while self._comm is comm:
                self._has_news.clear()
                items = list(itertools.islice(self._kept, sent - self._confirmed, None))
                sent += len(items)
                self._told = self.received
                await comm.write((self.received, items))
                del items
                await self._has_news.wait()


class Outbox:
    """Items for one connection, which are sent in batches. Use it on one event loop."""

    def __init__(self) -> None:
        self._items: list[Any] = []
        self._has_news = asyncio.Event()

    def put(self, item: object) -> None:
        self._items.append(item)
        self._has_news.set()

    async def send_to(self, comm: Any) -> None:
        with contextlib.suppress(OSError):
            while await self._has_news.wait():
                self._has_news.clear()
                items, self._items = self._items, []
                await comm.write(items)
                del items


class Countdown:
    """The time that a lease has left."""

    def __init__(self, seconds: float) -> None:
        self.renew(seconds)

    def renew(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    async def run_out(self) -> None:
        while time.monotonic() < self._end:
            pause = min(_TICK_SECONDS, self._end - time.monotonic())
            due = time.monotonic() + pause
            await asyncio.sleep(pause)
            if time.monotonic() > due + _STALL_SECONDS:
                # It was this process that stood still, so a renewal may be waiting to be read.
                self._end = max(self._end, time.monotonic() + SLACK_SECONDS)


def lease_seconds(keep_alive: float | None) -> float:
    return keep_alive + SLACK_SECONDS if keep_alive else math.inf


def beat_seconds(contexts: int) -> float:
    """How often each context is told that its lease holds: at most 200 times a second in all."""
    return max(RENEW_SECONDS, contexts / 200)
