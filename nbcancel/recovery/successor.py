"""The snapshot's part in a recovery: it waits to be called on, then rolls back or restarts.

A rollback returns into the stack that forked the snapshot, and cancels the cell there before its
first statement. So IPython answers the cell as it would any other.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import os
from dataclasses import dataclass, replace
from typing import Any, NoReturn, cast

from nbcancel._util import Loss, Recovery, Stage, debug, participants, report_failure
from nbcancel.adapters.processes import child_processes
from nbcancel.cancel import Level
from nbcancel.kernel import ports, rewiring
from nbcancel.kernel.application import KernelApp
from nbcancel.kernel.stops import StopListener
from nbcancel.supervisor.protocol import Inheritance, Order
from nbcancel.variables import used_names

from . import handover, reports
from .choice import Choice, Chooser
from .forecast import ForecastProcess
from .handover import HandoverState
from .link import Link
from .reports import Losses
from .restart.leave import Restart, Serving
from .restore.live_objects import reach
from .restore.loss_names import with_names
from .restore.salvage import Salvaged
from .restore.user_files import UserFiles
from .running_cell import RunningCell
from .snapshot import descriptors, native
from .snapshot.forking import native_threads
from .snapshot.snapshot_process import SnapshotProcess, give_up
from .snapshot.user_descriptors import UserDescriptors


@dataclass
class Successor:
    """Made once in the kernel, so that each snapshot has a copy to ``run``."""

    _app: KernelApp
    _link: Link
    _stops: StopListener
    _held: UserDescriptors
    _files: UserFiles

    def run(self, cell: RunningCell, process: SnapshotProcess) -> None:
        """Be the snapshot. This returns only as the kernel."""
        try:
            self._held.let_go(process.kept, process.kernel)
            native_threads.drop_ended(process.kernel)
            order = self._sleep(cell, process)
            is_lost = order.error is not None
            if process.thread_count:
                native.replace_lost_threads(process.thread_count)
            # First, so that a stuck kernel is left as it is if this fails.
            recovery, choice = self._choose(cell, process, is_lost=is_lost)
            trouble = "has lost its kernel" if is_lost else "is stuck"
            way = "restart" if choice.restart else "rollback"
            debug("step %d %s: %s", cell.step.id, trouble, way)
            state = HandoverState()
            if not is_lost:
                if order.gil_holder:
                    process.suspend_gil_holder(order.gil_holder)
                state = handover.receive(process, cell.baseline, self._files, recovery)
            inheritance = process.take_over(cell.request_id)
            if not state.is_complete:
                child_processes.kill_marked_since(cell.first_mark)
            self._files.bring_back(recovery, state.locked)
            if restart := choice.restart:
                restart.abandon_cell(cell, choice.why)
                restart.state.conclude(order, state.stuck_at)
                participants.before_recovery(restart.recovery)
                restart.leave(Serving(cell.request_id, cell.number))
            gone = self._roll_back(recovery, choice.risks, inheritance)
            self._answer(cell, order, state, gone)
        except BaseException as error:
            report_failure("the recovery", error)
            give_up("it failed")

    def _sleep(self, cell: RunningCell, process: SnapshotProcess) -> Order:
        forecast, make = ForecastProcess(), functools.partial(self._forecast, cell, process)
        while True:
            kind, *order = process.sleep(self._stops.unread_presses, self._held)
            if kind == "forecast":
                forecast.start(self._link, cell.step.id, make)
                continue
            forecast.end()
            if kind == "archive":
                self._wait_as_archive(cell, process)
            return cast(Order, order[0])

    def _forecast(self, cell: RunningCell, process: SnapshotProcess) -> str:
        try:
            with process.first_to_be_killed():
                recovery, choice = self._choose(cell, process, is_forecast=True)
        except reports.CannotRestart as why:
            return f"It cannot be forced, as {why}."
        if choice.restart:
            return reports.forecast(choice.restart.told_losses().lines, choice.why)
        losses = participants.losses(recovery) + choice.risks
        return reports.forecast(Losses.of(with_names(losses, self._app.shell)).lines)

    def _recovery(self, cell: RunningCell, **options: Any) -> Recovery:
        made = Recovery(False, cell.step.id, cell.step.title, from_snapshot=True, **options)
        made.files, made.cell_began, made.retired = (
            self._held.all,
            self._held.stamp,
            self._app.retired,
        )
        return made

    def _choose(
        self,
        cell: RunningCell,
        process: SnapshotProcess,
        *,
        is_lost: bool = False,
        is_forecast: bool = False,
    ) -> tuple[Recovery, Choice]:
        shell, recovery = self._app.shell, self._recovery(cell, is_forecast=is_forecast)
        source, shared = shell.transform_cell(cell.raw_cell), self._link.shared
        used = reach(_named_by(source, shell.user_ns), follows_code=True)
        recovery.used_by_cell = set(used)
        statement = _named_by(_statement_at(source, shared.first_line), shell.user_ns)
        # Not into objects: a data frame is no use of every library that it is made with.
        mentioned = [*reach(statement, follows_code=True, only=("builtins",)).values()]
        self._files.judge(recovery)
        # The copy shares what is cut, which may yet grow.
        prepare = functools.partial(
            self._prepare_restart, replace(recovery, restarts=True, carried={})
        )
        chooser = Chooser(native_threads, recovery, shell.user_ns, prepare)
        kernel = 0 if is_lost else process.kernel
        return recovery, chooser.choose(
            process.why_no_rollback, [*used.values()], mentioned, kernel
        )

    def _prepare_restart(self, recovery: Recovery) -> Restart:
        return Restart(self._app, self._link.contact, recovery, in_cell=True)

    def _wait_as_archive(self, cell: RunningCell, process: SnapshotProcess) -> NoReturn:
        """Give up all memory, and wait on as a fresh interpreter that has loaded nothing yet."""
        debug("memory is short: writing the archive of step %d", cell.step.id)
        recovery = self._recovery(cell, kernel_lives=True, cut=dict(self._held.all))
        recovery.restarts = True
        try:
            with process.first_to_be_killed():
                restart = self._prepare_restart(recovery)
        except reports.CannotRestart:
            give_up("the archive could not be written")
        restart.abandon_cell(cell, reports.ARCHIVED)
        restart.state.waits = True
        participants.before_recovery(restart.recovery)
        process.unblock_signals()
        restart.leave(Serving(cell.request_id, cell.number))

    def _roll_back(self, recovery: Recovery, risks: list[Loss], inheritance: Inheritance) -> Losses:
        """Mend all that can be mended, and return the words for the rest."""
        shell = self._app.shell
        # Before the mending, which changes what the variables lead to.
        gone = with_names(participants.losses(recovery) + risks, shell)
        native_threads.note_rollback()
        participants.after_recovery(recovery, Stage.LOCKS)
        self._renew_plumbing(recovery, inheritance)
        for stage in (Stage.OBJECTS, Stage.FILES, Stage.TIMERS, Stage.NOTEBOOK):
            participants.after_recovery(recovery, stage)
        gone += with_names(recovery.failures, shell)
        recovery.objects.clear()  # it is among them, so they would all live until a collection
        debug("rolled back, with %d losses", len(gone))
        return Losses.of(gone)

    def _answer(self, cell: RunningCell, order: Order, state: HandoverState, gone: Losses) -> None:
        debug("salvaged %s, but not %s", list(state.salvaged), state.unsalvaged)
        step = cell.step
        step.salvaged = Salvaged(state.salvaged, cell.baseline)
        step.skip_advice()
        if order.error:
            step.crash = reports.after_crash(order.error, gone)
        step.request_stop(Level.BREAK_SHIELD, order.reason or "the kernel was lost")
        if not order.error:
            step.report(reports.after_rollback(step, order, state.stuck_at, gone, state.unsalvaged))
        self._link.tell("serving")

    def _renew_plumbing(self, recovery: Recovery, inheritance: Inheritance) -> None:
        """Give the kernel new sockets, and close the old."""
        app = self._app
        known = {app.being_served(), *app.waiting_ids()}
        with descriptors.marking_new():
            rewiring.rewire(app)
            ports.restore_subshells(app, inheritance.subshells)
            app.enqueue(inheritance.requests, but=known)
            ports.connect(app, self._link.contact.addresses)
            participants.after_recovery(recovery, Stage.PLUMBING)
        for number in self._held.plumbing:
            os.close(number)


def _statement_at(source: str, line: int) -> str:
    """The top-level statement, or else the whole cell."""
    with contextlib.suppress(SyntaxError, ValueError):
        for statement in ast.parse(source).body:
            if statement.lineno <= line <= (statement.end_lineno or 0):
                return ast.unparse(statement)
    return source


def _named_by(source: str, namespace: dict[str, Any]) -> list[Any]:
    return [namespace[name] for name in used_names.of_source(source).names() if name in namespace]
