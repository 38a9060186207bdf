"""Libraries that take a fork for another process: filelock, pyzmq and Ray."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from nbcancel._util import Loss, Participant, Recovery, Stage, on_main_thread, suppress_and_log
from nbcancel.cancel import DeviceLost

from .live_objects import disable, imported, reach_from, refusing


class FileLocks(Participant):
    """Since version 4, filelock gives up its locks in a fork. Its private names are here."""

    stage = Stage.OBJECTS

    def __init__(self) -> None:
        # How many times the main thread had taken each.
        self._counts = weakref.WeakKeyDictionary[Any, int]()

    def before_snapshot(self) -> set[int]:
        every = getattr(sys.modules.get("filelock._core._fork"), "_FORK_OBJECTS", {})
        kinds = tuple(imported("filelock:BaseFileLock"))
        locks = (each for each in list(every.values()) if isinstance(each, kinds))
        self._counts = weakref.WeakKeyDictionary({each: each.lock_counter for each in locks})
        return set()

    def reducers(self, recovery: Recovery) -> dict[type, Callable[[Any], Any]]:
        if on_main_thread() and not recovery.from_snapshot:
            self.before_snapshot()

        def reduce(lock: Any) -> Any:
            if lock not in self._counts:
                return NotImplemented
            options = {"timeout": lock.timeout, "blocking": lock.blocking}
            options["thread_local"] = lock.is_thread_local()
            path = os.path.abspath(lock.lock_file)
            return _file_lock, (type(lock), path, options, self._counts[lock])

        return dict.fromkeys(imported("filelock:BaseFileLock"), reduce)

    def before_recovery(self, recovery: Recovery) -> None:
        """The pid stays, so a soft lock would look like that of a process that is still at work."""
        for lock in list(self._counts) if recovery.restarts and not recovery.from_snapshot else ():
            lock.release(force=True)

    def after_recovery(self, recovery: Recovery) -> None:
        for lock, count in [] if recovery.restarts else list(self._counts.items()):
            try:
                lock._creator_pid = os.getpid()
                _take(lock, count)
            except Exception:
                what = f"the lock on {lock.lock_file}, which another process has taken"
                recovery.failures.append(Loss(what, "Acquire it again.", lock, True))


def _file_lock(kind: Any, path: str, options: dict[str, Any], count: int) -> Any:
    try:
        _take(lock := kind(path, **options), count)
    except TimeoutError:
        raise DeviceLost(f"another process has taken the lock on {path}") from None
    return lock


def _take(lock: Any, count: int) -> None:
    for _ in range(count):
        lock.acquire(timeout=1, blocking=True)  # a soft lock is first seen to be a dead process's


class Clients(Participant):
    """Names the sockets of pyzmq, whose thread is gone, and what belongs to a session of Ray."""

    stage = Stage.OBJECTS

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace

    def losses(self, recovery: Recovery) -> list[Loss]:
        with suppress_and_log():
            if getattr(sys.modules.get("ray"), "is_initialized", bool)():
                return [
                    Loss("the connection to Ray, its actors and objects", "Run ray.init() again.")
                ]
        return [] if recovery.restarts else self._sockets(recovery)

    def reducers(self, recovery: Recovery) -> dict[type, Callable[[Any], Any]]:
        kinds = imported("ray:ObjectRef", "ray:ObjectRefGenerator", "ray.actor:ActorHandle")
        return dict.fromkeys(kinds, refusing("it belongs to a session of Ray"))

    def after_recovery(self, recovery: Recovery) -> None:
        for loss in [] if recovery.restarts else self._sockets(recovery):
            disable(loss)

    def _sockets(self, recovery: Recovery) -> list[Loss]:
        """The kernel has some of its own, to which no variable leads."""
        users = reach_from(self._namespace, "zmq:Socket", "zmq:Context")
        return [Loss("a ZeroMQ socket or Context", "Make it again.", each) for each in users]
