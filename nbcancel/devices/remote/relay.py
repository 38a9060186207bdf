"""The process beside the kernel that talks to the scheduler and renews the lease.

    kernel <--socket--> relay <-- data, as a reliable stream --> scheduler
                              <-- renewals -------------------->

Invariant: the lease is renewed exactly while the kernel exists and is not stopped. A thread in the
kernel could not do that, as it stands still while native code holds the GIL. So the relay looks at
the kernel from outside, and has a session of its own so that what freezes the kernel's group
cannot be mistaken for anything else.

Renewals have their own connection, where no data can hold them up. While one is unanswered, new
connections are tried beside it: after an outage, TCP may take minutes to try an old one again.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import inspect
import logging
import pickle
import queue
import socket
import sys
import time
from collections.abc import Coroutine
from typing import Any

import psutil

from nbcancel._util import debug, format_duration, spawn
from nbcancel._version import __version__
from nbcancel.cancel import summarize
from nbcancel.devices.wire.channel import SocketChannel

from . import plugin_installer
from .scheduler import reliable_stream
from .scheduler.reliable_stream import Countdown, ReliableStream, beat_seconds, lease_seconds
from .target import Target

_CONNECT_SECONDS = 5
_OPEN_SECONDS = 20
_DIAL_SECONDS = 2.5
_PROBE_SECONDS = 1.0
_ANSWER_SECONDS = 10
_RELEASE_SECONDS = 6
# A scheduler is dead once its port has been closed for this long. A tunnel may reopen sooner.
_REFUSED_SECONDS = 5
_SILENT_SECONDS = 2
_STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)


def main(descriptor: int) -> None:
    channel = SocketChannel(socket.socket(fileno=descriptor))
    path, settings = channel.receive()
    sys.path += [folder for folder in path if folder not in sys.path]
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)
    serve(channel, settings)


def serve(channel: SocketChannel, settings: tuple[Any, ...]) -> None:
    """Relay until the lease has ended or the kernel has gone."""
    outbox: queue.SimpleQueue[tuple[Any, ...] | None] = queue.SimpleQueue()
    # The kernel reads nothing while its GIL is held, so sending needs a thread.
    sender = spawn("relay", channel.offer_all, outbox)
    try:
        asyncio.run(_Relay(channel, outbox, *settings).run())
    except ImportError as error:
        outbox.put(("lost", "setup", f"Dask cannot be imported ({error})"))
    except Exception as error:
        outbox.put(("lost", "outage", f"the connection failed with {summarize(error)}"))
    outbox.put(None)
    sender.join()
    channel.hang_up()
    channel.close()


class _Relay:
    """One lease's event loop. It tells the kernel what happens through ``outbox``."""

    def __init__(
        self,
        channel: SocketChannel,
        outbox: queue.SimpleQueue[Any],
        target: Target,
        token: str,
        kernel: int,
        check: bool,
        stale: list[str],
    ) -> None:
        import dask.config
        from distributed.security import Security

        from .scheduler import scaling, scheduler_plugin  # late, as it imports Dask

        config, security = pickle.loads(target.access)
        if config and kernel != psutil.Process().pid:
            dask.config.update(dask.config.config, {"distributed": config})
        self._security = security or Security()
        self._channel, self._outbox = channel, outbox
        self._address, self._keep_alive = target.address, target.keep_alive
        self._token, self._check, self._stale = token, check, stale
        self._kernel = psutil.Process(kernel)
        modules = reliable_stream, scaling, scheduler_plugin
        self._sources = {m.__name__.rpartition(".")[2]: inspect.getsource(m) for m in modules}
        digest = hashlib.sha256("".join(self._sources.values()).encode()).hexdigest()
        self._operation = f"nbcancel_{digest[:16]}"
        self._worker_operation = scheduler_plugin.WORKER_OPERATION
        self._routes: dict[int, str] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._asking: set[asyncio.Task[None]] = set()
        self._idle: Any = None
        self._scheduler = ""
        self._is_in_kernel = self._was_frozen = self._is_silent = self._is_releasing = False
        self._asked_at: float | None = None
        self._refused_at: float | None = None

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        self._ended = asyncio.Event()
        self._stream = ReliableStream(self._deliver)
        spawn("relay", self._listen, loop)
        self._begin(self._open())
        await self._ended.wait()
        self._stream.detach()
        if self._idle is not None:
            self._idle.abort()

    def _begin(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def on_done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            self._asking.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._end("outage", f"the connection failed with {summarize(error)}")

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(on_done)
        return task

    def _end(self, kind: str, why: str) -> None:
        if not self._ended.is_set() and not self._is_releasing:
            debug("the lease is lost: %s; the kernel was frozen: %s", kind, self._was_frozen)
            self._outbox.put(("lost", kind, why))
        self._ended.set()

    def _end_by_outage(self, what: str) -> None:
        self._end("outage", f"the scheduler at {self._address} {what}")

    def _listen(self, loop: asyncio.AbstractEventLoop) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            with contextlib.suppress(OSError):
                while True:
                    loop.call_soon_threadsafe(self._take, *self._channel.receive())
            loop.call_soon_threadsafe(self._ended.set)  # the lease is left to run out

    def _take(self, kind: str, *arguments: Any) -> None:
        if kind == "release":
            self._begin(self._release())
            return
        if kind == "open":
            self._routes[arguments[0]] = arguments[1]
        self._stream.put(kind, *arguments)

    def _deliver(self, kind: str, *arguments: Any) -> None:
        if kind == "closing":
            return self._end_by_outage("was shut down")
        if kind == "closed":
            self._routes.pop(arguments[0], None)
        self._outbox.put((kind, *arguments))

    async def _dial(self, seconds: float, address: str | None = None) -> Any:
        from distributed.comm import connect, parse_address
        from distributed.comm.registry import get_backend

        address, arguments = address or self._address, self._connection_args
        try:
            # Dask's own limit omits the handshake.
            async with asyncio.timeout(seconds + _PROBE_SECONDS):
                return await connect(address, seconds, **arguments)
        except OSError as error:
            if not isinstance(error.__cause__, TimeoutError) or isinstance(error, TimeoutError):
                raise
            # Dask tries until no time is left, so its last error hides the earlier attempts'.
            scheme, location = parse_address(address)
            async with asyncio.timeout(_PROBE_SECONDS):
                comm = await get_backend(scheme).get_connector().connect(location, **arguments)
            comm.abort()
            raise

    async def _ask(self, comm: Any, action: str, token: str = "", **arguments: Any) -> Any:
        request = {"op": self._operation, "action": action, "token": token or self._token}
        return await _exchange(comm, {**request, **arguments})

    async def _open(self) -> None:
        try:
            self._connection_args = self._security.get_connection_args("client")
            comm = await self._dial(_CONNECT_SECONDS)
        except Exception as error:
            self._end("outage", f"no Dask scheduler answers at {self._address}: {_explain(error)}")
            return
        self._idle = comm
        try:
            reply = await asyncio.wait_for(self._open_lease(comm), _OPEN_SECONDS)
        except (OSError, TimeoutError) as error:
            return self._end_by_outage(f"failed: {_explain(error)}")
        if "problem" in reply:
            return self._end("setup", reply["problem"])
        self._scheduler = reply["scheduler"]
        debug("the lease has begun, with a keep-alive of %s s", self._keep_alive)
        self._is_in_kernel = tuple(reply["process"]) == (socket.gethostname(), self._kernel.pid)
        self._countdown = Countdown(lease_seconds(self._keep_alive))
        self._streamer = self._begin(self._keep_streaming())
        self._begin(self._keep_renewing())
        if self._is_in_kernel and self._keep_alive:
            self._begin(self._keep_renewing_directly())
        await self._countdown.run_out()
        self._expire()

    async def _open_lease(self, comm: Any) -> dict[str, Any]:
        source = inspect.getsource(plugin_installer)
        parts = {"package": self._operation, "sources": self._sources}
        request = plugin_installer.request("run_function", source, "install_in_scheduler", **parts)
        reply = await _exchange(comm, request)
        if not reply:
            return {"problem": f"{self._address} is not a scheduler; is it a Dask worker?"}
        if reply["status"] == "OK":
            for token in self._stale:
                await self._ask(comm, "release", token)
            python = "{}.{}".format(*sys.version_info)
            installer = plugin_installer.request(
                "run", source, "install_in_worker", version=__version__, python=python
            )
            reply = await self._ask(
                comm, "open", keep_alive=self._keep_alive, installer=installer, check=self._check
            )
        if "exception_text" in reply:
            return {"problem": f"the scheduler refused nbcancel: {reply['exception_text']}"}
        return dict(reply)

    async def _keep_streaming(self) -> None:
        request = {"op": self._operation, "action": "attach", "token": self._token, "reply": False}
        while True:
            with contextlib.suppress(OSError, TimeoutError):
                comm = await self._dial(_DIAL_SECONDS)
                they_have = await _exchange(comm, {**request, "received": self._stream.received})
                await self._stream.run(comm, they_have)
            await asyncio.sleep(0.1)

    def _is_kernel_awake(self) -> bool:
        with contextlib.suppress(psutil.Error):
            self._was_frozen = self._kernel.status() in _STOPPED
            return not self._was_frozen
        return False

    async def _keep_renewing(self) -> None:
        while True:
            if self._is_kernel_awake():
                self._asked_at = self._asked_at or time.monotonic()
                if self._is_in_kernel and self._asking:
                    # The scheduler is not out of reach: it waits for the kernel's GIL.
                    self._countdown.renew(lease_seconds(self._keep_alive))
                else:
                    self._asking.add(self._begin(self._renew()))
                    self._set_silent(time.monotonic() > self._asked_at + _SILENT_SECONDS)
            await asyncio.sleep(reliable_stream.RENEW_SECONDS)

    def _set_silent(self, is_silent: bool) -> None:
        if is_silent != self._is_silent:
            debug("the scheduler %s", "is silent" if is_silent else "answers again")
            self._is_silent = is_silent
            self._outbox.put(("silent", is_silent))

    async def _renew(self) -> None:
        comm, self._idle = self._idle, None
        is_new = comm is None
        try:
            async with asyncio.timeout(_ANSWER_SECONDS if is_new else None):
                comm = await self._dial(_DIAL_SECONDS) if is_new else comm
                reply = await self._ask(comm, "renew")
        except (OSError, TimeoutError) as error:
            if _is_refusal(error):
                self._refused_at = self._refused_at or time.monotonic()
                if time.monotonic() > self._refused_at + _REFUSED_SECONDS:
                    self._end_by_outage("has died")
            return
        for task in self._asking - {asyncio.current_task()}:
            task.cancel()
        if self._idle is not None:
            self._idle.abort()
        self._idle, self._asked_at, self._refused_at = comm, None, None
        if not reply or reply.get("scheduler") != self._scheduler:
            self._end_by_outage("has been restarted")
        elif not reply["holds"]:
            self._expire()
        else:
            self._countdown.renew(lease_seconds(self._keep_alive))
            self._set_silent(False)
            if is_new:  # the data's connection has been through the same outage
                self._stream.detach()
                self._streamer.cancel()
                self._streamer = self._begin(self._keep_streaming())

    async def _keep_renewing_directly(self) -> None:
        """Renew the contexts for a scheduler in the kernel's process, which the GIL may stall."""

        async def renew(address: str, seconds: float) -> None:
            request = {"op": self._worker_operation, "action": "renew", "token": self._token}
            with contextlib.suppress(OSError, TimeoutError):
                async with asyncio.timeout(_ANSWER_SECONDS):
                    comm = await self._dial(_DIAL_SECONDS, address)
                    await _exchange(comm, {**request, "seconds": seconds, "close": True})
                    comm.abort()

        while True:
            pause = beat_seconds(len(self._routes))
            await asyncio.sleep(pause)
            is_stalled = self._asked_at and time.monotonic() > self._asked_at + 0.1
            if is_stalled and self._is_kernel_awake():
                for address in set(self._routes.values()):
                    self._begin(renew(address, lease_seconds(self._keep_alive) + pause - 0.25))

    def _expire(self) -> None:
        what = "could not reach the scheduler" if self._asked_at else "was not heard from"
        what = "was frozen" if self._was_frozen else what
        if self._refused_at:
            self._end_by_outage("has died")
        elif self._keep_alive:
            length = format_duration(self._keep_alive)
            self._end("lease", f"the keep-alive ran out: this process {what} for over {length}")
        else:
            self._end("outage", "the scheduler no longer knows this connection")

    async def _release(self) -> None:
        self._is_releasing = True
        if self._scheduler:
            with contextlib.suppress(OSError, TimeoutError):
                async with asyncio.timeout(1 if self._is_silent else _RELEASE_SECONDS):
                    for task in self._tasks - {asyncio.current_task()}:
                        task.cancel()
                    comm = await self._dial(_DIAL_SECONDS)
                    await self._ask(comm, "release")
                    comm.abort()
        self._ended.set()


async def _exchange(comm: Any, request: dict[str, Any]) -> Any:
    try:
        await comm.write(request)
        return await comm.read()
    except BaseException:
        comm.abort()
        raise


def _root(error: BaseException) -> BaseException:
    while error.__cause__ is not None and not isinstance(error, TimeoutError):
        error = error.__cause__
    return error


def _is_refusal(error: BaseException) -> bool:
    root = _root(error)
    return isinstance(root, ConnectionRefusedError) or "no endpoint" in str(root)


def _explain(error: BaseException) -> str:
    root = _root(error)
    if _is_refusal(error):
        return "the connection was refused"
    if isinstance(root, TimeoutError):
        return "it timed out"
    if "TLS expects" in str(root):
        return "TLS needs certificates; pass a Client that has them, or set them in Dask's config"
    if "Stream is closed" in str(root) or isinstance(root, ConnectionResetError):
        return "the connection was closed at once; check the port, and whether it needs TLS"
    return summarize(root)
