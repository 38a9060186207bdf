"""Which of a device's workers a job gets, and when.

Invariant: a worker has one job at a time, and a job waits only for jobs of its own lane: those
that need the same worker, or those that fill the slots for its kind. So background steps never
hold up a foreground one that needs none of their values.
"""

from __future__ import annotations

import collections
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from nbcancel._util import clock, debug, describe_error, spawn
from nbcancel.steps import Step

from .worker_client import Worker

_IDLE_SECONDS = 120.0


class Lane(Enum):
    """Which workers a job may get."""

    HOME = "needs the home worker"
    FOREGROUND = "gets the home worker if that is free, and else a spare"
    MAP = "a spare, for a caller that waits"
    BACKGROUND = "a spare"


@dataclass(slots=True, eq=False)
class Ticket:
    """A place in a lane. ``grant`` is called once, under the pool's lock, and must not block."""

    lane: Lane | Worker
    step: Step
    grant: Callable[[], object]
    #: How many jobs, this one included, are known to be about to run side by side.
    width: int
    is_foreground: bool
    worker: Worker | None = None
    #: Why no worker could be started.
    error: Exception | None = None
    #: How many threads the job may use, if it has to share the cores.
    share: int | None = None
    thread: int | None = None


class Pool:
    """A device's workers, and the tickets that have or await one. Any thread may use it."""

    def __init__(self, new_worker: Callable[[], Worker]) -> None:
        self.lock = threading.RLock()
        self.home: Worker | None = None
        self.workers: list[Worker] = []
        self.running: dict[Worker, Ticket] = {}
        self._new_worker = new_worker
        self._waiting: dict[Lane | Worker, collections.deque[Ticket]] = {}
        self._idle_since: dict[Worker, float] = {}
        self._sweep: clock.Timer | None = None
        self.resize(1)

    def resize(self, cores: int, is_serial: bool = False) -> None:
        """Set the cores to share. If ``is_serial``, each lane has one spare worker."""
        with self.lock:
            self.cores = cores
            #: How many chunks of a map run side by side.
            self.width, spares = (1, 1) if is_serial else (cores, max(2, cores))
            self._slots = {Lane.FOREGROUND: spares + 1, Lane.MAP: spares, Lane.BACKGROUND: spares}
            self._schedule()

    def tickets(self) -> list[Ticket]:
        with self.lock:
            return [*self.running.values(), *(t for lane in self._waiting.values() for t in lane)]

    def forget_jobs(self) -> list[Ticket]:
        """After a rollback: keep only the workers, and return the tickets."""
        self.lock = threading.RLock()
        tickets = self.tickets()
        self.running, self._waiting, self._sweep = {}, {}, None
        for ticket in tickets:
            ticket.worker = None
        return tickets

    def enter(self, ticket: Ticket) -> None:
        with self.lock:
            if ticket.lane in self._waiting or not self._try(ticket):
                self._waiting.setdefault(ticket.lane, collections.deque()).append(ticket)

    def withdraw(self, ticket: Ticket) -> None:
        """If it still waits, grant it no worker."""
        with self.lock:
            lane = self._waiting.get(ticket.lane)
            if lane and ticket in lane:
                lane.remove(ticket)
                if not lane:
                    del self._waiting[ticket.lane]
                ticket.grant()

    def leave(self, ticket: Ticket) -> None:
        with self.lock:
            worker, ticket.worker = ticket.worker, None
            if worker is None:
                return
            del self.running[worker]
            if worker is not self.home and worker in self.workers:
                self._idle_since[worker] = time.monotonic()
                self._sweep = self._sweep or clock.call_later(_IDLE_SECONDS, self._end_idle_spares)
            if self._waiting:
                self._schedule()
            if ticket.share:
                self._rebalance()

    def remove(self, worker: Worker) -> None:
        """Give it no more jobs. Set its ``lost`` first."""
        with self.lock:
            if worker in self.workers:
                self.workers.remove(worker)
            self._idle_since.pop(worker, None)
            if worker is self.home:
                self.home = None
            if self._sweep and not self._idle_since:
                self._sweep.cancel()
                self._sweep = None
            self._schedule()

    def ensure_home(self) -> Worker:
        with self.lock:
            if self.home is None:
                # Values in two workers cannot meet in one step, so later ones should join these.
                holders = (w for w in self.workers if w.residents and w not in self.running)
                self.home = next(holders, None) or self._add()
                self._idle_since.pop(self.home, None)
            return self.home

    def _add(self) -> Worker:
        worker = self._new_worker()
        self.workers.append(worker)
        return worker

    def _schedule(self) -> None:
        for key, lane in list(self._waiting.items()):
            while lane and self._try(lane[0]):
                lane.popleft()
            if not lane:
                self._waiting.pop(key, None)

    def _try(self, ticket: Ticket) -> bool:
        if not (isinstance(ticket.lane, Worker) and ticket.lane.lost):
            try:
                worker = self._choose(ticket.lane)
            except Exception as error:
                debug("no worker for step %d: %s", ticket.step.id, describe_error(error))
                ticket.error = error
            else:
                if worker is None or worker in self.running:
                    return False
                self.running[worker], ticket.worker = ticket, worker
                if ticket.lane in (Lane.MAP, Lane.BACKGROUND):
                    self._rebalance(ticket)
        ticket.grant()
        return True

    def _choose(self, lane: Lane | Worker) -> Worker | None:
        if isinstance(lane, Worker):
            return lane
        if lane is Lane.HOME or lane is Lane.FOREGROUND:
            home = self.ensure_home()
            if lane is Lane.HOME or home not in self.running:
                return home
        if sum(ticket.lane is lane for ticket in self.running.values()) >= self._slots[lane]:
            return None
        idle = [w for w in self.workers if w is not self.home and w not in self.running]
        # A kill should cost no values, so one that holds some is used only to bound their number.
        empty = [worker for worker in idle if not worker.residents]
        if empty or len(idle) >= 2 * self._slots[lane]:
            return (empty or idle)[0]
        return self._add()

    def _rebalance(self, newcomer: Ticket | None = None) -> None:
        sharing = [t for t in self.running.values() if t.share or t is newcomer]
        for ticket in sharing:
            before = ticket.share
            ticket.share = max(1, self.cores // max(len(sharing), ticket.width))
            if before and before != ticket.share and ticket.worker:
                ticket.worker.process.share(ticket.share)

    def _end_idle_spares(self) -> None:
        with self.lock:
            self._sweep = None
            for worker, since in list(self._idle_since.items()):
                if worker in self.running or worker.held():
                    del self._idle_since[worker]
                elif time.monotonic() - since >= _IDLE_SECONDS:
                    debug("ending the idle worker %s", worker.process.pid)
                    worker.lost = f"a spare worker of {worker.device} ended after being idle"
                    worker.was_dismissed = True
                    self.remove(worker)
                    spawn("retire", worker.process.stop)
            if self._idle_since:
                self._sweep = clock.call_later(_IDLE_SECONDS / 2, self._end_idle_spares)
