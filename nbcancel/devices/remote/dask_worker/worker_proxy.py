"""In a Dask worker: one worker process, driven for a ``RemoteProcess`` in the kernel.

The ordinary ``WorkerProcess`` runs here, beside the worker, so whether a forced worker is stuck is
judged with no network in between. Jobs pass through as bytes, and are never unpickled here.
"""

from __future__ import annotations

import contextlib
import queue
import socket
import struct
import threading
from collections.abc import Callable
from typing import Any

from nbcancel._util import spawn
from nbcancel.cancel import CancellationManager, GracePeriods, Level
from nbcancel.devices import resources
from nbcancel.devices.local.local_process import WorkerProcess
from nbcancel.devices.remote.flow_control import CHUNK_BYTES, Receipts, Window
from nbcancel.devices.spawn.launcher import Launcher
from nbcancel.devices.wire.channel import _HEADER, Channel, Parcel
from nbcancel.devices.wire.protocol import DONE
from nbcancel.steps import Outlet, Step, Stream, activity

Post = Callable[..., None]

# A worker that has hung up may be running its exit handlers.
_EXIT_SECONDS = 2.5


class Hosted:
    """The ``on_`` methods take the kernel's messages, on the event loop, and never block."""

    def __init__(self, launcher: Launcher, post: Post) -> None:
        self.process = process = WorkerProcess(launcher)
        self.ended = threading.Event()
        self._socket = process.jobs.socket
        process.jobs = _Passage(self._socket)  # type: ignore[assignment]
        self._post = post
        self._step: Step | None = None
        self._inbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._replies, self._output = Window(), Window()
        self._outlet = process.output.outlet = _Forward(post, self._output)
        self._begun = self._fed = self._unread = self._memory = self._freed = 0
        process.watch(self._on_change)
        self._feeder = spawn("feeder", self._feed)
        spawn("pump", self._pump)

    def on_begin(self, about: tuple[int, str, str]) -> None:
        self._begun += 1
        self._step = _Mirror(about, self._begun, self._post)
        self._step.outlet = self._outlet
        self._output.lift(False)
        self.process.begin(self._step, Parcel(b"", []))

    def on_bytes(self, data: bytes) -> None:
        self._inbox.put(data)

    def on_stop(self, number: int, level: int, reason: str | None) -> None:
        if self._step and number == self._begun:
            self._output.lift()  # the thread that waits there is the one that would kill
            self._step.manager.escalate(Level(level), reason)

    def on_share(self, threads: int | None) -> None:
        self.process.share(threads)

    def on_look(self, with_children: bool) -> None:
        if self._step:
            self._post("activity", self._begun, tuple(activity.of_step(self._step, with_children)))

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
        process = self.process
        if process.is_ready and process.pid and not process.is_gone:
            memory = resources.resident_bytes([process.pid])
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
        receipts = Receipts(lambda size: self._post("orders_read", size))
        while (data := self._inbox.get()) is not None:
            self._fed = self._begun
            try:
                self._socket.sendall(data, getattr(socket, "MSG_NOSIGNAL", 0))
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
        self._post(
            "gone",
            {
                "pid": process.pid,
                "exit_code": process.exit_code,
                "peak_bytes": process.peak_bytes,
                "was_forced": process.was_forced,
                "freed_bytes": self._freed,
            },
            "" if process.is_ready else process.last_words(),
            self._begun - bool(self._unread or self._fed < self._begun),
        )
        with contextlib.suppress(OSError):
            process.close()
        self.ended.set()

    def _pass_one_message(self) -> None:
        head = self._read(_HEADER.size)
        kind, left, count = _HEADER.unpack(head)
        if kind == DONE:
            self.process.end()  # or a force would take its silence for native code
        else:
            self.process.output.drain()
        head += self._read(8 * count)
        left += sum(struct.unpack_from(f"<{count}Q", head, _HEADER.size))
        while head or left:
            data = self._read(min(left, CHUNK_BYTES))
            left -= len(data)
            self._replies.take(len(head) + len(data))
            self._post("bytes", head + data)
            head = b""

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self._socket.recv(size - len(data), socket.MSG_WAITALL)):
                raise ConnectionAbortedError("the worker has gone")
            data += more
        return data


class _Passage(Channel):
    def send_parcel(self, parcel: Parcel, tag: int = 0) -> None:
        """The kernel frames each order itself, and its bytes follow."""


class _Forward(Outlet):
    def __init__(self, post: Post, window: Window) -> None:
        self._post = post
        self._window = window

    def write(self, stream: Stream, text: str) -> None:
        self._window.take(len(text))
        self._post("output", stream, text)


class _Mirror(Step):
    """Takes the place of the kernel's step, and tells that one its progress and shields."""

    def __init__(self, about: tuple[int, str, str], number: int, post: Post) -> None:
        self._number = number
        self._post = post
        super().__init__(*about, CancellationManager(), GracePeriods(0, 0))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "progress" and value:
            self._post("progress", self._number, value)

    def set_shielded(self, key: object, shielded: bool) -> None:
        super().set_shielded(key, shielded)
        self._post("shield", self._number, shielded)
