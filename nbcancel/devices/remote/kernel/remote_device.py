"""A device whose workers are on a Dask cluster."""

from __future__ import annotations

import collections
import sys
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Protocol

from nbcancel import variables
from nbcancel._util import (
    call_and_log,
    list_names,
)
from nbcancel.cancel import Level
from nbcancel.devices.client.job_start import CtrlCStops, start_job
from nbcancel.devices.client.worker_client import Ending, Worker, WorkerGone
from nbcancel.devices.client.worker_device import WorkerDevice
from nbcancel.devices.remote.notebook_environment import capture_environment, follow_environment
from nbcancel.steps import BaseSession, DeviceStatus, Holder, Job, Step
from nbcancel.steps.report import lost_with
from nbcancel.variables.handles import handle

from .connection import Connection, RemoteContext, Site
from .growing import GrowingMap, GrowingPool
from .remote_process import RemoteProcess
from .waits import Waits
from .workload import Survey

_POLL_SECONDS = 0.02
_CLOSE_SECONDS = 8.0


class DevicesCluster(Protocol):
    """What a device needs of the cluster that it belongs to."""

    session: BaseSession
    name: str
    environment: dict[str, str]
    why_closed: str | None
    connection: Connection
    devices: dict[str, RemoteDevice]

    def ensure_connected(self, step: Step | None) -> None: ...
    def count_as_told(self, connection: Connection) -> None: ...
    def close(self, reason: str) -> None: ...


class RemoteWorker(Worker):
    """A worker under a Dask worker, which is told of the notebook's environment as it changes."""

    process: RemoteProcess

    def __init__(self, owner: RemoteDevice) -> None:
        super().__init__(owner.name, RemoteProcess(), owner.run_step)
        self.owner = owner
        self._followed: object = None

    @property
    def site(self) -> Site | None:
        return self.process.context.site if self.process.context else None

    def serves(self, device: str) -> bool:
        """Whether a step for ``device`` may come here to be with its residents."""
        other = self.owner.cluster.devices.get(device)
        return other is not None and self.site in other.sites()

    def loss_was_told(self) -> None:
        if self.process.context:
            self.owner.cluster.count_as_told(self.process.context.connection)

    def describe_variables(self, state: str = "kept") -> str:
        """If the whole cluster is lost, so is what its other workers held."""
        if (context := self.process.context) and context.connection.lost:
            return describe_variables(context.connection, state, self.losses)
        return super().describe_variables(state)

    def exchange(self, job: Job, call: Any, threads: int | None, entry: Any = None) -> Ending:
        if not self._hold_site(job):
            return Ending()
        state = variables.process.capture()[0]  # the same object while nothing changes
        if state is not self._followed:
            self._followed = state
            self.post(follow_environment, capture_environment(self.owner.cluster.environment))
        return super().exchange(job, call, self.process.within_site(threads), entry)

    def _hold_site(self, job: Job) -> bool:
        """Wait until its Dask worker is sure to stay. False if the job is called off first."""
        context, manager = self.process.context, job.step.manager
        assert context
        while not context.connection.workload.hold(context.site.address, _POLL_SECONDS):
            if manager.is_forced if job.is_cleanup else manager.is_cancelled:
                return False
            if self.process.is_gone:
                break
        if self.process.is_gone:
            raise WorkerGone(had_job=False)
        return True


def describe_variables(
    connection: Connection, state: str = "kept", also_lost: Iterable[str] = ()
) -> str:
    """What the loss of the connection has done to them, and what to do about that."""
    names = set(also_lost)
    for target in map(handle.target_of, handle.all_handles()):
        context = isinstance(worker := target.holder, RemoteWorker) and worker.process.context
        if context and context.connection is connection:
            names.add(target.resident.name)
    return lost_with("on the cluster", sorted(names), state)


class RemoteDevice(WorkerDevice):
    """One pool with its own home worker, so queued steps go to whichever process is free first.

    ``cluster`` spreads its processes over all Dask workers, and ``cluster:N`` has them under one.
    """

    pool: GrowingPool
    _has_told_of_residents: bool
    _contexts: dict[Site, RemoteContext]

    def __init__(self, cluster: DevicesCluster, number: int | None = None) -> None:
        self.cluster = cluster
        self.number = number
        #: For ``cluster:N``, the Dask worker that has or last had that number.
        self.site: Site | None = None
        super().__init__(cluster.session, cluster.name + ("" if number is None else f":{number}"))

    def sites(self) -> list[Site]:
        sites = self.cluster.connection.sites
        if self.number is None:
            return list(sites.values())
        return [self.site] if self.site and sites.get(self.site.address) is self.site else []

    def start(self, job: Job) -> None:
        self.session.check_open()
        self.cluster.ensure_connected(job.step)
        if self._lacks_site() and not self._why_unusable():
            job.step.mention(
                f"{self.name} has no Dask worker; {job.step.title} waits for one to join."
            )
        if job.items is None or not job.foreground:
            return start_job(self, job)
        self._maps.add(run := GrowingMap(self, job))
        try:
            with CtrlCStops(job.step):
                run.run()
        finally:
            self._maps.discard(run)

    def start_home(self) -> None:
        if not self._lacks_site():  # a reset is no reason to scale a cluster up
            super().start_home()

    def set_up(self) -> None:
        self.cluster.ensure_connected(None)
        super().set_up()

    def home(self) -> Worker:
        self.cluster.ensure_connected(None)
        return super().home()

    def place(self, holder: Holder) -> WorkerDevice:
        if isinstance(holder, RemoteWorker) and holder.owner.cluster is self.cluster:
            return holder.owner
        return self

    def status(self) -> DeviceStatus:
        status, connection = super().status(), self.cluster.connection
        if connection.lost:
            return replace(status, state="expired" if connection.loss == "lease" else "lost")
        if connection.is_silent:
            return replace(status, state="not answering")
        if connection.is_listed and not self.sites():
            return replace(status, state="no worker")
        return status

    def reset(self) -> int:
        self.cluster.count_as_told(self.cluster.connection)  # a fresh start is what was asked for
        with self.pool.lock:
            contexts, self._contexts = list(self._contexts.values()), {}
            workers = self._workers()
            dismissed = self._dismiss_workers(f"{self.name} was reset")
        self._stop_workers(dismissed)
        for context in contexts:
            context.close()
        end = time.monotonic() + _CLOSE_SECONDS
        for context in contexts:
            while not (context.ended.wait(0.1) or context.connection.is_silent):
                if time.monotonic() > end:
                    break
        by_workers = sum(worker.process.freed_bytes for worker in workers)
        return by_workers + sum(context.freed_bytes for context in contexts)

    def close(self) -> None:
        self.cluster.close("the session was closed")

    def retire(self, reason: str) -> None:
        self.is_closed = True
        for ticket in self.pool.tickets():
            ticket.step.request_stop(Level.CANCEL, reason)
        with self.pool.lock:
            workers = self._dismiss_workers(reason)
        self._stop_workers(workers)

    def record_death(self, worker: Worker, step: Step | None) -> None:
        super().record_death(worker, step)
        if self._why_unusable():
            worker.was_home = False  # so that nobody is told of a fresh start

    def adapt(self) -> None:
        """Take note of Dask workers that have joined or left."""
        with self.pool.lock:
            self._dismiss_scaled_down()
            sites = self.sites()
            may_grow = self.number is None and (self.cluster.connection.is_adaptive or not sites)
            self.pool.fit(sum(site.cores for site in sites if not site.problem), may_grow)
            for worker in self._workers():
                if not worker.process.context and not worker.process.is_gone:
                    self._launch(worker)
        for run in self._maps.copy():
            run.widen()

    def survey(self) -> Survey:
        """What it asks of the cluster. Meanwhile it looks after the steps that wait."""
        connection = self.cluster.connection
        if self.pool.running:
            self.adapt()
        with self.pool.lock:
            running = len(self.pool.running)
            used = [w for w in self._workers() if w in self.pool.running or w.held()]
            waiting = self.pool.queued() + sum(run.items_left() for run in self._maps.copy())
        if not self._lacks_site():
            threads = running + waiting if waiting and self.number is None else 0
        elif self.number is None:
            threads = running + waiting
        else:  # it needs a Dask worker beyond those that there are
            threads = running and 1 + sum(site.cores for site in connection.sites.values())
        call_and_log(self._review_waits)
        if connection.is_adaptive:
            call_and_log(self._tell_of_residents, used)
        return Survey({w.site.address for w in used if w.site}, threads, has_steps=running > 0)

    def _review_waits(self) -> None:
        connection = self.cluster.connection
        tickets = self.pool.tickets() if self._lacks_site() and not connection.is_silent else []
        overdue = self._waits.review([ticket.step for ticket in tickets], connection.is_adaptive)
        with self.pool.lock:
            for ticket in tickets:
                if not (why := overdue.get(ticket.step.id)):
                    continue
                if isinstance(ticket.worker, RemoteWorker):
                    ticket.worker.process.give_up_launch(why)
                else:
                    ticket.error = ConnectionError(why)
                    self.pool.withdraw(ticket)

    def _tell_of_residents(self, workers: list[RemoteWorker]) -> None:
        """Say once why the cluster does not scale down, as that may cost money."""
        for worker in workers:
            if not self._has_told_of_residents and (names := worker.residents.copy().values()):
                self._has_told_of_residents = True
                worker.process.outlet.write(
                    "stderr",
                    f"nbcancel: {self.name} keeps a Dask worker running for "
                    f"{list_names(dict.fromkeys(names))}. It can scale down once you delete what "
                    "lives there, or disconnect.\n",
                )

    def _dismiss_scaled_down(self) -> None:
        """Nothing is lost with those that were idle, so they are neither reported nor replaced."""
        for worker in self._workers():
            is_idle = worker not in self.pool.running and not worker.held()
            if is_idle and worker.site and worker.site.was_scaled_down:
                worker.lost, worker.was_dismissed = f"{self.name} was scaled down", True
                self.has_started &= worker is not self.pool.home
                self.pool.remove(worker)

    def _begin_afresh(self) -> None:
        super()._begin_afresh()
        self.pool = GrowingPool(self._new_worker, lambda: self.cluster.connection.workload.wake())
        self._contexts = {}
        self._waits = Waits()
        self._maps: set[GrowingMap] = set()
        self._has_told_of_residents = False

    def _lacks_site(self) -> bool:
        connection = self.cluster.connection
        return connection.is_listed and not connection.lost and not self.sites()

    def _workers(self) -> list[RemoteWorker]:
        return [worker for worker in self.pool.workers if isinstance(worker, RemoteWorker)]

    def _about(self) -> str:
        count = len(self.sites())
        where = f"{count} Dask worker{'s' * (count != 1)}"
        if self.site:
            where = f"the Dask worker at {self.site.address}"
        return f"{super()._about()} on {where}, Python {sys.version_info[0]}.{sys.version_info[1]}"

    def _memory_bytes(self, pids: tuple[int, ...]) -> int:
        return sum(worker.process.memory_bytes for worker in self._workers())

    def _new_worker(self) -> Worker:
        if why := self.cluster.why_closed or self._why_unusable():
            raise ConnectionError(why)
        self.watch(worker := RemoteWorker(self))
        self._launch(worker)
        return worker

    def _why_unusable(self) -> str | None:
        connection, sites = self.cluster.connection, self.sites()
        if connection.lost:
            return connection.lost
        if self.site and not self.site.was_scaled_down and self._lacks_site():
            return f"the Dask worker at {self.site.address} has left the cluster"
        return sites[0].problem if sites and all(site.problem for site in sites) else None

    def _launch(self, worker: RemoteWorker) -> None:
        """Use the Dask worker that has the fewest of this device's spares for its size."""
        if why := self._why_unusable():
            worker.process.give_up_launch(why)
        elif sites := [site for site in self.sites() if not site.problem]:
            load = collections.Counter(w.site for w in self._workers() if w is not self.pool.home)
            site = min(sites, key=lambda site: load[site] / site.cores)
            self._contexts = {s: c for s, c in self._contexts.items() if not c.why_ended}
            if site not in self._contexts:
                self._contexts[site] = self.cluster.connection.open_context(site)
            worker.process.launch(self._contexts[site])
