"""One worker process, driven for a ``RemoteProcess`` in the kernel.

The ordinary ``LocalProcess`` runs here, beside the worker, so whether a forced worker is stuck is
judged with no network in between. Jobs pass through as bytes, and are never unpickled here.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable

from nbcancel._util import spawn
from nbcancel.cancel import CancellationManager, Level
from nbcancel.devices import resources
from nbcancel.devices.local.local_process import LocalProcess
from nbcancel.devices.remote.flow_control import CHUNK_BYTES, Receipts, Window
from nbcancel.devices.spawn.launcher import Launcher
from nbcancel.devices.wire.protocol import DONE, StepInfo, StepProxy
from nbcancel.steps import Outlet, Step, Stream

# A worker that has hung up may be running its exit handlers.
_EXIT_SECONDS = 2.5


class WorkerProxy(Outlet):
    """Passes messages both ways. The ``on_`` methods take the kernel's, and never block."""

    def __init__(self, launcher: Launcher, post: Callable[..., None]) -> None:
        self.process = LocalProcess().launch(launcher)
        self.process.outlet = self
        self.ended = threading.Event()
        self._post = post
        self._step: Step | None = None
        self._inbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._replies, self._output = Window(), Window()
        self._begun = self._fed = self._unread = self._memory = self._freed = 0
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

    def on_bytes(self, data: bytes) -> None:
        self._inbox.put(data)

    def on_stop(self, number: int, level: Level, reason: str | None) -> None:
        if self._step and number == self._begun:
            self._output.lift()  # the thread that waits there is the one that would kill
            self._step.manager.escalate(level, reason)

    def on_share(self, threads: int | None) -> None:
        self.process.share(threads)

    def on_look(self, number: int, with_children: bool) -> None:
        if self._step:
            self._post("activity", number, self._step.activity(with_children))

    def on_replies_read(self, size: int) -> None:
        self._replies.free(size)

    def on_output_read(self, size: int) -> None:
        self._output.free(size)

    def on_kill(self) -> None:
        self._replies.lift()
        self._output.lift()
        self.process.kill()

    def on_retire(self) -> None:
        spawn("retire", self._retire)

    def report_memory(self) -> None:
        if self.process.is_ready and not self.process.is_gone:
            memory = self.process.memory_bytes()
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
