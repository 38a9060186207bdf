"""The snapshot's part in a recovery: it waits to be called on, then rolls back or restarts.

A rollback returns into the stack that forked the snapshot, and cancels the cell there before its
first statement. So IPython answers the cell as it would any other.
"""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, field
from typing import NoReturn

from nbcancel._util import Recovery, Stage, debug, participants, report_failure
from nbcancel.adapters.processes import child_processes
from nbcancel.adapters.runtimes import live_runtimes
from nbcancel.cancel import Level
from nbcancel.kernel import ports, rewiring
from nbcancel.kernel.application import KernelApp
from nbcancel.kernel.stops import StopListener
from nbcancel.supervisor.connections import borrowed
from nbcancel.supervisor.protocol import Inheritance, Order
from nbcancel.variables.archive import RuntimesGo

from . import handover, reports
from .handover import HandoverState
from .link import Link
from .restart.leave import Restart
from .restore.history import History
from .restore.salvage import Salvaged
from .restore.user_files import UserFiles
from .running_cell import RunningCell
from .snapshot import descriptors, native
from .snapshot.descriptors import Descriptor
from .snapshot.snapshot_process import SnapshotProcess, give_up

_GPU_RUNTIMES = {"PyTorch", "CuPy"}
_MOST_KNOWN_SOCKETS = 500


@dataclass
class Successor:
    """Made once in the kernel, so that each snapshot has a copy to ``run``."""

    _app: KernelApp
    _link: Link
    _stops: StopListener
    _history: History
    _files: UserFiles
    _plumbing: list[str] = field(default_factory=list)
    # In a snapshot: the descriptors of the connections that ZeroMQ had.
    _connections: set[int] = field(default_factory=set)

    def must_be_waited_for(self, kept: set[int]) -> bool:
        """In the kernel: whether the cell may start only once the snapshot has cut itself off."""
        return descriptors.any_is_urgent(kept, self._history.path, self._is_plumbing)

    def run(self, cell: RunningCell, process: SnapshotProcess) -> None:
        """Be the snapshot. This returns only as the kernel."""
        try:
            self._connections = set(filter(self._app.owns, descriptors.open_now()))
            cut = descriptors.cut_off(process.kept, self._history.path)
            if (order := process.sleep(self._stops.unread_presses)) is None:
                self._wait_as_archive(cell, process)
            why, is_lost = process.why_no_rollback, order.error is not None
            trouble = "has lost its kernel" if is_lost else "is stuck"
            debug("step %d %s: %s", cell.step.id, trouble, "restart" if why else "rollback")
            # First, so that a stuck kernel is left as it is if this fails.
            restart = self._prepare_restart() if why else None
            if process.thread_count:
                native.replace_lost_threads(process.thread_count)
            state = HandoverState()
            if not is_lost:
                if order.gil_holder:
                    process.suspend_gil_holder(order.gil_holder)
                state = handover.receive(process.pipe, process.kernel, cell.baseline)
            inheritance = process.take_over(cell.request_id)
            if not state.is_complete:
                child_processes.kill_marked_since(cell.first_mark)
            if restart and why:
                restart.abandon_cell(cell, why)
                restart.state.conclude(order, state.stuck_at)
                participants.before_recovery(restart.recovery)
                restart.leave(cell)
            self._roll_back(cell, cut, order, state, inheritance)
        except BaseException as error:
            report_failure("the snapshot", error)
            give_up("it failed")

    def _is_plumbing(self, number: int, target: str) -> bool:
        """Whether it is the kernel's own socket, or half of a nameless pair. Neither changes."""
        if target not in self._plumbing and target.startswith("socket:"):
            with contextlib.suppress(OSError), borrowed(number) as each:
                if self._app.owns(number) or not (each.getsockname() or each.getpeername()):
                    self._plumbing = [*self._plumbing[-_MOST_KNOWN_SOCKETS:], target]
        return target in self._plumbing

    def _prepare_restart(self, *, tries_starting: bool = True) -> Restart:
        runtimes_go: RuntimesGo = "not" if _GPU_RUNTIMES.intersection(live_runtimes()) else "whole"
        options = {"in_cell": True, "from_snapshot": True, "tries_starting": tries_starting}
        return Restart(self._app, self._link, runtimes_go, **options)

    def _wait_as_archive(self, cell: RunningCell, process: SnapshotProcess) -> NoReturn:
        """Give up all memory, and wait on as a fresh interpreter that has loaded nothing yet."""
        debug("memory is short: writing the archive of step %d", cell.step.id)
        try:
            with process.first_to_be_killed():
                restart = self._prepare_restart(tries_starting=False)
        except reports.CannotRestart:
            give_up("the archive could not be written")
        restart.abandon_cell(cell, reports.ARCHIVED)
        restart.state.waits = True
        participants.before_recovery(restart.recovery)
        process.unblock_signals()
        restart.leave(cell)

    def _roll_back(
        self,
        cell: RunningCell,
        cut: list[Descriptor],
        order: Order,
        state: HandoverState,
        inheritance: Inheritance,
    ) -> None:
        step, retired = cell.step, self._app.retired
        recovery = Recovery(False, step.id, step.title, from_snapshot=True, retired=retired)
        self._files.cut = self._renew_plumbing(recovery, cut, inheritance)
        participants.after_recovery(recovery, Stage.OBJECTS)
        participants.after_recovery(recovery, Stage.TIMERS)
        gone = participants.losses(recovery)  # now, as the next stage ends the steps that it names
        participants.after_recovery(recovery, Stage.NOTEBOOK)
        variables = cell.baseline.namespace.items()
        names = [name for name, value in variables if id(value) in recovery.dead and name[0] != "_"]
        debug("rolled back; lost %s and %d more", names, len(gone))
        debug("salvaged %s, but not %s", list(state.salvaged), state.unsalvaged)
        step.salvaged = Salvaged(state.salvaged, cell.baseline)
        step.skip_advice()
        gone = reports.of_kind("the variables", names) + gone
        if order.error:
            step.crash = reports.after_crash(order.error, reports.not_kept(gone))
        step.request_stop(Level.BREAK_SHIELD, order.reason or "the kernel was lost")
        if not order.error:
            stuck_at = reports.stuck_at(state.stuck_at, order)
            step.note(reports.after_rollback(step, stuck_at, gone, state.unsalvaged))
        self._link.tell("serving")

    def _renew_plumbing(
        self, recovery: Recovery, cut: list[Descriptor], inheritance: Inheritance
    ) -> list[Descriptor]:
        """Give the kernel new sockets, and close the old. Returns the user's share of ``cut``."""
        app, connections = self._app, self._connections
        known, per_thread = {app.being_served(), *app.waiting_ids()}, app.per_thread_descriptors()
        ours = {d.number for d in cut if d.is_marked} | per_thread | connections
        with descriptors.marking_new():
            rewiring.rewire(app)
            ports.restore_subshells(app, inheritance.subshells)
            app.enqueue(inheritance.requests, but=known)
            ports.connect(app, self._link.contact.addresses)
            participants.after_recovery(recovery, Stage.PLUMBING)
        for number in ours.intersection(descriptor.number for descriptor in cut):
            os.close(number)
        return [descriptor for descriptor in cut if descriptor.number not in ours]
