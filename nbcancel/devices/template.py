"""The process that workers are forked from, so that they start with their imports done.

Invariant: a template has run no user code, and has no thread or live runtime that a fork would
break. So it never imports in place. It forks a successor, which imports, checks itself, and either
reports for duty or exits. The older template serves meanwhile, and stays if the successor is unfit.

A request is one byte, with descriptors attached. Every template descends from the first, which
adopts them all and is the last to exit.
"""

from __future__ import annotations

import contextlib
import fcntl
import gc
import importlib
import os
import signal
import socket
import sys
import threading
import time
import traceback
from pathlib import Path

from ..adapters.runtimes import live_runtimes
from . import installed, keeper, worker
from .channel import Channel
from .protocol import Ends

# Threads that their library stops, restarts or does without in a forked child.
_HARMLESS_THREADS = ("jemalloc_bg_thd",)


def serve_first(descriptor: int) -> None:
    keeper.adopt_orphans()
    worker.prepare()
    _serve(socket.socket(fileno=descriptor))
    with contextlib.suppress(ChildProcessError):
        os.wait()  # as SIGCHLD is ignored, this waits for all children
    os._exit(0)


def _serve(requests: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()  # a worker's collections then neither visit nor copy these pages
    while True:
        try:
            request, descriptors, _, _ = socket.recv_fds(requests, 1, len(Ends._fields))
        except OSError:
            return
        if not request:
            return
        try:
            if os.fork() == 0:
                _become(requests, descriptors)
        except OSError:
            traceback.print_exc()
        for descriptor in descriptors:
            os.close(descriptor)


def _become(requests: socket.socket, descriptors: list[int]) -> None:
    try:
        requests.close()
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        if len(descriptors) == len(Ends._fields):
            ends = Ends(*descriptors)
            keeper.keep_forked(ends, lambda: worker.serve(ends))
        _succeed(*descriptors)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _succeed(requests: int, report: int) -> None:
    """Import what is asked for. Report the name of a package that spoils this process, or None."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    channel = Channel(socket.socket(fileno=report))
    names = channel.receive()
    _die_with(channel.socket)
    path = sys.path[:]
    sys.path[:] = filter(installed.is_installed, path)
    own = installed.modules()[1]
    culprit = _import_all(names)
    if installed.modules()[1] != own:
        culprit = ""
    sys.path[:] = dict.fromkeys([*path, *sys.path])
    signal.signal(signal.SIGIO, signal.SIG_IGN)
    channel.send((culprit, dict(os.environ)))
    channel.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if culprit is None:
        _serve(socket.socket(fileno=requests))


def _import_all(names: list[str]) -> str | None:
    for name in names:
        if name not in sys.modules:
            with contextlib.suppress(Exception):  # the worker will meet the same error, if any
                importlib.import_module(name)
            if not _is_fit():
                return name.partition(".")[0]
    return None


def _is_fit() -> bool:
    if _threads() and not live_runtimes() and threading.active_count() == 1:
        # OpenBLAS starts threads on import, but ends them before a fork.
        _fork_and_wait()
    return not _threads() and not live_runtimes()


def _threads() -> list[str]:
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if int(task.name) != os.getpid():
                names.append((task / "comm").read_text().strip())
    return [name for name in names if name not in _HARMLESS_THREADS]


def _fork_and_wait() -> None:
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    for _ in range(20):  # a joined thread stays listed for an instant
        if _threads():
            time.sleep(0.005)


def _die_with(connection: socket.socket) -> None:
    """Have Linux end this process when the peer closes, even in the middle of an import."""
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
    with contextlib.suppress(BlockingIOError):
        connection.recv(1, socket.MSG_DONTWAIT)
        os._exit(0)
