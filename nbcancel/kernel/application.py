"""ipykernel's application as a recovery needs it: its descriptors, streams and requests."""

from __future__ import annotations

import asyncio
import functools
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import zmq
from ipykernel.iostream import OutStream
from ipykernel.kernelapp import IPKernelApp

from nbcancel._util import Participant, Patches, debug, describe_error
from nbcancel.cancel import tasks

from . import private_names

RawRequest = list[bytes]

_VERSION: str = sys.modules["ipykernel"].__version__
_NEEDED = {
    "app": "context init_sockets init_heartbeat iopub_thread control_thread",
    "kernel": "shell_stream control_stream debugpy_stream _publish_status _parent_ident",
    "stream": "_master_pid _io_loop _buffers _buffer_lock _flush_pending",
}


class KernelApp(Participant):
    """Wraps the ``IPKernelApp``. A process has one, which outlasts an unloading: see ``of``."""

    def __init__(self, kernel: Any) -> None:
        app, major = getattr(kernel, "parent", None), _VERSION.split(".")[0]
        if not isinstance(app, IPKernelApp) or app.trio_loop or major not in ("6", "7"):
            raise private_names.Unsupported(f"this kind of kernel (ipykernel {_VERSION})")
        self.stock: Any = app
        self.kernel = kernel
        self.shell: Any = app.shell
        #: The process that Jupyter started and watches. After a rollback it is the waiter.
        self.first_pid = os.getpid()
        #: What the rewirings have replaced, which must never be collected.
        self.retired: list[object] = []
        self._streams: dict[str, OutStream] = {}
        streams = (("stream", stream) for stream in self.out_streams())
        for role, target in (("app", app), ("kernel", kernel), *streams):
            for name in _NEEDED[role].split():
                if not hasattr(target, name):
                    raise private_names.Unsupported(f"this ipykernel, whose {role} has no {name}")

    @staticmethod
    @functools.cache
    def of(kernel: Any) -> KernelApp:
        """The kernel's application. Raises ``Unsupported`` unless it is known to work."""
        return KernelApp(kernel)

    def obstacle(self) -> str | None:
        """What keeps this kernel from being rewired just now."""
        loop = self.kernel.io_loop.asyncio_loop
        if getattr(getattr(self.kernel, "debugger", None), "is_started", False):
            return "the debugger was on"
        if self.kernel.eventloop is not None:
            return "a GUI event loop was running"
        if not (hasattr(loop, "_selector") and hasattr(loop, "_ssock")):
            return "the event loop is not asyncio's own"
        return None

    def before_snapshot(self) -> set[int]:
        """The descriptors that a rewired kernel goes on using."""
        loop = self.kernel.io_loop.asyncio_loop
        numbers = {loop._selector.fileno(), loop._ssock.fileno(), loop._csock.fileno()}
        for stream in self.out_streams():
            numbers |= {getattr(stream, n, None) for n in ("_fid", "_original_stdstream_copy")}
        return numbers - {None}

    def children_output_port(self) -> int | None:
        """Where forked children send what they print."""
        return getattr(self.stock.iopub_thread, "_pipe_port", None)

    def per_thread_descriptors(self) -> set[int]:
        """Those of the socket that each thread gets as it first prints."""
        pipes = getattr(self.stock.iopub_thread, "_event_pipes", {})
        return {pipe.fileno() for pipe in pipes.values() if not pipe.closed}

    def out_streams(self) -> list[Any]:
        """The real stdout and stderr, remembered once seen, as the user may redirect them."""
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, OutStream):
                self._streams.setdefault(stream.name, stream)
        return list(self._streams.values())

    def restore_standard_streams(self) -> None:
        """Undo the capture of descriptors 1 and 2, whose readers an exec would end."""
        for stream in self.out_streams():
            if hasattr(stream, "_original_stdstream_copy"):
                os.dup2(stream._original_stdstream_copy, stream._original_stdstream_fd)

    def repair_standard_streams(self) -> Iterator[str]:
        """Put back, and name, those that the user had wrapped around a file which is cut off."""
        for stream in self.out_streams():
            try:
                getattr(sys, stream.name).flush()
            except Exception as error:
                debug("put sys.%s back, after %s", stream.name, describe_error(error))
                setattr(sys, stream.name, stream)
                yield f"your replacement of sys.{stream.name}"

    def flush_output(self) -> None:
        for stream in self.out_streams():
            stream.flush()
        sent = threading.Event()
        self.stock.iopub_thread.schedule(sent.set)  # a flush only queues its message
        sent.wait(1)

    def being_served(self) -> tuple[Any, Any]:
        """The main thread's request, and who sent it."""
        return self.kernel.get_parent("shell"), self.kernel._parent_ident["shell"]

    def as_sent(self, message: Any, senders: Any) -> RawRequest:
        return [bytes(part) for part in self.kernel.session.serialize(message, ident=senders)]

    def without_repeats(self, new: list[RawRequest], known: list[RawRequest]) -> list[RawRequest]:
        session = self.kernel.session

        def id_of(request: RawRequest) -> str:
            return str(session.unpack(session.feed_identities(request)[1][1])["msg_id"])

        seen, by_id = set(map(id_of, known)), {id_of(request): request for request in new}
        return [request for key, request in by_id.items() if key not in seen]

    def waiting_requests(self) -> list[RawRequest]:
        """Those that the main thread has taken from its socket but not served yet, oldest first."""
        if not private_names.reads_shell_on_a_thread(self.kernel):
            found = [args[0] for _, _, args in list(self.kernel.msg_queue._queue) if args]
        else:
            pending = asyncio.all_tasks(self.kernel.io_loop.asyncio_loop)
            by_age = sorted(pending, key=lambda task: (len(task.get_name()), task.get_name()))
            found = [message for task in by_age for message in _messages_in(task)]
        return [[frame.bytes for frame in message] for message in found if len(message) > 1]

    def unread_requests(self) -> Iterator[RawRequest]:
        """Take what waits in the main thread's socket. That thread must never read it again."""
        if private_names.reads_shell_on_a_thread(self.kernel):
            manager = self.kernel.shell_channel_thread.manager
            inbox = manager.get_shell_channel_to_subshell_pair(None).to_socket
        else:
            inbox = self.kernel.shell_stream.socket
        while inbox.poll(0):
            if len(request := inbox.recv_multipart()) > 1:
                yield request

    def enqueue(self, request: RawRequest) -> None:
        kernel, frames = self.kernel, [zmq.Frame(part) for part in request]
        if private_names.reads_shell_on_a_thread(kernel):
            kernel.shell_stream.io_loop.add_callback(kernel.shell_channel_thread_main, frames)
        else:
            kernel.schedule_dispatch(kernel.dispatch_shell, frames)

    def start_quietly(self) -> None:
        """Start serving, without telling the front end that a kernel is starting."""
        with Patches() as patches:
            patches.replace(self.kernel, "_publish_status", lambda *args, **kwargs: None)
            type(self.kernel).start(self.kernel)


def _messages_in(task: asyncio.Task[Any]) -> Iterator[list[zmq.Frame]]:
    for frame in tasks.suspended_frames(task.get_coro()):
        if str(frame.f_globals.get("__name__")).startswith("ipykernel."):
            names = frame.f_locals
            for value in (names.get("msg"), *names.get("args", ())):
                if isinstance(value, list) and value and isinstance(value[0], zmq.Frame):
                    yield value
                    return
