"""What local and remote devices share: a pool of workers, their setups, and their deaths."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from nbcancel._util import Participant, Recovery, call_and_log, debug, participants, spawn
from nbcancel.cancel import DeviceLost, SessionClosed
from nbcancel.devices.wire.protocol import Call, do_nothing
from nbcancel.steps import BaseSession, Device, DeviceStatus, Holder, Job, Step
from nbcancel.variables.handles.handle import HandleTarget
from nbcancel.variables.handles.saved import SavedResidents

from .pool import Pool
from .worker_client import Worker

REPLACED = "A new worker takes its place."

MakeJob = Callable[[Step, bool], Job]


class WorkerDevice(Device, Participant):
    """A device that runs its jobs in a pool of workers. No process starts until the first job."""

    pool: Pool
    has_started: bool

    def __init__(self, session: BaseSession, name: str) -> None:
        self.name = name
        self.session = session
        self.setups: dict[Hashable, MakeJob] = {}
        #: Gives the keys of the residents whose every handle those will replace.
        self.find_renewed: Callable[[], Collection[int]] = tuple
        self.is_closed = False
        self._begin_afresh()
        participants.add(self)

    @abc.abstractmethod
    def reset(self) -> int:
        """End all its processes, and return the bytes that this freed."""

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
            self.run_step(None, f"start {self.name}", (do_nothing, ()))

    def start_home(self) -> None:
        """Start the home worker, unless a step that has come first is running in it."""
        if self.pool.home not in self.pool.running:
            self.run_step(None, f"start {self.name}", (do_nothing, ()), needs_home=False)

    def home(self) -> Worker:
        """The home worker, which may only now be starting."""
        return self.pool.ensure_home()

    def restore(self, worker: Worker, target: HandleTarget) -> None:
        """Have the worker load a saved resident now."""
        self.run_step(worker, f"load {target.resident.name}", (do_nothing, ()), saved=[target])

    def saved(self) -> list[str]:
        """The names of its residents that wait in this process."""
        own = (
            s for s in SavedResidents.all() if (s.session, s.device) == (self.session, self.name)
        )
        return list(dict.fromkeys(name for each in own for name in each.residents.copy().values()))

    def status(self) -> DeviceStatus:
        with self.pool.lock:
            workers = sorted(self.pool.workers, key=lambda worker: worker is not self.pool.home)
            busy = any(worker.process.is_ready for worker in self.pool.running)
        ready = [worker for worker in workers if worker.process.is_ready]
        state = "busy" if busy else "ready" if ready else "starting" if workers else "not started"
        pids = tuple(worker.process.pid or 0 for worker in ready)
        memory = self._memory_bytes(pids) if ready else None
        runtimes = dict.fromkeys(name for worker in ready for name in worker.runtimes)
        residents = dict.fromkeys(n for worker in ready for n in worker.residents.copy().values())
        residents |= dict.fromkeys(f"{name} (saved)" for name in self.saved())
        return DeviceStatus(self.name, state, pids, memory, tuple(runtimes), tuple(residents))

    def steps(self) -> list[Step]:
        """Those that run here, wait to, or are suspended in a worker."""
        suspended = [step for worker in list(self.pool.workers) for step in worker.waiting_steps()]
        return [*(ticket.step for ticket in self.pool.tickets()), *suspended]

    def after_fork(self, is_snapshot: bool) -> None:
        """The workers stay the parent's. A forked child that uses a device starts its own."""
        if not is_snapshot:
            why = f"its {self.name} worker belongs to the parent process"
            self._abandon_workers(why)

    def after_recovery(self, recovery: Recovery) -> None:
        """A snapshot that has not kept the workers' connections loses them, and their steps."""
        if recovery.restarts:
            return
        cause = f"{self.name} was cut off when a cell crashed or was forced to stop"
        debug("%s", cause)
        self._abandon_workers(cause)
        for step in self.session.unfinished_steps():
            if step.device == self.name and not step.is_cell:
                step.lose(f"{step.title} was lost: {cause}")

    def announce(self, step: Step) -> None:
        """Tell the step what the user has not yet been told about this device."""
        if not self.has_started:
            with self.pool.lock:
                first, self.has_started = not self.has_started, True
            if first:
                step.outlet.mention(f"nbcancel: {self.name} is ready ({self._about()}).")
        with contextlib.suppress(IndexError):
            while self._news:
                step.note(self._news.pop(0))

    def note_idle_death(self, worker: Worker) -> None:
        """Have the next step say that a worker died between jobs, if it had done any work."""
        if worker.was_dismissed:
            return
        if worker.losses or (worker.was_home and worker.jobs_done):
            replaced = f" {REPLACED}" * worker.was_home
            self._news.append(f"{worker.lost}. {worker.describe_variables()}{replaced}")

    def await_death(self, worker: Worker, step: Step | None) -> None:
        """See a worker gone. For whoever has it, and lost touch with it while it ran ``step``."""
        if not worker.process.wait_until_gone(0.5):  # time to die of its own cause
            worker.process.kill()
            worker.process.wait_until_gone()
        self.record_death(worker, step)

    def watch(self, worker: Worker) -> Worker:
        def on_change() -> None:
            self.check(worker)
            self.session.notify()

        worker.process.watch(on_change)
        return worker

    def run_step(
        self,
        worker: Worker | None,
        name: str,
        call: Call,
        *,
        needs_home: bool = True,
        saved: Sequence[HandleTarget] = (),
    ) -> Any:
        """Run one of nbcancel's own functions as a foreground step."""
        step = self.session.open_step(Step, name, self.name, None, foreground=True)
        step.mark_as_ours()
        job = Job(step, *call, step.conclude, True, needs_home=needs_home, raw=True, holder=worker)
        job.saved = saved
        return self.session.run_to_end(self, job)

    def check(self, worker: Worker) -> None:
        """Deal with a worker that has died with nobody there to notice."""
        with self.pool.lock:
            if worker.process.is_gone and worker not in self.pool.running:
                if worker in self.pool.workers or worker.was_dismissed:
                    self.record_death(worker, None)
                    self.note_idle_death(worker)
                worker.process.close()

    def record_death(self, worker: Worker, step: Step | None) -> None:
        """Say why the worker is lost, replace it if it was home, and end its partial runs."""
        pool = self.pool
        with pool.lock:
            if worker.lost is None:
                how, cause = worker.process.describe_death()
                when = f"while running {step.title}" if step else "while idle"
                if worker.process.was_forced:
                    how, cause = "was ended by force", ""
                worker.lost = f"the {self.name} worker {how} {when}{cause}"
            worker.losses = worker.losses or worker.held()
            names = [*filter(str.isidentifier, worker.losses)]  # the others quote steps
            debug("%s has lost worker %s, which held %s", self.name, worker.process.pid, names)
            worker.was_home |= worker is pool.home
            pool.remove(worker)
            # One that never worked is not replaced unasked: that might go on for ever.
            if worker.was_home and (step or worker.jobs_done) and not worker.was_dismissed:
                with contextlib.suppress(OSError, SessionClosed):
                    pool.ensure_home()
        for waiting in worker.waiting_steps():
            error = DeviceLost(f"{waiting.title} was lost with its worker: {worker.lost}")
            spawn("finish", call_and_log, worker.suspended[waiting], error)
        self.session.notify()

    @abc.abstractmethod
    def _new_worker(self) -> Worker: ...

    @abc.abstractmethod
    def _memory_bytes(self, pids: tuple[int, ...]) -> int | None: ...

    def _about(self) -> str:
        """What the device is, for its first step to say."""
        return f"{self.pool.cores} core{'s' * (self.pool.cores > 1)}"

    def _begin_afresh(self) -> None:
        self.has_started = False
        self._news: list[str] = []
        #: The ``Dispatch`` of each unfinished background job, by the key of its journal entry.
        self.background: dict[int, Any] = {}
        self.pool = Pool(self._new_worker)

    def _abandon_workers(self, why: str) -> None:
        for worker in self.pool.workers:
            worker.lost = why
        self._begin_afresh()

    def _dismiss_workers(self, reason: str) -> list[Worker]:
        """Take all workers out of the pool, under its lock. ``_stop_workers`` must follow."""
        self.has_started, self._news = False, []
        workers = list(self.pool.workers)
        for worker in workers:
            worker.lost, worker.was_dismissed = reason, True
        for worker in workers:
            self.pool.remove(worker)
        return workers

    def _stop_workers(self, workers: list[Worker]) -> None:
        debug("%s ends its workers %s", self.name, [worker.process.pid for worker in workers])
        for thread in [spawn("retire", worker.process.stop) for worker in workers]:
            thread.join()
        self.session.notify()
