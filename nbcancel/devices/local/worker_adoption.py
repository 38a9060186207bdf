"""Lets a snapshot of the kernel, a fork with no threads, go on with a device's workers.

Invariant: a job never runs twice. One that the trail shows was never sent is queued again, one that
is running is listened to again, and one whose reply was noted is finished with it. Any other is
lost, and a worker whose state is in doubt is ended.
"""

from __future__ import annotations

import contextlib
import functools
import time
from typing import TYPE_CHECKING, Any, cast

from nbcancel._util import spawn
from nbcancel.cancel import DeviceLost, Level
from nbcancel.devices.client.dispatch import Dispatch
from nbcancel.devices.client.job_journal import IDLE, Journal
from nbcancel.devices.client.worker_client import Ending, Worker
from nbcancel.devices.wire.channel import Parcel

if TYPE_CHECKING:
    from nbcancel.devices.client.worker_device import WorkerDevice

_HAND_OVER_SECONDS = 0.08
_WHEN = "when the kernel went back to its snapshot"


class Succession:
    """Made in the kernel just before it forks a snapshot, which so has a copy."""

    def __init__(self, device: WorkerDevice) -> None:
        self._device = device
        self._workers = list(device.pool.workers)
        self._launcher = device._launcher
        self._journal: Journal | None = None
        self.descriptors = {fd for w in self._workers for fd in w.process.descriptors()}
        if self._launcher:
            self._kept_by_launcher = self._launcher.descriptors()
            self.descriptors |= self._kept_by_launcher
        if dispatches := list(device.background.values()):
            with contextlib.suppress(OSError):  # on a full disk, a resume loses those jobs
                self._journal = Journal()
                self.descriptors.add(self._journal.file.fileno())
                self._journal.write(0, "begun", None)
        for dispatch in dispatches:
            dispatch.trail.journal = self._journal
        #: A reply that came before the journal did, and is still being dealt with, is in neither.
        self.is_complete = not any(dispatch.is_finishing for dispatch in dispatches)

    def close(self) -> None:
        if self._journal:
            self._journal.close()

    def hand_over(self) -> None:
        """In the doomed kernel: stop for good between two messages, where that is soon possible."""
        end = time.monotonic() + _HAND_OVER_SECONDS
        for worker in self._workers:
            worker.process.gate.acquire(timeout=max(0.0, end - time.monotonic()))

    def take_over(self) -> None:
        """In the resumed snapshot."""
        device, pool = self._device, self._device.pool
        events = self._journal.read() if self._journal else {}
        waiting, device.background = device.background, {}
        tickets = pool.forget_jobs()
        if device._launcher is not self._launcher:
            device._launcher = None
        elif self._launcher:
            self._launcher.take_over(self._kept_by_launcher)
        by_pid: dict[int, Worker] = {}
        with pool.lock:
            for worker in list(pool.workers):
                if worker not in self._workers:  # its descriptors were not kept
                    worker.lost = f"a {device.name} worker ended {_WHEN}"
                    pool.remove(worker)
                    continue
                self._adopt(worker, waiting)
                by_pid[worker.process.record.pid] = worker
        for dispatch in waiting.values():
            trail = dispatch.trail
            history = events.get(trail.key, {}) if events and trail.journal else None
            self._settle(dispatch, history, by_pid)
        for ticket in tickets:
            step = device._session._active.get(ticket.step.id)
            if step and ticket.is_foreground and not step.is_cell:
                cause = f"the thread that waited for {step.title} ended {_WHEN}"
                step.conclude(error=DeviceLost(cause))
        self.close()

    def _adopt(self, worker: Worker, waiting: dict[int, Dispatch]) -> None:
        device, process = self._device, worker.process
        is_alive = process.take_over()
        record = process.record
        dispatch = waiting.get(record.job)
        if not is_alive and process.is_ready:
            worker.lost = f"a {device.name} worker ended during the abandoned cell"
        elif record.is_torn or not process.is_ready or (record.job != IDLE and not dispatch):
            worker.lost = f"a {device.name} worker that was busy was ended {_WHEN}"
        elif dispatch:
            del waiting[record.job]
            dispatch.listen_again(worker)
        if worker.lost:
            process.kill()
            device._bury(worker, None)
            device.tell_later(worker)
        process.watch(functools.partial(device._on_change, worker))

    def _stand_in_for_gone(self) -> Worker:
        """For a worker that started after the snapshot, and so ended with the old kernel."""
        device = self._device
        worker = Worker(device.name, cast(Any, None), device._run_step)
        worker.lost = f"a {device.name} worker ended {_WHEN}"
        return worker

    def _settle(
        self, dispatch: Dispatch, events: dict[str, Any] | None, by_pid: dict[int, Worker]
    ) -> None:
        job = dispatch.job
        if job.step.done():
            return
        lost = f"{job.step.title} was lost {_WHEN}, and may have run in part or in full"
        ending = Ending(error=DeviceLost(lost))
        if events == {} and not dispatch.trail.was_sent:
            dispatch.queue_again()
            return
        if events and "reply" in events:
            pid, data, buffers = events["reply"]
            job.holder = worker = by_pid.get(pid) or self._stand_in_for_gone()
            ending = worker.decode(job, Parcel(data, [memoryview(buffer) for buffer in buffers]))
        elif events and "ended" in events:
            reason, loss = events["ended"]
            if reason is not None:
                job.step.request_stop(Level.CANCEL, reason)
                ending = Ending()
            elif loss:
                ending = Ending(error=DeviceLost(loss))
        dispatch.let_go()
        spawn("finish", functools.partial(job.finish, *ending[:2], got_away=ending.got_away))
