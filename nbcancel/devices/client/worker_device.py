"""A device that is a pool of worker processes on this machine: ``cpu`` or ``gpu:N``."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from nbcancel._util import (
    Participant,
    Recovery,
    call_and_log,
    format_bytes,
    list_names,
    participants,
    spawn,
)
from nbcancel.cancel import DeviceLost, SessionClosed
from nbcancel.devices import gpus, resources
from nbcancel.devices.local.local_process import WorkerProcess
from nbcancel.devices.local.worker_adoption import Succession
from nbcancel.devices.spawn.launcher import Launcher
from nbcancel.devices.wire.protocol import Call
from nbcancel.devices.worker.thread_limit import usable_cores
from nbcancel.steps import Device, DeviceStatus, Holder, Job, Step

from .dispatch import Dispatch
from .foreground import CtrlCStops
from .mapping import run_map
from .pool import Pool
from .worker_client import Worker

if TYPE_CHECKING:
    from nbcancel.devices.session import Session

MakeJob = Callable[[Step, bool], Job]


class WorkerDevice(Device, Participant):
    """No process starts until the first job."""

    pool: Pool
    has_started: bool
    width: int
    _succession: Succession | None

    def __init__(self, session: Session, name: str, gpu: gpus.Gpu | None = None) -> None:
        self.name = name
        self.gpu = gpu
        self.setups: dict[Hashable, MakeJob] = {}
        self._session = session
        self._closed = False
        self._begin_afresh()
        participants.add(self)

    def start(self, job: Job) -> None:
        if self._closed:
            raise SessionClosed("this session has been closed; make a new one")
        if not job.foreground:
            Dispatch(self, job).start()
            return
        with CtrlCStops(job.step):
            if job.items is None:
                Dispatch(self, job).start()
            else:
                run_map(self, job)

    def place(self, holder: Holder) -> WorkerDevice:
        """The device that takes a job which was meant for this one and needs ``holder``."""
        return self

    def add_setup(self, key: Hashable, make_job: MakeJob, ran_on: Holder | None = None) -> None:
        """Have each worker run this before its next job, but for ``ran_on`` (by default, home)."""
        self.setups[key] = make_job
        worker = ran_on or self.pool.home
        if isinstance(worker, Worker):
            worker.setups.add(make_job)

    def set_up(self) -> None:
        """Replay on the home worker the setups that it lacks, so that their values exist again."""
        home = self.pool.home
        if self.setups and not (home and home.setups.issuperset(self.setups.values())):
            self._run_step(None, f"start {self.name}", (int, ()))

    def start_home(self) -> None:
        """It never waits its turn: a step that has come first has started the worker already."""
        if self.pool.home not in self.pool.running:
            self._run_step(None, f"start {self.name}", (int, ()), needs_home=False)

    def status(self) -> DeviceStatus:
        with self.pool.lock:
            workers = sorted(self.pool.workers, key=lambda worker: worker is not self.pool.home)
            busy = any(worker.process.is_ready for worker in self.pool.running)
        ready = [worker for worker in workers if worker.process.is_ready]
        state = "busy" if busy else "ready" if ready else "starting" if workers else "not started"
        pids = tuple(worker.process.pid or 0 for worker in ready)
        memory = resources.resident_bytes(pids) if pids else None
        if self.gpu and pids:
            memory = gpus.used_bytes(self.gpu)
        runtimes = dict.fromkeys(name for worker in ready for name in worker.runtimes)
        residents = dict.fromkeys(n for worker in ready for n in worker.residents.copy().values())
        return DeviceStatus(self.name, state, pids, memory, tuple(runtimes), tuple(residents))

    def held(self) -> list[str]:
        return [name for worker in list(self.pool.workers) for name in worker.held()]

    def steps(self) -> list[Step]:
        """Those that run here, wait to, or are suspended in a worker."""
        suspended = [step for worker in list(self.pool.workers) for step in worker.waiting_steps()]
        return [*(ticket.step for ticket in self.pool.tickets()), *suspended]

    def close(self) -> None:
        self._closed = True
        self._end_workers("the session was closed")
        self.after_snapshot()

    def reset(self) -> int:
        """End all its processes, and return the bytes that this freed."""
        launcher = self._launcher
        freed = resources.bytes_freed_by_ending(launcher.pids()) if launcher else 0
        on_gpu = gpus.used_bytes(self.gpu) if self.gpu else None
        pids = self.status().pids
        self._end_workers(f"{self.name} was reset")
        if self.gpu and on_gpu:
            gpus.wait_until_released(self.gpu, pids)
            freed += max(0, on_gpu - (gpus.used_bytes(self.gpu) or 0))
        return freed

    def before_snapshot(self) -> set[int] | None:
        self.after_snapshot()
        self._succession = Succession(self)
        return self._succession.descriptors if self._succession.is_complete else None

    def after_snapshot(self) -> None:
        succession, self._succession = self._succession, None
        if succession:
            succession.close()

    def after_fork(self, is_snapshot: bool) -> None:
        """The workers stay the parent's. A forked child that uses a device starts its own."""
        if not is_snapshot:
            why = f"its {self.name} worker belongs to the process that this was forked from"
            for worker in self.pool.workers:
                worker.lost = why
            self._begin_afresh()

    def before_recovery(self, recovery: Recovery) -> None:
        if self._succession and not recovery.restarts:
            self._succession.hand_over()

    def after_recovery(self, recovery: Recovery) -> None:
        succession, self._succession = self._succession, None
        if succession:
            succession.take_over()
        elif not recovery.restarts:  # another thread made the device as the snapshot was taken
            self._begin_afresh()
            self._lose_steps(f"{self.name} was cut off when the kernel went back to its snapshot")

    def _lose_steps(self, cause: str) -> None:
        for step in self._session.unfinished_steps():
            if step.device == self.name and not step.is_cell:
                step.lose(f"{step.title} was lost: {cause}")

    def announce(self, step: Step) -> None:
        """Tell the step what the user has not yet been told about this device."""
        if not self.has_started:
            with self.pool.lock:
                first, self.has_started = not self.has_started, True
            if first:
                step.outlet.write("stderr", f"nbcancel: {self.name} is ready ({self._about()}).\n")
        with contextlib.suppress(IndexError):
            while self._news:
                step.note(self._news.pop(0))

    def tell_later(self, worker: Worker) -> None:
        """Have the next step say that a worker died between jobs, if it had done any work."""
        if worker.was_dismissed:
            return
        if held := worker.losses:
            self._news.append(f"{worker.lost}. Lost with the worker: {list_names(held)}.")
        elif worker.was_home and worker.jobs_done:
            self._news.append(f"{worker.lost}. It has been started afresh.")

    def open_step_for(self, caller: Step, name: str) -> Step:
        """A step that ``caller`` waits for. Lower ``caller._callees`` when it has ended."""
        step = self._session.open_step(Step, name, self.name, None, foreground=False)
        step.is_background, step.caller, step.outlet = False, caller, caller.outlet
        step.manager.follow(caller.manager)
        caller.callees += 1
        return step

    def await_death(self, worker: Worker, step: Step | None) -> None:
        """For whoever has the worker and has lost touch with it, while it ran ``step``."""
        if not worker.process.wait_until_gone(0.5):  # time to die of its own cause
            worker.process.kill()
            worker.process.wait_until_gone()
        self._bury(worker, step)

    def give_up(self, worker: Worker, how: str) -> None:
        worker.lost = worker.lost or f"{self.name} {how}"
        worker.process.kill()
        self.await_death(worker, None)

    def _begin_afresh(self) -> None:
        self.has_started = False
        self.cores = usable_cores()
        # Each process on a GPU takes its own share of the memory, and some frameworks take all.
        self.width = 1 if self.gpu else self.cores
        self._launcher: Launcher | None = None
        self._news: list[str] = []
        self._succession = None
        #: The unfinished background jobs, by their trails' keys.
        self.background: dict[int, Dispatch] = {}
        self.pool = Pool(self._new_worker, self.cores, 1 if self.gpu else max(2, self.cores))

    def _about(self) -> str:
        cores = f"{self.cores} core{'s' * (self.cores > 1)}"
        gpu = self.gpu and f"{self.gpu.model}, {format_bytes(self.gpu.memory_bytes)}"
        return f"{gpu or cores}, Python {sys.version.split()[0]}"

    def _new_worker(self) -> Worker:
        if self._closed:
            raise SessionClosed("this session has been closed")
        self._launcher = self._launcher or Launcher(gpus.environment_for(self.gpu))
        worker = Worker(self.name, WorkerProcess(self._launcher), self._run_step)
        worker.process.watch(functools.partial(self._on_change, worker))
        return worker

    def _run_step(
        self, worker: Worker | None, name: str, call: Call, *, needs_home: bool = True
    ) -> Any:
        session = self._session
        step = session.open_step(Step, name, self.name, None, foreground=True)
        job = Job(step, *call, step.conclude, True, needs_home=needs_home, raw=True, holder=worker)
        return session.run_to_end(self, job)

    def check(self, worker: Worker) -> None:
        """Deal with a worker that has died with nobody there to notice."""
        with self.pool.lock:
            if worker.process.is_gone and worker not in self.pool.running:
                if worker in self.pool.workers or worker.was_dismissed:
                    self._bury(worker, None)
                    self.tell_later(worker)
                worker.process.close()

    def _on_change(self, worker: Worker) -> None:
        self.check(worker)
        self._session.notify()

    def _bury(self, worker: Worker, step: Step | None) -> None:
        pool = self.pool
        with pool.lock:
            if worker.lost is None:
                how, cause = worker.describe_death()
                when = f"while running {step.title}" if step else "while idle"
                if worker.process.was_forced:
                    how, cause = "was force-stopped", ""
                worker.lost = f"{self.name} {how} {when}{cause}"
            worker.losses = worker.losses or worker.held()
            worker.was_home |= worker is pool.home
            pool.remove(worker)
            # One that never worked is not replaced unasked: that might go on for ever.
            if worker.was_home and (step or worker.jobs_done) and not worker.was_dismissed:
                with contextlib.suppress(OSError, SessionClosed):
                    pool.ensure_home()
        for waiting in worker.waiting_steps():
            error = DeviceLost(f"{waiting.title} was lost with its worker: {worker.lost}")
            spawn("finish", call_and_log, worker.suspended[waiting], error)
        self._session.notify()

    def _end_workers(self, reason: str) -> None:
        pool = self.pool
        with pool.lock:
            launcher, self._launcher = self._launcher, None
            self.has_started, self._news = False, []
            workers = list(pool.workers)
            for worker in workers:
                worker.lost, worker.was_dismissed = reason, True
            for worker in workers:
                pool.remove(worker)
        for thread in [spawn("retire", worker.process.stop) for worker in workers]:
            thread.join()
        if launcher:
            launcher.close()
        self._session.notify()
