"""A step: one unit of work, as a future.

Invariant: a step ends exactly once, and only when its work has stopped or has been reported as
left behind. Until then a cancel shows as ``cancelling``.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import queue
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

from nbcancel._util import clock
from nbcancel.cancel import (
    PRESS_SECONDS,
    CancellationManager,
    Cancelled,
    Deadline,
    DeadlineExceeded,
    DeviceLost,
    Expired,
    GracePeriods,
    Level,
    Presses,
    Scope,
    StepCancelled,
    cancellation,
    context,
    describe_reason,
    is_task_cancellation,
    summarize,
    without_our_frames,
)

from .outlet import Outlet

if TYPE_CHECKING:
    from .activity import Activity

State = Literal[
    "pending", "running", "cancelling", "done", "failed", "cancelled", "timed_out", "lost"
]


class Step(concurrent.futures.Future[Any]):
    """A cell or a function call. Sessions make steps; any thread may use them."""

    __module__ = "nbcancel"

    # While it runs: its scope in this process, or how to ask the worker that has it.
    scope: Scope | None = None
    inquire: Callable[[bool], Activity] | None = None

    def __init__(
        self,
        step_id: int,
        name: str,
        device: str,
        manager: CancellationManager,
        patience: GracePeriods,
        caller: Step | None = None,
    ) -> None:
        super().__init__()
        self.id = step_id
        self.name = name
        self.device = device
        self.manager = manager
        #: Items done and their total, from ``track`` or a tqdm bar.
        self.progress: tuple[float, float | None] | None = None
        #: What nbcancel has told the user about this step.
        self.notes: list[str] = []
        #: A background cell's values that would have overwritten newer ones in the notebook.
        self.withheld: dict[str, Any] = {}
        #: What a cell had bound or changed when it was abandoned for being stuck.
        self.salvaged: Mapping[str, Any] = {}
        self.grace_periods = patience
        # The step that is blocked in `run` or `map` on this one; None for a background step.
        self.caller = caller
        self.callees = 0
        self.is_background = False
        self.is_cell = False
        self.was_read = False
        self.deadline_is_chosen = False
        self.outlet = Outlet()
        self._on_change: Callable[[], None] | None = None
        self._retire: Callable[[Step, bool], None] = lambda step, holds_nothing: None
        self.force_advice: Callable[[], str] = lambda: "Press Stop again to force it."
        self._guard = threading.RLock()
        self._started: float | None = None
        self._ended: float | None = None
        self._outcome: State | None = None
        self.summary = ""
        self.deadline: Deadline | None = None
        self._shields: set[object] = set()
        self._bells: set[queue.SimpleQueue[None]] = set()
        self.work_error: BaseException | None = None
        self._stop_noticed = False
        self._original: weakref.ref[Step] | None = None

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

    def cancel(self, force: bool = False) -> bool:
        """Ask the step to stop, without waiting. False if it had already ended some other way.

        ``force`` interrupts clean-up code, breaks shields, and ends a worker that is stuck.
        """
        self.request_stop(Level.BREAK_SHIELD if force else Level.CANCEL, "cancelled by request")
        return self._outcome in (None, "cancelled")

    def running(self) -> bool:
        return self._started is not None and self._outcome is None

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the step, and return its result or raise its error.

        ``timeout`` limits only the wait. Stopping the caller stops this step too.
        """
        error = self.exception(timeout)
        if error is None:
            return super().result()
        try:
            raise error
        finally:
            del error, self  # the traceback must not keep the step, and so itself, alive

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self.wait_until_ended(timeout)
        self.was_read = True
        if self.cancelled():
            asked = self.manager.is_cancelled
            why = describe_reason(self.manager) if asked else self.summary
            raise StepCancelled(f"{self.title} was cancelled: {why}") from self.work_error
        return super().exception()

    def __await__(self) -> Generator[Any, None, Any]:
        from .awaiting import await_step  # imports asyncio

        return await_step(self).__await__()

    def __repr__(self) -> str:
        return f"<Step {self.id} {self.name!r} on {self.device}: {self.state}>"

    @property
    def title(self) -> str:
        return f'step {self.id} ("{self.name}")'

    @property
    def is_shielded(self) -> bool:
        return bool(self._shields) and self.manager.level < Level.BREAK_SHIELD

    def lineage(self) -> Iterator[Step]:
        step: Step | None = self
        while step is not None:
            yield step
            step = step.caller

    def set_shielded(self, key: object, shielded: bool) -> None:
        if shielded:
            self._shields.add(key)
        else:
            self._shields.discard(key)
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
        deadline, chosen = self.deadline, self.deadline_is_chosen
        try:
            yield
        finally:
            self.deadline_is_chosen = chosen
            if deadline is None:
                self.set_deadline(None)
            elif deadline is not self.deadline:
                self.set_deadline(deadline.when - time.monotonic(), deadline.reason)

    def note(self, text: str) -> None:
        """Tell the user something, in the step's cell and in the panel."""
        self.notes.append(text)
        self.outlet.write("stderr", f"nbcancel: {text}\n")
        self.notify()

    def how_to_take(self, values: str) -> str:
        """A line to paste, which must work although ``%load_ext`` has imported nothing."""
        mapping = f"nbcancel.get_session().step({self.id}).{values}"
        return f"To take them, run:\n  import nbcancel; globals().update({mapping})"

    def announce(self, activity: Activity) -> None:
        """In a worker, say what comes next: native code may leave no later chance."""

    def notify(self) -> None:
        if on_change := self._on_change:
            on_change()

    def mark_started(self) -> None:
        if self._started is None and self._outcome is None:
            self._started = time.monotonic()
            self.notify()

    def request_stop(self, level: Level, reason: object) -> None:
        if self._outcome is None:
            self.manager.escalate(level, reason)

    def press_ctrl_c(self) -> None:
        """In a script, give Ctrl-C the meaning that Stop has in a notebook."""
        presses = Presses(apart=0)
        presses.count(self.manager.level)
        self.request_stop(presses.level, "interrupted by Ctrl-C")

    def skip_advice(self) -> None:
        """Do not tell the user, after a cancel, what a second Stop would do."""
        self._stop_noticed = True

    def is_shielded_by(self, key: object) -> bool:
        return key in self._shields

    def lose(self, why: str) -> None:
        """End it as lost, in a process that no longer has the thread which was at work on it."""
        self._guard = threading.RLock()
        self.conclude(error=DeviceLost(why))

    def _notice_stop(self) -> None:
        if not self._stop_noticed and not isinstance(self.manager.reason, Expired):
            clock.call_later(PRESS_SECONDS, self._advise)
        self._stop_noticed = True
        self.notify()

    def _advise(self) -> None:
        if self._outcome or self.callees or self.manager.level is Level.BREAK_SHIELD:
            return
        if self.is_shielded:
            self.note(
                f"{self.title} is inside shield() and stops when that block ends. "
                "A third Stop, or Force stop, breaks the shield."
            )
        elif not self.manager.is_forced:
            self.note(f"{self.title} has not stopped yet. {self.force_advice()}")

    def conclude(
        self, result: Any = None, error: BaseException | None = None, *, got_away: bool = False
    ) -> None:
        """Record how the work ended. A cancel outranks its result, unless it ``got_away``."""
        with self._guard:
            if self._outcome:
                return
            outcome, public_error = self._judge(error, got_away)
            self._ended = time.monotonic()
            self.summary = summarize(public_error) if public_error else ""
            self._outcome = outcome
            if self.deadline:
                self.deadline.lift()
        self.manager.unwatch(self._notice_stop)
        self.manager.detach()
        self._retire(self, result is None and outcome == "done")
        self.notify()
        self._on_change = self.caller = self.scope = self.inquire = None
        self.force_advice = str
        if outcome == "cancelled":
            self.work_error = public_error
            super().cancel()
            self.set_running_or_notify_cancel()
        elif public_error is not None:
            self.set_exception(public_error)
        else:
            self.set_result(result)
        for bell in list(self._bells):
            bell.put(None)

    def _judge(
        self, error: BaseException | None, got_away: bool
    ) -> tuple[State, BaseException | None]:
        if isinstance(error, DeviceLost) and not self.manager.is_cancelled:
            return "lost", error
        interrupted = isinstance(error, KeyboardInterrupt) or is_task_cancellation(error)
        if not interrupted and (got_away or not self.manager.is_cancelled):
            return ("done", None) if error is None else ("failed", error)
        error = error and without_our_frames(error)
        if not isinstance(self.manager.reason, Expired):
            return "cancelled", error or Cancelled(describe_reason(self.manager))
        late = DeadlineExceeded(f"{self.title} {self.manager.reason}")
        late.__cause__ = error
        return "timed_out", late

    def wait_until_ended(self, timeout: float | None = None) -> None:
        """Block until the step has ended, passing the caller's Stop on to it."""
        if self.done():
            return
        me = context.live().step
        if me is not None and timeout is None and self in me.lineage():
            raise RuntimeError(f"{self.title} cannot wait for itself")
        end = None if timeout is None else time.monotonic() + timeout
        owner = context.owner()
        bell: queue.SimpleQueue[None] = queue.SimpleQueue()

        def pass_on() -> None:
            self.stop_with(owner)
            bell.put(None)

        self._bells.add(bell)
        with self.awaited_by(owner, pass_on):
            try:
                while not self.done() and not (owner and self.outlasts(owner)):
                    bell.get(timeout=None if end is None else max(0.0, end - time.monotonic()))
            except queue.Empty:
                raise TimeoutError(f"{self.title} is still {self.state}") from None
            finally:
                self._bells.discard(bell)
        if owner and owner.is_cancelled:
            raise cancellation(owner) from None

    def stop_with(self, waiter: CancellationManager | None) -> None:
        if waiter and not self.outlasts(waiter):
            self.request_stop(waiter.level, waiter.reason)

    def outlasts(self, waiter: CancellationManager) -> bool:
        """A background step has its own clock, so a waiter's deadline ends only the wait."""
        return self.is_background and isinstance(waiter.reason, Expired)

    @contextlib.contextmanager
    def awaited_by(
        self, owner: CancellationManager | None, on_cancel: Callable[[], None]
    ) -> Iterator[None]:
        waiter = context.live().step
        if waiter:
            waiter.callees += 1
        if owner:
            owner.watch(on_cancel)
        try:
            yield
        finally:
            if owner:
                owner.unwatch(on_cancel)
            if waiter:
                waiter.callees -= 1

    def _record(self, holds_nothing: bool) -> Step:
        """What the session remembers of an ended step: all but the objects it would keep alive."""
        if holds_nothing or (self.is_background and self._outcome not in ("done", "cancelled")):
            return self
        return self._without_objects()

    def _without_objects(self) -> Step:
        record = Step(self.id, self.name, self.device, self.manager, self.grace_periods)
        for name in ("progress", "notes", "salvaged", "_started", "_ended", "_outcome", "summary"):
            setattr(record, name, getattr(self, name))
        record.is_background, record.was_read = self.is_background, self.was_read
        record.withheld = self.withheld  # they arrive later, and are nowhere else
        record._original = weakref.ref(self)
        if self._outcome == "cancelled":
            concurrent.futures.Future.cancel(record)
            record.set_running_or_notify_cancel()
        else:
            what = f"its error ({self.summary})" if self.summary else "its result"
            record.set_exception(
                RuntimeError(f"{self.title} has ended, and {what} went with the last reference")
            )
        return record
