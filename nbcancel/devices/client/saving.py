"""The kernel's part in saving a worker's residents, and in saying beforehand what would be lost.

Nothing here forces a step or ends a worker: the user may yet decline the reset. A worker that does
not answer in time is only cancelled, and no longer waited for.
"""

from __future__ import annotations

import concurrent.futures
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbcancel._util import debug, memory
from nbcancel.cancel import Level, context, summarize
from nbcancel.devices.worker import saving
from nbcancel.steps import Job, Step
from nbcancel.variables.handles import handle, residents
from nbcancel.variables.handles.saved import Contents, SavedResidents

from .job_start import CtrlCStops
from .worker_client import Worker
from .worker_device import WorkerDevice

#: How long the trial of one value may take, and how much longer a worker is waited for.
VALUE_SECONDS = 20.0
MARGIN_SECONDS = 5.0
RENEWED = "its --setup cell makes it again"
_AT_RISK = "only if the work in its worker has to be forced"
_MOST_ATTEMPTS = 3


@dataclass
class Copy:
    """What has come of asking one worker to save its residents."""

    saved: SavedResidents | None
    #: By key, why a resident is missing or different.
    lost: dict[int, str]
    #: The worker's ``jobs_done`` for as long as the copy is up to date, or None.
    jobs_done: int | None = None


def foresee_losses(device: WorkerDevice, worker: Worker) -> dict[int, str]:
    """By key, why a reset would lose a resident. A busy worker is judged by what is known."""
    lost, wanted = _divide(device, worker, renews=True)
    if worker in device.pool.running:
        return lost | {key: _known_obstacle(key) or _AT_RISK for key in wanted}
    return lost | _ask(device, worker, saving.find_losses, wanted).lost


def copy_out(device: WorkerDevice, worker: Worker, *, renews: bool) -> Copy:
    """Save its residents, which stay live. ``renews`` if the setup cells will be run again."""
    lost, wanted = _divide(device, worker, renews=renews)
    if worker in device.pool.running:
        busy = "its worker is busy"
        return Copy(None, lost | {key: _known_obstacle(key) or busy for key in wanted})
    copy = _ask(device, worker, saving.save, wanted)
    copy.lost |= lost
    return copy


def move_out(device: WorkerDevice, worker: Worker, stop_steps: Callable[[], object]) -> Copy:
    """Save its residents, and turn their handles to the copy. The worker must be ended next."""
    reason = f"{device.name} was reset"
    for remaining in reversed(range(_MOST_ATTEMPTS)):
        if worker in device.pool.running:
            stop_steps()
        lost, wanted = _divide(device, worker, renews=True)
        copy = _ask(device, worker, saving.save, wanted)
        with device.pool.lock:
            is_used = worker in device.pool.running or worker.jobs_done != copy.jobs_done
            if copy.jobs_done is not None and is_used:
                if remaining:
                    continue
                copy = Copy(None, dict.fromkeys(worker.residents, "running work kept using it"))
            kept = copy.saved.residents if copy.saved else {}
            late = worker.residents.keys() - kept.keys()
            copy.lost = dict.fromkeys(late, "it was made during the reset") | copy.lost | lost
            _hand_over(worker, copy, reason, device)
            worker.lost, worker.was_dismissed = worker.lost or reason, True
            break
    return copy


def _hand_over(worker: Worker, copy: Copy, reason: str, device: WorkerDevice) -> None:
    for key, why in copy.lost.items():
        gone = f"{reason}, and it was not kept ({why})"
        worker.moved[key] = SavedResidents(device.name, device.session, gone)
    if not (saved := copy.saved) or not (contents := saved.contents):
        return
    worker.moved.update(dict.fromkeys([*contents.names, *contents.links], saved))
    for key in contents.names:
        if key not in worker.residents:  # its handle went meanwhile
            saved.residents.pop(key, None)
        elif (found := handle.with_key(key)) is not None:
            target = handle.target_of(found)
            if target.link and target.link.token not in contents.links:
                target.link = None


def _divide(
    device: WorkerDevice, worker: Worker, *, renews: bool
) -> tuple[dict[int, str], dict[int, str]]:
    """The residents that there is no point in saving, each with the reason, and the others."""
    names = worker.residents.copy()
    renewed = names.keys() & device.find_renewed() if renews and names else set()
    return dict.fromkeys(renewed, RENEWED), {k: n for k, n in names.items() if k not in renewed}


def _known_obstacle(key: int) -> str | None:
    found = handle.with_key(key)
    return None if found is None else residents.obstacle_in(handle.target_of(found).resident.reason)


def _ask(
    device: WorkerDevice, worker: Worker, fn: Callable[..., Any], names: dict[int, str]
) -> Copy:
    if not names:
        return Copy(None, {})
    request = _Request(device, worker, is_brief=fn is saving.find_losses)
    contents, lost = request.run(fn, names)
    kept = contents.names if contents else {}
    debug("of %d residents, %d are saved and %d lost", len(names), len(kept), len(lost))
    # The same words as for a busy worker, so that an answer does not seem to have changed.
    lost = {key: why if key in kept else _known_obstacle(key) or why for key, why in lost.items()}
    if not contents:
        return Copy(None, lost)
    saved = SavedResidents(device.name, device.session)
    saved.contents, saved.residents = contents, {key: names[key] for key in kept}
    return Copy(saved, lost, request.jobs_done)


class _Request:
    """One job of ``worker.saving``. It has a thread of its own, so that the wait can end."""

    def __init__(self, device: WorkerDevice, worker: Worker, *, is_brief: bool) -> None:
        self._device, self._worker = device, worker
        self._stage = saving.Stage(VALUE_SECONDS)
        self._since = time.monotonic()
        self._end = self._since + VALUE_SECONDS + MARGIN_SECONDS if is_brief else math.inf
        self._name = "check the worker's values" if is_brief else "save the worker's values"
        self._outcome: list[tuple[Any, BaseException | None]] = []
        self.jobs_done = 0

    def run(
        self, fn: Callable[..., Any], names: dict[int, str]
    ) -> tuple[Contents | None, dict[int, str]]:
        device, outcomes = self._device, self._outcome
        step = device.session.open_step(Step, self._name, device.name, None, foreground=False)
        step.is_background = False
        step.skip_advice()
        step.mark_as_ours()

        def finish(result: Any = None, error: BaseException | None = None, **_: bool) -> None:
            outcomes.append((result, error))
            step.conclude(error=error)
            device.session.forget(step)

        job = Job(step, fn, (names, _room(), VALUE_SECONDS), finish, False, raw=True)
        job.holder, job.on_message, job.skips_setups = self._worker, self._hear, True
        with CtrlCStops(step):
            device.start_or_fail(job)
            self._wait(step)
        result, error = outcomes.pop() if outcomes else (None, None)
        return result or (None, dict.fromkeys(names, self._explain(step, error)))

    def _hear(self, stage: saving.Stage) -> None:
        self._since, self._stage = time.monotonic(), stage
        self.jobs_done = self._worker.jobs_done + 1

    def _wait(self, step: Step) -> None:
        """A first Stop that came earlier was meant for something else, and costs no value."""
        owner = context.owner()
        level = owner.level if owner else Level.NONE
        while concurrent.futures.wait([step], 0.05).not_done:
            now = time.monotonic()
            if owner and (owner.level > level or owner.is_forced):
                # What is quick to save may still be, but a second Stop ends the wait.
                wait = 0 if owner.is_forced else max(1.0, step.grace_periods.grace)
                level, self._end = owner.level, min(self._end, now + wait)
                step.request_stop(Level.CANCEL, "saving it was stopped")
            if now >= min(self._end, self._since + self._stage.seconds + MARGIN_SECONDS):
                step.request_stop(Level.CANCEL, "its worker did not answer")
                return

    def _explain(self, step: Step, error: BaseException | None) -> str:
        where = f" while it read {self._stage.name}" if self._stage.name else ""
        if step.manager.is_cancelled:
            return f"{step.manager.reason}{where}"
        if isinstance(error, MemoryError):
            return saving.NO_MEMORY
        if self._worker.process.is_gone:
            return f"its worker {self._worker.process.describe_death()[0]}{where}"
        return summarize(error) if error else "its worker did not answer"


def _room() -> float:
    try:
        # Small values must not be refused only because the reserve is already touched.
        return max(memory.spare(), min(memory.pressure().room // 8, 16 << 20))
    except (OSError, ValueError):  # not Linux
        return math.inf
