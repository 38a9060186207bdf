"""A worker process under a Dask worker, as the kernel sees it.

Invariant: a job is taken to be unread, and so may be given to another worker, only if its last byte
was never sent or the far end has said so. In doubt its step is lost, and never run twice.
"""

from __future__ import annotations

import queue
import time
from collections.abc import Callable
from typing import Any

from nbcancel._util import clock, debug, spawn
from nbcancel.cancel import Level
from nbcancel.devices.client.worker_process import WorkerProcess
from nbcancel.devices.remote.flow_control import CHUNK_BYTES, Receipts, Window
from nbcancel.devices.wire.channel import Channel, Transport
from nbcancel.devices.wire.protocol import describe_step
from nbcancel.steps import Step, Stream

from .connection import RemoteContext

# The far end kills a forced worker after 5 s at the latest.
_FORCE_SECONDS = 7.0
_GONE_SECONDS = 8.0
_POLL_SECONDS = 0.1


class RemoteProcess(WorkerProcess):
    """The kernel's end of a ``WorkerProxy``. It can be made before there is a context for it."""

    is_local = False

    def __init__(self) -> None:
        super().__init__()
        self.context: RemoteContext | None = None
        self.freed_bytes = self.memory_bytes = self._id = 0
        self._output_receipts = Receipts(lambda size: self._send("output_read", size))
        self._tunnel = _Tunnel(self._send)
        self._on_bytes, self._on_requests_read = self._tunnel.inbox.put, self._tunnel.window.free
        self.jobs = Channel(self._tunnel)
        #: Why it went, if that was not its own doing.
        self._cut_off: str | None = None
        self._start_error = ""

    def launch(self, context: RemoteContext) -> None:
        self._id = context.admit(self.hear)
        self.context = context
        self._send("launch")

    def give_up_launch(self, why: str) -> None:
        if not self.context:
            spawn("finish", self.hear, "lost", why)

    def hear(self, kind: str, *arguments: Any) -> None:
        """Take a message from the far end, or ``lost`` with the reason."""
        if not self.is_gone:
            getattr(self, f"_on_{kind}")(*arguments)

    def begin(self, step: Step, is_running: bool = False) -> int:
        self._send("begin", describe_step(step))
        return super().begin(step)

    def share(self, threads: int | None) -> None:
        self._send("share", self.within_site(threads))

    def within_site(self, threads: int | None) -> int | None:
        """These threads, but no more than its Dask worker was given."""
        cores = self.context.site.cores if self.context else None
        return min(filter(None, (threads, cores)), default=None)

    def describe_death(self) -> tuple[str, str]:
        why = self._cut_off
        return ("was lost", f", because {why}") if why else super().describe_death()

    def start_error(self) -> str:
        return self._cut_off or self._start_error

    def kill(self) -> None:
        self._send("kill")

    def stop(self) -> None:
        self._send("retire")
        if not self.context or not self.wait_until_gone():
            self._on_lost("it was ended")

    def wait_until_gone(self, timeout: float = _GONE_SECONDS) -> bool:
        """It does not wait for a cluster that is out of reach."""
        end = time.monotonic() + timeout
        while not self._gone.wait(_POLL_SECONDS):
            if time.monotonic() > end or self._is_out_of_reach():
                return False
        return True

    def _on_lost(self, why: str) -> None:
        with self._guard:
            if self.is_gone:
                return
            self._cut_off, self.is_gone = why, True
        self._tunnel.end(ConnectionAbortedError)
        self._report_gone()

    def _on_gone(self, start_error: str, jobs_read: int, *facts: Any) -> None:
        with self._guard:
            if facts:
                self.pid, self.exit_code, self.peak_bytes, self.was_forced, self.freed_bytes = facts
            self._start_error, self.is_gone = start_error, True
            unread = self._number > jobs_read
            self._tunnel.end(ConnectionResetError if unread else ConnectionAbortedError)
        self._report_gone()

    def _on_ready(self, pid: int) -> None:
        self.pid, self.is_ready = pid, True
        self._changed()

    def _on_memory(self, size: int) -> None:
        self.memory_bytes = size

    def _on_output(self, stream: Stream, text: str) -> None:
        super()._on_output(stream, text)
        self._output_receipts.add(len(text))

    def _send(self, *message: object) -> None:
        if self.context and not self.is_gone:
            self.context.send(self._id, *message)

    def _is_out_of_reach(self) -> bool:
        return bool(self.context and self.context.connection.is_silent)

    def _enforce_stop(self, step: Step, number: int) -> None:
        if step.manager.level >= Level.FORCE:
            self._check_force(step, number, time.monotonic())

    def _check_force(self, step: Step, number: int, since: float) -> None:
        with self._guard:
            if self._step is not step or number != self._number or self.is_gone:
                return
        since = time.monotonic() if step.is_shielded else since
        waited = time.monotonic() - since
        if waited > _FORCE_SECONDS or (waited > _POLL_SECONDS and self._is_out_of_reach()):
            spawn("finish", self._abandon, step)
        else:
            clock.call_later(_POLL_SECONDS, lambda: self._check_force(step, number, since))

    def _abandon(self, step: Step) -> None:
        with self._guard:
            if self.was_forced or self.is_gone:
                return
            self.was_forced = True
            self.kill()
        debug("giving up worker %s: step %d is forced, and nothing answers", self.pid, step.id)
        step.note(
            f"{step.device} does not answer, so {step.title} may still be running there. Its "
            "worker is ended as soon as the cluster hears of this, or when the keep-alive runs out."
        )
        self._on_lost("it was given up")


class _Tunnel(Transport):
    """Carries the bytes of ``jobs`` in messages, a bounded number at a time."""

    def __init__(self, send: Callable[..., None]) -> None:
        self.window = Window()
        self.inbox: queue.SimpleQueue[bytes | type[OSError]] = queue.SimpleQueue()
        self._is_closed = False
        self._send = send
        self._receipts = Receipts(lambda size: send("replies_read", size))
        self._rest = memoryview(b"")

    def end(self, error: type[OSError]) -> None:
        self._is_closed = True
        self.window.lift()
        self.inbox.put(error)

    def write(self, data: bytes | memoryview, may_lend: bool = False) -> None:
        view = memoryview(data)
        for start in range(0, len(view), CHUNK_BYTES):
            chunk = view[start : start + CHUNK_BYTES]
            self.window.take(len(chunk))
            if self._is_closed:
                raise BrokenPipeError("the worker has gone")
            self._send("bytes", bytes(chunk))

    def read_into(self, view: memoryview) -> None:
        while view:
            if not self._rest:
                data = self.inbox.get()
                if not isinstance(data, bytes):
                    self.inbox.put(data)
                    raise data("the worker has gone")
                self._rest = memoryview(data)
                self._receipts.add(len(data))
            size = min(len(view), len(self._rest))
            view[:size] = self._rest[:size]
            view, self._rest = view[size:], self._rest[size:]
