"""The snapshot's part in a recovery: it waits for a force, then rolls back or restarts.

A rollback returns into the stack that forked the snapshot, and cancels the cell there before its
first statement. So IPython answers the cell as it would any other.
"""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass

from nbcancel._util import Recovery, Stage, debug, participants, report_failure
from nbcancel.adapters.runtimes import live_runtimes
from nbcancel.cancel import Level
from nbcancel.kernel import rewiring
from nbcancel.kernel.application import KernelApp
from nbcancel.variables.archive import RuntimesGo

from . import handover, reports
from .connections import Connections
from .handover import HandoverState
from .restart.leave import Restart
from .restore.history import History
from .restore.salvage import Salvaged
from .restore.user_files import UserFiles
from .running_cell import RunningCell
from .snapshot import descriptors
from .snapshot.descriptors import Descriptor
from .snapshot.snapshot_process import SnapshotProcess, give_up

_GPU_RUNTIMES = {"PyTorch", "CuPy"}


@dataclass
class Successor:
    """Made once in the kernel, so that each snapshot has a copy to ``run``."""

    _app: KernelApp
    _connections: Connections
    _history: History
    _files: UserFiles

    def must_be_waited_for(self, kept: set[int]) -> bool:
        """In the kernel: whether the cell may start only once the snapshot has cut itself off."""
        return descriptors.any_is_urgent(kept, self._history.path, self._connections.is_harmless)

    def run(self, cell: RunningCell, process: SnapshotProcess) -> None:
        """Be the snapshot. This returns only as the kernel."""
        app, connections, why = self._app, self._connections, process.why_no_rollback
        try:
            cut = descriptors.cut_off(process.kept, self._history.path, connections.owns)
            reason, restart = process.sleep(), None
            debug("step %d is stuck: %s", cell.step.id, "restart" if why else "rollback")
            if why:
                on_gpu = _GPU_RUNTIMES.intersection(live_runtimes())
                runtimes_go: RuntimesGo = "not" if on_gpu else "whole"
                restart = Restart(app, runtimes_go, in_cell=True, from_snapshot=True)
            peers = connections.count()
            if "duckdb" in sys.modules:
                process.replace_lost_threads()
            if reason is not None:
                process.suspend_gil_holder()
            state = handover.receive(process.pipe, reason, cell.baseline)
            state.peers = state.peers or peers
            process.end_kernel()
            if restart and why:
                connections.hang_up(listening=False)
                restart.describe_force(cell.step.title, state.reason, state.stuck_at, why)
                participants.before_recovery(restart.recovery)
                restart.leave(cell, app.waiting_requests() + state.requests, state.peers)
            self._roll_back(cell, cut, state)
        except BaseException as error:
            report_failure("the snapshot", error)
            give_up("it failed")

    def _roll_back(self, cell: RunningCell, cut: list[Descriptor], state: HandoverState) -> None:
        step, retired = cell.step, self._app.retired
        recovery = Recovery(False, step.id, step.title, from_snapshot=True, retired=retired)
        self._files.cut = self._renew_plumbing(recovery, cut, state)
        participants.after_recovery(recovery, Stage.OBJECTS)
        participants.after_recovery(recovery, Stage.TIMERS)
        self._connections.wait_for(state.peers)
        gone = participants.losses(recovery)  # now, as the next stage ends the steps that it names
        participants.after_recovery(recovery, Stage.NOTEBOOK)
        variables = cell.baseline.namespace.items()
        names = [name for name, value in variables if id(value) in recovery.dead and name[0] != "_"]
        debug("rolled back; lost %s and %d more", names, len(gone))
        debug("salvaged %s, but not %s", list(state.salvaged), state.unsalvaged)
        step.salvaged = Salvaged(state.salvaged, cell.baseline)
        step.skip_advice()
        step.request_stop(Level.BREAK_SHIELD, state.reason or "Stop was pressed")
        gone = reports.of_kind("the variables", names) + gone
        step.note(reports.after_rollback(step, state.stuck_at, gone, state.unsalvaged))

    def _renew_plumbing(
        self, recovery: Recovery, cut: list[Descriptor], state: HandoverState
    ) -> list[Descriptor]:
        """Give the kernel new sockets, and close the old. Returns the user's share of ``cut``."""
        app, connections = self._app, self._connections
        known = [app.as_sent(*app.being_served()), *app.waiting_requests()]
        inherited: set[int] = set()
        for listening in (True, False):
            inherited.update(connections.numbers(listening=listening))
            connections.hang_up(listening=listening)
        per_thread = app.per_thread_descriptors()
        ours = [d for d in cut if d.is_marked or d.number in per_thread]
        before = descriptors.open_now()
        rewiring.rewire(app)
        for request in app.without_repeats(state.requests, known):
            app.enqueue(request)
        participants.after_recovery(recovery, Stage.PLUMBING)
        # Nobody else will close what the rewiring has opened, and the next one replaces it.
        for number, target in descriptors.open_now().items() - before.items():
            descriptors.mark(number, target)
        for number in (*inherited, *(descriptor.number for descriptor in ours)):
            os.close(number)
        return [descriptor for descriptor in cut if descriptor not in ours]
