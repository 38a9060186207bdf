"""Cancels single tasks in the workers of a process pool, which then go on serving.

The two sides share a folder. A worker announces there, in a mapped file, which task it runs, and
the parent marks batches of tasks as cancelled.

Invariant: a worker announces a task before it looks for the mark, and the parent marks before it
reads the announcements. So a cancelled task either never starts, or is seen running. While a task
is announced its worker holds none of the pool's locks, and may be killed.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import mmap
import os
import shutil
import signal
import struct
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType
from typing import Any

from nbcancel._util import platform
from nbcancel.adapters.processes.child_processes import is_running
from nbcancel.cancel import Cancelled, Member, Round, StepCancelled, context, frames

# Ignored by default, so that it is harmless to a worker that has no handler.
_SIGNAL = None if platform.WITHOUT_SIGNALS else getattr(signal, "SIGURG", None)
_ANNOUNCEMENT = struct.Struct("3q")
_BATCH, _TICKET, _STATE = range(3)
_UNTOLD, _TOLD, _SHIELDED = range(3)
# How long to wait for the failed results of tasks that never started.
_RESULTS_SECONDS = 0.25

_batch_numbers = itertools.count(1)
_folders: dict[int, str] = {}
_folder_lock = threading.Lock()


def stopped() -> StepCancelled:
    return StepCancelled("the task was cancelled with the step that submitted it")


class Batch(Member):
    """Tasks that one family has given to one pool."""

    def __init__(self) -> None:
        self.address = (_folder(), next(_batch_numbers))
        self._is_marked = False
        self._last_active = 0.0

    def is_finished(self) -> bool:
        """Whether every task so far has its result."""
        raise NotImplementedError

    def workers(self) -> Iterable[Any]:
        """The pool's ``multiprocessing.Process`` objects."""
        raise NotImplementedError

    def replace(self, worker: Any, ticket: int, now: Round) -> None:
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
            batch, ticket, state = announcement_of(worker)
            if batch == number:
                busy, self._last_active = True, time.monotonic()
                if now.overdue and (state != _SHIELDED or now.breaks_shields):
                    self._kill(worker, ticket, now)
                if state != _TOLD and _SIGNAL:
                    with contextlib.suppress(OSError, ValueError):
                        os.kill(worker.pid, _SIGNAL)
        waited = time.monotonic() - self._last_active
        return not busy and (self.is_finished() or waited > _RESULTS_SECONDS)

    def kill(self) -> None:
        Path(_mark(*self.address)).touch()
        for worker in self.workers():
            if announcement_of(worker)[_BATCH] == self.address[1]:
                worker.kill()

    def _kill(self, worker: Any, ticket: int, now: Round) -> None:
        import psutil

        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(worker.pid)
            process.suspend()
            end = time.monotonic() + 0.1
            while process.status() != psutil.STATUS_STOPPED and time.monotonic() < end:
                time.sleep(0.0005)
            if announcement_of(worker)[:2] != (self.address[1], ticket):
                process.resume()
                return
            children = process.children(recursive=True)
            try:
                self.replace(worker, ticket, now)
            finally:
                for doomed in (process, *children):
                    with contextlib.suppress(psutil.Error):
                        doomed.kill()


def announcement_of(worker: Any) -> tuple[int, int, int]:
    """The batch (0 for none), the ticket and the state of the task that a worker is running."""
    import psutil

    with contextlib.suppress(OSError, KeyError, ValueError, struct.error, psutil.Error):
        with open(os.path.join(_folders[os.getpid()], str(worker.pid)), "rb") as file:
            announced: tuple[int, int, int] = _ANNOUNCEMENT.unpack(file.read())
        if announced[_BATCH] and psutil.Process(worker.pid).status() != psutil.STATUS_ZOMBIE:
            return announced
    return 0, 0, 0


def _folder() -> str:
    pid = os.getpid()
    if pid not in _folders or not os.path.isdir(_folders[pid]):
        folder = tempfile.mkdtemp(prefix="nbcancel-pools-")
        with _folder_lock:
            if pid in _folders and os.path.isdir(_folders[pid]):
                os.rmdir(folder)
            else:
                _folders[pid] = folder
    return _folders[pid]


def _mark(folder: str, number: int) -> str:
    return f"{folder}{os.sep}cancelled-{number}"


@atexit.register
def _remove_folder() -> None:
    if folder := _folders.pop(os.getpid(), None):
        shutil.rmtree(folder, ignore_errors=True)


class _Desk:
    """A worker's side."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.outer_layer = context.NOTHING
        try:
            with open(os.path.join(folder, str(os.getpid())), "w+b") as file:
                file.truncate(_ANNOUNCEMENT.size)
                self.words = memoryview(mmap.mmap(file.fileno(), _ANNOUNCEMENT.size)).cast("q")
        except OSError:  # the parent has gone, and its folder with it
            self.words = memoryview(bytearray(_ANNOUNCEMENT.size)).cast("q")
        if _SIGNAL and threading.current_thread() is threading.main_thread():
            self._replaced = signal.signal(_SIGNAL, self._on_signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        words = self.words
        untold = words[_BATCH] and words[_STATE] != _TOLD
        if not (untold and os.access(_mark(self.folder, words[_BATCH]), os.F_OK)):
            if callable(self._replaced):
                self._replaced(number, frame)
        elif self._is_in_shield():
            words[_STATE] = _SHIELDED
        elif frames.is_interruptible(frame):
            words[_STATE] = _TOLD
            raise Cancelled("the step that submitted this task was cancelled")

    def _is_in_shield(self) -> bool:
        layer: context.CancelContext | None = context.current()
        while layer and layer is not self.outer_layer:
            if layer.checked is not layer.visible:
                return True
            layer = layer.outer
        return False


_desks: dict[str, _Desk] = {}


def run_ticket(
    address: tuple[str, int], ticket: int, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Runs in the worker, in place of ``fn``."""
    folder, batch = address
    desk = _desks.get(folder) or _desks.setdefault(folder, _Desk(folder))
    desk.outer_layer = context.current()
    words = desk.words
    words[_TICKET], words[_STATE] = ticket, _UNTOLD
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
            raise stopped() from None
        frames.without_our_frames(error)
        raise


frames.add_boundary(run_ticket.__code__)


def _start_afresh() -> None:
    global _folder_lock
    _folder_lock = threading.Lock()
    _desks.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)


class OwnPool(Member):
    """A process pool that the step itself has made. It lasts through the step's clean-up."""

    goes_last = True
    _EXIT_SECONDS = 1.0

    def __init__(self) -> None:
        self._ended_at = 0.0
        self._workers: list[Any] = []

    def workers(self) -> Iterable[Any]:
        raise NotImplementedError

    def end(self) -> None:
        """Start to shut the pool down, without waiting."""
        raise NotImplementedError

    def kill(self) -> None:
        for worker in self.workers():
            worker.kill()

    def stop(self, now: Round) -> bool:
        if not self._ended_at:
            self._workers = list(self.workers())
            if not self._workers:
                return True
            self._ended_at = time.monotonic()
            self.end()
        left = [worker for worker in self._workers if is_running(worker)]
        if time.monotonic() - self._ended_at > self._EXIT_SECONDS:
            for worker in left:
                worker.kill()
            return True
        return not left
