"""In a Dask worker: the plugin that keeps clients' contexts, and a proxy for each worker.

Invariant: a context's processes live only as long as its connection from the scheduler, its lease
and this process. Nothing else leads to a context, so no client can reach another's.

The ordinary ``LocalProcess`` runs here, beside the worker, so whether a forced worker is stuck is
judged with no network in between. Jobs pass through as bytes, and are never unpickled here.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import pickle
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

from distributed import WorkerPlugin

from nbcancel._util import call_and_log, debug, describe_error, spawn
from nbcancel.cancel import CancellationManager, Level, summarize
from nbcancel.devices import resources
from nbcancel.devices.local.local_process import LocalProcess
from nbcancel.devices.spawn.launcher import Launcher
from nbcancel.devices.wire.protocol import DONE, StepInfo, StepProxy
from nbcancel.steps import Outlet, Step, Stream
from nbcancel.variables import origins

from .flow_control import CHUNK_BYTES, Receipts, Window
from .scheduler.reliable_stream import Countdown, Outbox
from .scheduler.scheduler_plugin import WORKER_OPERATION

_MEMORY_SECONDS = 1.0
# A worker that has hung up may be running its exit handlers.
_EXIT_SECONDS = 2.5
_END_SECONDS = 30.0


class ContextPlugin(WorkerPlugin):  # type: ignore[misc]
    """Runs a ``ContextServer`` in this Dask worker for each context that a client opens."""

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
        sending = self._outbox.send_to(self._comm)
        chores = self._read(), sending, self._expire(), self._report_memory()
        tasks = [asyncio.create_task(chore) for chore in chores]
        try:
            why = await self._why
        finally:
            for task in tasks:
                task.cancel()
            freed: asyncio.Queue[int] = asyncio.Queue()
            spawn("context", self._destroy, freed)
        try:
            farewell = pickle.dumps((0, "freed", await freed.get()))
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

    def _destroy(self, freed: asyncio.Queue[int]) -> None:
        for worker in self._workers.values():
            worker.on_kill()
        for worker in self._workers.values():
            worker.ended.wait(_END_SECONDS)
        size = resources.bytes_freed_by_ending(self._launcher.pids())
        call_and_log(self._launcher.close)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(freed.put_nowait, size)

    async def _read(self) -> None:
        # Cancelling a read aborts the connection, which is still needed for the farewell.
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
                        self._decide("was told to disconnect")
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
        self._decide("heard nothing from its scheduler until the keep-alive ran out")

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


class WorkerProxy(Outlet):
    """Drives a worker for a ``RemoteProcess``, whose messages go to the ``on_`` methods.

    Those run on the event loop, and never block.
    """

    def __init__(self, launcher: Launcher, post: Callable[..., None]) -> None:
        self.process = LocalProcess().launch(launcher)
        self.process.outlet = self
        self.ended = threading.Event()
        self._post = post
        self._step: Step | None = None
        self._inbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._replies, self._output = Window(), Window()
        self._begun = self._fed = self._unread = self._memory = self._freed = 0
        # These messages only pass through.
        self.on_bytes, self.on_share = self._inbox.put, self.process.share
        self.on_replies_read, self.on_output_read = self._replies.free, self._output.free
        self.process.watch(self._on_change)
        self._feeder = spawn("feeder", self._feed)
        spawn("pump", self._pump)

    def write(self, stream: Stream, text: str) -> None:
        self._output.take(len(text))
        self._post("output", stream, text)

    def on_begin(self, real: StepInfo) -> None:
        """A job begins. The kernel frames its request, whose bytes follow."""
        self._begun += 1
        self._step = step = StepProxy(CancellationManager(), lambda message: self._post(*message))
        step.represent(real, self._begun)
        step.outlet = self
        self._output.lift(False)
        self.process.begin(step)

    def on_stop(self, number: int, level: Level, reason: str | None) -> None:
        if self._step and number == self._begun:
            self._output.lift()  # the thread that waits there is the one that would kill
            self._step.manager.escalate(level, reason)

    def on_look(self, number: int, with_children: bool) -> None:
        if self._step:
            self._post("activity", number, self._step.activity(with_children))

    def on_kill(self) -> None:
        self._replies.lift()
        self._output.lift()
        self.process.kill()

    def on_retire(self) -> None:
        spawn("retire", self._retire)

    def report_memory(self) -> None:
        if self.process.is_ready and self.process.pid and not self.process.is_gone:
            memory = resources.resident_bytes([self.process.pid])
            if abs(memory - self._memory) > self._memory / 50:
                self._memory = memory
                self._post("memory", memory)

    def _retire(self) -> None:
        if self.process.pid and not self.process.is_gone:
            self._freed = resources.bytes_freed_by_ending([self.process.pid])
        self._replies.lift()
        self._output.lift()
        self.process.stop()

    def _on_change(self) -> None:
        if self.process.is_ready and not self.process.is_gone:
            self.report_memory()
            self._post("ready", self.process.pid)

    def _feed(self) -> None:
        receipts = Receipts(lambda size: self._post("requests_read", size))
        while (data := self._inbox.get()) is not None:
            self._fed = self._begun
            try:
                self.process.jobs.transport.write(data)
            except OSError:
                self._unread = self._begun
            receipts.add(len(data))

    def _pump(self) -> None:
        process = self.process
        try:
            while True:
                self._pass_one_message()
        except ConnectionResetError:
            self._unread = self._begun
        except OSError:
            pass
        if not process.wait_until_gone(_EXIT_SECONDS):
            process.kill()
            process.wait_until_gone()
        self._inbox.put(None)
        self._feeder.join()
        facts = process.pid, process.exit_code, process.peak_bytes, process.was_forced, self._freed
        jobs_read = self._begun - bool(self._unread or self._fed < self._begun)
        self._post("gone", "" if process.is_ready else process.start_error(), jobs_read, *facts)
        with contextlib.suppress(OSError):
            process.close()
        self.ended.set()

    def _pass_one_message(self) -> None:
        kind, sizes, head = self.process.jobs.receive_head()
        if kind == DONE:
            self.process.end()  # or a force would take its silence for native code
        else:
            self.process.drain_output()
        left = sum(sizes)
        while head or left:
            data = self.process.jobs.read(min(left, CHUNK_BYTES))
            left -= len(data)
            self._replies.take(len(head) + len(data))
            self._post("bytes", head + data)
            head = b""
