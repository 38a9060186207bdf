"""``map`` on workers: chunks of items, handed out to one lane for each core.

Chunks start with one item and grow until each takes about ``_CHUNK_SECONDS``. Slow items are so
spread evenly, and quick ones share the cost of a call.
"""

from __future__ import annotations

import pickle
import threading
import time
from typing import Any

from nbcancel import variables
from nbcancel._util import on_main_thread, spawn
from nbcancel.cancel import Deadline, join
from nbcancel.devices.wire.protocol import StepProxy, describe_step
from nbcancel.steps import Job
from nbcancel.variables import notebook_settings, randomness, tracker

from .dispatch import Dispatch
from .worker_device import WorkerDevice

_CHUNK_SECONDS = 0.1


class MapRun:
    """One map. ``run`` returns once its job has been finished."""

    def __init__(self, device: WorkerDevice, job: Job) -> None:
        self._device = device
        self._job = job
        self._items = job.items or []
        self._results: list[Any] = [None] * len(self._items)
        self._width = min(device.pool.width, len(self._items))
        self._lock = threading.Lock()
        # Chunks are packed in order, or the random numbers would depend on which lane is quicker.
        self._packing = threading.Lock()
        self._streams = randomness.RandomStreams()
        self._block = randomness.block_size(len(self._items))
        self._next = self._done = 0
        self._error: BaseException | None = None
        # The chunks have a manager of their own, so that an error can stop them but not the step.
        self._manager = join(job.step.manager)
        self._deadline: Deadline | None = None

    def run(self) -> None:
        step = self._job.step
        step.progress = 0, len(self._items)
        step.mark_started()
        if tracker.is_on and on_main_thread():
            notebook_settings.remember_this_thread()  # for the other lanes
        lanes = [spawn("map", self._work) for _ in range(self._width - 1)]
        try:
            self._work()
        finally:
            for lane in lanes:
                lane.join()
            if self._deadline:
                self._deadline.lift()
            self._manager.detach()
            error, self._error = self._error, None
            self._job.finish(None if error else self._results, error)

    def _work(self) -> None:
        size = 1
        while True:
            began, chunk = time.monotonic(), range(0)
            try:
                with self._packing:
                    if not (chunk := self._take(size)):
                        return
                    dispatch = self._pack(chunk)
                dispatch.start()
                del dispatch
            except pickle.PicklingError as error:
                self._fail(self._blame(chunk, error))
            except BaseException as error:
                self._fail(error)
            fitting = len(chunk) * _CHUNK_SECONDS / max(time.monotonic() - began, 1e-6)
            size = max(1, min(4 * len(chunk), int(fitting)))

    def _take(self, size: int) -> range:
        with self._lock:
            left = len(self._items) - self._next
            if not left or self._error or self._manager.is_cancelled:
                return range(0)
            start = self._next
            blocks = max(1, min(size, left // (2 * self._width)) // self._block)
            self._next += min(left, blocks * self._block)
            return range(start, self._next)

    def _pack(self, chunk: range) -> Dispatch:
        step = self._job.step
        part = StepProxy(self._manager)  # the map's step, but for the manager and the progress
        part.represent(describe_step(step))
        part.caller, part.outlet, part.notes = step, step.outlet, step.notes
        step.force_advice = lambda: part.force_advice()
        step.inquire = part.activity

        def finish(
            result: Any = None, error: BaseException | None = None, *, got_away: bool = False
        ) -> None:
            if error is not None:
                self._fail(error)
            elif result is not None:
                with self._lock:
                    self._results[chunk.start : chunk.stop] = result
                    self._done += len(chunk)
                    step.progress = self._done, len(self._items)
            if part.manager.is_cancelled and not self._error:  # an item cancelled its own context
                step.request_stop(part.manager.level, part.manager.reason)

        items = self._items[chunk.start : chunk.stop]
        job = Job(part, self._job.fn, (), finish, True, items, (chunk.start, self._block))
        return Dispatch(self._device, job, self._width, self._streams)

    def _blame(self, chunk: range, error: Exception) -> Exception:
        """Name the item that cannot be packed: the user never saw the chunk's arguments."""
        for index in (None, *chunk):
            args = () if index is None else (self._items[index],)
            try:
                variables.pack_call(self._job.fn, args, device=self._device.name)
            except Exception as own:
                return own if index is None else pickle.PicklingError(f"item {index}: {own}")
        return error

    def _fail(self, error: BaseException) -> None:
        with self._lock:
            if self._error is None:
                self._error = error
                periods = self._job.step.grace_periods
                self._deadline = Deadline(self._manager, 0, periods, "another item failed")
