"""``cluster`` and ``cluster:N``: a worker device whose processes run under Dask workers.

Each is one pool with its own home worker, so queued steps go to whichever process is free first.
``cluster`` spreads its processes over all Dask workers, and ``cluster:N`` has them under one.
"""

from __future__ import annotations

import collections
import functools
import sys
import time
from typing import TYPE_CHECKING, Any, cast

from nbcancel import variables
from nbcancel._util import Recovery, clock, format_duration, spawn
from nbcancel.cancel import DeviceLost, Level
from nbcancel.devices.client.pool import Lane, Pool
from nbcancel.devices.client.worker_client import Ending, Worker
from nbcancel.devices.client.worker_device import WorkerDevice
from nbcancel.devices.remote import notebook_environment
from nbcancel.steps import DeviceStatus, Holder, Job, Step

from .connection import Context, Site
from .remote_process import RemoteProcess

if TYPE_CHECKING:
    from .cluster import Cluster

#: How long a step waits for a cluster that has no worker.
JOIN_SECONDS = 30.0
_CLOSE_SECONDS = 8.0


class RemoteWorker(Worker):
    def __init__(self, owner: RemoteDevice) -> None:
        self.owner = owner
        self.remote = RemoteProcess()
        self._followed: object = None
        super().__init__(owner.name, cast(Any, self.remote), owner._run_step)

    @property
    def site(self) -> Site | None:
        return self.remote.context.site if self.remote.context else None

    def serves(self, device: str) -> bool:
        """Whether a step for ``device`` may come here to be with its residents."""
        other = self.owner.cluster.devices.get(device)
        return other is not None and self.site in other.sites()

    def loss_was_told(self) -> None:
        if self.remote.context:
            self.owner.cluster.count_as_told(self.remote.context.connection)

    def exchange(self, job: Job, call: Any, threads: int | None, trail: Any = None) -> Ending:
        state = variables.capture_process_state()[0]  # the same object while nothing changes
        if state is not self._followed:
            self._followed = state
            self.post(
                notebook_environment.follow,
                notebook_environment.capture(self.owner.cluster.environment),
            )
        return super().exchange(job, call, self.remote.within_site(threads), trail)

    def describe_death(self) -> tuple[str, str]:
        why = self.remote.cut_off
        return ("was lost", f", because {why}") if why else super().describe_death()


class _ElasticPool(Pool):
    def resize(self, cores: int) -> None:
        with self.lock:
            spares = max(2, cores)
            self._cores = cores
            self._slots = {Lane.FOREGROUND: spares + 1, Lane.MAP: spares, Lane.BACKGROUND: spares}
            self._schedule()


class RemoteDevice(WorkerDevice):
    pool: _ElasticPool

    def __init__(self, cluster: Cluster, number: int | None = None) -> None:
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
        self._session.check_open()
        self.cluster.ensure_connected(job.step)
        if job.items is not None:  # how wide a map is must be known before it starts
            self._wait_for_sites(job.step)
        super().start(job)

    def set_up(self) -> None:
        self.cluster.ensure_connected(None)
        super().set_up()

    def place(self, holder: Holder) -> WorkerDevice:
        if isinstance(holder, RemoteWorker) and holder.owner.cluster is self.cluster:
            return holder.owner
        return self

    def status(self) -> DeviceStatus:
        with self.pool.lock:
            workers = sorted(self._workers(), key=lambda worker: worker is not self.pool.home)
            busy = any(worker.process.is_ready for worker in self.pool.running)
        ready = [worker for worker in workers if worker.remote.is_ready]
        state = "busy" if busy else "ready" if ready else "starting" if workers else "not started"
        connection = self.cluster.connection
        if connection.lost:
            state = "expired" if connection.loss == "lease" else "lost"
        elif connection.is_silent:
            state = "not answering"
        elif connection.is_listed and not self.sites():
            state = "no worker"
        return DeviceStatus(
            self.name,
            state,
            tuple(worker.remote.pid or 0 for worker in ready),
            sum(worker.remote.memory_bytes for worker in ready) if ready else None,
            tuple(dict.fromkeys(name for worker in ready for name in worker.runtimes)),
            tuple(dict.fromkeys(n for worker in ready for n in worker.residents.copy().values())),
        )

    def reset(self) -> int:
        self.cluster.count_as_told(self.cluster.connection)  # a fresh start is what was asked for
        return self._end_contexts(f"{self.name} was reset")

    def close(self) -> None:
        self.cluster.close("the session was closed")

    def retire(self, reason: str) -> None:
        self._closed = True
        for ticket in self.pool.tickets():
            ticket.step.request_stop(Level.CANCEL, reason)
        self._end_workers(reason)

    def before_snapshot(self) -> set[int] | None:
        return set()

    def after_recovery(self, recovery: Recovery) -> None:
        if recovery.restarts:
            return
        cause = f"{self.name} was cut off when the kernel went back to its snapshot"
        for worker in self.pool.workers:
            worker.lost = cause
        self._begin_afresh()
        self._lose_steps(cause)
        self.cluster.take_over()

    def adapt(self) -> None:
        """Take note of Dask workers that have joined or left."""
        with self.pool.lock:
            usable = (site.cores for site in self.sites() if not site.problem)
            self.width = self.cores = max(1, sum(usable))
            self.pool.resize(self.cores)
            for worker in self._workers():
                if not worker.remote.context and not worker.remote.is_gone:
                    self._launch(worker)

    def _begin_afresh(self) -> None:
        super()._begin_afresh()
        self.width = self.cores = 1
        self.pool = _ElasticPool(self._new_worker, 1, 2)
        self._contexts: dict[Site, Context] = {}

    def _workers(self) -> list[RemoteWorker]:
        return cast(list[RemoteWorker], list(self.pool.workers))

    def _about(self) -> str:
        cores, count = f"{self.cores} core{'s' * (self.cores > 1)}", len(self.sites())
        where = f"{count} Dask worker{'s' * (count != 1)}"
        if self.site:
            where = f"the Dask worker at {self.site.address}"
        return f"{cores} on {where}, Python {sys.version_info[0]}.{sys.version_info[1]}"

    def _new_worker(self) -> Worker:
        if why := self.cluster.why_closed or self._why_unusable():
            raise ConnectionError(why)
        worker = RemoteWorker(self)
        worker.remote.watch(functools.partial(self._on_change, worker))
        self._launch(worker)
        if not worker.remote.context:
            clock.call_later(JOIN_SECONDS, functools.partial(self._stop_waiting, worker.remote))
        return worker

    def _why_unusable(self) -> str | None:
        connection, sites = self.cluster.connection, self.sites()
        if connection.lost:
            return connection.lost
        if self.site and connection.is_listed and not sites:
            return f"the Dask worker at {self.site.address} has left the cluster"
        return sites[0].problem if sites and all(site.problem for site in sites) else None

    def _launch(self, worker: RemoteWorker) -> None:
        """Under the Dask worker that has the fewest of this device's spares for its size."""
        if why := self._why_unusable():
            spawn("finish", worker.remote.lose, why)
        elif sites := [site for site in self.sites() if not site.problem]:
            load = collections.Counter(w.site for w in self._workers() if w is not self.pool.home)
            site = min(sites, key=lambda site: load[site] / site.cores)
            self._contexts = {s: c for s, c in self._contexts.items() if not c.why_ended}
            if site not in self._contexts:
                self._contexts[site] = self.cluster.connection.open_context(site)
            worker.remote.launch(self._contexts[site])

    def _stop_waiting(self, process: RemoteProcess) -> None:
        if not process.context:
            waited = format_duration(JOIN_SECONDS)
            spawn("finish", process.lose, f"no Dask worker has joined the cluster in {waited}")

    def _wait_for_sites(self, step: Step) -> None:
        end = time.monotonic() + JOIN_SECONDS
        while not (self.sites() or self._why_unusable() or step.manager.is_cancelled):
            if time.monotonic() > end:
                waited = format_duration(JOIN_SECONDS)
                raise DeviceLost(f"no Dask worker has joined {self.name} in {waited}")
            time.sleep(0.02)
        self.adapt()

    def _bury(self, worker: Worker, step: Step | None) -> None:
        super()._bury(worker, step)
        if self._why_unusable():
            worker.was_home = False  # so that nobody is told of a fresh start

    def _end_contexts(self, reason: str) -> int:
        """Returns the bytes that this freed."""
        with self.pool.lock:
            contexts, self._contexts = list(self._contexts.values()), {}
            workers = self._workers()
        self._end_workers(reason)
        for context in contexts:
            context.close()
        end = time.monotonic() + _CLOSE_SECONDS
        for context in contexts:
            while not (context.ended.wait(0.1) or context.connection.is_silent):
                if time.monotonic() > end:
                    break
        by_workers = sum(worker.remote.freed_bytes for worker in workers)
        return by_workers + sum(context.freed_bytes for context in contexts)
