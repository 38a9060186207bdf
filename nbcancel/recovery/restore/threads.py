"""The user's threads, which no recovery keeps, and what they leave behind.

Invariant: nothing waits for a lost thread. One that only served an event loop or a server starts
again. The locks of any other are freed, and a wait that only it could have ended raises. The
private names of ``threading`` that this takes are here.
"""

from __future__ import annotations

import functools
import pickle
import sys
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import Any

from nbcancel._util import (
    Loss,
    Participant,
    Recovery,
    Stage,
    debug,
    on_main_thread,
    suppress_and_log,
)
from nbcancel.cancel import DeviceLost, frames, interrupts, transparent, unowned
from nbcancel.kernel import host
from nbcancel.recovery.snapshot.forking import users_threads
from nbcancel.variables import origins

from . import event_loops, servers
from .live_objects import disable, find, reach, refusing, replace
from .streams import number_of

_LOCK, _RLOCK = type(threading.Lock()), type(threading.RLock())
# The threads of these start anew by themselves, or `pools` sees to them.
_NOT_MISSED = (
    "nbcancel",
    "tqdm",
    "concurrent",
    "multiprocessing",
    "joblib",
    "loky",
    "torch",
)
# A new call of one of these is as good as the old one: Spark's, asyncio's and logging's.
_REPEATABLE = ("FinalizerWorker.run", "ChildWatcher._do_waitpid", "QueueListener._monitor")
# Its loop cannot go on: its addresses have the pid in them, and its connections are never idle.
_DASK = "distributed"
_DASKS_CLIENTS = ("distributed:Client", "distributed:Future", "distributed.deploy:Cluster")
# Where a lock is all that keeps an object from being pickled, and no hidden state goes with it.
_PLAIN_HOLDERS = ("builtins", "__main__", "collections", "functools", "queue", "threading", "types")
# For a task that has just been submitted.
_START_SECONDS = 0.2
_IN_VAIN = "this waits for a thread that did not survive. Start that thread again."
_started_again = weakref.WeakSet[threading.Thread]()


class UserThreads(Participant):
    """Notes the threads before each snapshot, and deals with their loss."""

    stage, second_stage = Stage.LOCKS, Stage.TIMERS

    def __init__(self, namespace: dict[str, Any], main_loop: Any, hosts: host.HostThreads) -> None:
        self._namespace, self._main_loop, self._host = namespace, main_loop, hosts
        # Those that came with the kernel, and whether each can start again from its beginning.
        self._hosts = weakref.WeakKeyDictionary[threading.Thread, bool]()
        self._in_hosts_hands: set[int] = set()
        # Each thread, and a reference to the event loop that it runs.
        self._at_fork = weakref.WeakKeyDictionary[threading.Thread, Callable[[], Any]]()
        self._runs_notebook = weakref.WeakSet[threading.Thread]()

    def before_snapshot(self) -> set[int]:
        self._at_fork.clear()
        self._runs_notebook.clear()
        self._hosts.clear()
        self._in_hosts_hands.clear()
        for thread in filter(_is_missed, users_threads()):
            stack = list(frames.outwards(interrupts.top_frame(thread.ident or 0)))
            self._at_fork[thread] = event_loops.run_by(stack)
            if self._host.includes(thread):
                self._hosts[thread] = self._host.can_start_again(thread)
                self._in_hosts_hands.update(map(id, self._host.in_hand(thread)))
            elif _is_notebooks(stack):
                self._runs_notebook.add(thread)
        return set()

    @property
    def were_running(self) -> bool:
        return bool(self._at_fork)

    def in_use(self, recovery: Recovery) -> dict[int, Any]:
        """By id, what the lost threads and the running tasks of thread pools had in their hands."""
        items = find(recovery, "concurrent.futures.thread:_WorkItem")
        tasks = [item for item in items if vars(item.future).get("_state") == "RUNNING"]
        work = [v for task in tasks for name, v in vars(task).items() if name != "future"]
        lost = [thread for thread in self._lost(recovery) if not self._loop_of(thread, recovery)]
        held = [v for t in lost for name, v in vars(t).items() if name != "_started"]
        roots = [*work, *held, *(type(t).run for t in lost), *servers.unanswered(recovery)]
        served = (servers.served_by(thread, recovery) for thread in self._at_fork)
        return reach(roots, follows_code=True, but=[*filter(None, served)])

    def descriptors_in_use(self, recovery: Recovery) -> set[int]:
        """Those among ``in_use``, and those that an event loop watched which does not go on."""
        loops = (loop() for t, loop in self._at_fork.items() if not self._loop_of(t, recovery))
        watched = (number for loop in loops if loop for number in event_loops.watched_by(loop))
        return {*map(number_of, self.in_use(recovery).values()), *watched}

    def losses(self, recovery: Recovery) -> list[Loss]:
        if not recovery.from_snapshot:
            self.before_snapshot()
        lost = self._lost(recovery)
        if recovery.restarts:  # a library starts its helpers again by itself
            lost = [thread for thread in lost if thread in self._runs_notebook]
        debug("this recovery loses the threads %s", [thread.name for thread in lost])
        users = (thread for thread in lost if thread not in self._hosts)
        losses = [Loss(f"the thread {t.name}", "Start it again.", t, True) for t in users]
        if recovery.restarts:
            return losses
        again = [t for t, can in self._hosts.items() if can and not self._loop_of(t, recovery)]
        losses += host.thread_losses([thread for thread in lost if thread in self._hosts], again)
        recovery.used_by_threads = set(self.in_use(recovery))
        what = "a thread that is gone had locked it"
        remedy = "It is unlocked now, but check what it guards, which may be half changed."
        losses += [Loss(what, remedy, lock) for lock in self._held_locks(recovery)]
        served = (
            each
            for each in self.in_use(recovery).values()
            if type(each) in (threading.Condition, SimpleQueue, _UnservedQueue)
        )
        losses += [Loss("the thread that served it", "Start that thread again.", c) for c in served]
        return losses + self._without_helpers(recovery)

    def reducers(self, recovery: Recovery) -> dict[type, Callable[[Any], Any]]:
        plain, in_use = reach(self._namespace.values(), only=_PLAIN_HOLDERS), self.in_use(recovery)

        def reduce(lock: Any) -> Any:
            if id(lock) not in plain:
                return NotImplemented
            if type(lock) is not threading.Condition:
                return _new_lock, (type(lock) is _RLOCK, id(lock) not in in_use and _holds(lock))
            if id(lock) in in_use:
                raise pickle.PicklingError("a thread was using it")
            return threading.Condition, (vars(lock)["_lock"],)

        return {
            _LOCK: reduce,
            _RLOCK: reduce,
            threading.Condition: reduce,
            threading.Thread: refusing("it is a thread"),
        }

    def after_recovery(self, recovery: Recovery) -> None:
        if recovery.restarts:
            return
        if recovery.stage is Stage.LOCKS:
            self._free(recovery)
            for client in find(recovery, _DASKS_CLIENTS[0]):
                client.status = "closed"  # so that it is nobody's default
            for loss in self._without_helpers(recovery):
                disable(loss)
            return
        loops = {thread: self._loop_of(thread, recovery) for thread in self._at_fork}
        event_loops.renew_all(recovery, self._main_loop, [*filter(None, loops.values())])
        lost = self._lost(recovery)
        with unowned():
            servers.resume(recovery)
        for thread, loop in loops.items():
            with suppress_and_log(), unowned():
                if thread not in lost:
                    _start_again(thread, loop)
                elif loop:
                    threading.Thread(target=loop.run_forever, daemon=True).start()
                elif broken := self._at_fork[thread]():
                    event_loops.refuse_work(broken)

    def _loop_of(self, thread: threading.Thread, recovery: Recovery) -> Any:
        is_lost = recovery.restarts or _package(_target(thread)) == _DASK
        loop = None if is_lost else self._at_fork[thread]()
        return loop if loop and event_loops.was_between_tasks(loop, recovery) else None

    def _lost(self, recovery: Recovery) -> list[threading.Thread]:
        def starts_again(thread: threading.Thread) -> bool:
            name = getattr(_target(thread), "__qualname__", "")
            if name.endswith(_REPEATABLE) or servers.served_by(thread, recovery):
                return True
            if self._hosts.get(thread):
                return True
            return bool(self._loop_of(thread, recovery)) and thread not in self._runs_notebook

        if recovery.restarts:  # the launcher starts the host's again
            return [each for each in self._at_fork if each not in self._hosts]
        return [each for each in self._at_fork if not starts_again(each)]

    def _without_helpers(self, recovery: Recovery) -> list[Loss]:
        """A library's objects that hold one of its lost threads, and would wait for it."""
        helpers = {id(thread): _package(_target(thread)) for thread in self._lost(recovery)}
        libraries = set(filter(origins.is_library, helpers.values())) - sys.stdlib_module_names
        found = find(recovery, *_DASKS_CLIENTS) if _DASK in libraries else []
        for value in list(self._namespace.values()):
            package = _package(type(value))
            is_helped = package in libraries and not issubclass(type(value), threading.Thread)
            if is_helped and package in map(helpers.get, reach([value])):
                found.append(value)
        what = "its library's threads are gone"
        return [Loss(what, "Make it again.", each) for each in {id(v): v for v in found}.values()]

    def _held_locks(self, recovery: Recovery) -> list[Any]:
        """A plain lock has no owner. It is taken for a lost thread's if that could reach it."""
        in_use = self.in_use(recovery)
        if not (in_use or self._at_fork):
            return []
        conditions = find(recovery, threading.Condition)
        asleep = {id(lock) for each in conditions for lock in vars(each).get("_waiters", ())}
        # Before Python 3.14, a `with` block that was never left keeps this method alive.
        exits = (m for m in find(recovery, types.BuiltinMethodType) if m.__name__ == "__exit__")
        suspects = {*in_use, *self._in_hosts_hands, *(id(m.__self__) for m in exits)} - asleep
        held = [lock for lock in find(recovery, _LOCK) if id(lock) in suspects and lock.locked()]
        reentrant = (lock for lock in find(recovery, _RLOCK) if repr(lock).startswith("<locked"))
        return held + [lock for lock in reentrant if not lock._is_owned()]

    def _free(self, recovery: Recovery) -> None:
        for lock in self._held_locks(recovery):
            lock._at_fork_reinit()
        for generator in find(recovery, "numpy.random:BitGenerator"):
            with suppress_and_log():
                generator.lock._at_fork_reinit()
        in_use = self.in_use(recovery)
        for condition in find(recovery, threading.Condition):
            vars(condition).get("_waiters", []).clear()  # or a lost thread would take a notice
            if id(condition) in in_use:
                _raise_if_left_alone(condition)
        for queue in (each for each in in_use.values() if type(each) is SimpleQueue):
            replace(self._namespace, queue, _UnservedQueue(queue))


def _target(thread: threading.Thread) -> Any:
    return vars(thread).get("_target") or type(thread).run


def _package(code: object) -> str:
    return origins.package_of(getattr(code, "__module__", ""))


def _is_missed(thread: threading.Thread) -> bool:
    return not (_package(_target(thread)) in _NOT_MISSED or thread.name.startswith("nbcancel-"))


def _start_again(thread: Any, loop: Any) -> None:
    target, args, kwargs = thread._target, thread._args, thread._kwargs
    threading.Thread.__init__(thread, None, target, thread.name, args, kwargs, daemon=thread.daemon)
    if loop:
        thread.run = loop.run_forever
    _started_again.add(thread)
    thread.start()
    debug("started the thread %s again", thread.name)


def _raise_if_left_alone(condition: threading.Condition) -> None:
    stock = functools.partial(threading.Condition.wait, condition)

    @transparent
    def wait(timeout: float | None = None) -> bool:
        if timeout is None and _would_wait_in_vain():
            raise DeviceLost(_IN_VAIN)
        return stock(timeout)

    vars(condition)["wait"] = wait


class _UnservedQueue(SimpleQueue[Any]):
    """Stands for a ``SimpleQueue``, which cannot be changed. The items stay in that one."""

    def __init__(self, queue: SimpleQueue[Any]) -> None:
        self._get = queue.get
        for name in ("put", "put_nowait", "get_nowait", "empty", "qsize"):
            vars(self)[name] = getattr(queue, name)

    @transparent
    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if block and timeout is None and self.empty() and _would_wait_in_vain() and self.empty():
            raise DeviceLost(_IN_VAIN)
        return self._get(block, timeout)


def _would_wait_in_vain() -> bool:
    """Not once the user has started a thread, which may be the replacement."""
    return on_main_thread() and _is_alone() and _is_alone(_START_SECONDS)


def _is_alone(after_seconds: float = 0.0) -> bool:
    """Whether no thread could end a wait. A pool's worker counts only while it has a task."""
    time.sleep(after_seconds)
    others = [thread for thread in users_threads() if thread not in _started_again]
    tops = (interrupts.top_frame(thread.ident or 0) for thread in others)
    return not (
        any(map(_is_missed, others)) or any(_is_notebooks(frames.outwards(t)) for t in tops)
    )


def _is_notebooks(stack: Iterable[types.FrameType]) -> bool:
    return any(frame.f_globals.get("__name__") == "__main__" for frame in stack)


def _holds(lock: Any) -> int:
    """How many times the main thread has taken it."""
    if type(lock) is _LOCK:
        return int(lock.locked())
    words = dict(word.split("=") for word in repr(lock).split() if "=" in word)
    return int(words["count"]) if int(words["owner"]) == threading.main_thread().ident else 0


def _new_lock(is_reentrant: bool, holds: int) -> Any:
    lock = threading.RLock() if is_reentrant else threading.Lock()
    for _ in range(holds):
        lock.acquire()
    return lock
