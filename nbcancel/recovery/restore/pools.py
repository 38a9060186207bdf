"""Pools and futures after a recovery, which has lost the threads that served them.

Invariant: every unfinished task fails, as the old kernel may have run it, and a pool starts new
workers when it is next used. The private names of the pools of the standard library, of joblib and
of torch's ``DataLoader`` are here; an object that lacks one is left as it is.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import queue
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

from nbcancel._util import Loss, Participant, Recovery, Stage, debug, suppress_and_log
from nbcancel.cancel import DeviceLost, unowned

from .children import is_adopted
from .live_objects import before_next_use, disable, find, imported, reduce_to_blank

_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)  # on Windows, that is as final
_POOL = "multiprocessing.pool:Pool"
_PROCESS_EXECUTOR = "concurrent.futures.process:ProcessPoolExecutor"
_LOADER = "torch.utils.data.dataloader:DataLoader"
_LOADER_ITERATOR = "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter"
_UNFINISHED = "a task that had not finished", "Submit it again."
_FAILED = "its task did not survive a force, a crash or a reset. Submit it again."
_EXECUTORS = (
    "concurrent.futures.thread",
    "concurrent.futures.process",
    "joblib.externals.loky.process_executor",
)
# At exit, Python would wait for the threads in these.
_JOINED_AT_EXIT = ("concurrent.futures.process", "joblib.externals.loky.process_executor")
_QUEUES = (
    "_inqueue _outqueue _change_notifier _call_queue _result_queue _worker_result_queue "
    "_executor_manager_thread_wakeup"
)
# For each pool that waits for its next use: its class, the stock one, and that one's arguments.
_not_started = weakref.WeakKeyDictionary[Any, tuple[Any, Any, dict[str, Any]]]()


class Pools(Participant):
    """Fails the tasks and ends the workers of each pool."""

    stage = Stage.OBJECTS

    def losses(self, recovery: Recovery) -> list[Loss]:
        what = "the state inside its workers, such as their random numbers"
        losses = [Loss(what, "It starts new ones.", each._iterator) for each in _loaders(recovery)]
        if recovery.restarts:
            return losses
        tasks = [Loss(*_UNFINISHED, task) for task in _futures(recovery) + _results(recovery)]
        return losses + tasks + _unusable(recovery)

    def reducers(self, recovery: Recovery) -> dict[type, Callable[[Any], Any]]:
        pools = [ThreadPoolExecutor, *imported(_POOL, _PROCESS_EXECUTOR)]
        table: dict[type, Callable[[Any], Any]] = dict.fromkeys(pools, _reduce_pool)
        persistent = {id(loader._iterator) for loader in _loaders(recovery)}
        for kind in imported(_LOADER_ITERATOR):
            table[kind] = lambda it: (_NoWorkersYet, ()) if id(it) in persistent else NotImplemented
        return table | {Future: _reduce_future}

    def before_recovery(self, recovery: Recovery) -> None:
        if recovery.restarts and not recovery.kernel_lives:
            for pool in _with_processes(recovery):
                _kill_workers(pool)

    def after_recovery(self, recovery: Recovery) -> None:
        if recovery.restarts:
            return
        futures, results, unusable = _futures(recovery), _results(recovery), _unusable(recovery)
        for pool in find(recovery, ThreadPoolExecutor):
            with suppress_and_log():
                pool._work_queue, pool._idle_semaphore = queue.SimpleQueue(), threading.Semaphore(0)
                pool._threads = set()
        for pool in _with_processes(recovery):
            with suppress_and_log():
                _end(pool)
        for loader in _loaders(recovery):
            loader._iterator = _NoWorkersYet()
        for result in results:
            with suppress_and_log():
                if type(result).__name__ == "ApplyResult":  # whose callback joblib waits for
                    result._cache = {result._job: result}
                    result._set(0, (False, DeviceLost(_FAILED)))
                else:
                    unusable.append(Loss(*_UNFINISHED, result))
        for loss in unusable:
            disable(loss)
        for module in _JOINED_AT_EXIT:
            getattr(sys.modules.get(module), "_threads_wakeups", {}).clear()
        if reusable := sys.modules.get("joblib.externals.loky.reusable_executor"):
            vars(reusable).update(_executor=None, _executor_kwargs=None)
        for future in futures:
            with suppress_and_log():
                _fail(future)


def _futures(recovery: Recovery) -> list[Any]:
    """Those that a pool or a lost thread was to complete. Any other may still be."""
    items = find(recovery, *(f"{module}:_WorkItem" for module in _EXECUTORS))
    owed = {id(getattr(item, "future", None)) for item in items} | recovery.used_by_threads
    found = (each for each in find(recovery, Future) if _is_plain(each))
    states = ((each, vars(each).get("_state")) for each in found)
    # A pool tells those who wait of a cancel only when the task's turn comes.
    waiting = ("PENDING", "CANCELLED")
    return [f for f, state in states if state == "RUNNING" or (state in waiting and id(f) in owed)]


def _is_plain(future: Any) -> bool:
    """A step is a future too, and so is that of a client whose work goes on elsewhere."""
    return type(future) is Future or "loky" in type(future).__module__


def _fail(future: Any) -> None:
    if future.running() or future.set_running_or_notify_cancel():
        future.set_exception(DeviceLost(_FAILED))


def _results(recovery: Recovery) -> list[Any]:
    return [
        result for pool in find(recovery, _POOL) for result in vars(pool).get("_cache", {}).values()
    ]


def _loaders(recovery: Recovery) -> list[Any]:
    """Those with persistent workers."""
    kinds = imported(_LOADER_ITERATOR)
    return [each for each in find(recovery, _LOADER) if type(vars(each).get("_iterator")) in kinds]


def _with_processes(recovery: Recovery) -> list[Any]:
    """The pools that are in use, but for ``ThreadPoolExecutor``."""

    def is_in_use(state: dict[str, Any]) -> bool:
        if "_workers" in state:
            return not state["_shutdown"]
        return bool(state.get("_processes")) and state.get("_state") != "TERMINATE"

    return [p for p in find(recovery, Executor, _POOL, _LOADER_ITERATOR) if is_in_use(vars(p))]


def _unusable(recovery: Recovery) -> list[Loss]:
    persistent = {id(loader._iterator) for loader in _loaders(recovery)}
    others = (pool for pool in _with_processes(recovery) if not _options(pool))
    what, remedy = "it had worker processes", "Make it again."
    return [Loss(what, remedy, pool) for pool in others if id(pool) not in persistent]


def _options(pool: Any) -> tuple[Any, dict[str, Any]] | None:
    """The standard library's class that it derives from, and what it was made with."""
    executor, plain, threaded = (
        imported(name) for name in (_PROCESS_EXECUTOR, _POOL, "multiprocessing.pool:ThreadPool")
    )
    for kinds, names in (
        ([ThreadPoolExecutor], "max_workers thread_name_prefix initializer initargs"),
        (executor, "max_workers mp_context initializer initargs max_tasks_per_child"),
        (threaded, "processes initializer initargs"),
        (plain, "processes initializer initargs maxtasksperchild context"),
    ):
        if kinds and issubclass(type(pool), kinds[0]):
            state = {**vars(pool), "_context": vars(pool).get("_ctx")}
            if not hasattr(pool, "_initializer"):  # Python 3.14's thread pool has a closure
                context = pool._create_worker_context()
                state |= {"_initializer": context.initializer, "_initargs": context.initargs}
            return kinds[0], {name: state[f"_{name}"] for name in names.split()}
    return None


def _is_open(pool: Any) -> bool:
    state = vars(pool)
    is_shut = state.get("_shutdown") or state.get("_shutdown_thread") or state.get("_broken")
    return not is_shut and state.get("_state", "RUN") == "RUN"


def _end(pool: Any) -> None:
    options, was_open, state = _options(pool), _is_open(pool), vars(pool)
    _kill_workers(pool)
    if wakeup := state.get("_executor_manager_thread_wakeup"):
        wakeup._closed = True  # or the pool would write to a closed pipe as it is collected
    # The stacks of its lost threads keep these objects for good, so no finalizer would close them.
    for each in (*map(state.get, _QUEUES.split()), *state.get("_index_queues", ())):
        for end in filter(None, (getattr(each, name, None) for name in ("_reader", "_writer"))):
            end.close()
    if "_workers" in state:
        pool._shutdown = True
        sys.modules["torch.utils.data._utils.signal_handling"]._remove_worker_pids(id(pool))
    elif "_pool" in state:
        pool._terminate.cancel()
        pool._state, pool._pool = "TERMINATE", []
        pool._cache.clear()
    else:
        pool._shutdown_thread, pool._processes = True, {}
        pool._executor_manager_thread = pool._executor_manager_thread_wakeup = None
    if options and was_open:
        _start_at_next_use(pool, *options)


def _kill_workers(pool: Any) -> None:
    state = vars(pool)
    workers: Iterable[Any] = state.get("_pool", state.get("_workers"))
    for worker in list(state["_processes"].values() if workers is None else workers):
        if child := vars(worker).get("_popen"):
            if is_adopted(child.pid):
                debug("killing %d, the worker of a pool", child.pid)
                os.kill(child.pid, _KILL)
            child.returncode = -_KILL
            sys.modules["multiprocessing.process"]._children.discard(worker)
            with contextlib.suppress(AttributeError):
                child.finalizer._pid = os.getpid()  # it does nothing in a fork
                child.close()


def _start_at_next_use(pool: Any, base: Any, options: dict[str, Any]) -> None:
    def start() -> None:
        with unowned():  # it is not the pool of the step that happens to use it first
            base.__init__(pool, **options)
        del _not_started[pool]

    _not_started[pool] = type(pool), base, options
    before_next_use(pool, start)


def _reduce_pool(pool: Any) -> Any:
    if pool in _not_started:
        kind, base, options = _not_started[pool]
    elif not (vars(pool) and _is_open(pool)):  # what a `with` block leaves behind
        return reduce_to_blank(pool, "a pool that had been shut down")
    else:
        kind, (base, options) = type(pool), _options(pool) or (None, {})
    return (_pool, (kind, options)) if kind is base else NotImplemented


def _pool(kind: Any, options: dict[str, Any]) -> Any:
    _start_at_next_use(pool := kind.__new__(kind), kind, options)
    return pool


def _reduce_future(future: Any) -> Any:
    if type(future) is not Future:
        return NotImplemented
    if not future.done():
        raise pickle.PicklingError("its task had not finished: submit it again")
    return Future, (), {name: vars(future)[name] for name in ("_state", "_result", "_exception")}


class _NoWorkersYet:
    """Stands for the iterator of a ``DataLoader`` whose persistent workers are gone."""

    def _reset(self, loader: Any) -> None:
        """A new iterator draws a seed, which would change the order of all later batches."""
        torch = sys.modules["torch"]
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        own = loader.generator, getattr(sampler, "generator", None)
        generators = [each for each in (torch.default_generator, *own) if each is not None]
        with contextlib.ExitStack() as undo:
            for each in generators:
                undo.callback(functools.partial(each.set_state, each.get_state()))
            loader._iterator = loader._get_iterator()
        loader._iterator._reset(loader)
