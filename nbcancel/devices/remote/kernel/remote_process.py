"""In the kernel: stands in for the ``WorkerProcess`` that runs under a Dask worker.

Invariant: a job is taken to be unread, and so may be given to another worker, only if its last byte
was never sent or the far end has said so. In doubt its step is lost, and never run twice.
"""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from typing import Any, cast

from nbcancel._util import call_and_log, clock, spawn
from nbcancel.cancel import Level
from nbcancel.devices.client.job_journal import Record
from nbcancel.devices.remote.flow_control import CHUNK_BYTES, Receipts, Window
from nbcancel.devices.wire.channel import Channel, Parcel
from nbcancel.steps import Activity, Inquiry, Outlet, Step, Stream

from .connection import Context

# The far end kills a forced worker after 5 s at the latest.
_FORCE_SECONDS = 7.0
_GONE_SECONDS = 8.0
_POLL_SECONDS = 0.1


class RemoteProcess:
    """The ``hear_`` methods take the far end's messages, on the connection's thread."""

    def __init__(self) -> None:
        self.pid: int | None = None
        self.is_ready = self.is_gone = self.was_forced = False
        self.exit_code: int | None = None
        self.peak_bytes = self.memory_bytes = self.freed_bytes = 0
        self.on_ready: Callable[[], None] | None = None
        self.context: Context | None = None
        #: Why it went, if that was not its own doing.
        self.cut_off: str | None = None
        self.record, self.gate = Record(), threading.Lock()
        self.output = _Output(self._send)
        self._tunnel = _Tunnel(self._send)
        self.jobs = Channel(cast(Any, self._tunnel))
        self._on_change: Callable[[], object] = str
        self._gone = threading.Event()
        self._guard = threading.RLock()
        self._step: Step | None = None
        self._id = self._number = 0
        self._last_words = ""

    def watch(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change

    def launch(self, context: Context) -> None:
        self._id = context.admit(self)
        self.context = context
        self._send("launch")

    def begin(self, step: Step, order: Parcel) -> None:
        with self._guard:
            self._number += 1
            step.inquire = self._inquiry = Inquiry(self._ask_what_it_does, is_local=False)
            self._step = step
            self._send("begin", (step.id, step.name, step.device))
        self.output.outlet = step.outlet
        step.manager.watch(self._pass_stop_on)
        self.jobs.send_parcel(order, self._number)

    def end(self) -> None:
        with self._guard:
            step = self._step
            self.hear_shield(self._number, False)
            self._step = None
        if step:
            step.inquire = None
            step.manager.unwatch(self._pass_stop_on)

    def wait_outside_gate(self) -> None:
        """No snapshot can take it over."""

    def share(self, threads: int | None) -> None:
        if self.context:
            self._send("share", self.within_site(threads))

    def within_site(self, threads: int | None) -> int | None:
        """It uses no more threads than its Dask worker was given."""
        cores = self.context.site.cores if self.context else None
        return min(filter(None, (threads, cores)), default=None)

    def last_words(self) -> str:
        return self.cut_off or self._last_words

    def kill(self) -> None:
        self._send("kill")

    def stop(self) -> None:
        self._send("retire")
        if not self.context or not self.wait_until_gone():
            self.lose("it was ended")

    def wait_until_gone(self, timeout: float = _GONE_SECONDS) -> bool:
        """It does not wait for a cluster that is out of reach."""
        end = time.monotonic() + timeout
        while not self._gone.wait(_POLL_SECONDS):
            if time.monotonic() > end or self._is_out_of_reach():
                return False
        return True

    def close(self) -> None:
        """It holds no descriptor."""

    def lose(self, why: str) -> None:
        with self._guard:
            if self.is_gone:
                return
            self.cut_off, self.is_gone = why, True
        self._finish(ConnectionAbortedError)

    def hear_ready(self, pid: int) -> None:
        self.pid, self.is_ready = pid, True
        self._changed()

    def hear_memory(self, size: int) -> None:
        self.memory_bytes = size

    def hear_bytes(self, data: bytes) -> None:
        self._tunnel.inbox.put(data)

    def hear_orders_read(self, size: int) -> None:
        self._tunnel.window.free(size)

    def hear_output(self, stream: Stream, text: str) -> None:
        self.output.write(stream, text)

    def hear_progress(self, number: int, progress: tuple[float, float | None]) -> None:
        with self._guard:
            if self._step and number == self._number:
                self._step.progress = progress

    def hear_activity(self, number: int, fields: tuple[Any, ...]) -> None:
        if self._step and number == self._number:
            self._inquiry.hear(Activity(*fields))

    def hear_shield(self, number: int, shielded: bool) -> None:
        with self._guard:
            step = self._step
            if step and number == self._number and shielded != (self in step._shields):
                for each in step.lineage():
                    each.set_shielded(self, shielded)

    def hear_gone(self, facts: dict[str, Any], last_words: str, jobs_read: int) -> None:
        with self._guard:
            vars(self).update(facts)
            self._last_words, self.is_gone = last_words, True
            self._tunnel.is_closed = True
            unread = self._number > jobs_read
        self._finish(ConnectionResetError if unread else ConnectionAbortedError)

    def _finish(self, error: type[OSError]) -> None:
        self._tunnel.end(error)
        self._changed()
        self._on_change = str
        self._gone.set()

    def _changed(self) -> None:
        call_and_log(self._on_change)
        if on_ready := self.on_ready:
            on_ready()

    def _send(self, *message: object) -> None:
        if self.context and not self.is_gone:
            self.context.send(self._id, *message)

    def _is_out_of_reach(self) -> bool:
        return bool(self.context and self.context.connection.is_silent)

    def _ask_what_it_does(self, with_children: bool) -> None:
        self._send("look", with_children)

    def _pass_stop_on(self) -> None:
        with self._guard:
            step, number = self._step, self._number
            if step is None or not step.manager.is_cancelled:
                return
            reason, level = step.manager.reason, step.manager.level
            self._send("stop", number, int(level), None if reason is None else str(reason))
            if level >= Level.FORCE:
                self._police(step, number, time.monotonic())

    def _police(self, step: Step, number: int, since: float) -> None:
        """A force ends the step even if the cluster never answers."""
        with self._guard:
            if self._step is not step or number != self._number or self.is_gone:
                return
        since = time.monotonic() if step.is_shielded else since
        waited = time.monotonic() - since
        if waited > _FORCE_SECONDS or (waited > _POLL_SECONDS and self._is_out_of_reach()):
            spawn("finish", self._abandon, step)
        else:
            clock.call_later(_POLL_SECONDS, lambda: self._police(step, number, since))

    def _abandon(self, step: Step) -> None:
        with self._guard:
            if self.was_forced or self.is_gone:
                return
            self.was_forced = True
            self.kill()
        step.note(
            f"{step.device} does not answer, so {step.title} may still be running there. Its "
            "worker is ended as soon as the cluster hears of this, or when the lease runs out."
        )
        self.lose("it was given up")


class _Output:
    def __init__(self, send: Callable[..., None]) -> None:
        self.outlet = Outlet()
        self._receipts = Receipts(lambda size: send("output_read", size))

    def write(self, stream: Stream, text: str) -> None:
        call_and_log(self.outlet.write, stream, text)
        self._receipts.add(len(text))

    def drain(self) -> None:
        """What was printed before a message has always arrived before it."""


class _Tunnel:
    """As much of a socket as ``Channel`` uses."""

    def __init__(self, send: Callable[..., None]) -> None:
        self.window = Window()
        self.inbox: queue.SimpleQueue[bytes | type[OSError]] = queue.SimpleQueue()
        self.is_closed = False
        self._send = send
        self._receipts = Receipts(lambda size: send("replies_read", size))
        self._rest = memoryview(b"")

    def end(self, error: type[OSError]) -> None:
        self.is_closed = True
        self.window.lift()
        self.inbox.put(error)

    def sendall(self, data: bytes | memoryview, flags: int = 0) -> None:
        view = memoryview(data)
        for start in range(0, len(view), CHUNK_BYTES):
            chunk = view[start : start + CHUNK_BYTES]
            self.window.take(len(chunk))
            if self.is_closed:
                raise BrokenPipeError("the worker has gone")
            self._send("bytes", bytes(chunk))

    def recv_into(self, target: memoryview, size: int, flags: int = 0) -> int:
        if not self._rest:
            data = self.inbox.get()
            if not isinstance(data, bytes):
                self.inbox.put(data)
                raise data("the worker has gone")
            self._rest = memoryview(data)
            self._receipts.add(len(data))
        size = min(size, len(self._rest))
        target[:size], self._rest = self._rest[:size], self._rest[size:]
        return size

    def settimeout(self, seconds: None) -> None:
        pass

    def setsockopt(self, *option: int) -> None:
        pass

    def close(self) -> None:
        pass
