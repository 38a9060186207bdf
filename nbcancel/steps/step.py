"""A step: one unit of work, as a future whose waiters pass their own cancel on to it."""

from __future__ import annotations

import concurrent.futures
import contextlib
import queue
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any, cast

from nbcancel import cancel
from nbcancel.cancel import CancelState, Expired, Level, StepCancelled, context

from .lifecycle import StepLifecycle


class Step(StepLifecycle):
    """A cell or a function call. Sessions make steps; any thread may use them.

    The methods after ``__repr__``, and those of ``StepLifecycle``, are for nbcancel itself.
    """

    __module__ = "nbcancel"

    #: Whether a wait has told the user how it ended.
    was_read = False
    _original: weakref.ref[Step] | None = None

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
            why = cancel.describe_reason(self.manager) if asked else self.summary
            raise StepCancelled(f"{self.title} was cancelled: {why}") from self.work_error
        return super().exception()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._await().__await__()

    def __repr__(self) -> str:
        return f"<Step {self.id} {self.name!r} on {self.device}: {self.state}>"

    @property
    def has_own_thread(self) -> bool:
        """Whether a thread of this process is at work on it, if it has not ended."""
        return self.device == "kernel"

    def wait_until_ended(self, timeout: float | None = None) -> None:
        """Block until the step has ended, passing the caller's Stop on to it."""
        if self.done():
            return
        me = current_step()
        if me is not None and timeout is None and self in me.lineage():
            raise RuntimeError(f"{self.title} cannot wait for itself")
        end = None if timeout is None else time.monotonic() + timeout
        owner = context.owner()
        wakeup: queue.SimpleQueue[None] = queue.SimpleQueue()

        def pass_on() -> None:
            self.stop_with(owner)
            wakeup.put(None)

        self._wakeups.add(wakeup)
        with self.awaited_by(owner, pass_on):
            try:
                while not self.done() and not (owner and self.outlasts(owner)):
                    wakeup.get(timeout=None if end is None else max(0.0, end - time.monotonic()))
            except queue.Empty:
                raise TimeoutError(f"{self.title} is still {self.state}") from None
            finally:
                self._wakeups.discard(wakeup)
        if owner and owner.is_cancelled:
            raise cancel.cancellation(owner) from None

    async def _await(self) -> Any:
        """As with a task, cancelling the waiter cancels the step and waits for it to stop."""
        import asyncio  # slow to import, and few scripts need it

        loop = asyncio.get_running_loop()
        ended = asyncio.Event()

        def wake(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(ended.set)

        self.add_done_callback(wake)
        owner = context.owner()
        with self.awaited_by(owner, lambda: self.stop_with(owner)):
            try:
                await ended.wait()
            except asyncio.CancelledError:
                if not (owner and self.outlasts(owner)):
                    self.request_stop(Level.CANCEL, "the task that awaited it was cancelled")
                    await ended.wait()
                raise
        return self.result()

    def stop_with(self, waiter: CancelState | None) -> None:
        """Pass the waiter's cancel on to this step."""
        if waiter and not self.outlasts(waiter):
            self.request_stop(waiter.level, waiter.reason)

    def outlasts(self, waiter: CancelState) -> bool:
        """A background step has its own clock, so a waiter's deadline ends only the wait."""
        return self.is_background and isinstance(waiter.reason, Expired)

    @contextlib.contextmanager
    def awaited_by(self, owner: CancelState | None, pass_on: Callable[[], None]) -> Iterator[None]:
        """A block in which the current step waits for this one, and ``owner`` is watched."""
        waiter = current_step()
        if waiter:
            waiter.callees += 1
            self.waiter = waiter
        if owner:
            owner.watch(pass_on)
        try:
            yield
        finally:
            if owner:
                owner.unwatch(pass_on)
            if waiter:
                waiter.callees -= 1
                self.waiter = None

    def original(self) -> Step:
        """The step that this is a record of, if that is still alive."""
        return (self._original and self._original()) or self

    def without_objects(self) -> Step:
        """A record of an ended step, which keeps neither its result nor its error alive."""
        record = Step(self.id, self.name, self.device, self.manager, self.grace_periods)
        for name in ("progress", "notes", "salvaged", "_started", "_ended", "_outcome", "summary"):
            setattr(record, name, getattr(self, name))
        record.is_background, record.was_read = self.is_background, self.was_read
        record.cell_number, record.is_named = self.cell_number, self.is_named
        record.is_users_work, record.opened_at = self.is_users_work, self.opened_at
        record.withheld = self.withheld  # they arrive later, and are nowhere else
        record._original, record.purpose = weakref.ref(self), self.purpose
        if self._outcome == "cancelled":
            concurrent.futures.Future.cancel(record)
            record.set_running_or_notify_cancel()
        else:
            what = f"its error ({self.summary})" if self.summary else "its result"
            message = f"{self.title} has ended, and {what} was freed with the last reference to it"
            record.set_exception(RuntimeError(message))
        return record


def current_step() -> Step | None:
    """The step that this thread or asyncio task is working for."""
    return cast("Step | None", context.live().step)
