"""A reset: stop the devices' steps, save their residents, end their workers, and start afresh."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbcancel._util import debug, format_bytes, list_names, platform
from nbcancel._util.libc import libc
from nbcancel.adapters.runtimes import free_caches, live_runtimes
from nbcancel.cancel import Deadline, Level, context, frames, summarize
from nbcancel.steps import BaseSession, Report, Step, current_step
from nbcancel.steps.report import MAKE_AGAIN, not_kept

from . import resources
from .client import saving
from .client.worker_client import Worker
from .client.worker_device import WorkerDevice
from .reset_hooks import reset_hooks

_Releases = Sequence[Callable[[], object]]


@dataclass(repr=False)
class ResetReport:
    """What a reset did. ``str()`` gives it in words."""

    #: The devices whose workers were ended.
    devices: list[str] = field(default_factory=list)
    bytes_freed: int = 0
    #: The resident values that are saved, until they are next used.
    kept: list[str] = field(default_factory=list)
    #: The resident values and partial runs that went with the workers.
    lost: list[str] = field(default_factory=list)
    #: By name, the reason for each of those values.
    why_lost: dict[str, str] = field(default_factory=dict)
    cancelled: list[str] = field(default_factory=list)
    #: The runtimes that are live in this process, and so were not reset.
    not_reset: list[str] = field(default_factory=list)
    #: What went wrong, in hooks or in starting again.
    problems: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return str(self.in_words())

    __repr__ = __str__

    def in_words(self) -> Report:
        what = f"Reset {', '.join(self.devices)}." if self.devices else "No worker was running."
        report = Report(what, but=[*self.why_lost], warnings=[*self.problems])
        report.remark = f"Freed {format_bytes(self.bytes_freed)}."
        if self.lost:
            report.losses.append(self.describe_losses())
        if self.kept:
            kept = list_names(self.kept)
            report.details.append(f"Saved from the workers, and loaded when next used: {kept}.")
        if self.cancelled:
            report.details.append(f"Cancelled: {list_names(self.cancelled)}.")
        if self.not_reset:
            report.warnings.append(
                f"Not reset: {' and '.join(self.not_reset)} in the kernel. A full reset "
                "(%reset_devices --deep in a notebook) resets that too, and keeps your variables."
            )
        return report

    def describe_losses(self) -> str:
        reasons = self.why_lost
        lost = (f"{name} ({reasons[name]})" if name in reasons else name for name in self.lost)
        needs_remedy = any(reasons.get(name) != saving.RENEWED for name in self.lost)
        return not_kept(list_names(lost), MAKE_AGAIN * needs_remedy)


def foresee_losses(devices: list[WorkerDevice]) -> list[str]:
    lost = []
    for device, worker in _workers_of(devices):
        reasons = saving.foresee_losses(device, worker)
        held = worker.residents.copy().items()
        lost += [f"{name} ({reasons[key]})" for key, name in held if key in reasons]
        lost += worker.partial_runs()
    return list(dict.fromkeys(lost))


def _workers_of(devices: list[WorkerDevice]) -> list[tuple[WorkerDevice, Worker]]:
    return [(device, worker) for device in devices for worker in list(device.pool.workers)]


def reset(
    session: BaseSession, devices: list[WorkerDevice], releases: _Releases, *, start_all: bool
) -> ResetReport:
    """Reset the devices that have been used, or all if ``start_all``. ``releases`` free memory."""
    devices = [d for d in devices if start_all or d.has_started or d.pool.workers or d.setups]
    report = ResetReport([device.name for device in devices])
    workers = _workers_of(devices)
    report.lost = [run for _, worker in workers for run in worker.partial_runs()]
    report.cancelled = stop_steps(session, devices)
    debug("resetting %s, after cancelling %d steps", report.devices, len(report.cancelled))
    before = resources.resident_bytes([os.getpid()])
    started = begin_hooks(report)
    try:
        for device in devices:
            # A step that was forced has ended its worker, and a hook may have started one.
            for owner, worker in dict.fromkeys(workers + _workers_of([device])):
                if owner is device and worker.residents:
                    _save(report, device, worker)
            report.bytes_freed += device.reset()
        own: _Releases = [gc.collect, free_caches, _return_free_memory]
        for release in (*releases, *own):
            _try(report, release, release)
        report.kept = [name for device in devices for name in device.saved()]
        report.bytes_freed += before - resources.resident_bytes([os.getpid()])
        report.bytes_freed = max(0, report.bytes_freed)
        report.not_reset = list(live_runtimes())
        for device in devices:
            try:
                device.start_home()
            except Exception as error:
                report.problems.append(f"Starting {device.name} again failed: {summarize(error)}")
    except BaseException:
        if report.lost and (step := current_step()):  # nobody gets the report
            step.note(report.describe_losses())
        raise
    finally:
        for hook, rest in started:
            if rest is not None:
                _try(report, hook, next, rest, None)
    return report


def _save(report: ResetReport, device: WorkerDevice, worker: Worker) -> None:
    if worker.lost:
        reasons = dict.fromkeys(worker.residents, worker.lost)
    else:
        stop = functools.partial(stop_steps, device.session, [device])
        reasons = saving.move_out(device, worker, lambda: report.cancelled.extend(stop())).lost
    names = {name: reasons[key] for key, name in worker.residents.copy().items() if key in reasons}
    report.lost += [name for name in names if name not in report.why_lost]
    report.why_lost |= names


def begin_hooks(report: ResetReport) -> list[tuple[object, Any]]:
    """Run each ``on_reset`` hook up to its ``yield``. Returns each with what is left of it."""
    hooks = list(reset_hooks.registered.values())
    return [(hook, _try(report, hook, _begin, hook)) for hook in hooks]


def stop_steps(session: BaseSession, devices: list[WorkerDevice]) -> list[str]:
    """Cancel the devices' steps, force them after the grace, and return their titles."""
    names = {device.name for device in devices}
    busy = {step.id for device in devices for step in device.steps()}
    steps = [s for s in session.other_steps() if s.device in names or s.id in busy]
    owner = context.owner()

    def pass_on() -> None:  # a Stop of the reset itself need not wait for the grace
        for step in steps:
            level = Level(min(owner.level + 1, Level.BREAK_SHIELD)) if owner else Level.NONE
            step.request_stop(level, "")

    with contextlib.ExitStack() as stack:
        # Those that wait go first, or they would start in the places of those that run.
        for step in sorted(steps, key=Step.running):
            reason = f"{step.device} was reset"
            step.skip_advice()  # there is no need to advise a second Stop
            step.request_stop(Level.CANCEL, reason)
            stack.callback(Deadline(step.manager, 0, session.grace_periods, reason).lift)
        if owner:
            owner.watch(pass_on)
            stack.callback(owner.unwatch, pass_on)
        session.wait_bounded(steps)
    return [step.title for step in steps]


@frames.transparent
def _begin(hook: Callable[[], object]) -> Generator[Any, Any, Any] | None:
    rest = hook()
    if not isinstance(rest, Generator):
        return None
    next(rest, None)
    return rest


def _try(report: ResetReport, hook: object, fn: Callable[..., Any], *args: Any) -> Any:
    """Call a part of a hook. Its failure is reported, and does not stop the reset."""
    try:
        return frames.call_interruptibly(fn, *args)
    except Exception as error:
        name = getattr(hook, "__qualname__", type(hook).__name__)
        report.problems.append(f"The reset hook {name} failed: {summarize(error)}")
        return None


def _return_free_memory() -> None:
    if platform.LINUX:
        libc.malloc_trim(0)
