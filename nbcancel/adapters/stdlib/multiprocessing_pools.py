"""``multiprocessing.Pool`` and its ``ThreadPool``, on which joblib's threading backend runs.

Their private names are used only here, and ``install`` checks them.
"""

from __future__ import annotations

import functools
import itertools
import multiprocessing.pool as stock
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nbcancel._util import spawn
from nbcancel.adapters.ownership import pool_starters, pool_task_starters
from nbcancel.adapters.processes.child_processes import is_running
from nbcancel.adapters.registry import Adapter
from nbcancel.cancel import ChildWork, Round, context, run_owned, transparent

from . import pool_tasks

_Task = tuple[int, int, Callable[..., Any], tuple[Any, ...], dict[str, Any]]

# A ticket holds a task's job and index. `apply_async` learns its job too late, and counts down.
_INDEX_BITS = 32
_single_tickets = itertools.count(-1, -1)
_told_to_stop: weakref.WeakSet[Any] = weakref.WeakSet()
_JAMMED_SECONDS = 0.5


class PoolAdapter(Adapter):
    module = "multiprocessing.pool"

    def install(self) -> None:
        pool: Any = stock.Pool
        stock_init, stock_apply = pool.__init__, pool.apply_async
        stock_generation, stock_terminate = pool._guarded_task_generation, pool.terminate

        @functools.wraps(stock_init)
        @transparent  # a forked worker runs above this frame
        def init(self: Any, *args: Any, **kwargs: Any) -> None:
            stock_init(self, *args, **kwargs)
            if not isinstance(self, stock.ThreadPool) and (
                family := pool_starters.family_for(sys._getframe(1), branches=False)
            ):
                family.add(_OwnPool(self))

        @functools.wraps(stock_apply)
        @transparent
        def apply_async(
            self: Any,
            func: Any,
            args: Any = (),
            kwds: Any = {},  # noqa: B006
            callback: Any = None,
            error_callback: Any = None,
        ) -> Any:
            family = pool_task_starters.family_for(sys._getframe(1), func)
            if family is None:
                return stock_apply(self, func, args, kwds, callback, error_callback)
            if callback:  # which often submits the next task
                callback = functools.partial(_call_back, family, callback)
            if isinstance(self, stock.ThreadPool):
                call = (family, func, args, kwds)
                return stock_apply(self, run_owned, call, {}, callback, error_callback)
            batch = family.obtain(weakref.ref(self), lambda: _Tasks(self))
            ticket = next(_single_tickets)
            func = _Ticketed(batch.address, ticket, func)
            result = stock_apply(self, func, args, kwds, callback, error_callback)
            result._nbcancel_ticket = (batch.address, ticket)
            return result

        @functools.wraps(stock_generation)
        def generate(self: Any, job: int, func: Any, iterable: Any) -> Any:
            tasks = stock_generation(self, job, func, iterable)
            caller = sys._getframe(1)
            family = pool_task_starters.family_for(caller, caller.f_locals.get("func"))
            if family is None:
                return tasks
            batch = None
            if not isinstance(self, stock.ThreadPool):
                batch = family.obtain(weakref.ref(self), lambda: _Tasks(self))
                self._cache.get(job, batch)._nbcancel_ticket = (batch.address, None)
            # `map` counts on a result for each chunk; `imap` may have no end.
            has_length = not isinstance(self._cache.get(job), stock.IMapIterator)
            return _own(tasks, family, batch, has_length)

        @functools.wraps(stock_terminate)
        @transparent
        def terminate(self: Any) -> None:
            manager = context.current().visible
            if self in _told_to_stop or (manager and manager.is_cancelled):
                spawn("unjam-pool", _unjam, self)
            stock_terminate(self)

        self.patch(pool, "terminate", terminate)
        self.patch(pool, "__init__", init)
        self.patch(pool, "apply_async", apply_async)
        self.patch(pool, "_guarded_task_generation", generate)


def _unjam(pool: Any) -> None:
    """``terminate`` hangs if it ends a worker in mid-report, which a cancel makes likely."""
    lock = getattr(getattr(pool, "_outqueue", None), "_wlock", None)
    while lock and getattr(pool, "_task_handler", None) in threading.enumerate():
        if not any(map(is_running, list(pool._pool))):
            lock.acquire(timeout=_JAMMED_SECONDS)
            lock.release()  # ours, or else a dead worker's
            return
        time.sleep(0.01)


class _Ticketed:
    """Pickles as a call of ``run_ticket``, more cheaply than a ``partial`` would."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> Any:
        return functools.partial, (pool_tasks.run_ticket, *self._arguments)


def _call_back(family: ChildWork, callback: Callable[[Any], object], value: object) -> None:
    token = context._current.set(family.layer)
    try:
        callback(value)
    finally:
        context._current.reset(token)


def _own(
    tasks: Iterable[_Task], family: ChildWork, batch: _Tasks | None, has_length: bool
) -> Iterator[_Task]:
    reraise = stock._helper_reraises_exception  # type: ignore[attr-defined]
    for job, index, func, args, kwds in tasks:
        if family.manager.level:
            yield job, index, reraise, (pool_tasks.stopped(),), {}
            if not has_length:
                return
        elif func is reraise:
            yield job, index, func, args, kwds
        elif batch is None:
            yield job, index, run_owned, (family, func, args, kwds), {}
        else:
            ticket = job << _INDEX_BITS | index
            yield job, index, pool_tasks.run_ticket, (batch.address, ticket, func, *args), kwds


class _OfPool:
    def __init__(self, pool: Any) -> None:
        super().__init__()
        self._pool = weakref.ref(pool)

    def is_spent(self) -> bool:
        pool = self._pool()
        return pool is None or pool._state == stock.TERMINATE

    def workers(self) -> Iterable[Any]:
        pool = self._pool()
        return list(pool._pool) if pool else []


class _Tasks(_OfPool, pool_tasks.Batch):
    def is_finished(self) -> bool:
        return self.is_spent() or not self._jobs()

    def drop_queued(self) -> None:
        if pool := self._pool():
            _told_to_stop.add(pool)

    def replace(self, worker: Any, ticket: int, now: Round) -> None:
        worker.kill()  # the pool starts another by itself
        if (pool := self._pool()) and not self.is_spent():
            job, index = divmod(ticket, 1 << _INDEX_BITS)
            if ticket < 0:
                job, index = self._jobs().get(ticket, -1), 0
            pool._outqueue.put((job, index, (False, pool_tasks.stopped())))

    def _jobs(self) -> dict[int | None, int]:
        """The unfinished jobs, by the ticket of those that have a single task."""
        jobs, pool = {}, self._pool()
        for job, result in dict.copy(pool._cache).items() if pool else ():
            address, ticket = getattr(result, "_nbcancel_ticket", (None, None))
            if address == self.address:
                jobs[ticket] = job
        return jobs


class _OwnPool(_OfPool, pool_tasks.OwnPool):
    def end(self) -> None:
        if pool := self._pool():
            spawn("end-pool", pool.terminate)
