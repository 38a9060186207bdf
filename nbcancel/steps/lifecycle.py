"""A step's life from its start to its end: the interface that the other layers use.

A step ends exactly once, and only when its work has stopped or has been reported as left behind.
Until then a cancel shows as ``cancelling``.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, cast

from nbcancel import cancel
from nbcancel._util import clock, debug
from nbcancel.cancel import (
    CancellationManager,
    Deadline,
    Expired,
    GracePeriods,
    Level,
    Scope,
    presses,
)

from .activity import Activity, of_scope
from .countdown import Countdown
from .messages import StepMessages

State = Literal[
    "pending", "running", "cancelling", "done", "failed", "cancelled", "timed_out", "lost"
]


class StepLifecycle(StepMessages, concurrent.futures.Future[Any]):
    """The inside of a ``Step``. Whoever runs one calls ``mark_started`` and then ``conclude``."""

    is_cell = False
    #: Whether it is a cell that can be forced out of native code in the kernel.
    is_guarded = False
    #: Whether its own thread in this process has got the cancel, once that is known.
    has_responded: bool | None = None
    #: While it runs: its scope in this process, or how to ask the worker that has it.
    scope: Scope | None = None
    inquire: Callable[[bool], Activity] | None = None
    deadline: Deadline | None = None
    #: Whether a magic has set the deadline, in place of the session's default.
    deadline_is_chosen = False
    #: Once it has ended: its error in one line, and the error that a cancel raised in the work.
    summary = ""
    work_error: BaseException | None = None
    #: What a plain cell ends with, whatever else happens, because the kernel was lost under it.
    crash: BaseException | None = None

    _started: float | None = None
    _ended: float | None = None
    _outcome: State | None = None
    _stop_noticed = False
    _countdown: Countdown | None = None
    _last_inquire: Callable[[bool], Activity] | None = None
    _on_change: Callable[[], None] | None = None
    _on_end: Callable[[Any, bool], None] | None = None

    def __init__(
        self,
        step_id: int,
        name: str,
        device: str,
        manager: CancellationManager,
        grace_periods: GracePeriods,
        caller: StepLifecycle | None = None,
    ) -> None:
        super().__init__()
        self.id = step_id
        self.name = name
        self.device = device
        self.manager = manager
        self.opened_at = time.monotonic()
        #: Items done and their total, from ``track`` or a tqdm bar.
        self.progress: tuple[float, float | None] | None = None
        #: What nbcancel has told the user about this step.
        self.notes: list[str] = []
        #: A background cell's values that would have overwritten newer ones in the notebook.
        self.withheld: dict[str, Any] = {}
        #: What a cell had bound or changed when it was abandoned for being stuck.
        self.salvaged: Mapping[str, Any] = {}
        self.grace_periods = grace_periods
        #: The step that is blocked in `run` or `map` on this one; None for a background step.
        self.caller = caller
        #: What a force would do, for the advice after a first Stop.
        self.force_advice: Callable[[], str] = str
        self._guard = threading.RLock()
        self._shields: set[object] = set()
        self._wakeups: set[queue.SimpleQueue[None]] = set()

    @property
    def state(self) -> State:
        """``pending``, ``running`` or ``cancelling``, then one of the five ways to end."""
        if self._outcome:
            return self._outcome
        if self.manager.is_cancelled:
            return "cancelling"
        return "pending" if self._started is None else "running"

    @property
    def elapsed(self) -> float:
        """Seconds that the step has run."""
        if self._started is None:
            return 0.0
        return (self._ended or time.monotonic()) - self._started

    @property
    def is_shielded(self) -> bool:
        return bool(self._shields) and self.manager.level < Level.BREAK_SHIELD

    @property
    def seconds_to_force(self) -> float | None:
        """Until the force that stands in for a second Stop, if one is coming."""
        countdown = self._countdown
        return countdown.due - time.monotonic() if countdown and countdown.is_needed() else None

    def report_to(self, on_change: Callable[[], None], on_end: Callable[[Any, bool], None]) -> None:
        """Tell a session of each change. ``on_end`` gets the step, and whether it holds nothing."""
        self._on_change, self._on_end = on_change, on_end

    def watch_for_stop(self) -> None:
        """From now on show a cancel in the panels, and give advice if it is not enough."""
        self.manager.watch(self._notice_stop)

    def activity(self, with_children: bool) -> Activity:
        """What it is doing just now. Any thread may call this, and it does not wait."""
        if inquire := self.inquire:
            return inquire(with_children)
        if self.is_cell and self.device != "kernel":
            return Activity("waiting for the worker, or moving variables")
        seen = of_scope(scope, with_children) if (scope := self.scope) else Activity()
        return seen._replace(has_responded=self.has_responded)

    def lineage(self) -> Iterator[StepLifecycle]:
        """This step, the one that waits for it, and so on."""
        step: StepLifecycle | None = self
        while step is not None:
            yield step
            step = step.caller

    def set_shielded(self, key: object, shielded: bool) -> None:
        """Note that the shield called ``key`` has gone up or down."""
        if shielded:
            self._shields.add(key)
        else:
            self._shields.discard(key)
        self._advise_anew()
        self.notify()

    def set_responded(self, has_responded: bool) -> None:
        """Say at once whether the work is Python's again, as it may take the GIL for good next."""
        self.has_responded = has_responded
        self.announce(Activity(has_responded=has_responded))
        self._advise_anew()
        self.notify()

    def set_deadline(self, seconds: float | None, reason: str = "") -> None:
        """Replace the deadline, unless it is too late for that."""
        with self._guard:
            if self._outcome or isinstance(self.manager.reason, Expired):
                return
            if self.deadline:
                self.deadline.lift()
                self.deadline = None
            if seconds is not None:
                self.deadline = Deadline(
                    self.manager, seconds, self.grace_periods, reason, background=self.is_background
                )

    def choose_deadline(self, seconds: float | None) -> None:
        """A magic's deadline replaces the default, but can only shorten another magic's."""
        outer = self.deadline if self.deadline_is_chosen else None
        self.deadline_is_chosen = True
        if outer is None or (seconds and time.monotonic() + seconds < outer.when):
            self.set_deadline(seconds)

    @contextlib.contextmanager
    def own_deadline_afterwards(self) -> Iterator[None]:
        """A block that may choose a deadline of its own."""
        deadline, chosen = self.deadline, self.deadline_is_chosen
        try:
            yield
        finally:
            self.deadline_is_chosen = chosen
            if deadline is None:
                self.set_deadline(None)
            elif deadline is not self.deadline:
                self.set_deadline(deadline.when - time.monotonic(), deadline.reason)

    def announce(self, activity: Activity) -> None:
        """In a worker, say what comes next: native code may leave no later chance."""

    def notify(self) -> None:
        """Have the panels show a change."""
        if on_change := self._on_change:
            on_change()

    def mark_started(self) -> None:
        if self._started is None and self._outcome is None:
            self._started = time.monotonic()
            self.notify()

    def request_stop(self, level: Level, reason: object) -> None:
        """Raise its manager's level, unless it has ended."""
        if self._outcome is None:
            self.manager.escalate(level, reason)
            self._count_down(reason)  # the manager keeps only its first

    def press_ctrl_c(self) -> None:
        """In a script, give Ctrl-C the meaning that Stop has in a notebook."""
        presses = cancel.Presses(apart=0)
        presses.count(self.manager.level)
        self.request_stop(presses.level, "interrupted by Ctrl-C")

    def is_shielded_by(self, key: object) -> bool:
        return key in self._shields

    def lose(self, why: str) -> None:
        """End it as lost, in a process that no longer has the thread which was at work on it."""
        self._guard = threading.RLock()
        self.conclude(error=cancel.DeviceLost(why))

    def _notice_stop(self) -> None:
        if not self._stop_noticed and not isinstance(self.manager.reason, Expired):
            clock.call_later(cancel.PRESS_SECONDS, self._begin_advising)
        self._stop_noticed = True
        self._advise_anew()
        self._count_down(self.manager.reason)
        debug("step %d is asked to stop: %s", self.id, self.manager.level.name)
        self.notify()

    def _count_down(self, reason: object) -> None:
        if isinstance(reason, presses.OnlyPress) and not (self._countdown or self._outcome):
            self._last_inquire = self.inquire
            force = functools.partial(self.request_stop, Level.FORCE, reason)
            self._countdown = Countdown(reason.force_at, self._needs_force, force, self._tell)

    def _needs_force(self) -> bool:
        """Those that it waits for count down for themselves."""
        if self._outcome or self.callees or self.is_shielded or self.manager.is_forced:
            return False
        # A worker's last word holds while its results are brought in.
        if inquire := self.inquire or self._last_inquire:
            self._last_inquire = inquire
            return not (self.has_responded or inquire(False).has_responded)
        can_be_forced = self.device != "kernel" or any(s.is_guarded for s in self.lineage())
        return can_be_forced and not self.has_responded

    def conclude(
        self, result: Any = None, error: BaseException | None = None, *, got_away: bool = False
    ) -> None:
        """Record how the work ended. A cancel outranks its result, unless it ``got_away``."""
        with self._guard:
            if self._outcome:
                return
            outcome, public_error = self._judge(error, got_away)
            self._ended = time.monotonic()
            self.summary = cancel.summarize(public_error) if public_error else ""
            self._outcome = outcome
            if self.deadline:
                self.deadline.lift()
        if self._countdown:
            self._countdown.end()
        self._advise()
        self.manager.unwatch(self._notice_stop)
        self.manager.detach()
        if outcome not in ("done", "failed"):
            debug("step %d on %s has ended: %s", self.id, self.device, outcome)
        if self._on_end:
            self._on_end(self, result is None and outcome == "done")
        self.notify()
        self._on_change = self.caller = self.scope = self.inquire = None
        self._countdown = self._last_inquire = None
        self.force_advice = str
        if outcome == "cancelled":
            self.work_error = public_error
            super().cancel()
            self.set_running_or_notify_cancel()
        elif public_error is not None:
            self.set_exception(public_error)
        else:
            self.set_result(result)
        for wakeup in list(self._wakeups):
            wakeup.put(None)

    def _judge(
        self, error: BaseException | None, got_away: bool
    ) -> tuple[State, BaseException | None]:
        if self.crash:
            return "failed", self.crash
        if isinstance(error, cancel.DeviceLost) and not self.manager.is_cancelled:
            return "lost", error
        if not cancel.tasks.is_cancellation(error) and (got_away or not self.manager.is_cancelled):
            return ("done", None) if error is None else ("failed", error)
        error = error and cancel.frames.without_our_frames(error)
        if not isinstance(self.manager.reason, Expired):
            return "cancelled", error or cancel.Cancelled(cancel.describe_reason(self.manager))
        late = cancel.DeadlineExceeded(f"{self.title} {self.manager.reason}")
        late.__cause__ = error
        return "timed_out", late


def _note_response(scope: Scope, stack: object) -> None:
    """A cancel has reached a scope. A thread that a step has started does not speak for it."""
    step = cast("StepLifecycle | None", scope.step)
    for each in step.lineage() if step else ():
        own = each.scope
        if own and own.thread_id == scope.thread_id and each.manager.is_cancelled:
            each.set_responded(True)


cancel.deliveries.on_delivered.append(_note_response)
