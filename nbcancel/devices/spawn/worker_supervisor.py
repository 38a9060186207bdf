"""A worker's parent, which ends it and all its descendants when told to or when the caller dies.

Invariant: the keeper runs no user code, so it can always act, and it reports the worker's end only
once the whole tree is gone. It follows a socket and not a pid, as the kernel's pid may change.

It writes two lines on the lifeline: the worker's pid, and then its exit code and peak memory.
Anything that it reads there, the end included, means kill.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import selectors
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import NoReturn

import psutil

from nbcancel.devices.wire.protocol import Ends

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# Python's resource tracker removes the dead's semaphores and shared memory, if it is let.
_TRACKER_SECONDS = 0.3
_POLL_SECONDS = 0.1


def adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def keep_forked(ends: Ends, work: Callable[[], object]) -> NoReturn:
    """On Linux: fork a worker that calls ``work``, and keep it."""
    os.setsid()
    adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    me = os.getpid()
    pid = os.fork()
    if pid == 0:
        os.setpgid(0, 0)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
        os.close(ends.lifeline)
        if os.getppid() == me:
            work()
        os._exit(1)
    for descriptor in ends[1:]:
        os.close(descriptor)
    lifeline = socket.socket(fileno=ends.lifeline)
    _report(lifeline, pid)
    _wait_for_order_or_exit(lifeline, pid)
    os.kill(pid, signal.SIGKILL)
    _, status, usage = os.wait4(pid, 0)
    began = time.monotonic()
    while _reap() and _kill(psutil.Process().children(recursive=True), began):
        pass
    _report(lifeline, os.waitstatus_to_exitcode(status), usage.ru_maxrss * 1024)
    os._exit(0)


def keep_spawned(ends: Ends) -> None:
    """Anywhere: start a worker and keep it. Descendants must be seen before they are orphaned."""
    from .bootstrap import close_inherited, start_interpreter

    lifeline = socket.socket(fileno=ends.lifeline)
    child = start_interpreter("worker", ends._replace(lifeline=-1), os.environ, detach=False)
    close_inherited(ends._replace(lifeline=-1))
    _report(lifeline, child.pid)
    worker = psutil.Process(child.pid)
    family, peak, ordered = {worker}, 0, False
    with selectors.DefaultSelector() as selector:
        selector.register(lifeline, selectors.EVENT_READ)
        while not ordered and child.poll() is None:
            ordered = bool(selector.select(_POLL_SECONDS))
            with contextlib.suppress(psutil.Error):
                family = {p for p in family if _is_alive(p)} | {*worker.children(recursive=True)}
                peak = max(peak, worker.memory_info().rss)
    child.kill()
    code = child.wait()
    if sys.platform != "win32":
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if process.pid != os.getpid() and os.getsid(process.pid) == os.getpid():
                    family.add(process)
    began = time.monotonic()
    while living := [process for process in family if _is_alive(process)]:
        family = {*living}
        if not _kill(living, began):
            break
    _report(lifeline, code, peak)


def _wait_for_order_or_exit(lifeline: socket.socket, pid: int) -> None:
    """Leaves the worker unreaped, so that its pid cannot come to mean another process."""
    woken, wake = os.pipe2(os.O_NONBLOCK)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    selector = selectors.PollSelector()
    selector.register(lifeline, selectors.EVENT_READ)
    selector.register(woken, selectors.EVENT_READ)
    while True:
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if ended.si_pid == pid:
                return
            os.waitpid(ended.si_pid, 0)
        if any(key.fileobj is lifeline for key, _ in selector.select()):
            return
        os.read(woken, 4096)


def _reap() -> bool:
    """Collect ended children, and tell whether any others are left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _kill(processes: list[psutil.Process], began: float) -> bool:
    """False if all that is left is not ours to kill, such as a command under sudo."""
    refused = 0
    for process in processes:
        try:
            if not (time.monotonic() - began < _TRACKER_SECONDS and _is_tracker(process)):
                process.kill()
        except psutil.AccessDenied:
            refused += 1
        except psutil.Error:
            pass
    time.sleep(0.002)
    return not processes or refused < len(processes)


def _is_tracker(process: psutil.Process) -> bool:
    return any("resource_tracker import main" in word for word in process.cmdline())


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _report(lifeline: socket.socket, *numbers: int) -> None:
    with contextlib.suppress(OSError):
        lifeline.sendall(" ".join(map(str, numbers)).encode() + b"\n")
