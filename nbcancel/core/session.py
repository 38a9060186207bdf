"""A session: the root manager, the steps and the devices.

Invariant: a step is listed under the same lock that ``close()`` takes to refuse new ones, so a run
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

from . import ambient, clock, scope
from .deadline import Deadline, Patience
from .device import Device, Job
from .durations import Duration, parse_duration, parse_timeout
from .errors import Cancelled, SessionClosed
from .helpers import call_and_log
from .local import KernelDevice
from .manager import CancellationManager, Level, join
from .partial import PartialRun
from .step import Step
from .waiting import deliver_to

_S = TypeVar("_S", bound=Step)

HISTORY_LENGTH = 1000
MOST_UNFINISHED = 200_000
# How many errors of background steps are kept for a later wait, each with its frames' variables.
KEPT_ERRORS = 20
# How long close() waits for forced work before it reports that work and returns.
_CLOSE_MARGIN = 1.5


class BaseSession:
    """The part of ``nbcancel.Session`` that needs no other process. Any thread may use it."""

    def __init__(
        self, timeout: Duration | None = None, *, grace: Duration = 2, shield_limit: Duration = 60
    ) -> None:
        self._timeout = parse_timeout(timeout)
        self._patience = Patience(parse_duration(grace), parse_duration(shield_limit))
        self._root = CancellationManager()
        self._lock = threading.RLock()
        self._ids = itertools.count(1)
        self._active: dict[int, Step] = {}
        self._history: OrderedDict[int, Step] = OrderedDict()
        self._with_errors: deque[int] = deque()
        self._devices: dict[str, Device] = {"kernel": KernelDevice()}
        # Called on any thread when a step or a device has changed. They must not block.
        self._listeners: list[Callable[[], None]] = []
        self._closed = False

    @property
    def closed(self) -> bool:
        return self._closed

    @property
    def steps(self) -> list[Step]:
        """The unfinished steps and the last 1,000 finished ones, oldest first."""
        deliver_to(sys._getframe(1))
        with self._lock:
            steps = [*self._history.values(), *self._active.values()]
        steps = [(step._original and step._original()) or step for step in steps]
        return sorted(steps, key=lambda step: step.id)

    def step(self, step_id: int) -> Step:
        """The step with this id."""
        deliver_to(sys._getframe(1))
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
        return self._run_to_end(target, Job(step, fn, args, step._end, True))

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
        self._dispatch(target, Job(step, fn, args, step._end, False))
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
        results: list[Any] = self._run_to_end(target, Job(step, fn, (), step._end, True, items))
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
        step._prepare(target, generator_fn, args)
        return step

    def cancel_all(self, force: bool = False) -> None:
        """Ask every step but the caller's own to stop, without waiting."""
        deliver_to(sys._getframe(1))
        # Those that wait go first, or they would start in the places of those that run.
        for step in sorted(self._other_steps(), key=Step.running):
            step.cancel(force)

    def close(self) -> None:
        """Cancel every step but the caller's own, wait a bounded time, and end the workers."""
        with self._lock:
            first, self._closed = not self._closed, True
        others = self._other_steps()
        for step in others:
            step.manager._follow(self._root)
        reason = "the session was closed"
        self._root._escalate(Level.CANCEL, reason)
        deadline = Deadline(self._root, 0, self._patience, reason) if others else None
        try:
            self._wait_bounded(others)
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

    def _device(self, name: str) -> Device:
        if name not in self._devices:
            raise ValueError(f"unknown device {name!r}; choose from: {', '.join(self._devices)}")
        return self._devices[name]

    def _release(self) -> None:
        for device in list(self._devices.values()):
            call_and_log(device.close)
        scope.release_signal()
        clock.tidy()
        self._changed()

    def _check_open(self) -> None:
        if self._closed:
            raise SessionClosed("this session has been closed; make a new one")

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
        self._check_open()
        if not callable(fn):
            raise TypeError(f"a step needs a callable, but got {fn!r}: pass f, not f()")
        if not foreground:
            deliver_to(sys._getframe(2))
        caller = ambient.live().step
        # The cell has the default already, or a deadline that was chosen to replace it.
        default = None if foreground and caller and caller._is_cell else self._timeout
        seconds = default if timeout is None else parse_timeout(timeout)
        target = self._device(device)
        name = str(getattr(fn, "__name__", type(fn).__name__) if name is None else name)
        return target, self._open_step(kind, name, target.name, seconds, foreground=foreground)

    def _open_step(
        self, kind: type[_S], name: str, device: str, seconds: float | None, *, foreground: bool
    ) -> _S:
        """A pending step. A foreground one is cancelled with whatever is current here."""
        layer = ambient.live()
        manager = join(ambient.owner() if foreground else layer.chosen)
        with self._lock:
            self._check_open()
            if not foreground and len(self._active) >= MOST_UNFINISHED:
                raise RuntimeError(
                    f"{name} was not started, as {MOST_UNFINISHED:,} steps are unfinished already: "
                    "wait for some, cancel them, or use map, which is one step"
                )
            caller = layer.step if foreground else None
            step = kind(next(self._ids), name, device, manager, self._patience, caller)
            step._background = not foreground
            step._on_change = self._changed
            step._retire = self._retire
            if layer.step:
                step._outlet = layer.step._outlet
            self._active[step.id] = step
        manager._watch(step._notice_stop)
        if seconds:
            step._set_deadline(seconds)
        self._changed()
        return step

    def _dispatch(self, device: Device, job: Job) -> None:
        try:
            device.start(job)
        except Exception as error:
            job.finish(error=error)

    def _run_to_end(self, device: Device, job: Job) -> Any:
        step, owner, caller = job.step, ambient.owner(), job.step._caller
        try:
            if caller:
                caller._callees += 1
            try:
                self._dispatch(device, job)
            finally:
                if caller:
                    caller._callees -= 1
            if step._outcome == "done":
                return concurrent.futures.Future.result(step)
            step._wait()
        except Cancelled:
            pass
        except KeyboardInterrupt:
            _stop_for_ctrl_c(step)
            raise
        if owner and owner.is_cancelled and step.state != "done":
            cause = step._work_error
            error = scope.cancellation(owner)
            raise error.with_traceback(cause.__traceback__ if cause else None) from None
        if type(step._work_error) is KeyboardInterrupt:
            raise step._work_error
        try:
            return step.result()
        finally:
            del step, job

    def _retire(self, step: Step, holds_nothing: bool) -> None:
        record = step._record(holds_nothing)
        with self._lock:
            del self._active[step.id]
            self._history[step.id] = record
            if len(self._history) > HISTORY_LENGTH:
                self._history.popitem(last=False)
            if record is step and not holds_nothing:
                self._with_errors.append(step.id)
                if len(self._with_errors) > KEPT_ERRORS:
                    oldest = self._with_errors.popleft()
                    if kept := self._history.get(oldest):
                        self._history[oldest] = kept._without_objects()

    def _forget(self, step: Step) -> None:
        with self._lock:
            self._history.pop(step.id, None)

    def _latest_steps(self, most_ended: int) -> tuple[list[Step], list[Step]]:
        """The unfinished steps, oldest first, and those that ended last, newest first."""
        with self._lock:
            ended = itertools.islice(reversed(self._history.values()), most_ended)
            return list(self._active.values()), list(ended)

    def _changed(self) -> None:
        for listener in self._listeners:
            call_and_log(listener)

    def _unfinished(self) -> list[Step]:
        with self._lock:
            return list(self._active.values())

    def _other_steps(self) -> list[Step]:
        me = ambient.live().step
        mine = set(me._lineage()) if me else set()
        return [step for step in self._unfinished() if step not in mine]

    def _wait_bounded(self, steps: list[Step]) -> None:
        began = time.monotonic()
        limit = self._patience.grace
        while concurrent.futures.wait(steps, 0.05).not_done:
            steps = [step for step in steps if not step.done()]
            waited = time.monotonic() - began
            if any(step._is_shielded for step in steps):
                limit = max(limit, min(waited, self._patience.shield_limit))
            if waited > limit + _CLOSE_MARGIN:
                for step in steps:
                    step._note(f"{step._title} did not stop, and is no longer waited for.")
                return


def _stop_for_ctrl_c(step: Step) -> None:
    """In a script, Ctrl-C lands in the wait: give it the meaning that Stop has in a notebook."""
    while not step.done():
        try:
            level = Level(min(step.manager._level + 1, Level.BREAK_SHIELD))
            step._stop(level, "interrupted by Ctrl-C")
            concurrent.futures.wait([step])
        except KeyboardInterrupt:
            continue
