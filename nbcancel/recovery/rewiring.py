"""Gives a forked ipykernel new sockets and threads. Rescue's uses of its private names are here.

Invariant: the kernel, shell, event loop and output streams stay the same objects, so that whatever
holds one (a widget, a logging handler, a task, the request that is being served) goes on working.
The objects that they used before are kept and never touched again: their finalizers would close
descriptor numbers that are in use once more.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import os
import select
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import zmq
from ipykernel.iostream import OutStream
from ipykernel.kernelapp import IPKernelApp
from zmq.eventloop.zmqstream import ZMQStream

from nbcancel._util import Patches
from nbcancel.cancel import tasks
from nbcancel.kernel import insides

from . import leftovers

Request = list[bytes]

_VERSION: str = sys.modules["ipykernel"].__version__
_NEEDED = {
    "app": ("context", "init_sockets", "init_heartbeat", "iopub_thread", "control_thread"),
    "kernel": (
        "shell_stream",
        "control_stream",
        "debugpy_stream",
        "_publish_status",
        "_parent_ident",
    ),
    "stream": ("_master_pid", "_io_loop", "_buffers", "_buffer_lock", "_flush_pending"),
}
_retired: list[object] = []


def application(kernel: Any) -> Any:
    """The kernel's application. Raises ``Unsupported`` unless it is one that is known to work."""
    app = getattr(kernel, "parent", None)
    if (
        not isinstance(app, IPKernelApp)
        or app.trio_loop
        or _VERSION.split(".")[0] not in ("6", "7")
    ):
        raise insides.Unsupported(f"this kind of kernel (ipykernel {_VERSION})")
    streams = _out_streams(app)
    for role, target in (("app", app), ("kernel", kernel), *(("stream", s) for s in streams)):
        for name in _NEEDED[role]:
            if not hasattr(target, name):
                raise insides.Unsupported(f"this ipykernel, whose {role} has no {name}")
    return app


def obstacle(app: Any) -> str | None:
    """What keeps this kernel from being resumed just now."""
    loop: Any = app.kernel.io_loop.asyncio_loop
    if getattr(getattr(app.kernel, "debugger", None), "is_started", False):
        return "the debugger was on"
    if app.kernel.eventloop is not None:
        return "a GUI event loop was running"
    if not (hasattr(loop, "_selector") and hasattr(loop, "_ssock")):
        return "the event loop is not asyncio's own"
    return None


def own_descriptors(app: Any) -> set[int]:
    """Those that a resumed kernel goes on using."""
    loop: Any = app.kernel.io_loop.asyncio_loop
    numbers = {loop._selector.fileno(), loop._ssock.fileno(), loop._csock.fileno()}
    for stream in _out_streams(app):
        numbers |= {getattr(stream, name, None) for name in ("_fid", "_original_stdstream_copy")}
    return numbers - {None}


def children_output_port(app: Any) -> int | None:
    """Where forked children send what they print."""
    return getattr(app.iopub_thread, "_pipe_port", None)


def per_thread_descriptors(app: Any) -> set[int]:
    """Each thread that has printed has a socket of its own."""
    pipes = getattr(app.iopub_thread, "_event_pipes", {})
    return {pipe.fileno() for pipe in pipes.values() if not pipe.closed}


def restore_standard_streams(app: Any) -> None:
    """Undo the capture of descriptors 1 and 2, whose readers an exec would end."""
    for stream in _out_streams(app):
        if hasattr(stream, "_original_stdstream_copy"):
            os.dup2(stream._original_stdstream_copy, stream._original_stdstream_fd)


def repair_standard_streams(app: Any) -> list[str]:
    """Put back those that the user had wrapped around a file which is now cut off."""
    repaired = []
    for stream in _out_streams(app):
        try:
            getattr(sys, stream.name).flush()
        except Exception:
            setattr(sys, stream.name, stream)
            repaired.append(f"your replacement of sys.{stream.name}")
    return repaired


def flush_output(app: Any) -> None:
    for stream in _out_streams(app):
        stream.flush()
    app.iopub_thread.schedule((sent := threading.Event()).set)  # a flush only queues its message
    sent.wait(1)


def being_served(kernel: Any) -> tuple[Any, Any]:
    """The main thread's request, and who sent it."""
    return kernel.get_parent("shell"), kernel._parent_ident["shell"]


def as_sent(kernel: Any, message: Any, senders: Any) -> Request:
    parts = kernel.session.serialize(message, ident=senders)
    return [bytes(part) for part in parts]


def request_id(kernel: Any, request: Request) -> str:
    _, parts = kernel.session.feed_identities(request)
    return str(kernel.session.unpack(parts[1])["msg_id"])


def waiting_requests(kernel: Any) -> list[Request]:
    """Those that the main thread has taken from its socket but not served yet, oldest first."""
    if not insides.reads_shell_on_a_thread(kernel):
        found = [args[0] for _, _, args in list(kernel.msg_queue._queue) if args]
    else:
        tasks = asyncio.all_tasks(kernel.io_loop.asyncio_loop)
        by_age = sorted(tasks, key=lambda task: (len(task.get_name()), task.get_name()))
        found = [message for task in by_age for message in _messages_in(task)]
    return [[frame.bytes for frame in message] for message in found if len(message) > 1]


def unread_requests(kernel: Any) -> Iterator[Request]:
    """Take what waits in the main thread's socket. That thread must never read it again."""
    if insides.reads_shell_on_a_thread(kernel):
        manager = kernel.shell_channel_thread.manager
        inbox = manager.get_shell_channel_to_subshell_pair(None).to_socket
    else:
        inbox = kernel.shell_stream.socket
    while inbox.poll(0):
        if len(request := inbox.recv_multipart()) > 1:
            yield request


def enqueue(kernel: Any, request: Request) -> None:
    stream, frames = kernel.shell_stream, [zmq.Frame(part) for part in request]
    if insides.reads_shell_on_a_thread(kernel):
        stream.io_loop.add_callback(kernel.shell_channel_thread_main, frames)
    else:
        kernel.schedule_dispatch(kernel.dispatch_shell, frames)


def start_quietly(kernel: Any) -> None:
    """Start serving, without telling the front end that a kernel is starting."""
    patches = Patches()
    patches.replace(kernel, "_publish_status", lambda *args, **kwargs: None)
    try:
        type(kernel).start(kernel)
    finally:
        patches.undo()


def rewire(app: Any) -> None:
    """Call on the main thread of a fork whose parent has let go of the ports."""
    kernel = app.kernel
    reply_stream = _reply_stream(kernel)
    _retired.append((vars(app).copy(), kernel.trait_values(), app.trait_values()))
    _renew_event_loop(kernel)
    _renew_sockets(app)
    for stream in _out_streams(app):
        _renew_out_stream(stream)
    _renew_streams(app)
    _restart(kernel)
    _redirect_one_reply(kernel, reply_stream)


def _out_streams(app: Any) -> list[Any]:
    # The user may have redirected sys.stdout, so remember the real ones from when they are seen.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, OutStream):
            _known_streams.setdefault(stream.name, stream)
    return list(_known_streams.values())


_known_streams: dict[str, OutStream] = {}


def _messages_in(task: asyncio.Task[Any]) -> Iterator[list[zmq.Frame]]:
    for frame in tasks.suspended_frames(task.get_coro()):
        if str(frame.f_globals.get("__name__")).startswith("ipykernel."):
            names = frame.f_locals
            for value in (names.get("msg"), *names.get("args", ())):
                if isinstance(value, list) and value and isinstance(value[0], zmq.Frame):
                    yield value
                    return


def _reply_stream(kernel: Any) -> Any:
    if insides.reads_shell_on_a_thread(kernel):
        return kernel.shell_channel_thread.manager.get_subshell_to_shell_channel_socket(None)
    return kernel.shell_stream


def _renew_event_loop(kernel: Any) -> None:
    io_loop = kernel.io_loop
    loop: Any = io_loop.asyncio_loop
    asyncio._set_running_loop(loop)
    asyncio.set_event_loop(loop)
    if asyncio.current_task(loop) is None:
        _recall_tasks(loop)
    with select.epoll() as fresh:  # the old one is shared with the parent
        fresh.register(loop._ssock, select.EPOLLIN)
        os.dup2(fresh.fileno(), loop._selector.fileno(), inheritable=False)
    for number, (_, handler) in list(io_loop.handlers.items()):
        with contextlib.suppress(OSError):
            io_loop.remove_handler(number)
        if isinstance(stream := getattr(handler, "__self__", None), ZMQStream):
            _retired.append(stream)
            stream._handle_events = lambda *args: None  # type: ignore[method-assign]


def _recall_tasks(loop: Any) -> None:
    """Python 3.15 forgets in a fork which tasks there are, and which of them is running."""
    tasks = leftovers.instances(asyncio.Task)
    for task in tasks:  # all of them first, as each is still linked into the old list
        asyncio._unregister_task(task)
    for task in tasks:
        if not task.done():
            asyncio._register_task(task)
        is_running = task.get_loop() is loop and getattr(task.get_coro(), "cr_running", False)
        if is_running and asyncio.current_task(loop) is None:
            asyncio._enter_task(loop, task)


def _renew_sockets(app: Any) -> None:
    publisher, context = app.iopub_thread, app.context
    _retired.append(vars(publisher))
    atexit.unregister(app.close)
    atexit.unregister(publisher.stop)
    app.context = None
    app.session.pid = os.getpid()
    level = app.log.level
    app.log.setLevel("ERROR")  # it has said these things once
    try:
        app.init_sockets()
        app.init_heartbeat()
    finally:
        app.log.setLevel(level)
    publisher.__dict__ = vars(app.iopub_thread)
    app.iopub_thread = publisher  # the one that everybody holds
    _retired.append(context)


def _renew_out_stream(stream: Any) -> None:
    stream._master_pid = os.getpid()
    stream._io_loop = stream.pub_thread.io_loop
    stream._buffer_lock = threading.RLock()
    stream._buffers.clear()  # the parent has sent that
    stream._flush_pending = False
    for name in ("_thread_to_parent_header", "_thread_to_parent"):  # new threads reuse the ids
        getattr(stream, name, {}).clear()
    if getattr(stream, "_should_watch", False):
        stream.watch_fd_thread = threading.Thread(target=stream._watch_pipe_fd, daemon=True)
        # ipykernel 6 wraps `run`, to send a thread's output to the cell that started it.
        stream.watch_fd_thread.run = stream._watch_pipe_fd
        stream.watch_fd_thread.start()


def _renew_streams(app: Any) -> None:
    kernel, control_loop = app.kernel, app.control_thread.io_loop
    shell_thread = getattr(app, "shell_channel_thread", None)
    with warnings.catch_warnings(action="ignore"):
        kernel.shell_stream = ZMQStream(app.shell_socket, shell_thread and shell_thread.io_loop)
    kernel.control_stream = ZMQStream(app.control_socket, control_loop)
    kernel.debugpy_stream = ZMQStream(app.debugpy_socket, control_loop)
    kernel.stdin_socket, kernel.control_thread = app.stdin_socket, app.control_thread
    kernel.debug_shell_socket = app.debug_shell_socket
    app.control_thread.start()
    if shell_thread:
        kernel.shell_channel_thread, shell_thread.shell_stream = shell_thread, kernel.shell_stream
        shell_thread.start()
    if debugger := getattr(kernel, "debugger", None):
        debugger.shell_socket = app.debug_shell_socket
        debugger.debugpy_client.debugpy_stream = kernel.debugpy_stream
        _renew_queue(debugger, "stopped_queue")
    if hasattr(kernel, "control_queue"):
        _renew_queue(kernel, "control_queue")


def _renew_queue(owner: Any, name: str) -> None:
    """The old one would hand its next item to a reader on a thread that is gone."""
    _retired.append(getattr(owner, name))
    setattr(owner, name, type(getattr(owner, name))())


def _restart(kernel: Any) -> None:
    if insides.reads_shell_on_a_thread(kernel):
        start_quietly(kernel)
        return
    # ipykernel 6's loop over its queue is further up this very stack, and goes on.
    queue, patches = kernel.msg_queue, Patches()
    patches.replace(kernel, "dispatch_queue", lambda: None)
    try:
        start_quietly(kernel)
    finally:
        patches.undo()
        kernel.msg_queue = queue


def _redirect_one_reply(kernel: Any, old_stream: Any) -> None:
    """The request that is being served has the old stream in its hands."""
    send, patches = kernel.session.send, Patches()

    def redirected(stream: Any, *args: Any, **kwargs: Any) -> Any:
        if stream is old_stream:
            stream = _reply_stream(kernel)
            patches.undo()
        return send(stream, *args, **kwargs)

    patches.replace(kernel.session, "send", redirected)
