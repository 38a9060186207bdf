"""The child processes of earlier cells, of which a recovered kernel may not be the parent.

Invariant: a wait for one gives its true status, or raises. Python's own answer for a process that
is not its child would be "it succeeded". The private names of ``subprocess``, and those of
``multiprocessing`` outside its pools, are here.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from nbcancel._util import (
    LikeBuiltin,
    Loss,
    Participant,
    Patches,
    Recovery,
    Stage,
    platform,
    procfs,
    spawn,
    suppress_and_log,
)
from nbcancel.adapters.processes import process_table
from nbcancel.cancel import DeviceLost, call_interruptibly, transparent
from nbcancel.supervisor import exit_statuses

from .live_objects import disable, find, imported

# From a process's end until the supervisor has written it down.
_NEWS_SECONDS = 2.0
_LOOK_SECONDS = 0.005
_SEMAPHORE = "multiprocessing.synchronize:Semaphore"
_PIDFD_OPEN = 434
_AGAIN = "Make it again."


class Children(Participant):
    """Writes down the statuses that the kernel gets, and supplies those that it cannot get."""

    stage = Stage.OBJECTS

    def __init__(self, shared: int | None) -> None:
        """``shared`` is the supervisor's page. With none, a child keeps its parent in a restart."""
        self._pid, self._patches = os.getpid(), Patches()
        if shared is None:
            return
        self._shared = shared
        self._patches.replace(os, "waitpid", LikeBuiltin(self._waiting(os.waitpid)))
        poll = subprocess.Popen._internal_poll  # type: ignore[attr-defined]
        self._patches.replace(subprocess.Popen, "_internal_poll", self._polling(poll))

    def close(self) -> None:
        """The hooks stay for as long as some process depends on them."""
        if not _inherited:
            self._patches.undo()

    def losses(self, recovery: Recovery) -> list[Loss]:
        if recovery.restarts:
            return []
        what = "the stopped cell may have taken messages from it"
        pipes = (each for each in find(recovery, Connection) if id(each) in recovery.used_by_cell)
        taken = (each for each in pipes if each.readable and _number(each) in recovery.had_traffic)
        losses = [Loss(what, "Do not wait for those again.", each) for each in taken]
        what, remedy = (
            "the stopped cell may have left it locked",
            "Release it, unless a child holds it.",
        )
        locks = _locked(recovery) if _has_forks(recovery) else []
        # Nothing tells who has taken one of these.
        others = find(recovery, "multiprocessing.managers:AcquirerProxy", _SEMAPHORE)
        locks += [each for each in _used_directly(others, recovery) if not _is_free(each)]
        return losses + [Loss(what, remedy, lock) for lock in locks] + self._unusable(recovery)

    def reducers(self, recovery: Recovery) -> dict[type, Callable[[Any], Any]]:
        table: dict[type, Callable[[Any], Any]] = {
            subprocess.Popen: functools.partial(_reduce_popen, recovery)
        }
        for kind in imported("os:_wrap_close"):  # what `os.popen` returns
            table[kind] = lambda pipe: (type(pipe), (pipe._stream, pipe._proc))
        return table | {BaseProcess: _reduce_process}

    def after_recovery(self, recovery: Recovery) -> None:
        old_pid, self._pid = self._pid, os.getpid()
        if recovery.restarts:
            return
        for loss in self._unusable(recovery):
            multiprocessing.process._children.discard(loss.thing)  # type: ignore[attr-defined]
            disable(loss)
        for lock in [] if _has_forks(recovery) else _locked(recovery):
            with suppress_and_log():
                ctypes.CDLL(None).sem_post(ctypes.c_void_p(lock._semlock.handle))
        _inherited.update(procfs.children(os.getppid()))
        _inherited.discard(os.getpid())
        for each in find(recovery, subprocess.Popen, "multiprocessing.popen_fork:Popen"):
            if vars(each).get("pid") and each.returncode is None:
                _inherited.add(each.pid)
                vars(each)["_waitpid_lock"] = threading.Lock()  # a lost thread may be waiting
        for each in find(recovery, BaseProcess, "multiprocessing.util:Finalize"):
            for name in ("_parent_pid", "_pid"):
                if vars(each).get(name) == old_pid:
                    vars(each)[name] = os.getpid()
        for queue in find(recovery, "multiprocessing.queues:Queue"):
            with suppress_and_log():
                if not queue._closed:
                    queue._reset(after_fork=True)  # so that it starts a new thread
        for proxy in find(recovery, "multiprocessing.managers:BaseProxy"):
            with contextlib.suppress(AttributeError):  # it connects again by itself
                if _number(proxy._tls.connection) in {*recovery.cut, *recovery.had_traffic}:
                    del proxy._tls.connection

    def _unusable(self, recovery: Recovery) -> list[Loss]:
        losses = []
        for queue in find(recovery, "multiprocessing.queues:Queue"):
            with suppress_and_log():
                if queue._buffer or queue._wlock._semlock._count():
                    losses += (
                        [] if queue._closed else [Loss("it was being written to", _AGAIN, queue)]
                    )
        for process in find(recovery, BaseProcess):
            child = vars(process).get("_popen")
            is_served = getattr(child, "method", "") == "forkserver" and child.returncode is None
            if is_served and child.sentinel in recovery.cut:
                losses.append(Loss("the stopped cell has taken its exit status", _AGAIN, process))
        return losses

    def _waiting(self, stock: Callable[[int, int], tuple[int, int]]) -> Callable[..., Any]:
        @functools.wraps(stock)
        @transparent
        def waitpid(pid: int, options: int, /) -> tuple[int, int]:
            try:
                ended, status = stock(pid, options)
            except ChildProcessError:
                if os.getpid() != self._pid or not self._is_inherited(pid):
                    raise
            else:
                if ended and not (os.WIFSTOPPED(status) or os.WIFCONTINUED(status)):
                    self._note(ended, os.waitstatus_to_exitcode(status))
                return ended, status
            while (code := self._code_of(pid)) is None:
                if options & os.WNOHANG:
                    return 0, 0
                call_interruptibly(time.sleep, _LOOK_SECONDS)
            return pid, -code if code < 0 else code << 8

        return waitpid

    def _polling(self, stock: Callable[..., int | None]) -> Callable[..., int | None]:
        """``Popen.poll`` has a reference of its own to ``os.waitpid``."""

        @functools.wraps(stock)
        @transparent
        def poll(child: Any, _deadstate: int | None = None, **options: Any) -> int | None:
            if child.returncode is not None or sys.is_finalizing():
                return stock(child, _deadstate, **options)
            if child.pid in _inherited and _deadstate is not None:
                return _deadstate  # it is being collected, and there is nothing to reap
            if child.pid in _inherited:
                _poll_by_hook(child)
            elif (code := stock(child, _deadstate, **options)) is not None:
                self._note(child.pid, code)
            return child.returncode

        return poll

    def _note(self, pid: int, code: int) -> None:
        if os.getpid() == self._pid:  # not in a user's fork, which has closed the file
            _inherited.discard(pid)
            exit_statuses.write(self._shared, pid, code, self._pid)

    def _is_inherited(self, pid: int) -> bool:
        return pid in _inherited or (pid > 0 and exit_statuses.read(self._shared, pid) is not None)

    def _code_of(self, pid: int) -> int | None:
        """None while it runs."""
        give_up = time.monotonic() + _NEWS_SECONDS
        while not is_adopted(pid):
            if (code := exit_statuses.read(self._shared, pid)) is not None:
                self._note(pid, code)
                return code
            if time.monotonic() > give_up:
                raise DeviceLost(f"process {pid} has ended, but its exit status was not kept")
            time.sleep(_LOOK_SECONDS)
        return None


# The pids that may be waited for, though they were started by a kernel before this one.
_inherited: set[int] = set()


def is_adopted(pid: int) -> bool:
    """Whether it is an earlier kernel's child that still runs. Those now have our parent."""
    with contextlib.suppress(psutil.Error):
        process = process_table.process(pid)
        parent = process.ppid()
        return (parent == os.getpid() or parent == os.getppid()) and procfs.is_alive(pid)
    return False


def reap_for_later(recovery: Recovery, shared: int | None) -> None:
    """After a restart, leave no zombie of a child, and keep its status for whoever asks.

    With no page to write it in, a child that a variable stands for is left to that.
    """

    def wait(pid: int) -> None:
        with contextlib.suppress(ChildProcessError):
            code = os.waitstatus_to_exitcode(stock_waitpid(pid, 0)[1])
            if shared is not None:
                exit_statuses.write(shared, pid, code)

    stock_waitpid, claimed = os.waitpid, recovery.carried.get("children", ())
    with contextlib.suppress(psutil.Error, OSError):
        for child in process_table.process().children() if os.name == "posix" else ():
            if shared is not None or child.pid not in claimed:
                spawn("reap", wait, child.pid)


def _locked(recovery: Recovery) -> list[Any]:
    """The locks of ``multiprocessing`` that the cell may have taken. No rollback undoes that."""
    locks = find(recovery, "multiprocessing.synchronize:Lock", "multiprocessing.synchronize:RLock")
    used = _used_directly(locks, recovery)
    return [lock for lock in used if not (_is_free(lock) or lock._semlock._is_mine())]


def _used_directly(locks: list[Any], recovery: Recovery) -> list[Any]:
    """Not as a part of a queue or an event, which takes its own only for a moment."""
    owners = ("queues:Queue", "queues:SimpleQueue", "synchronize:Event", "synchronize:Condition")
    found = find(recovery, *(f"multiprocessing.{owner}" for owner in owners))
    inner = {id(value) for owner in found for value in vars(owner).values()}
    return [lock for lock in locks if id(lock) in recovery.used_by_cell - inner]


def _is_free(lock: Any) -> bool:
    """A manager cannot be asked, as its connection may be in the middle of a call."""
    return "_semlock" in vars(lock) and not lock._semlock._is_zero()


def _has_forks(recovery: Recovery) -> bool:
    """Whether some process of ``multiprocessing`` runs on, which could hold such a lock."""
    children = (vars(each).get("_popen") for each in find(recovery, BaseProcess))
    return any(child and procfs.is_alive(child.pid) for child in children)


def _poll_by_hook(child: Any) -> None:
    ended, status = os.waitpid(child.pid, os.WNOHANG)
    if ended:
        child.returncode = os.waitstatus_to_exitcode(status)


def _number(connection: Any) -> Any:
    return vars(connection).get("_handle")


def _reduce_popen(recovery: Recovery, child: Any) -> Any:
    recovery.carried.setdefault("children", set()).add(child.pid)
    if sys.platform == "win32":
        recovery.handles.add(int(child._handle))
    state = {name: value for name, value in vars(child).items() if name != "_waitpid_lock"}
    for name, value in state.items():
        if isinstance(value, threading.Thread) and not value.is_alive():
            state[name] = _EndedThread()
    return _popen, (type(child), child.pid), state


class _EndedThread:
    """In place of one that has read a pipe for ``communicate``, on Windows."""

    def join(self, timeout: float | None = None) -> None: ...

    def is_alive(self) -> bool:
        return False


def _popen(kind: Any, pid: int) -> Any:
    child = kind.__new__(kind)
    child._waitpid_lock = threading.Lock()
    _inherited.add(pid)
    return child


def _reduce_process(process: Any) -> Any:
    if (child := process._popen) is None:
        return NotImplemented
    if child.returncode is None and (child.method == "forkserver" or not platform.LINUX):
        raise pickle.PicklingError("it still runs, but its exit status can no longer be read")
    return _process, (process.name, process.daemon, child.pid, child.returncode)


def _process(name: str, daemon: bool, pid: int, code: int | None) -> Any:
    from multiprocessing.popen_fork import Popen
    from multiprocessing.util import Finalize

    process: Any = multiprocessing.Process(name=name, daemon=daemon)
    child: Any = Popen.__new__(Popen)
    # By its number, as some builds of Python lack ``os.pidfd_open``.
    sentinel = ctypes.CDLL(None).syscall(_PIDFD_OPEN, pid, 0) if code is None else -1
    if sentinel < 0:
        sentinel, writer = os.pipe()
        os.close(writer)  # so it is as ready as that of a process that has ended
    closer = Finalize(child, os.close, (sentinel,))
    vars(child).update(pid=pid, returncode=code, sentinel=sentinel, finalizer=closer)
    process._popen, process._sentinel = child, sentinel
    if code is None:
        _inherited.add(pid)
        multiprocessing.process._children.add(process)  # type: ignore[attr-defined]
    return process
