"""The ``kernel`` device: this process."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from nbcancel._util import clock, debug, spawn
from nbcancel.cancel import BLOCKED_SECONDS, BlockScope, tasks, track, transparent

from .device import Device, DeviceStatus, Job

FORCE_ADVICE = (
    "That interrupts its clean-up code too. Native code (C, C++, CUDA) must return first: "
    "only in a worker, as under %%step, can it be forced."
)


class KernelDevice(Device):
    """Runs a foreground job on the caller's thread, and any other on a new thread."""

    name = "kernel"

    def start(self, job: Job) -> None:
        caller = job.step.caller
        in_cell = caller is not None and caller.is_cell  # which knows what forcing it would cost
        job.step.force_advice = caller.force_advice if caller and in_cell else lambda: FORCE_ADVICE
        needs_own_loop = inspect.iscoroutinefunction(job.fn) and tasks.current_task() is not None
        if job.foreground and not needs_own_loop:
            run_here(job)
        else:
            spawn(f"step-{job.step.id}", run_here, job)

    def status(self) -> DeviceStatus:
        return DeviceStatus(self.name, "ready", (os.getpid(),))

    def close(self) -> None:
        """Threads cannot be ended: those that are blocked have been reported and left behind."""


def run_here(job: Job, *, may_leave_behind: bool = True) -> None:
    """Run the job on this thread, and finish it. A worker is killed, and never left behind."""
    step = job.step
    if step.manager.is_cancelled and not job.is_cleanup:
        job.finish()
        return
    scope = BlockScope(step.manager, step)
    scope.delivered = job.is_cleanup

    def on_cancel() -> None:
        clock.call_later(BLOCKED_SECONDS / 4, functools.partial(_watch_for_blocking, job, scope))

    step.mark_started()
    if may_leave_behind:
        step.manager.watch(on_cancel)
    result, error = None, None
    try:
        result = _call(scope, job)
    except BaseException as raised:
        error = raised
    if may_leave_behind:
        step.manager.unwatch(on_cancel)
    if step.manager.is_cancelled:
        scope.settle()
    try:
        job.finish(result, error, got_away=error is None and not scope.was_stopped)
    finally:
        del error


def _watch_for_blocking(job: Job, scope: BlockScope) -> None:
    step = job.step
    if step.done() or not scope.is_open:
        return
    limit = BLOCKED_SECONDS if step.manager.is_forced else step.grace_periods.grace or 1e-3
    if scope.blocked_for < limit:
        clock.call_later(BLOCKED_SECONDS / 4, functools.partial(_watch_for_blocking, job, scope))
        return
    debug("step %d is blocked, and its thread is left behind", step.id)
    step.note(
        f"{step.title} is blocked in a call that nothing can wake, so its thread is left "
        "behind. It gets Cancelled when it wakes, and its result is dropped."
    )
    spawn("finish", job.finish)  # done-callbacks must not run on the clock


def _call(scope: BlockScope, job: Job) -> Any:
    is_async = inspect.iscoroutinefunction(job.fn)
    each: Callable[..., Any] = _await_each if is_async else _call_each
    fn, args = (job.fn, job.args) if job.items is None else (each, (job.fn, job.items))
    if is_async:
        import asyncio

        return asyncio.run(scope.run_async(fn, *args))
    return scope.run(fn, *args)


@transparent
def _call_each(fn: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    results = []
    for item in track(items):  # a comprehension would have a frame that is not transparent
        results.append(fn(item))
    return results


@transparent
async def _await_each(fn: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    results = []
    for item in track(items):
        results.append(await fn(item))
    return results
