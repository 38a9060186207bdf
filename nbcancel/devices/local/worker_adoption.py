"""Lets a snapshot of the kernel, a fork with no threads, go on with a device's workers.

Invariant: a job never runs twice. One that the journal shows was never sent is queued again, one
that is running is listened to again, and one whose reply was noted is finished with it. Any other
is lost, and a worker whose state is in doubt is ended.
"""

from __future__ import annotations

import contextlib
import functools
import time
from typing import Any

from nbcancel._util import debug, spawn
from nbcancel.cancel import DeviceLost, Level
from nbcancel.devices.client import restoring
from nbcancel.devices.client.dispatch import Dispatch
from nbcancel.devices.client.job_journal import IDLE, JobJournal
from nbcancel.devices.client.worker_client import Ending, Worker
from nbcancel.devices.client.worker_device import WorkerDevice
from nbcancel.devices.spawn.launcher import Launcher
from nbcancel.devices.wire.channel import Packet

from .local_process import LocalProcess

_PAUSE_SECONDS = 0.08
_WHEN = "when a cell crashed or was forced to stop"


class WorkerAdoption:
    """A device's part in one snapshot. It is made just before the fork, which so has a copy."""

    def __init__(self, device: WorkerDevice, launcher: Launcher | None) -> None:
        self.launcher = launcher
        self._device = device
        workers = list(device.pool.workers)
        self._processes = {w: w.process for w in workers if isinstance(w.process, LocalProcess)}
        self._journal: JobJournal | None = None

    def before_snapshot(self) -> set[int] | None:
        kept = {fd for process in self._processes.values() for fd in process.before_snapshot()}
        if self.launcher:
            kept |= self.launcher.before_snapshot()
        if dispatches := list(self._device.background.values()):
            with contextlib.suppress(OSError):  # on a full disk, a rollback loses those jobs
                self._journal = JobJournal()
                kept.add(self._journal.file.fileno())
                self._journal.write(0, "begun", None)
        for dispatch in dispatches:
            dispatch.entry.journal = self._journal
        # A reply that came before the journal did, and is still being dealt with, is in neither.
        return None if any(dispatch.is_finishing for dispatch in dispatches) else kept

    def after_snapshot(self) -> None:
        if self._journal:
            self._journal.close()

    def before_recovery(self) -> None:
        """Stop each exchange for good between two messages, where that is soon possible."""
        end = time.monotonic() + _PAUSE_SECONDS
        for process in self._processes.values():
            process.job_lock.acquire(timeout=max(0.0, end - time.monotonic()))

    def after_recovery(self) -> None:
        device, pool = self._device, self._device.pool
        events = self._journal.read() if self._journal else {}
        waiting, device.background = device.background, {}
        tickets = pool.forget_jobs()
        if self.launcher:
            self.launcher.after_recovery()
        by_pid: dict[int, Worker] = {}
        with pool.lock:
            for worker in list(pool.workers):
                if process := self._processes.get(worker):
                    self._adopt(worker, process, waiting)
                    by_pid[process.state.pid] = worker
                else:  # its descriptors were not kept
                    worker.lost = f"a {device.name} worker ended {_WHEN}"
                    pool.remove(worker)
        for dispatch in waiting.values():
            entry = dispatch.entry
            history = events.get(entry.key, {}) if events and entry.journal else None
            self._settle(dispatch, history, by_pid)
        unfinished = {step.id: step for step in device.session.unfinished_steps()}
        for ticket in tickets:
            step = unfinished.get(ticket.step.id)
            if step and ticket.is_foreground and not step.is_cell:
                cause = f"the thread that waited for {step.title} ended {_WHEN}"
                step.conclude(error=DeviceLost(cause))
        self.after_snapshot()

    def _adopt(self, worker: Worker, process: LocalProcess, waiting: dict[int, Dispatch]) -> None:
        device, state = self._device, process.state
        is_alive = process.after_recovery()
        dispatch = waiting.get(state.job)
        if not is_alive and process.is_ready:
            worker.lost = f"a {device.name} worker ended during the stopped cell"
        elif state.is_in_message or not process.is_ready or (state.job != IDLE and not dispatch):
            worker.lost = f"a {device.name} worker that was busy was ended {_WHEN}"
        elif dispatch:
            del waiting[state.job]
            dispatch.listen_again(worker)
        debug("worker %d is %s", state.pid, "given up" if worker.lost else "adopted")
        if worker.lost:
            process.kill()
            device.record_death(worker, None)
            device.note_idle_death(worker)
        device.watch(worker)

    def _settle(
        self, dispatch: Dispatch, events: dict[str, Any] | None, by_pid: dict[int, Worker]
    ) -> None:
        job = dispatch.job
        if job.step.done():
            return
        debug("of step %d, the journal has %s", job.step.id, events and [*events])
        lost = f"{job.step.title} was lost {_WHEN}, and may have run in part or in full"
        ending = Ending(error=DeviceLost(lost))
        if events == {} and not dispatch.entry.was_sent:
            dispatch.queue_again()
            return
        if events and "reply" in events:
            pid, data, buffers = events["reply"]
            if not (worker := by_pid.get(pid)):  # it started after the snapshot, and so has ended
                worker = Worker(self._device.name, LocalProcess(), self._device.run_step)
                worker.lost = f"a {worker.device} worker ended {_WHEN}"
            job.holder = worker
            restoring.note_restored(worker, job)
            ending = worker.decode(job, Packet(data, [memoryview(buffer) for buffer in buffers]))
        elif events and "ended" in events:
            reason, loss = events["ended"]
            if reason is not None:
                job.step.request_stop(Level.CANCEL, reason)
                ending = Ending()
            elif loss:
                ending = Ending(error=DeviceLost(loss))
        dispatch.drop_arguments()
        spawn("finish", functools.partial(job.finish, *ending[:2], got_away=ending.got_away))
