"""One job's way through a device: wait for a worker, set it up, run, and explain a death.

A foreground job does all of it on its caller's thread, which saves two thread switches a call. A
background job gets a thread only once it has a worker.
"""

from __future__ import annotations

import pickle
import queue
import threading
from collections.abc import Hashable
from typing import Any

from nbcancel import variables
from nbcancel._util import debug, describe_error, spawn
from nbcancel.cancel import DeviceLost, Level, describe_reason, summarize
from nbcancel.devices.wire.protocol import do_nothing
from nbcancel.steps import Holder, Job, Step, partial_run
from nbcancel.steps.report import AS_BEFORE
from nbcancel.variables import RandomStreams

from . import restoring
from .job_journal import JournalEntry
from .pool import Lane, Ticket
from .worker_client import Ending, Worker, WorkerGone
from .worker_device import REPLACED, MakeJob, WorkerDevice


class Dispatch:
    """Packs a job, and runs it. A map's chunks give their ``width`` and share ``streams``."""

    def __init__(
        self, device: WorkerDevice, job: Job, width: int = 0, streams: RandomStreams | None = None
    ) -> None:
        self.job = job
        self._wakeup: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._has_thread = job.foreground
        self._is_granted = self._is_running_already = False
        self._call: Any
        holder = job.holder
        if job.raw:
            self._call = job.fn, job.args
        else:
            if not (streams or job.foreground or job.needs_home):
                streams = RandomStreams()
            self._call, needed = _pack(job, device.name, streams)
            if holder and needed and needed is not holder:
                raise ValueError(f"{job.step.title} needs values that live in different workers")
            holder = holder or needed
        lane: Lane | Worker
        if holder is not None:
            device = device.place(holder)
            if not isinstance(holder, Worker) or holder.device != device.name:
                raise ValueError(
                    f"{job.step.title} runs on {device.name} but uses a value that lives on "
                    f"{holder.device}; run it there, or pass the value's .fetch()"
                )
            lane = holder
            other = device.pool.running.get(holder)
            if job.foreground and other and other.thread == threading.get_ident():
                raise RuntimeError(f"{job.step.title} needs the worker that its caller is using")
        elif job.needs_home:
            lane = Lane.HOME
        else:
            lane = Lane.MAP if width else Lane.FOREGROUND if job.foreground else Lane.BACKGROUND
        self._device, self._pool = device, device.pool
        self._ticket = Ticket(lane, job.step, self._on_grant, width or 1, job.foreground)
        if not job.foreground:
            self.entry = JournalEntry()

    def start(self) -> None:
        if self.job.foreground:
            self._pool.enter(self._ticket)
            self._run()
            return
        self._device.background[self.entry.key] = self
        self._pool.enter(self._ticket)
        self.job.step.manager.watch(self._on_stop)
        if self._is_granted:
            self.job.step.manager.unwatch(self._on_stop)

    @property
    def is_finishing(self) -> bool:
        return (self.entry.has_reply or self._call is None) and not self.job.step.done()

    def queue_again(self) -> None:
        """After a rollback, start a job that was never sent."""
        self._forget_thread()
        self.start()

    def listen_again(self, worker: Worker) -> None:
        """After a rollback, await a job that ``worker`` is running."""
        self._forget_thread()
        self._pool.running[worker], self._ticket.worker = self._ticket, worker
        self._device.background[self.entry.key] = self
        self._is_running_already = True
        restoring.note_restored(worker, self.job)
        self._on_grant()

    def drop_arguments(self) -> None:
        """Drop the arguments, which a cycle or a thread that a rollback lost would keep alive."""
        self._ticket.grant, self._call, self.job.args = do_nothing, None, ()
        self.job.saved = ()

    def _forget_thread(self) -> None:
        self._wakeup, self._has_thread, self._is_granted = queue.SimpleQueue(), False, False
        self.entry.journal = None
        self.job.step.manager.unwatch(self._on_stop)

    def _on_grant(self) -> None:
        self._is_granted = True
        if self._has_thread:
            self._wakeup.put(None)
        else:
            self._has_thread = True
            spawn(f"job-{self.job.step.id}", self._run)

    def _on_stop(self) -> None:
        if self._is_called_off():
            self._pool.withdraw(self._ticket)
        self._wakeup.put(None)

    def _is_called_off(self) -> bool:
        manager = self.job.step.manager
        return manager.is_forced if self.job.is_cleanup else manager.is_cancelled

    def _run(self) -> None:
        job, ticket = self.job, self._ticket
        ticket.thread = threading.get_ident()
        if not job.foreground:
            job.step.manager.unwatch(self._on_stop)
        try:
            ending = self._attempt(may_retry=True)
        except BaseException as error:
            if worker := ticket.worker:  # the exchange may have been cut anywhere
                debug("killing worker %s after %s", worker.process.pid, describe_error(error))
                how = f"was ended after {summarize(error)} in its caller"
                worker.lost = worker.lost or f"the {self._device.name} worker {how}"
                worker.process.kill()
                self._device.await_death(worker, None)
            self._finish(Ending(error=error))
            if not isinstance(error, Exception):
                raise
        else:
            self._finish(ending)

    def _finish(self, ending: Ending) -> None:
        job = self.job
        if not self._is_granted:
            self._pool.withdraw(self._ticket)
        self._give_back()
        self.drop_arguments()
        if not job.foreground and self.entry.journal:
            manager = job.step.manager
            reason = describe_reason(manager) if manager.is_cancelled else None
            loss = str(ending.error) if isinstance(ending.error, DeviceLost) else None
            self.entry.note("ended", (reason, loss))
        try:
            job.finish(ending.result, ending.error, got_away=ending.got_away)
        finally:
            if not job.foreground:
                self._device.background.pop(self.entry.key, None)

    def _give_back(self) -> None:
        if worker := self._ticket.worker:
            self._pool.leave(self._ticket)
            if worker.process.is_gone:
                self._device.check(worker)

    def _attempt(self, may_retry: bool) -> Ending:
        job, ticket = self.job, self._ticket
        if not (self._is_granted and ticket.worker and ticket.worker.process.is_ready):
            self._wait_for_worker()
        worker = ticket.worker
        if self._is_called_off() and not self._is_running_already:
            return Ending()
        if worker is None:
            return Ending(error=self._why_no_worker())
        entry = None if job.foreground else self.entry
        try:
            if self._is_running_already:
                return worker.run(job, None, entry)
            if not worker.process.is_ready:
                raise WorkerGone(had_job=False)
            self._device.announce(job.step)
            for key, make_job in list(self._device.setups.items()):
                if not (make_job in worker.setups or job.skips_setups or self._is_called_off()):
                    self._replay(worker, key, make_job)
            failure = restoring.restore_for(worker, job) if job.saved else None
            if self._is_called_off():
                return Ending()
            if failure:
                return Ending(error=failure)
            if job.on_home_lost:
                worker.suspended = {s: worker.suspended[s] for s in worker.waiting_steps()}
                worker.suspended[job.step] = job.on_home_lost
            return worker.exchange(job, self._call, ticket.share, entry)
        except WorkerGone as gone:
            worker.suspended.pop(job.step, None)
            self._device.await_death(worker, job.step if gone.had_job else None)
            retry = may_retry and not gone.had_job and not isinstance(ticket.lane, Worker)
            if not retry or self._is_called_off():
                return self._explain_death(worker)
        debug("step %d gets another worker, as the first died without it", job.step.id)
        self._device.note_idle_death(worker)
        self._give_back()
        self._is_granted, job.holder = False, None
        self._pool.enter(ticket)
        return self._attempt(may_retry=False)

    def _wait_for_worker(self) -> None:
        manager = self.job.step.manager
        manager.watch(self._on_stop)
        try:
            while not self._is_granted:
                self._wakeup.get()
            if worker := self._ticket.worker:
                process = worker.process
                process.on_ready = lambda: self._wakeup.put(None)
                while not (process.is_ready or process.is_gone or self._is_called_off()):
                    self._wakeup.get()
                process.on_ready = None
        finally:
            manager.unwatch(self._on_stop)

    def _why_no_worker(self) -> BaseException:
        lane, error = self._ticket.lane, self._ticket.error
        if isinstance(lane, Worker):
            return DeviceLost(f"{self.job.step.title} needs a worker that is gone: {lane.lost}")
        assert error is not None
        return DeviceLost(f"{self._device.name} could not start a worker: {summarize(error)}")

    def _replay(self, worker: Worker, key: Hashable, make_job: MakeJob) -> None:
        """Run a setup as a step that this job's step waits for."""
        device, caller = self._device, self.job.step
        step = device.session.open_step(Step, "setup", device.name, None, foreground=False)
        step.is_background, step.caller, step.outlet = False, caller, caller.outlet
        step.manager.follow(caller.manager)
        step.mark_as_ours("a --setup cell")
        caller.callees += 1
        finish, ending = step.conclude, Ending()
        try:
            job = make_job(step, worker is self._pool.home)
            finish, call = job.finish, (job.fn, job.args)
            if not job.raw:
                call = _pack(job, device.name, None)[0]
            if job.holder is worker and (failure := restoring.restore_for(worker, job)):
                raise failure
            ending = worker.exchange(job, call, self._ticket.share)
        except WorkerGone as gone:
            device.await_death(worker, step if gone.had_job else None)
            ending = Ending(error=DeviceLost(worker.lost))
            if gone.had_job and not step.manager.is_cancelled:
                device.setups.pop(key, None)
                caller.note(f"a --setup cell crashed {device.name}, so it will not be run again.")
            raise
        except Exception as error:
            ending = Ending(error=error)
        finally:
            finish(ending.result, ending.error, got_away=ending.got_away)
            step.conclude(error=ending.error)
            caller.callees -= 1
        if not step.manager.is_cancelled:
            worker.setups.add(make_job)
        if step.state == "failed":
            caller.note(f"a --setup cell failed in a new {device.name} worker: {step.summary}")

    def _explain_death(self, worker: Worker) -> Ending:
        step, process, name = self.job.step, worker.process, self._device.name
        if worker.was_dismissed:  # it raced with a reset
            step.request_stop(Level.CANCEL, worker.lost)
            return Ending()
        # The user may have changed them while a background step ran.
        after = worker.describe_variables("untouched by it" if step.is_background else AS_BEFORE)
        after += f" {REPLACED}" * worker.was_home
        if process.was_forced:
            forced = f"{step.title} was forced to stop by ending its {name} worker. {after}"
            step.note(forced, "stderr" if worker.losses else "stdout")
            return Ending()
        if not process.is_ready:
            how = (
                "no process was started"
                if process.pid is None
                else f"it {process.describe_death()[0]}"
            )
            cause = process.start_error() or how
            return Ending(error=DeviceLost(f"{name} could not start a worker: {cause}"))
        if step.manager.is_cancelled:
            step.note(f"{worker.lost}. {after}")
            return Ending()
        return Ending(error=DeviceLost(f"{worker.lost}. {after}"))


def _pack(job: Job, device: str, streams: RandomStreams | None) -> tuple[Any, Holder | None]:
    args = job.args if job.items is None else tuple(job.items)
    try:
        call, picker = variables.pack_call(job.fn, args, streams=streams, device=device)
    except pickle.PicklingError:
        if job.fn is partial_run.advance and (recipe := args[1]):  # name it as the user passed it
            variables.pack_call(*recipe, device=device)
        raise
    if picker is None:
        return call, None
    job.saved = list(picker.saved.values())
    return call, picker.holder
