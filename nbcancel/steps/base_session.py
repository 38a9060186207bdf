"""A session: the root manager, the steps and the devices.

A step is listed under the same lock that ``close()`` takes to refuse new ones, so a run
that races with it is either refused or cancelled. Only ``close()`` cancels the root manager, so
steps are tied to it only then, which keeps a call cheap.
"""

from __future__ import annotations

import concurrent.futures
import itertools
import sys
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

from nbcancel import _util, cancel
from nbcancel._util import Duration, Participant, Recovery, Stage, parse_duration, parse_timeout
from nbcancel.cancel import CancellationManager, Cancelled, Deadline, GracePeriods, Level, context

from .device import Device, Job
from .kernel_device import KernelDevice
from .partial_run import PartialRun
from .step import Step, current_step

_S = TypeVar("_S", bound=Step)

HISTORY_LENGTH = 1000
MOST_UNFINISHED = 200_000
# How many errors of background steps are kept for a later wait, each with its frames' variables.
KEPT_ERRORS = 20
# How long close() waits for forced work before it reports that work and returns.
_CLOSE_MARGIN = 1.5


class BaseSession(Participant):
    """The part of ``nbcancel.Session`` that needs no other process. Any thread may use it.

    The methods after ``__repr__`` are for nbcancel itself.
    """

    second_stage = Stage.PLUMBING  # the ids must go on before loading the variables takes one

    def __init__(
        self, timeout: Duration | None = None, *, grace: Duration = 2, shield_limit: Duration = 60
    ) -> None:
        self.default_timeout = parse_timeout(timeout)
        self.grace_periods = GracePeriods(parse_duration(grace), parse_duration(shield_limit))
        self._root = CancellationManager()
        self._lock = threading.RLock()
        self._ids = itertools.count(1)
        self._query_ids = itertools.count(-1, -1)  # so that they leave no gaps among the others
        self._active: dict[int, Step] = {}
        self._history: OrderedDict[int, Step] = OrderedDict()
        self._with_errors: deque[int] = deque()
        self.devices_by_name: dict[str, Device] = {"kernel": KernelDevice()}
        self._listeners: list[Callable[[], None]] = []
        self._closed = False
        _util.participants.add(self)

    @property
    def closed(self) -> bool:
        return self._closed

    @property
    def steps(self) -> list[Step]:
        """The unfinished steps and the last 1,000 finished ones, oldest first."""
        cancel.deliver_to(sys._getframe(1))
        with self._lock:
            steps = [*self._history.values(), *self._active.values()]
        steps = [step.original() for step in steps if not step.is_query]
        return sorted(steps, key=lambda step: step.id)

    def step(self, step_id: int) -> Step:
        """The step with this id."""
        cancel.deliver_to(sys._getframe(1))
        steps = {step.id: step for step in self.steps}
        if step_id not in steps:
            latest = ", ".join(map(str, list(steps)[-20:])) or "none"
            raise ValueError(f"there is no step {step_id!r}; the latest are: {latest}")
        return steps[step_id]

    def run(
        self,
        fn: Callable[..., Any],
        /,
        *args: Any,
        timeout: Duration | None = None,
        device: str = "kernel",
        name: str | None = None,
    ) -> Any:
        """Call ``fn(*args)`` as a step and return its result. ``kernel`` uses this thread."""
        target, step = self._plan(Step, fn, timeout, device, name, foreground=True)
        return self.run_to_end(target, Job(step, fn, args, step.conclude, True))

    def submit(
        self,
        fn: Callable[..., Any],
        /,
        *args: Any,
        timeout: Duration | None = None,
        device: str = "kernel",
        name: str | None = None,
    ) -> Step:
        """Start ``fn(*args)`` in the background. ``kernel`` uses a thread of its own."""
        target, step = self._plan(Step, fn, timeout, device, name, foreground=False)
        target.start_or_fail(Job(step, fn, args, step.conclude, False))
        return step

    def map(
        self,
        fn: Callable[[Any], Any],
        items: Iterable[Any],
        timeout: Duration | None = None,
        device: str = "cpu",
        name: str | None = None,
    ) -> list[Any]:
        """``fn`` of each item, in order, as one step. The first error ends the rest."""
        items = list(items)
        target, step = self._plan(Step, fn, timeout, device, name, foreground=True)
        results: list[Any] = self.run_to_end(target, Job(step, fn, (), step.conclude, True, items))
        return results

    def partial_run(
        self,
        generator_fn: Callable[..., Any],
        /,
        *args: Any,
        timeout: Duration | None = None,
        device: str = "kernel",
        name: str | None = None,
    ) -> PartialRun:
        """Make one step of a generator; each ``send`` runs it to its next ``yield``."""
        target, step = self._plan(PartialRun, generator_fn, timeout, device, name, foreground=False)
        step.prepare(target, generator_fn, args)
        return step

    def cancel_all(self, force: bool = False) -> None:
        """Ask every step but the caller's own to stop, without waiting."""
        cancel.deliver_to(sys._getframe(1))
        # Those that wait go first, or they would start in the places of those that run.
        for step in sorted(self.other_steps(), key=Step.running):
            step.cancel(force)

    def close(self) -> None:
        """Cancel every step but the caller's own, wait a bounded time, and end the workers."""
        with self._lock:
            first, self._closed = not self._closed, True
        others = self.other_steps()
        for step in others:
            step.manager.follow(self._root)
        reason = "the session was closed"
        self._root.escalate(Level.CANCEL, reason)
        deadline = Deadline(self._root, 0, self.grace_periods, reason) if others else None
        try:
            self.wait_bounded(others)
        finally:
            if deadline:
                deadline.lift()
            if first:
                self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"with {len(self._active)} unfinished steps"
        return f"<Session {state}>"

    def add_listener(self, listener: Callable[[], None]) -> None:
        """Have it called, on any thread, when a step or a device has changed. It must not block."""
        self._listeners.append(listener)

    def after_fork(self, is_snapshot: bool) -> None:
        self._lock = threading.RLock()

    def losses(self, recovery: Recovery) -> list[_util.Loss]:
        background = (step for step in self.unfinished_steps() if step.is_background)
        steps = background if recovery.restarts else self._steps_on_threads(recovery)
        return [_util.Loss(step.title, "Run it again.") for step in steps]

    def before_recovery(self, recovery: Recovery) -> None:
        if recovery.restarts:
            next_id = max(next(self._ids), recovery.carried.get("next_step", 0))
            recovery.carried["next_step"] = next_id
            _util.debug("the restart ends steps %s", list(self._active))

    def after_recovery(self, recovery: Recovery) -> None:
        if recovery.restarts:
            self._ids = itertools.count(max(next(self._ids), recovery.carried["next_step"]))
        elif recovery.stage is Stage.NOTEBOOK:
            cause = f"ran on a thread, which ended when {recovery.step_title} crashed or was forced"
            for step in self._steps_on_threads(recovery):
                step.lose(f"{step.title} {cause}")

    def _steps_on_threads(self, recovery: Recovery) -> list[Step]:
        steps = (step for step in self.unfinished_steps() if step.has_own_thread)
        return [step for step in steps if not (step.is_cell and step.id == recovery.step_id)]

    def find_device(self, name: str) -> Device:
        if name not in self.devices_by_name:
            choices = ", ".join(self.devices_by_name)
            raise ValueError(f"unknown device {name!r}; choose from: {choices}")
        return self.devices_by_name[name]

    def _release(self) -> None:
        for device in list(self.devices_by_name.values()):
            _util.call_and_log(device.close)
        cancel.deliveries.release_signal()
        _util.clock.tidy()
        self.notify()

    def check_open(self) -> None:
        if self._closed:
            raise cancel.SessionClosed("this session has been closed; make a new one")

    def _plan(
        self,
        kind: type[_S],
        fn: object,
        timeout: Duration | None,
        device: str,
        name: str | None,
        *,
        foreground: bool,
    ) -> tuple[Device, _S]:
        self.check_open()
        if not callable(fn):
            raise TypeError(f"a step needs a callable, but got {fn!r}: pass f, not f()")
        if not foreground:
            cancel.deliver_to(sys._getframe(2))
        caller = current_step()
        # The cell has the default already, or a deadline that was chosen to replace it.
        default = None if foreground and caller and caller.is_cell else self.default_timeout
        seconds = default if timeout is None else parse_timeout(timeout)
        target = self.find_device(device)
        name = str(getattr(fn, "__name__", type(fn).__name__) if name is None else name)
        return target, self.open_step(kind, name, target.name, seconds, foreground=foreground)

    def open_step(
        self,
        kind: type[_S],
        name: str,
        device: str,
        seconds: float | None,
        *,
        foreground: bool,
        is_query: bool = False,
    ) -> _S:
        """A pending step. A foreground one is cancelled with whatever is current here."""
        starter = current_step()
        manager = cancel.join(context.owner() if foreground else context.live().chosen)
        with self._lock:
            self.check_open()
            if not foreground and len(self._active) >= MOST_UNFINISHED:
                raise RuntimeError(
                    f"{name} was not started, as {MOST_UNFINISHED:,} steps are unfinished already: "
                    "wait for some, cancel them, or use map, which is one step"
                )
            caller = starter if foreground else None
            is_query |= caller is not None and caller.is_query
            step_id = next(self._query_ids if is_query else self._ids)
            step = kind(step_id, name, device, manager, self.grace_periods, caller)
            step.is_background, step.is_query = not foreground, is_query
            if caller and caller.is_query:
                step.notes = caller.notes
            if starter:
                step.outlet = starter.outlet
            step.report_to(self.notify, self._retire)
            self._active[step.id] = step
        step.watch_for_stop()
        if seconds:
            step.set_deadline(seconds)
        self.notify()
        return step

    def run_to_end(self, device: Device, job: Job) -> Any:
        """Start a foreground job, wait for it, and return its result or raise its error."""
        step, owner, caller = job.step, context.owner(), job.step.caller
        try:
            if caller:
                caller.callees += 1
            try:
                device.start_or_fail(job)
            finally:
                if caller:
                    caller.callees -= 1
            if step.state == "done":
                return concurrent.futures.Future.result(step)
            step.wait_until_ended()
        except Cancelled:
            pass
        except KeyboardInterrupt:
            _stop_for_ctrl_c(step)
            raise
        if owner and owner.is_cancelled and step.state != "done":
            cause = step.work_error
            error = cancel.cancellation(owner)
            raise error.with_traceback(cause.__traceback__ if cause else None) from None
        if type(step.work_error) is KeyboardInterrupt:
            raise step.work_error
        try:
            return step.result()
        finally:
            del step, job

    def _retire(self, step: Step, holds_nothing: bool) -> None:
        """Move an ended step to the history, without the objects that it would keep alive."""
        keeps_error = step.is_background and step.state not in ("done", "cancelled")
        record = step if holds_nothing or keeps_error else step.without_objects()
        with self._lock:
            del self._active[step.id]
            if step.is_query:
                return
            self._history[step.id] = record
            if len(self._history) > HISTORY_LENGTH:
                self._history.popitem(last=False)
            if record is step and not holds_nothing:
                self._with_errors.append(step.id)
                if len(self._with_errors) > KEPT_ERRORS:
                    oldest = self._with_errors.popleft()
                    if kept := self._history.get(oldest):
                        self._history[oldest] = kept.without_objects()

    def forget(self, step: Step) -> None:
        """Take an ended step out of the history."""
        with self._lock:
            self._history.pop(step.id, None)

    def latest_steps(self, most_ended: int) -> tuple[list[Step], list[Step]]:
        """The unfinished steps, oldest first, and the user's that ended last, newest first."""
        with self._lock:
            history = reversed(self._history.values())
            listed = (step for step in history if step.is_users_work)
            ended = itertools.islice(listed, most_ended)
            return [step for step in self._active.values() if not step.is_query], list(ended)

    def notify(self) -> None:
        for listener in self._listeners:
            _util.call_and_log(listener)

    def unfinished_steps(self) -> list[Step]:
        with self._lock:
            return list(self._active.values())

    def other_steps(self) -> list[Step]:
        """The unfinished steps, but for the caller's own and those that wait for it."""
        me = current_step()
        mine = set(me.lineage()) if me else set()
        return [step for step in self.unfinished_steps() if step not in mine]

    def wait_bounded(self, steps: list[Step]) -> None:
        """Wait for forced steps, and report those that do not stop."""
        began = time.monotonic()
        limit = self.grace_periods.grace
        while concurrent.futures.wait(steps, 0.05).not_done:
            steps = [step for step in steps if not step.done()]
            waited = time.monotonic() - began
            if any(step.is_shielded for step in steps):
                limit = max(limit, min(waited, self.grace_periods.shield_limit))
            if waited > limit + _CLOSE_MARGIN:
                for step in steps:
                    step.note(f"{step.title} did not stop, and is no longer waited for.")
                return


def _stop_for_ctrl_c(step: Step) -> None:
    """In a script, Ctrl-C lands in the wait: give it the meaning that Stop has in a notebook."""
    while not step.done():
        try:
            step.press_ctrl_c()
            concurrent.futures.wait([step])
        except KeyboardInterrupt:
            continue
