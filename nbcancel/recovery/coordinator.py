"""The kernel's part in a recovery: it guards each plain cell, and chooses the way out of one.

Invariant: a cell either ends or is left, never both. Whoever takes ``_ending`` to leave keeps it
until the process is gone.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from nbcancel import cancel
from nbcancel._util import Participant, Patches, debug, describe_error, participants, spawn
from nbcancel.adapters.runtimes import live_runtimes
from nbcancel.cancel import BlockScope, Scope, deliveries, main_thread_deadlines, transparent
from nbcancel.kernel.application import KernelApp
from nbcancel.kernel.buttons.clicks import ClickRouter
from nbcancel.kernel.private_names import Unsupported
from nbcancel.kernel.stops import StopListener
from nbcancel.steps import Step

from . import handover, reports
from .connections import Connections
from .restart.leave import Restart
from .restore.history import History
from .restore.pools import Pools, ResourceTrackers, UserThreads
from .restore.salvage import CellBaseline
from .restore.user_files import UserFiles
from .running_cell import RunningCell, busy_runtime
from .snapshot import native
from .snapshot.forking import Forker, NoSnapshot
from .successor import Successor

_LAST_CHANCE_SECONDS = 0.3


class Coordinator(Participant):
    """Forces plain cells. Use it on the main thread. Making one may raise ``Unsupported``."""

    def __init__(
        self, kernel: Any, stops: StopListener, router: ClickRouter, may_fork: Callable[[], bool]
    ) -> None:
        if not native.is_available():
            raise Unsupported("this C library or processor")
        self.app = app = KernelApp.of(kernel)
        self._router, self._may_fork = router, may_fork
        self._cell: RunningCell | None = None
        self._ending = threading.Lock()
        self._connections, history = Connections(app), History(app.shell)
        files = UserFiles(app, history)
        self._successor = Successor(app, self._connections, history, files)
        suspender = native.ThreadSuspender(self._should_suspend, self._on_suspend)
        must_wait = self._successor.must_be_waited_for
        self._forker = Forker(suspender, stops.probe, history.at_rest, must_wait)
        self._patches, own = Patches(), (self, app, self._forker, suspender, history, files)
        for participant in (*own, Pools(), ResourceTrackers(), UserThreads()):
            participants.add(participant)
            self._patches.callback(participants.remove, participant)  # which keeps it alive
        for name in ("wait", "wait3"):
            self._patches.replace(os, name, self._without_snapshot(getattr(os, name)))
        stops.on_probe = self._forker.shared.answer_probe
        self._patches.append(deliveries.on_owed, self._on_owed)
        self._patches.append(main_thread_deadlines.observers, self.refresh)

    def close(self) -> None:
        self._end_cell()
        self._patches.undo()
        self._forker.close()

    def after_fork(self, is_snapshot: bool) -> None:
        """The cell and its snapshot stay the parent's."""
        self._cell, self._ending = None, threading.Lock()

    @contextlib.contextmanager
    def guarding(self, step: Step, cell_scope: BlockScope, raw_cell: str) -> Iterator[None]:
        """Enter it before the cell has done anything. After a rollback, the snapshot goes on."""
        app = self.app
        baseline, number = CellBaseline(app.shell.user_ns), app.shell.execution_count
        cell = RunningCell(step, cell_scope, raw_cell, baseline, app.being_served(), number)
        self._cell = cell
        step.force_advice = lambda: reports.advice(cell.why_restart, live_runtimes())
        try:
            self._take_snapshot(cell)
        except NoSnapshot as why:
            cell.why_no_snapshot = str(why)
            debug("no snapshot for step %d, as %s", step.id, cell.why_no_snapshot)
        except (OSError, MemoryError) as error:  # the cell may be the one that makes room
            cell.why_no_snapshot = f"it could not be taken ({cancel.summarize(error)})"
            debug("no snapshot for step %d: %s", step.id, describe_error(error))
        try:
            yield
            if step.manager.is_cancelled and self._cell is cell:
                self._wait_for_work(cell)
        finally:
            self._end_cell()

    def refresh(self) -> None:
        """Tell the snapshot how the cell stands. Any thread may call this."""
        if cell := self._cell:
            self._forker.shared.describe(cell.step)

    def drop_snapshot(self, why: str = "it was dropped for a move") -> None:
        """End the snapshot. Needed before packing, which it might take for a held GIL."""
        if (cell := self._cell) and (snapshot := cell.snapshot):
            debug("no more snapshot for step %d, as %s", cell.step.id, why)
            cell.snapshot, cell.why_no_snapshot = None, why
            self._forker.drop(snapshot, wait=True)

    def leave(self, restart: Restart) -> NoReturn:
        """Go to the fresh interpreter. The main thread must be the caller, or out of action."""
        participants.before_recovery(restart.recovery)
        self._forker.reap()
        peers = self._connections.count()
        requests = handover.unserved_requests(self.app, self._router)
        restart.leave(self._cell, requests + handover.hang_up(self.app, self._router), peers)

    def _take_snapshot(self, cell: RunningCell) -> None:
        if why := self.app.obstacle() if self._may_fork() else cell.why_no_snapshot:
            raise NoSnapshot(why)
        self._forker.shared.clear()
        self.refresh()
        in_snapshot = functools.partial(self._successor.run, cell)
        cell.snapshot = self._forker.fork(self.app.first_pid, in_snapshot)

    def _without_snapshot(self, wait: Callable[..., Any]) -> Callable[..., Any]:
        """Code that waits for all of its children would wait for the snapshot for ever."""

        @functools.wraps(wait)
        @transparent
        def wait_for_any_child(*args: Any, **kwargs: Any) -> Any:
            self.drop_snapshot("the cell waits for all child processes")
            return wait(*args, **kwargs)

        return wait_for_any_child

    def _end_cell(self) -> None:
        with self._ending:
            cell, self._cell = self._cell, None
        if cell and cell.snapshot:
            self._forker.drop(cell.snapshot)
        if cell:
            participants.after_snapshot()

    def _on_owed(self, owed: Scope) -> None:
        if (cell := self._cell) is None or not owed.on_main_thread:
            return
        if not cell.recovering.locked() and cell.is_stuck(owed) and cell.recovering.acquire(False):
            spawn("recovery", self._recover, cell, owed.manager.reason)

    def _should_suspend(self) -> bool:
        """Other threads come by too, once the holder has begun to run Python."""
        holder: int = self._forker.shared.gil_holder
        return self._cell is not None and holder == threading.get_native_id()

    def _on_suspend(self) -> None:
        self._forker.shared.gil_holder = 0
        if (cell := self._cell) and cell.recovering.acquire(False):
            spawn("recovery", self._hand_over, cell, None)

    def _recover(self, cell: RunningCell, reason: object) -> None:
        (self._restart if cell.why_restart else self._hand_over)(cell, reason)

    def _hand_over(self, cell: RunningCell, reason: object) -> None:
        with self._ending:
            snapshot = cell.snapshot
            if self._cell is not cell or snapshot is None:
                return
            debug("step %d is stuck: handing over to snapshot %d", cell.step.id, snapshot.pid)
            with contextlib.suppress(OSError, EOFError):
                handover.send(self.app, self._router, cell, snapshot, reason)
            while snapshot.is_alive:  # it ends this process, unless it has just given up
                time.sleep(0.01)
        self._restart(cell, reason or "Stop was pressed")

    def _restart(self, cell: RunningCell, reason: object) -> None:
        step, why = cell.step, cell.why_restart or "its work goes on in the background"
        with self._ending:
            if self._cell is not cell:
                return
            # Only what is in brackets may quote an error.
            debug("step %d is stuck: restarting, as %s", step.id, why.partition(" (")[0])
            self.drop_snapshot()
        try:
            restart = Restart(self.app, "whole", in_cell=False)
        except Exception as error:
            cause = error if isinstance(error, reports.CannotRestart) else cancel.summarize(error)
            step.note(f"{step.title} cannot be forced, as {cause}. The kernel is left as it is.")
            return
        with self._ending:
            if self._cell is cell:
                stuck_at = reports.whereabouts(step)
                cell.scope.kill_processes()
                restart.describe_force(step.title, reason, stuck_at, why)
                self.leave(restart)
        restart.abandon()

    def _wait_for_work(self, cell: RunningCell) -> None:
        """A cancelled cell is not over while a framework, or its own forced thread, computes."""
        step, forced_at = cell.step, math.inf
        if step.manager.is_forced and cell.has_stuck_thread() and cell.recovering.acquire(False):
            self._recover(cell, step.manager.reason)
        while name := busy_runtime():
            if step.manager.is_forced:
                forced_at = min(forced_at, time.monotonic())
            if time.monotonic() - forced_at > _LAST_CHANCE_SECONDS:
                if cell.recovering.acquire(False):
                    self._restart(cell, step.manager.reason)
                step.note(f"{name} is still computing for {step.title}.")
                return
            time.sleep(0.01)
