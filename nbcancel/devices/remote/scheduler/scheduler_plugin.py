"""In the scheduler: holds each client's lease, and passes its messages to and from Dask workers.

A client talks to the scheduler alone, as that is often all that it can reach. It renews one lease
however many contexts it has. A context lives as long as its connection from here, so ending a lease
is closing those. A lease is known only by a secret token, and nothing lists the tokens.

This module is sent as source with ``stream`` and ``greeting``: the scheduler needs no nbcancel.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
from collections.abc import Coroutine
from typing import Any

from distributed import SchedulerPlugin
from distributed.comm import connect

from .reliable_stream import Countdown, Stream, beat_seconds, lease_seconds

HOST_OPERATION = "nbcancel"
_DIAL_SECONDS = 10
_GREET_SECONDS = 30
_CHECK_SECONDS = 15
_END_SECONDS = 5
# How long the scheduler may take to notice that a Dask worker has died.
_NOTICE_SECONDS = 1.0
_LEFT = "died or left the cluster"


class Hub(SchedulerPlugin):  # type: ignore[misc]
    def __init__(self, scheduler: Any, name: str) -> None:
        self.scheduler = scheduler
        self.name = name
        self.leases: dict[str, Lease] = {}
        #: How many messages leases have cost.
        self.renewals = self.beats = 0
        self._tasks: set[asyncio.Task[None]] = set()
        scheduler.add_plugin(self, name=name)
        scheduler.handlers[name] = self._handle

    def begin(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def add_worker(self, scheduler: Any, worker: str) -> None:
        for lease in self.leases.values():
            lease.stream.put("joined", self._describe(worker))

    def remove_worker(self, scheduler: Any, worker: str, **details: object) -> None:
        for lease in self.leases.values():
            lease.stream.put("left", worker)
            for route in list(lease.routes.values()):
                if route.address == worker:
                    route.end(_LEFT)

    async def before_close(self) -> None:
        for lease in self.leases.values():
            lease.stream.put("closing")
        await asyncio.sleep(0.01)  # for that to be sent

    async def close(self) -> None:
        for task in list(self._tasks):
            task.cancel()

    def _describe(self, address: str) -> tuple[str, str, int]:
        worker = self.scheduler.workers[address]
        return address, str(worker.name), max(1, worker.nthreads)

    async def _handle(self, comm: Any, action: str, token: str, **arguments: Any) -> Any:
        if action == "open":
            return await self._open(token, **arguments)
        lease = self.leases.get(token)
        if action == "attach":
            await self._attach(comm, lease, **arguments)
        elif lease and action == "renew":
            self.renewals += 1
            lease.countdown.renew(lease_seconds(lease.keep_alive))
        elif lease and action == "release":
            await lease.end()
        return {"holds": token in self.leases, "scheduler": self.scheduler.id}

    async def _open(
        self, token: str, keep_alive: float | None, greeting: dict[str, Any], check: bool
    ) -> dict[str, Any]:
        if check and (problem := await self._find_problem(greeting)):
            return {"problem": problem}
        self.leases[token] = lease = Lease(self, token, keep_alive, greeting)
        lease.stream.put("listed", [self._describe(address) for address in self.scheduler.workers])
        return {"scheduler": self.scheduler.id, "process": (socket.gethostname(), os.getpid())}

    async def _attach(self, comm: Any, lease: Lease | None, received: int) -> None:
        if lease:
            lease.stream.detach()
            await comm.write(lease.stream.received)
            await lease.stream.run(comm, received)
        comm.abort()

    async def _find_problem(self, greeting: dict[str, Any]) -> str:
        """A Dask worker that is too busy to answer is checked when it is first used."""

        async def check(address: str) -> str:
            with contextlib.suppress(OSError, TimeoutError):
                comm, problem = await asyncio.wait_for(
                    self.greet(address, greeting), _CHECK_SECONDS
                )
                await comm.close()
                return problem and f"the Dask worker at {address} {problem}"
            return ""

        problems = await asyncio.gather(*map(check, list(self.scheduler.workers)))
        return next(filter(None, problems), "")

    async def greet(self, address: str, greeting: dict[str, Any]) -> tuple[Any, str]:
        """A connection to the Dask worker, and what keeps that from running steps."""
        comm = await connect(address, _DIAL_SECONDS, **self.scheduler.connection_args)
        try:
            await comm.write(dict(greeting))
            reply = await comm.read()
        except BaseException:
            comm.abort()
            raise
        if reply["status"] != "OK":
            return comm, f"could not start nbcancel: {reply.get('exception_text')}"
        return comm, reply["result"]


class Lease:
    def __init__(
        self, hub: Hub, token: str, keep_alive: float | None, greeting: dict[str, Any]
    ) -> None:
        self.hub = hub
        self.token = token
        self.keep_alive = keep_alive
        self.greeting = greeting
        self.routes: dict[int, Route] = {}
        self.stream = Stream(self._deliver)
        self.countdown = Countdown(lease_seconds(keep_alive))
        self._tasks = [hub.begin(self._expire()), hub.begin(self._beat())] if keep_alive else []

    async def end(self) -> None:
        self.hub.leases.pop(self.token, None)
        self.stream.detach()
        for task in self._tasks:
            if task is not asyncio.current_task():
                task.cancel()
        routes = list(self.routes.values())
        for route in routes:
            route.send("close")
        if routes:
            await asyncio.wait([route.task for route in routes], timeout=_END_SECONDS)
        for route in routes:
            route.end("was released")

    def hold_seconds(self) -> float:
        """How long a context may go without a beat: just longer than the lease would last."""
        return lease_seconds(self.keep_alive) + beat_seconds(len(self.routes)) - 0.25

    def _deliver(self, kind: str, number: int, content: Any = None) -> None:
        if kind == "open":
            self.routes[number] = Route(self, number, content)
        elif route := self.routes.get(number):
            route.send(kind, content)

    async def _expire(self) -> None:
        await self.countdown.run_out()
        await self.end()

    async def _beat(self) -> None:
        """Lets contexts end by themselves if it is the scheduler that freezes or is cut off."""
        while True:
            await asyncio.sleep(beat_seconds(len(self.routes)))
            for route in self.routes.values():
                self.hub.beats += 1
                route.send("beat", self.hold_seconds())


class Route:
    """The way to one context."""

    def __init__(self, lease: Lease, number: int, address: str) -> None:
        self.address = address
        self._lease = lease
        self._number = number
        self._outbox: list[tuple[str, Any]] = []
        self._has_news = asyncio.Event()
        self.task = lease.hub.begin(self._run())

    def send(self, kind: str, content: Any = None) -> None:
        self._outbox.append((kind, content))
        self._has_news.set()

    def end(self, why: str, is_unfit: bool = False) -> None:
        """``why`` is said of the Dask worker."""
        if self._lease.routes.pop(self._number, None):
            self._lease.stream.put("closed", self._number, why, is_unfit)
        if self.task is not asyncio.current_task():
            self.task.cancel()

    async def _run(self) -> None:
        lease, hub = self._lease, self._lease.hub
        if self.address not in hub.scheduler.workers:
            return self.end(_LEFT)
        comm = writer = None
        try:
            greeted = hub.greet(self.address, lease.greeting)
            comm, problem = await asyncio.wait_for(greeted, _GREET_SECONDS)
            if problem:
                return self.end(problem, is_unfit=True)
            request = {"action": "attach", "token": lease.token, "seconds": lease.hold_seconds()}
            await comm.write({"op": HOST_OPERATION, "reply": False, **request})
            writer = hub.begin(self._write(comm))
            while not isinstance(payloads := await comm.read(), str):
                for payload in payloads:
                    lease.stream.put("data", self._number, payload)
            self.end(payloads)
        except Exception:
            await asyncio.sleep(_NOTICE_SECONDS)
            self.end("stopped answering the scheduler")
        finally:
            if writer:
                writer.cancel()
            if comm is not None:
                comm.abort()

    async def _write(self, comm: Any) -> None:
        with contextlib.suppress(OSError):
            while await self._has_news.wait():
                self._has_news.clear()
                items, self._outbox = self._outbox, []
                await comm.write(items)
                del items
