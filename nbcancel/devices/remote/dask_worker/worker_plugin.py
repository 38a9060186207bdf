"""The plugin that keeps clients' contexts.

Invariant: a context's processes live only as long as its connection from the scheduler, its lease
and this process. Nothing else leads to a context, so no client can reach another's.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import pickle
import sys
from typing import Any

from distributed import WorkerPlugin

from nbcancel._util import call_and_log, debug, describe_error, spawn
from nbcancel.cancel import summarize
from nbcancel.devices import resources
from nbcancel.devices.remote.scheduler.reliable_stream import Countdown, Outbox
from nbcancel.devices.remote.scheduler.scheduler_plugin import WORKER_OPERATION
from nbcancel.devices.spawn.launcher import Launcher
from nbcancel.variables import origins

from .worker_proxy import WorkerProxy

_MEMORY_SECONDS = 1.0
_END_SECONDS = 30.0


class ContextPlugin(WorkerPlugin):  # type: ignore[misc]
    name = WORKER_OPERATION

    def setup(self, worker: Any) -> None:
        self.contexts: set[ContextServer] = set()
        worker.handlers[WORKER_OPERATION] = self._handle

    async def teardown(self, worker: Any) -> None:
        worker.handlers.pop(WORKER_OPERATION, None)
        await asyncio.gather(*(context.end("was shut down") for context in self.contexts))

    async def _handle(self, comm: Any, action: str, token: str, seconds: float) -> None:
        if action == "renew":
            for context in self.contexts:
                if context.token == token:
                    context.countdown.renew(seconds)
            return
        context = ContextServer(comm, token, seconds)
        self.contexts.add(context)
        try:
            await context.serve()
        finally:
            self.contexts.discard(context)


class ContextServer:
    """Runs one context: it passes messages between the scheduler and the ``WorkerProxy``s."""

    def __init__(self, comm: Any, token: str, seconds: float) -> None:
        self.token = token
        self.countdown = Countdown(seconds)
        self._comm = comm
        self._loop = asyncio.get_running_loop()
        self._launcher = Launcher({"PYTHONPATH": _own_folders()})
        self._workers: dict[int, WorkerProxy] = {}
        self._outbox = Outbox()
        self._why: asyncio.Future[str] = self._loop.create_future()
        self._ended = asyncio.Event()

    async def serve(self) -> None:
        chores = (
            self._read(),
            self._outbox.send_to(self._comm),
            self._expire(),
            self._report_memory(),
        )
        tasks = [asyncio.create_task(chore) for chore in chores]
        try:
            why = await self._why
        finally:
            for task in tasks:
                task.cancel()
            freed: asyncio.Future[int] = self._loop.create_future()
            spawn("context", self._destroy, freed)
        try:
            farewell = pickle.dumps((0, "freed", await freed))
            with contextlib.suppress(OSError):
                await self._comm.write([farewell])
                await self._comm.write(why)
                await self._comm.close()
        finally:
            self._ended.set()

    async def end(self, why: str) -> None:
        self._decide(why)
        await self._ended.wait()

    def _decide(self, why: str) -> None:
        if not self._why.done():
            self._why.set_result(why)
            debug("ending a context: this Dask worker %s", why)

    def _destroy(self, freed: asyncio.Future[int]) -> None:
        for worker in self._workers.values():
            worker.on_kill()
        for worker in self._workers.values():
            worker.ended.wait(_END_SECONDS)
        size = resources.bytes_freed_by_ending(self._launcher.pids())
        call_and_log(self._launcher.close)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(
                lambda: None if freed.done() else freed.set_result(size)
            )

    async def _read(self) -> None:
        # Cancelling a read aborts the connection, which is still needed for the farewell.
        reading = None
        try:
            while True:
                reading = asyncio.ensure_future(self._comm.read())
                reading.add_done_callback(lambda done: done.cancelled() or done.exception())
                for kind, content in await asyncio.shield(reading):
                    if kind == "data":
                        call_and_log(self._take, *pickle.loads(content))
                    elif kind == "beat":
                        self.countdown.renew(content)
                    else:
                        self._decide("was told to release the context")
        except Exception as error:
            debug("reading from the scheduler failed with %s", describe_error(error))
            self._decide("lost its scheduler")

    def _take(self, number: int, kind: str, *arguments: Any) -> None:
        if kind == "launch":
            try:
                post = functools.partial(self._post, number)
                self._workers[number] = WorkerProxy(self._launcher, post)
            except Exception as error:
                self._post(number, "gone", summarize(error), 0)
        elif (worker := self._workers.get(number)) and not worker.ended.is_set():
            getattr(worker, f"on_{kind}")(*arguments)

    def _post(self, *message: object) -> None:
        """Send a message to the kernel, from any thread."""
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._put, pickle.dumps(message))

    def _put(self, payload: bytes) -> None:
        if not self._why.done():
            self._outbox.put(payload)

    async def _expire(self) -> None:
        await self.countdown.run_out()
        self._decide("heard nothing from its scheduler until the lease ran out")

    async def _report_memory(self) -> None:
        while True:
            await asyncio.sleep(_MEMORY_SECONDS)
            self._workers = {n: w for n, w in self._workers.items() if not w.ended.is_set()}
            for worker in self._workers.values():
                worker.report_memory()


def _own_folders() -> str:
    """Where this Dask worker finds modules that are not installed, such as uploaded ones."""
    folders = (os.path.abspath(entry) for entry in sys.path)
    return os.pathsep.join(folder for folder in folders if not origins.is_in_site(folder))
