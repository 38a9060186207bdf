"""Pools and subprocesses in a resumed snapshot, which has neither their threads nor parenthood.

Invariant: none of them hangs. A thread pool starts new threads, joblib makes a new pool, and any
other process pool refuses work. The private names of the standard library and of joblib that this
takes are all here; an object that lacks one is left as it is.
"""

from __future__ import annotations

import concurrent.futures
import importlib
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import psutil

from nbcancel._util import suppress_and_log
from nbcancel.cancel import DeviceLost, call_interruptibly

_WHY = "its processes did not survive the forced stop of a cell"
_MULTIPROCESSING = {
    "multiprocessing.pool": "Pool",
    "multiprocessing.process": "BaseProcess",
    "multiprocessing.queues": "Queue",
    "multiprocessing.connection": "Connection",
}
_TRACKERS = (
    "multiprocessing.resource_tracker",
    "joblib.externals.loky.backend.resource_tracker",
    "loky.backend.resource_tracker",
)


def tracker_descriptors() -> set[int]:
    """Closing the last of these would make a resource tracker unlink shared memory in use."""
    trackers = (getattr(sys.modules.get(name), "_resource_tracker", None) for name in _TRACKERS)
    return {number for tracker in trackers if (number := getattr(tracker, "_fd", None))}


class Shared(NamedTuple):
    """What another interpreter needs to go on with this one's shared memory and Manager proxies."""

    tracker: int | None
    authkey: bytes

    @classmethod
    def here(cls) -> Shared:
        tracker = getattr(sys.modules.get(_TRACKERS[0]), "_resource_tracker", None)
        return cls(getattr(tracker, "_fd", None), bytes(multiprocessing.current_process().authkey))

    def descriptors(self) -> list[int]:
        return [self.tracker] if self.tracker else []

    def adopt(self) -> None:
        multiprocessing.current_process().authkey = self.authkey
        if self.tracker:
            os.set_inheritable(self.tracker, False)
            importlib.import_module(_TRACKERS[0])._resource_tracker._fd = self.tracker


def kinds() -> list[type]:
    found = (getattr(sys.modules.get(home), name, None) for home, name in _MULTIPROCESSING.items())
    futures = concurrent.futures
    return [futures.Executor, futures.Future, subprocess.Popen, *filter(None, found)]


def mend(objects: Iterable[Any]) -> list[object]:
    """Returns those that can no longer be used."""
    dead, wanted = [], tuple(kinds())
    for each in objects:
        if not issubclass(type(each), wanted):
            continue
        with suppress_and_log():
            if isinstance(each, subprocess.Popen):
                _follow_as_a_stranger(each)
            elif isinstance(each, concurrent.futures.ThreadPoolExecutor):
                _forget_threads(each)
            elif isinstance(each, concurrent.futures.Future):
                if type(each) is concurrent.futures.Future and each.running():
                    each.set_exception(
                        DeviceLost("its task did not survive the forced stop of a cell")
                    )
            elif _shut_down(each) or type(each).__module__.startswith("multiprocessing."):
                dead.append(each)
    # At exit, Python would wait for all of these.
    for module, name in (
        ("multiprocessing.process", "_children"),
        ("concurrent.futures.process", "_threads_wakeups"),
        ("joblib.externals.loky.process_executor", "_threads_wakeups"),
    ):
        getattr(sys.modules.get(module), name, set()).clear()
    if reusable := sys.modules.get("joblib.externals.loky.reusable_executor"):
        vars(reusable).update(_executor=None, _executor_kwargs=None)
    return dead


def _forget_threads(pool: Any) -> None:
    waiting, pool._work_queue = pool._work_queue, queue.SimpleQueue()
    pool._threads, pool._idle_semaphore = set(), threading.Semaphore(0)
    for _ in range(waiting.qsize()):
        if item := waiting.get_nowait():
            item.future.cancel()  # the stuck process may have run it


def _shut_down(pool: Any) -> bool:
    if wakeup := getattr(pool, "_executor_manager_thread_wakeup", None):
        wakeup._closed = True  # or the pool would write to a dead pipe as it is collected
    if hasattr(pool, "_pool"):
        workers, pool._state = pool._pool, "TERMINATE"
        pool._terminate.cancel()
    elif getattr(pool, "_processes", None):
        workers, pool._broken, pool._shutdown_thread = list(pool._processes.values()), _WHY, True
        pool._executor_manager_thread = pool._executor_manager_thread_wakeup = None
    else:
        return False
    for worker in workers:
        if (pid := getattr(worker, "pid", None)) and _is_adopted(pid):
            os.kill(pid, signal.SIGKILL)
    return True


def _is_adopted(pid: int) -> bool:
    """Whether it is still one of the old kernel's children, which now have our parent."""
    try:
        process = psutil.Process(pid)
        return process.ppid() == os.getppid() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _follow_as_a_stranger(child: Any) -> None:
    """``Popen`` takes a process that is not its child for one that has ended."""
    if child.returncode is not None or not _is_adopted(child.pid):
        return

    def poll() -> int | None:
        return None if _is_adopted(child.pid) else type(child).poll(child)

    def wait(timeout: float | None = None) -> int | None:
        give_up = None if timeout is None else time.monotonic() + timeout
        while poll() is None:
            if timeout is not None and give_up is not None and time.monotonic() > give_up:
                raise subprocess.TimeoutExpired(child.args, timeout)
            call_interruptibly(time.sleep, 0.01)
        return poll()

    child.poll, child.wait = poll, wait
