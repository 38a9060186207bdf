"""Cancels single tasks in the workers of a process pool, which then go on serving.

Other steps may share the pool, so ending it will not do. The two sides share a folder instead:

    parent -- "cancelled-BATCH" (an empty file), then SIGURG --> worker
    parent <-- "PID" (mapped: its batch, task id and state) ---- worker

On Windows no signal can be sent, so a thread of the worker's looks for the mark.

Invariant: a worker announces a task before it looks for the mark, and the parent marks before it
reads the announcements. So a cancelled task either never starts, or is seen running. While a task
is announced its worker holds none of the pool's locks, and may be killed.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import itertools
import mmap
import os
import shutil
import signal
import struct
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType
from typing import Any

from nbcancel._util import ForkSafeLock, on_main_thread, platform, spawn
from nbcancel.adapters.adapter import Adapter
from nbcancel.adapters.ownership import pool_rules
from nbcancel.adapters.processes import process_table
from nbcancel.adapters.processes.child_processes import is_running, kill_all
from nbcancel.cancel import Cancelled, Round, StepCancelled, Stoppable, context, frames

# Ignored by default, so that it is harmless to a worker that has no handler. Windows has only the
# second, which nothing sends there.
_SIGNAL = getattr(signal, "SIGURG", signal.SIGTERM)
_LOOK_SECONDS = 0.1
_ANNOUNCEMENT = struct.Struct("3q")
_BATCH, _TASK, _STATE = range(3)
_UNTOLD, _TOLD, _SHIELDED = range(3)
# How long to wait for the failed results of tasks that never started.
_RESULTS_SECONDS = 0.25


class _PoolState(ForkSafeLock):
    """What this process keeps as a parent of pools, and as a worker of others."""

    def __init__(self) -> None:
        self.batch_numbers = itertools.count(1)
        self.folders: dict[int, str] = {}
        super().__init__()
        atexit.register(self._remove_folder)

    def after_fork(self, is_snapshot: bool) -> None:
        super().after_fork(is_snapshot)
        self.runners: dict[str, _TaskRunner] = {}

    def folder(self) -> str:
        pid = os.getpid()
        if not os.path.isdir(self.folders.get(pid, "")):
            with self.lock:
                if not os.path.isdir(self.folders.get(pid, "")):
                    self.folders[pid] = _new_folder()
        return self.folders[pid]

    def _remove_folder(self) -> None:
        if folder := self.folders.pop(os.getpid(), None):
            shutil.rmtree(folder, ignore_errors=True)


_state = _PoolState()


def cancelled_error() -> StepCancelled:
    return StepCancelled("the task was cancelled with the work that submitted it")


def _new_folder() -> str:
    try:
        return tempfile.mkdtemp(prefix="nbcancel-pools-")
    except OSError:  # on Linux, no pool works unless this one can be written to
        return tempfile.mkdtemp(prefix="nbcancel-pools-", dir="/dev/shm")


class TaskBatch(Stoppable):
    """The tasks that one step has given to one pool."""

    def __init__(self) -> None:
        self.address = (_state.folder(), next(_state.batch_numbers))
        self.task_ids = itertools.count()
        self._is_marked = False
        self._last_active = 0.0

    def is_finished(self) -> bool:
        """Whether every task so far has its result."""
        raise NotImplementedError

    def workers(self) -> Iterable[Any]:
        """The pool's ``multiprocessing.Process`` objects."""
        raise NotImplementedError

    def replace(self, worker: Any, task_id: int, now: Round) -> None:
        """Kill a frozen worker, fail its task, and leave the pool usable."""
        raise NotImplementedError

    def drop_queued(self) -> None:
        """Cancel what has not been sent to the workers yet, if the pool allows it."""

    def stop(self, now: Round) -> bool:
        folder, number = self.address
        if not self._is_marked:
            Path(_mark(folder, number)).touch()
            self._is_marked = True
            self._last_active = time.monotonic()
            self.drop_queued()
        busy = False
        for worker in list(self.workers()):
            batch, task_id, state = _announcement_of(worker)
            if batch == number:
                busy, self._last_active = True, time.monotonic()
                if now.overdue and (state != _SHIELDED or now.breaks_shields):
                    self._kill(worker, task_id, now)
                if state != _TOLD and not platform.WITHOUT_SIGNALS:
                    with contextlib.suppress(OSError, ValueError):
                        os.kill(worker.pid, _SIGNAL)
        waited = time.monotonic() - self._last_active
        return not busy and (self.is_finished() or waited > _RESULTS_SECONDS)

    def kill(self) -> None:
        Path(_mark(*self.address)).touch()
        kill_all(w for w in self.workers() if _announcement_of(w)[_BATCH] == self.address[1])

    def _kill(self, worker: Any, task_id: int, now: Round) -> None:
        import psutil

        with contextlib.suppress(psutil.NoSuchProcess):
            process = process_table.process(worker.pid)
            process.suspend()
            end = time.monotonic() + 0.1
            while process.status() != psutil.STATUS_STOPPED and time.monotonic() < end:
                time.sleep(0.0005)
            if _announcement_of(worker)[:2] != (self.address[1], task_id):
                process.resume()
                return
            children = process.children(recursive=True)
            try:
                self.replace(worker, task_id, now)
            finally:
                kill_all([process, *children])


def _announcement_of(worker: Any) -> tuple[int, int, int]:
    """The batch (0 for none), the task id and the state of the task that a worker is running."""
    import psutil

    with contextlib.suppress(OSError, KeyError, ValueError, struct.error, psutil.Error):
        with open(os.path.join(_state.folders[os.getpid()], str(worker.pid)), "rb") as file:
            announced: tuple[int, int, int] = _ANNOUNCEMENT.unpack(file.read())
        if announced[_BATCH] and process_table.process(worker.pid).status() != psutil.STATUS_ZOMBIE:
            return announced
    return 0, 0, 0


def _mark(folder: str, number: int) -> str:
    return f"{folder}{os.sep}cancelled-{number}"


class _TaskRunner:
    """A worker's side: it announces each task, and raises ``Cancelled`` in a marked one."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.outer_layer = context.NOTHING
        try:
            with open(os.path.join(folder, str(os.getpid())), "w+b") as file:
                file.truncate(_ANNOUNCEMENT.size)
                self.words = memoryview(mmap.mmap(file.fileno(), _ANNOUNCEMENT.size)).cast("q")
        except OSError:  # the parent has gone, and its folder with it
            self.words = memoryview(bytearray(_ANNOUNCEMENT.size)).cast("q")
        if on_main_thread():
            self._replaced = signal.signal(_SIGNAL, self._on_signal)
            if platform.WITHOUT_SIGNALS:
                spawn("pool-task", self._watch)

    def _is_owed(self) -> bool:
        batch, is_told = self.words[_BATCH], self.words[_STATE] == _TOLD
        return bool(batch) and not is_told and os.access(_mark(self.folder, batch), os.F_OK)

    def _watch(self) -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            if self._is_owed() and signal.getsignal(_SIGNAL) == self._on_signal:
                _thread.interrupt_main(_SIGNAL)
                if sys.platform == "win32" and self.words[_STATE] != _SHIELDED:
                    from nbcancel._util import win32

                    win32.wake_main_thread()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        words = self.words
        if not self._is_owed():
            if callable(self._replaced) and not platform.WITHOUT_SIGNALS:
                self._replaced(number, frame)
        elif self._is_in_shield():
            words[_STATE] = _SHIELDED
        elif frames.is_interruptible(frame):
            words[_STATE] = _TOLD
            raise Cancelled("the work that submitted this task was cancelled")

    def _is_in_shield(self) -> bool:
        layer: context.CancelContext | None = context.current()
        while layer and layer is not self.outer_layer:
            if layer.checked is not layer.visible:
                return True
            layer = layer.outer
        return False


def run_task(
    address: tuple[str, int], task_id: int, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Runs in the worker, in place of ``fn``."""
    folder, batch = address
    runner = _state.runners.get(folder) or _state.runners.setdefault(folder, _TaskRunner(folder))
    runner.outer_layer = context.current()
    words = runner.words
    words[_TASK], words[_STATE] = task_id, _UNTOLD
    try:
        try:
            words[_BATCH] = batch
            if os.access(_mark(folder, batch), os.F_OK):
                words[_STATE] = _TOLD
                raise Cancelled
            return fn(*args, **kwargs)
        finally:
            words[_BATCH] = 0
    except BaseException as error:
        if isinstance(error, Cancelled) and words[_STATE] == _TOLD:
            raise cancelled_error() from None
        frames.without_our_frames(error)
        raise


frames.add_boundary(run_task.__code__)


class StartedPool(Stoppable):
    """A process pool that the step itself has made. It lasts through the step's clean-up."""

    goes_last = True
    _EXIT_SECONDS = 1.0

    def __init__(self, pool: Any) -> None:
        self._pool = weakref.ref(pool)
        self._ended_at = 0.0
        self._workers: list[Any] = []

    @classmethod
    def record_each(cls, adapter: Adapter, kind: Any, but: Any = ()) -> None:
        """Make one for each new pool of this ``kind``."""
        stock_init = kind.__init__

        @adapter.wrap(kind, "__init__")  # a forked worker runs above this frame
        def init(self: Any, *args: Any, **kwargs: Any) -> None:
            stock_init(self, *args, **kwargs)
            if not isinstance(self, but) and (
                work := pool_rules.owner_of(sys._getframe(1), for_libraries=False)
            ):
                work.add(cls(self))

    def workers(self) -> Iterable[Any]:
        raise NotImplementedError

    def end(self) -> None:
        """Start to shut the pool down, without waiting."""
        raise NotImplementedError

    def kill(self) -> None:
        kill_all(self.workers())

    def stop(self, now: Round) -> bool:
        if not self._ended_at:
            self._workers = list(self.workers())
            if not self._workers:
                return True
            self._ended_at = time.monotonic()
            self.end()
        left = [worker for worker in self._workers if is_running(worker)]
        if time.monotonic() - self._ended_at > self._EXIT_SECONDS:
            kill_all(left)
            return True
        return not left
