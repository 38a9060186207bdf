"""Forks the kernel so that the cell which follows cannot tell.

Invariant: if a fork might hang, or leave a copy that cannot run, there is no fork. A snapshot
lives no longer than its cell, unless it takes over.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection

from nbcancel._util import HelperThread, Participant, clock, debug, memory, participants, procfs
from nbcancel._util.threads import between_snapshots
from nbcancel.adapters.imports import abandon_unfinished_imports, unfinished_imports
from nbcancel.adapters.runtimes import live_runtimes
from nbcancel.cancel import unowned
from nbcancel.recovery.link import Link
from nbcancel.recovery.reports import in_use

from .native import ThreadSuspender
from .native_threads import NativeThreads, readying_libraries
from .other_threads import OtherThreads
from .snapshot_process import SnapshotProcess

_READY_SECONDS = 2.0
# For the page tables, and what the kernel and the snapshot each write to at once.
_LEAST_ROOM = 48 * 2**20
_IGNORE_ALL = ("ignore", None, Warning, None, 0)
_OMP_PAUSE_SOFT = 1
_RTLD_DI_LINKMAP = 2


class NoSnapshot(Exception):
    """Why there is no snapshot, as it is told to the user."""


@dataclass
class Snapshot:
    """A snapshot, as the kernel sees it."""

    pid: int
    pipe: Connection
    #: Why a copy of this moment could not go on, so that it would restart.
    why_no_rollback: str | None

    @property
    def is_alive(self) -> bool:
        """Whether it is still there: it is killed if memory runs short, and it is in the way."""
        try:
            return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
        except ChildProcessError:
            return False


@dataclass(eq=False)
class Forker(Participant):
    """Takes, drops and reaps the kernel's snapshots."""

    _suspender: ThreadSuspender
    _link: Link
    _around_fork: Callable[[], contextlib.AbstractContextManager[object]]
    _must_wait: Callable[[set[int]], bool]

    def __post_init__(self) -> None:
        self.after_fork(False)

    def after_fork(self, is_snapshot: bool) -> None:
        self._dropped: set[int] = set()

    def fork(self, run: Callable[[SnapshotProcess], None]) -> Snapshot | None:
        """Take a snapshot, in which ``run`` is called. None is returned there, after a rollback."""
        pid = os.getpid()
        self.reap()
        runtimes = live_runtimes()
        thread_count = len(procfs.thread_ids(pid)) if "duckdb" in sys.modules else 0
        self._suspender.prepare()
        kept = _kept_descriptors()
        ours, theirs = multiprocessing.Pipe()
        # In the snapshot, the user's signal handlers and finalizers would act on old data.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        collecting = gc.isenabled()
        gc.disable()
        try:
            with self._around_fork(), between_snapshots.lock:
                must_wait = self._must_wait({*kept, ours.fileno(), theirs.fileno()})
                child = fork_unnoticed()
            must_wait |= bool(native_threads.in_doubt)
            why = _why_no_rollback(runtimes)
            if child == 0:
                abandon_unfinished_imports()
                ours.close()
                kept.add(theirs.fileno())
                tools = mask, self._link, self._suspender
                run(SnapshotProcess(theirs, kept, why, pid, thread_count, *tools))
                return None
        finally:
            if collecting:
                gc.enable()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()
        debug("forked snapshot %d; %s", child, why or "it can roll back")
        snapshot = Snapshot(child, ours, why)
        # It must have let go of the user's descriptors before the cell may close one.
        if not must_wait or ours.poll(_READY_SECONDS):
            return snapshot
        self.drop(snapshot)
        raise NoSnapshot("its process did not start")

    def drop(self, snapshot: Snapshot, *, wait: bool = False) -> None:
        if snapshot.is_alive:
            debug("killing snapshot %d", snapshot.pid)
            os.kill(snapshot.pid, signal.SIGKILL)
        snapshot.pipe.close()
        self._dropped.add(snapshot.pid)
        if wait:
            self.reap()
        else:  # freeing a large copy takes a while, and the cell's reply need not wait for that
            clock.call_later(0.005, self._reap_if_ended)

    def reap(self, options: int = 0) -> None:
        """Wait for dropped snapshots, so that a cell's ``os.wait()`` finds only its own child."""
        for pid in list(self._dropped):
            with contextlib.suppress(ChildProcessError):
                if not os.waitpid(pid, options)[0]:
                    continue
            self._dropped.discard(pid)

    def close(self) -> None:
        self.reap()
        self._suspender.remove()

    def _reap_if_ended(self) -> None:
        self.reap(os.WNOHANG)
        if self._dropped:
            clock.call_later(0.01, self._reap_if_ended)


def _kept_descriptors() -> set[int]:
    for _ in range(500):
        if (kept := participants.before_snapshot()) is not None:
            return kept
        time.sleep(0.002)
    raise NoSnapshot("a device was in the middle of a transfer")


def users_threads() -> list[threading.Thread]:
    """The threads that may run the user's code or a library's."""
    return [thread for thread in threading.enumerate() if not _is_plumbing(thread)]


def _is_plumbing(thread: threading.Thread) -> bool:
    if isinstance(thread, HelperThread):
        return not thread.name.startswith("nbcancel-step")
    if thread is threading.main_thread() or thread.name == "IOPub":
        return True
    is_jupyters = type(thread).__module__.startswith(("ipykernel.", "IPython.", "zmq.utils."))
    return is_jupyters or thread.name.endswith("(_watch_pipe_fd)")


def fork_unnoticed() -> int:
    """Fork a process that may go on as the kernel. Raises ``NoSnapshot`` if that is not safe."""
    if memory.would_be_fatal(_LEAST_ROOM):
        raise NoSnapshot("memory was short")
    _openmp.pause()
    native_threads.look()
    state = random.getstate()
    with _unnoticed(), readying_libraries():
        try:
            pid = _other_threads.fork_snapshot(native_threads.forbids_fork_handlers)
        except OSError as error:
            raise NoSnapshot(f"the system refused a new process: {error.strerror}") from None
    if pid is None:
        raise NoSnapshot("another thread was in a long native call")
    if pid == 0:
        random.setstate(state)  # Python reseeds a child
    return pid


_other_threads = OtherThreads(users_threads)
native_threads = NativeThreads()


@contextlib.contextmanager
def _unnoticed() -> Iterator[None]:
    # catch_warnings() would make Python forget which warnings it has already shown once.
    filters: list[object] = warnings.filters  # type: ignore[assignment]
    filters.insert(0, _IGNORE_ALL)
    try:
        with unowned():
            yield
    finally:
        filters.remove(_IGNORE_ALL)


class _OpenMP:
    """GNU OpenMP hangs in a child, unless its threads were ended before the fork."""

    def __init__(self) -> None:
        self.hangs_in_a_child = False
        self._module_count = 0
        self._libraries: dict[str, ctypes.CDLL] = {}

    def pause(self) -> None:
        if len(sys.modules) != self._module_count or "numba" in sys.modules:
            self._module_count = len(sys.modules)  # numba loads its own late, with no import
            for path in _loaded_libraries(b"libgomp"):
                if path not in self._libraries:
                    self._libraries[path] = ctypes.CDLL(path, os.RTLD_NOLOAD)
        for library in self._libraries.values():
            if hasattr(library, "omp_pause_resource_all"):
                library.omp_pause_resource_all(_OMP_PAUSE_SOFT)
            else:
                self.hangs_in_a_child = True


def _loaded_libraries(prefix: bytes) -> Iterator[str]:
    """From the loader's own list: reading /proc/self/maps takes many times as long."""
    program, entry = ctypes.PyDLL(None), ctypes.c_void_p()
    dlinfo = program.dlinfo if hasattr(program, "dlinfo") else ctypes.PyDLL("libdl.so.2").dlinfo
    dlinfo(ctypes.c_void_p(program._handle), _RTLD_DI_LINKMAP, ctypes.byref(entry))
    while entry.value:  # the address of a struct link_map
        _base, text, _dynamic, entry.value = (ctypes.c_void_p * 4).from_address(entry.value)
        name = ctypes.string_at(text) if text else b""
        if name.rpartition(b"/")[2].startswith(prefix):
            yield os.fsdecode(name)


_openmp = _OpenMP()


def _why_no_rollback(runtimes: list[str]) -> str | None:
    if runtimes:
        return in_use(" and ".join(runtimes))
    if modules := unfinished_imports():  # a native module can be neither finished nor begun again
        return f"another thread was importing {modules[0]}"
    return in_use("an OpenMP that might hang otherwise") if _openmp.hangs_in_a_child else None
