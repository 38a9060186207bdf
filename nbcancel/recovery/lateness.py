"""Whether the kernel could go on in a fork with nothing lost, as it must for an early load."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable

from nbcancel._util import HelperThread, procfs
from nbcancel.adapters.runtimes import live_runtimes
from nbcancel.kernel import ports
from nbcancel.kernel.application import KernelApp

from .restore.history import History
from .snapshot import descriptors, file_locks, forking, thread_origins

# For threads that have been told to end.
_EXIT_SECONDS = 0.1
# ZeroMQ's are replaced, and jemalloc does without its own.
_NOT_MISSED = (ports.ZEROMQ_THREADS, "jemalloc_bg_thd")


def obstacle(app: KernelApp) -> str | None:
    """What a fork would lose, in words."""
    try:
        return _obstacle(app)
    except OSError as error:
        return f"the system would not tell what was running ({error.strerror})"


def is_unavoidable(app: KernelApp) -> bool:
    """Whether even a load in the first cell is late, as the kernel came with a thread."""
    return any(map(app.host_threads.includes, forking.users_threads()))


def _obstacle(app: KernelApp) -> str | None:
    ours = [thread for thread in threading.enumerate() if isinstance(thread, HelperThread)]
    if threads := [*forking.users_threads(), *ours]:
        return f"the thread {threads[0].name} was running"
    if runtimes := live_runtimes():
        return f"{runtimes[0]} was in use"
    if _has_children():
        return "the kernel had child processes"
    if any(ports.subshells(app).values()):
        return "a subshell was busy"
    timers = signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF
    if any(signal.getitimer(timer)[0] for timer in timers):
        return "an alarm was set"
    with History(app.shell).at_rest():  # which has locks of its own
        if _holds_a_lock():
            return "a file or database was locked"
    return app.obstacle() or (
        "a library's threads were running" if _has_lasting_threads() else None
    )


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _holds_a_lock() -> bool:
    """One of the kind that belongs to a process, as SQLite's do."""
    kernel = os.getpid()
    files = [number for number, target in descriptors.open_now().items() if os.path.isabs(target)]

    def finds_one() -> bool:
        return any(lock.kind == "POSIX" for n in files for lock in file_locks.held_by(kernel, n))

    return finds_one() if file_locks.are_listed() else _in_a_fork(finds_one)


def _in_a_fork(finds_obstacle: Callable[[], bool]) -> bool:
    """A fork that fails is an obstacle too."""
    try:
        child = forking.fork_unnoticed()
    except forking.NoSnapshot:
        return True
    if not child:
        status = 1
        try:
            status = finds_obstacle()
        finally:
            os._exit(status)
    with contextlib.suppress(ChildProcessError):  # SIGCHLD is being ignored
        return bool(os.waitpid(child, 0)[1])
    return not file_locks.are_listed()


def _has_lasting_threads() -> bool:
    """BLAS and OpenMP end their threads for a fork and start them again, so try one."""
    if not _native_threads():
        return False
    if _in_a_fork(lambda: False):
        return True
    give_up = time.monotonic() + _EXIT_SECONDS
    while (left := _native_threads()) and time.monotonic() < give_up:
        time.sleep(0.001)
    return bool(left)


def _native_threads() -> list[int]:
    names = procfs.thread_names(procfs.other_thread_ids(threading.enumerate()))
    others = (thread for thread, name in names.items() if not name.startswith(_NOT_MISSED))
    # A sandbox may keep a thread from taking its name.
    return [thread for thread in others if "/libzmq" not in thread_origins.library_of(thread)]
