"""The kernel's part in a recovery: it guards each plain cell, and chooses the way out of one.

Invariant: a cell either ends or is left, never both. Whoever takes ``_ending`` to leave keeps it
until the process is gone.
"""

from __future__ import annotations

import abc
import contextlib
import math
import threading
import time
from collections.abc import Iterator
from types import CodeType
from typing import Any, ClassVar, NoReturn

from nbcancel import cancel
from nbcancel._util import Participant, Patches, Recovery, debug, participants, spawn
from nbcancel.adapters.runtimes import live_runtimes
from nbcancel.cancel import BlockScope, Scope, deliveries
from nbcancel.kernel.application import KernelApp
from nbcancel.kernel.front_end_comms import FrontEndComms
from nbcancel.steps import Step
from nbcancel.supervisor.protocol import Order

from . import reports
from .forecast import ForecastThread
from .restart.leave import Restart, Serving
from .restore.salvage import CellBaseline
from .running_cell import RunningCell, busy_runtime

_LAST_CHANCE_SECONDS = 0.3


class Coordinator(Participant, abc.ABC):
    """Guards plain cells, and restarts the kernel. Use it on the main thread."""

    #: With no supervisor there is only the restart, which needs a kernel that can run Python.
    is_supervised: ClassVar[bool]

    def __init__(self, kernel: Any) -> None:
        self.app = KernelApp.of(kernel)
        self._cell: RunningCell | None = None
        self._ending, self._forecast = threading.Lock(), ForecastThread()
        self._patches = Patches()
        self._take_part(self, self.app, FrontEndComms(kernel))
        self._patches.append(deliveries.on_owed, self._on_owed)

    def close(self) -> None:
        self._end_cell()
        self._patches.undo()

    def after_fork(self, is_snapshot: bool) -> None:
        """The cell and its snapshot stay the parent's."""
        self._cell, self._ending, self._forecast = None, threading.Lock(), ForecastThread()

    @contextlib.contextmanager
    def guarding(
        self, step: Step, cell_scope: BlockScope, raw_cell: str, number: int
    ) -> Iterator[None]:
        """Enter it before the cell has done anything. After a rollback, the snapshot goes on."""
        app = self.app
        baseline = CellBaseline(app.shell.user_ns)
        cell = RunningCell(step, cell_scope, raw_cell, baseline, app.being_served(), number)
        self._cell = cell
        step.force_advice = lambda: reports.advice(self._why_restart(cell), live_runtimes())
        self._begin(cell)
        try:
            yield
            if step.manager.is_cancelled and self._cell is cell:
                self._wait_for_work(cell)
        finally:
            self._end_cell()

    def refresh(self) -> None:
        """The cell's state or deadline may have changed. Any thread may call this."""

    def note_statement(self, code: CodeType | None, in_body: bool = False) -> None:
        """The cell, or its magic's body, is in this top-level statement, or in none."""

    def note_error(self, is_showing: bool) -> None:
        """IPython begins or ends to format the cell's own error."""

    def drop_snapshot(self) -> None:
        """End the cell's snapshot, if it has one."""

    def prepare_restart(
        self, *, is_reset: bool, in_cell: bool, tries_loading: bool = False
    ) -> Restart:
        """Write the archive, or raise ``CannotRestart``."""
        recovery = Recovery(restarts=True, is_reset=is_reset)
        return self._new_restart(recovery, in_cell=in_cell, tries_loading=tries_loading)

    def foresee(self) -> Restart:
        """A restart that has written nothing and cannot be made, but knows what it would lose."""
        restart = self._new_restart(Recovery(restarts=True, is_forecast=True), in_cell=False)
        restart.abandon()
        return restart

    def leave(self, restart: Restart, *, in_cell: bool) -> NoReturn:
        """Go to the fresh interpreter. The main thread must be the caller, or out of action."""
        serving = None
        if cell := self._cell:
            serving = Serving(cell.request_id, cell.number)
        elif in_cell:  # one that is not guarded, such as that which loads the extension
            inputs = self.app.shell.history_manager.input_hist_raw
            serving = Serving(self.app.being_served(), len(inputs) - 1)
        self.drop_snapshot()
        participants.before_recovery(restart.recovery)
        self._let_go(restart, serving)
        restart.leave(serving)

    @abc.abstractmethod
    def _begin(self, cell: RunningCell) -> None:
        """Make ready to abandon the cell."""

    @abc.abstractmethod
    def _new_restart(self, recovery: Recovery, **options: bool) -> Restart: ...

    @abc.abstractmethod
    def _let_go(self, restart: Restart, serving: Serving | None) -> None:
        """Send the last output, and see to it that the fresh interpreter gets the requests."""

    def _take_part(self, *all_of_them: Participant) -> None:
        for participant in all_of_them:
            participants.add(participant)
            self._patches.callback(participants.remove, participant)  # which keeps it alive

    def _forecast_here(self) -> str:
        return reports.forecast(self.foresee().told_losses().lines)

    def _why_restart(self, cell: RunningCell) -> str | None:
        return cell.why_restart

    def _end_cell(self) -> None:
        with self._ending:
            cell, self._cell = self._cell, None
        if cell:
            self._after_cell(cell)

    def _after_cell(self, cell: RunningCell) -> None:
        self._forecast.end()

    def _recover(self, cell: RunningCell, reason: object) -> None:
        self._restart(cell, reason or "cancelled")

    def _on_owed(self, owed: Scope) -> None:
        if (cell := self._cell) is None or not owed.on_main_thread:
            return
        if not cell.recovering.locked() and cell.is_stuck(owed) and cell.recovering.acquire(False):
            spawn("recovery", self._recover, cell, owed.manager.reason)

    def _restart(self, cell: RunningCell, reason: object) -> None:
        step, why = cell.step, cell.why_restart or "its work goes on in the background"
        with self._ending:
            if self._cell is not cell:
                return
            # Only what is in brackets may quote an error.
            debug("step %d is stuck: restarting, as %s", step.id, why.partition(" (")[0])
        self._forecast.end()
        try:
            restart = self.prepare_restart(is_reset=False, in_cell=False)
        except Exception as error:
            cause = error if isinstance(error, reports.CannotRestart) else cancel.summarize(error)
            step.note(f"{step.title} cannot be forced, as {cause}. Nothing has been changed.")
            return
        with self._ending:
            if self._cell is cell:
                self.drop_snapshot()  # first, as the supervisor has no more patience now
                stuck_at = reports.whereabouts(step)
                step.skip_advice()
                cell.scope.kill_processes()
                restart.abandon_cell(cell, why)
                restart.state.conclude(Order(reason), stuck_at)
                self.leave(restart, in_cell=True)
        restart.abandon()

    def _wait_for_work(self, cell: RunningCell) -> None:
        """A cancelled cell is not over while a framework, or its own forced thread, computes."""
        step, forced_at = cell.step, math.inf
        if step.manager.is_forced and cell.has_stuck_thread() and cell.recovering.acquire(False):
            self._recover(cell, step.manager.reason)
        while name := busy_runtime():
            if step.has_responded:  # its clean-up is over, and only native work is left
                step.set_responded(False)
            if step.manager.is_forced:
                forced_at = min(forced_at, time.monotonic())
            if time.monotonic() - forced_at > _LAST_CHANCE_SECONDS:
                if cell.recovering.acquire(False):
                    self._restart(cell, step.manager.reason)
                step.note(f"{name} is still computing for {step.title}.")
                return
            time.sleep(0.01)
