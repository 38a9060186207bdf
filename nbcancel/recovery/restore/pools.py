"""Threads, pools and subprocesses after a rollback, which keeps neither threads nor parenthood.

Invariant: none of them hangs. A thread pool starts new threads, joblib makes a new pool, and any
other process pool refuses work. The private names of the standard library and of joblib that this
takes are all here; an object that lacks one is left as it is.
"""

from __future__ import annotations

import importlib
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from nbcancel._util import Participant, Recovery, Stage, debug, suppress_and_log
from nbcancel.cancel import DeviceLost, call_interruptibly, frames, interrupts
from nbcancel.recovery import reports
from nbcancel.recovery.snapshot.forking import users_threads

from .live_objects import GENERATORS, imported, of_kind, pool_kinds, to_mend

_WHY = "did not survive the forced stop of a cell"
_TRACKERS = (
    "multiprocessing.resource_tracker",
    "joblib.externals.loky.backend.resource_tracker",
    "loky.backend.resource_tracker",
)
# At exit, Python would wait for all of these.
_JOINED_AT_EXIT = {
    "multiprocessing.process": "_children",
    "concurrent.futures.process": "_threads_wakeups",
    "joblib.externals.loky.process_executor": "_threads_wakeups",
}
# Threads that start anew by themselves, or whose pool or queue is reported in their place.
_NOT_MISSED = ("nbcancel-", "tqdm_monitor", "QueueFeederThread", "ExecutorManagerThread")


class UserThreads(Participant):
    """Names the user's threads, which no recovery keeps, and frees NumPy's locks of theirs."""

    def before_snapshot(self) -> set[int]:
        missed = (thread for thread in users_threads() if not thread.name.startswith(_NOT_MISSED))
        self._at_fork = weakref.WeakKeyDictionary(dict.fromkeys(missed))
        return set()

    def losses(self, recovery: Recovery) -> list[str]:
        lost = filter(_runs_notebook, users_threads()) if recovery.restarts else self._at_fork
        names = [thread.name for thread in lost]
        debug("this recovery loses the threads %s", names)
        if recovery.restarts:
            return [f"the thread {name}" for name in names]
        return reports.of_kind("the threads", names)

    def after_recovery(self, recovery: Recovery) -> None:
        if recovery.restarts:
            return
        recovery.dead.update((id(thread), thread) for thread in self._at_fork)
        for generator in of_kind(to_mend(recovery), *imported(GENERATORS)):
            with suppress_and_log():
                generator.lock._at_fork_reinit()


class ResourceTrackers(Participant):
    """Lets another process go on with this one's shared memory and Manager proxies."""

    stage = Stage.INTERPRETER

    def before_snapshot(self) -> set[int]:
        """Closing the last of these would make a tracker unlink shared memory that is in use."""
        return set(filter(None, map(_tracker_descriptor, _TRACKERS)))

    def before_recovery(self, recovery: Recovery) -> None:
        if recovery.restarts:
            tracker, process = _tracker_descriptor(_TRACKERS[0]), multiprocessing.current_process()
            recovery.carried["tracker"] = tracker, bytes(process.authkey)
            recovery.descriptors.update([tracker] if tracker else [])

    def after_recovery(self, recovery: Recovery) -> None:
        tracker, multiprocessing.current_process().authkey = recovery.carried["tracker"]
        if tracker:
            os.set_inheritable(tracker, False)
            importlib.import_module(_TRACKERS[0])._resource_tracker._fd = tracker


class Pools(Participant):
    """Mends or shuts down each pool, future and subprocess after a rollback."""

    stage = Stage.OBJECTS

    def after_recovery(self, recovery: Recovery) -> None:
        if recovery.restarts:
            return
        for each in of_kind(to_mend(recovery), *pool_kinds()):
            with suppress_and_log():
                if isinstance(each, subprocess.Popen):
                    _follow_without_parenthood(each)
                elif isinstance(each, ThreadPoolExecutor):
                    _forget_threads(each)
                elif isinstance(each, Future):
                    if type(each) is Future and each.running():
                        each.set_exception(DeviceLost(f"its task {_WHY}"))
                elif _shut_down(each) or type(each).__module__.startswith("multiprocessing."):
                    recovery.dead[id(each)] = each
                _close_pipes(each)
        for module, name in _JOINED_AT_EXIT.items():
            getattr(sys.modules.get(module), name, set()).clear()
        if reusable := sys.modules.get("joblib.externals.loky.reusable_executor"):
            vars(reusable).update(_executor=None, _executor_kwargs=None)


def _runs_notebook(thread: threading.Thread) -> bool:
    """Whether it is in the user's own code. A library starts its helpers again by itself."""
    stack = frames.outwards(interrupts.top_frame(thread.ident or 0))
    in_notebook = any(frame.f_globals.get("__name__") == "__main__" for frame in stack)
    return in_notebook and not thread.name.startswith("nbcancel-")


def _tracker_descriptor(module: str) -> int | None:
    return getattr(getattr(sys.modules.get(module), "_resource_tracker", None), "_fd", None)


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
        workers = list(pool._processes.values())
        pool._broken, pool._shutdown_thread = f"its processes {_WHY}", True
        pool._executor_manager_thread = pool._executor_manager_thread_wakeup = None
    else:
        return False
    for worker in workers:
        if (pid := getattr(worker, "pid", None)) and _is_adopted(pid):
            debug("killing %d, the worker of a pool", pid)
            os.kill(pid, signal.SIGKILL)
    return True


def _close_pipes(owner: Any) -> None:
    """The stacks of a pool's lost threads keep these objects for good, so no finalizer will."""
    if type(owner).__module__ == "multiprocessing.connection":
        owner.close()
    elif isinstance(owner, BaseProcess) and (child := vars(owner)["_popen"]):
        vars(owner)["_sentinel"] = child.sentinel = -1
        for finalizer in list(sys.modules["multiprocessing.util"]._finalizer_registry.values()):
            if (watched := getattr(finalizer, "_weakref", None)) and watched() is child:
                finalizer._pid = os.getpid()  # it does nothing in a fork
                finalizer()


def _is_adopted(pid: int) -> bool:
    """Whether it is still one of the old kernel's children, which now have our parent."""
    try:
        process = psutil.Process(pid)
        return process.ppid() == os.getppid() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _follow_without_parenthood(child: Any) -> None:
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
