"""One lease on a cluster, from its start to its end, through its relay.

Invariant: once ``lost`` is set nothing more arrives, and every context has been told. Whoever wants
to go on makes a new connection, and so gets fresh contexts.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import pickle
import queue
import re
import secrets
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbcancel._util import call_and_log, debug, spawn
from nbcancel.devices.remote.target import Target
from nbcancel.devices.spawn.bootstrap import last_line, open_log, start_interpreter
from nbcancel.devices.wire.channel import SocketChannel, blocking_pair

from .workload import Survey, Workload

#: Nothing outside this process can reach a scheduler at such an address.
RELAYED_BY_A_THREAD = "inproc://"
_RELEASE_SECONDS = 8


@dataclass(eq=False)
class Site:
    """A Dask worker."""

    address: str
    name: str
    cores: int
    #: Why no step can run there, as a whole clause.
    problem: str | None = None
    #: It has left because the cluster did not need it, and another can be had.
    was_scaled_down: bool = False


class Connection:
    """The kernel's end of a relay, for any thread. A helper thread calls ``on_change``."""

    def __init__(
        self,
        target: Target,
        on_change: Callable[[Connection], None],
        survey: Callable[[], Survey],
        stale: list[str],
        check: bool,
    ) -> None:
        self.token = secrets.token_hex(16)
        self.sites: dict[str, Site] = {}
        self.is_listed = self.is_adaptive = False
        self.workload = Workload(self.send, survey)
        self._on_confirmed = self.workload.confirm
        #: The scheduler has not answered for a while.
        self.is_silent = False
        self.lost: str | None = None
        #: How it was lost: "lease", "outage", "setup" or "release".
        self.loss = ""
        #: Set once it is listed or lost.
        self.settled = threading.Event()
        #: Set once it is lost and its contexts have been told.
        self.over = threading.Event()
        self.pid = os.getpid()
        self._on_change = on_change
        self._contexts: dict[int, RemoteContext] = {}
        self._numbers = itertools.count(1)
        self._outbox: queue.SimpleQueue[tuple[Any, ...] | None] = queue.SimpleQueue()
        self._relay: subprocess.Popen[bytes] | None = None
        self._settings = target, self.token, self.pid, check, stale
        self._reader: threading.Thread | None = None
        self._released_for: str | None = None

    def start(self) -> None:
        ours, theirs = blocking_pair()
        self._channel = SocketChannel(ours)
        log = open_log()  # closed by the reader
        if self._settings[0].address.startswith(RELAYED_BY_A_THREAD):
            from nbcancel.devices.remote.relay import serve  # late, as it imports asyncio

            spawn("relay", serve, SocketChannel(theirs), self._settings)
        else:
            with theirs:
                descriptors = [theirs.fileno()]
                self._relay = start_interpreter("remote.relay", descriptors, os.environ, log=log)
            self._outbox.put((list(sys.path), self._settings))
        # A signal handler may cancel a step in the middle of a send, so sending has a thread.
        spawn("cluster", self._channel.offer_all, self._outbox)
        self._reader = spawn("cluster", self._read, log)
        atexit.register(self.release)

    def open_context(self, site: Site) -> RemoteContext:
        context = RemoteContext(self, site, number := next(self._numbers))
        self._contexts[number] = context
        self.send("open", number, site.address)
        return context

    def send(self, *item: object) -> None:
        if self.lost is None:
            self._outbox.put(item)

    def release(self, why: str = "the cluster was disconnected") -> None:
        """End the lease and its contexts, and wait a bounded time for that."""
        if self.pid != os.getpid() or self._reader is None:
            return
        if self.lost is None:
            self._released_for = why
            self.send("release")
        self._reader.join(_RELEASE_SECONDS if self.is_listed else 0)
        self._channel.hang_up()
        if self._relay:
            self._relay.kill()
        self._reader.join(_RELEASE_SECONDS)

    def _read(self, log: Any) -> None:
        with log:
            with contextlib.suppress(OSError):
                while self.lost is None:
                    kind, *arguments = self._channel.receive()
                    call_and_log(getattr(self, f"_on_{kind}"), *arguments)
                    del arguments
            if self._released_for:
                self._on_lost("release", self._released_for)
            elif self.lost is None:
                words = filter(
                    None, ["the process that talks to the cluster ended", last_line(log)]
                )
                self._on_lost("outage", ": ".join(words))
        atexit.unregister(self.release)
        self._outbox.put(None)
        self._channel.hang_up()
        if self._relay:
            try:
                self._relay.wait(1)
            except subprocess.TimeoutExpired:
                self._relay.kill()
                self._relay.wait()
        self._channel.close()

    def _on_lost(self, kind: str, why: str) -> None:
        if self.lost is None:
            self.loss, self.lost = kind, why
            self.workload.end()
            debug("the connection to the cluster has ended: %s", kind)
            call_and_log(self._on_change, self)
            while self._contexts:
                self._contexts.popitem()[1].end(why)
            self.over.set()
            self.settled.set()

    def _on_silent(self, is_silent: bool) -> None:
        self.is_silent = is_silent
        self._on_change(self)

    def _on_adaptive(self, is_adaptive: bool) -> None:
        self.is_adaptive = is_adaptive
        self._on_change(self)

    def _on_listed(self, sites: list[tuple[str, str, int]]) -> None:
        in_order = sorted(sites, key=lambda site: _naturally(site[1]))
        self.sites = {site[0]: Site(*site) for site in in_order}
        self.is_listed = True
        self._on_change(self)
        self.settled.set()

    def _on_joined(self, site: tuple[str, str, int]) -> None:
        self.sites = {site[0]: Site(*site), **self.sites}
        self._on_change(self)

    def _on_left(self, scaled_down: dict[str, bool]) -> None:
        for address, was_scaled_down in scaled_down.items():
            self.sites[address].was_scaled_down = was_scaled_down
        self.sites = {key: site for key, site in self.sites.items() if key not in scaled_down}
        self._on_change(self)

    def _on_data(self, number: int, payload: bytes) -> None:
        if context := self._contexts.get(number):
            context.take(*pickle.loads(payload))

    def _on_closed(self, number: int, why: str, is_unfit: bool) -> None:
        if context := self._contexts.pop(number, None):
            debug("context %d is closed; its Dask worker is unfit: %s", number, is_unfit)
            why = f"the Dask worker at {context.site.address} {why}"
            if is_unfit:
                context.site.problem = why
                self._on_change(self)
            context.end(why)


class RemoteContext:
    """The worker processes that one device has under one Dask worker."""

    def __init__(self, connection: Connection, site: Site, number: int) -> None:
        self.connection = connection
        self.site = site
        self.freed_bytes = 0
        self.why_ended: str | None = None
        self.ended = threading.Event()
        self._number = number
        self._processes: dict[int, Callable[..., None]] = {}
        self._numbers = itertools.count(1)

    def admit(self, hear: Callable[..., None]) -> int:
        """Give a process its number. ``hear`` gets its messages, up to ``gone`` or ``lost``."""
        self._processes[number := next(self._numbers)] = hear
        if why := self.why_ended or self.connection.lost:  # it may have missed the news
            spawn("finish", hear, "lost", why)
        return number

    def send(self, *message: object) -> None:
        self.connection.send("data", self._number, pickle.dumps(message))

    def close(self) -> None:
        self.connection.send("close", self._number)

    def take(self, number: int, kind: str, *arguments: Any) -> None:
        if kind == "freed":
            self.freed_bytes = arguments[0]
        elif hear := self._processes.get(number):
            if kind == "gone":
                del self._processes[number]
            hear(kind, *arguments)

    def end(self, why: str) -> None:
        self.why_ended = why
        while self._processes:
            call_and_log(self._processes.popitem()[1], "lost", why)
        self.ended.set()


def _naturally(name: str) -> list[str]:
    """Sorts ``worker-2`` before ``worker-10``."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
