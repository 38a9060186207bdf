"""Partial runs: a generator that is one step from its start to its end.

Each stage is a job, and the generator waits between them in the process that runs it.
"""

from __future__ import annotations

import os
import queue
from collections.abc import Callable, Generator
from typing import Any

from nbcancel import cancel
from nbcancel._util import spawn
from nbcancel.cancel import Cancelled, DeviceLost, context, transparent

from .device import Device, Holder, Job
from .step import Step

_Recipe = tuple[Callable[..., Any], tuple[Any, ...]]
_suspended: dict[bytes, Generator[Any, Any, Any]] = {}


class PartialRun(Step):
    """A step that runs one stage at a time. Its result is what the generator returns."""

    __module__ = "nbcancel"

    _in_stage: bool
    _recipe: _Recipe | None

    def send(self, value: Any = None) -> Any:
        """Run to the next ``yield`` and return what it yields; raise ``StopIteration`` at the end.

        A first value other than None goes to the first ``yield``.
        """
        with self._guard:
            if self._in_stage and not self.manager.is_cancelled:
                raise RuntimeError(f"{self.title} is running a stage already")
            runnable = self.state in ("pending", "running")
            if runnable:
                self._in_stage = True
                recipe, self._recipe = self._recipe, None
        if runnable and (yielded := self._run_stage(recipe, value)):
            return yielded[0]
        raise StopIteration(self.result())

    @property
    def has_own_thread(self) -> bool:
        return super().has_own_thread and self._in_stage

    def prepare(self, device: Device, fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
        """Say what it is to run, and where."""
        self._runs_on = device
        self._recipe = (fn, args)
        self._key = os.urandom(16)
        self._in_stage = False
        self._holder: Holder | None = None
        self.manager.watch(self._unwind_if_suspended)

    def _run_stage(self, recipe: _Recipe | None, value: Any) -> tuple[Any] | None:
        """What the stage yielded, or None if the step is over."""
        outcomes: queue.SimpleQueue[tuple[Any] | None] = queue.SimpleQueue()

        def finish(
            result: Any = None, error: BaseException | None = None, *, got_away: bool = False
        ) -> None:
            self._holder = job.holder
            suspended = error is None and result is not None and result[0]
            if suspended:
                self._in_stage = False
                self._unwind_if_suspended()
            else:
                self.conclude(result and result[1], error, got_away=got_away)
            usable = suspended and (got_away or not self.manager.is_cancelled)
            outcomes.put((result[1],) if usable else None)

        owner = context.owner()

        def pass_on() -> None:
            if owner:
                self.request_stop(owner.level, owner.reason)

        job = Job(self, advance, (self._key, recipe, value), finish, True, needs_home=True)
        job.holder, job.on_home_lost = self._holder, self._lose
        with self.awaited_by(owner, pass_on):
            try:
                self._runs_on.start(job)
                yielded = outcomes.get()
            except BaseException as error:
                if isinstance(error, Cancelled) and outcomes.empty():  # while it was being packed
                    self._in_stage, self._recipe = False, recipe
                    self._unwind_if_suspended()
                if isinstance(error, KeyboardInterrupt):
                    self.cancel()
                else:
                    self.conclude(error=error)
                raise
        if owner and owner.is_cancelled:
            self.wait_until_ended()
            raise cancel.cancellation(owner)
        return yielded

    def _lose(self, error: DeviceLost) -> None:
        if not self._in_stage:
            self.conclude(error=error)

    def _unwind_if_suspended(self) -> None:
        with self._guard:
            if self._in_stage or self._outcome or not self.manager.is_cancelled:
                return
            self._in_stage = True
            never_began, self._recipe = self._recipe is not None, None
        if never_began:
            spawn("finish", self.conclude)
            return
        arguments = (self._key, cancel.describe_reason(self.manager))
        job = Job(self, unwind, arguments, self.conclude, False, needs_home=True, is_cleanup=True)
        job.holder = self._holder
        spawn("unwind", self._runs_on.start_or_fail, job)


@transparent
def advance(key: bytes, recipe: _Recipe | None, value: Any) -> tuple[bool, Any]:
    """Run one stage. Returns whether the generator yielded, and what it yielded or returned."""
    if recipe is not None:
        generator = recipe[0](*recipe[1])
        if not isinstance(generator, Generator):
            raise TypeError(f"partial_run needs a generator function, but got {recipe[0]!r}")
    elif key in _suspended:
        generator = _suspended.pop(key)
    else:
        raise DeviceLost("the worker that held this partial run has been replaced")
    try:
        if recipe is not None and value is not None:
            next(generator)
        yielded = generator.send(value)
    except StopIteration as stop:
        return False, stop.value
    _suspended[key] = generator
    return True, yielded


@transparent
def unwind(key: bytes, reason: str) -> None:
    if generator := _suspended.pop(key, None):
        try:
            generator.throw(Cancelled(reason))
        except StopIteration:
            return
        generator.close()
