"""The coordinator of a kernel that has a supervisor, and a snapshot for each plain cell."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable
from types import CodeType
from typing import Any

from nbcancel import cancel
from nbcancel._util import (
    Recovery,
    call_and_log,
    debug,
    describe_error,
    memory,
    participants,
    procfs,
    spawn,
)
from nbcancel.adapters.runtimes import live_runtimes
from nbcancel.cancel import (
    Expired,
    main_thread_deadlines,
    transparent,
)
from nbcancel.kernel.stops import StopListener
from nbcancel.supervisor.protocol import CellStart

from . import cell_state, handover, reports
from .coordinator import Coordinator
from .crash_reports import CrashReports
from .link import Link
from .restart.leave import Restart, Serving
from .restore.history import History
from .restore.user_files import UserFiles
from .restore.users_things import UsersThings
from .running_cell import RunningCell
from .snapshot import native
from .snapshot.forking import Forker, NoSnapshot
from .snapshot.user_descriptors import UserDescriptors
from .successor import Successor

# For ZeroMQ's own thread, which cannot be asked whether it has caught up.
_IN_FLIGHT_SECONDS = 0.005
_LONGEST_REASON = 1000
# A snapshot that holds less than this alone is not why an archive had no room.
_SMALL_SNAPSHOT_BYTES = 32 * 2**20


class SupervisedCoordinator(Coordinator):
    """Keeps the supervisor informed, and hands a stuck cell over to its snapshot."""

    is_supervised = True

    def __init__(
        self,
        kernel: Any,
        link: Link,
        stops: StopListener,
        may_fork: Callable[[], bool],
        shows_line: Callable[[], bool],
    ) -> None:
        super().__init__(kernel)
        app = self.app
        self.link, self._shared, self._stops = link, link.shared, stops
        self._may_fork, self._shows_line = may_fork, shows_line
        history, crashes = History(app.shell), CrashReports(link)
        self._held = held = UserDescriptors(app, lambda: history.path)
        users = UsersThings(app, held.files, link.contact.ends.shared)
        files = UserFiles(app, held, users.threads)
        self._successor = Successor(app, link, stops, held, files)
        first_pid = link.contact.first_pid
        suspender = native.ThreadSuspender(self._should_suspend, self._on_suspend, first_pid)
        self._forker = Forker(suspender, link, history.at_rest, held.look)
        self._take_part(self._forker, suspender, history, crashes, held, *users.all, files)
        self._patches.callback(held.close)
        self._patches.callback(users.close)
        self._patches.callback(crashes.remove)
        for name in ("wait", "wait3"):
            self._patches.replace(os, name, self._without_snapshot(getattr(os, name)))
        self._patches.append(main_thread_deadlines.observers, self.refresh)
        if link.is_first_pid:
            trigger = native.ExecTrigger(ctypes.pointer(link.shared), link.contact.waiter_arguments)
            self._patches.callback(lambda: trigger.remove() if link.is_first_pid else None)
        self._patches.enter_context(stops.supervised(link.shared))
        link.listen(self._hear)

    def close(self) -> None:
        self._end_cell()
        self.link.stop_listening()
        super().close()
        self._forker.close()

    def refresh(self) -> None:
        """Tell the supervisor how the cell stands. Any thread may call this."""
        if cell := self._cell:
            cell_state.describe(self._shared, cell.step)

    def note_statement(self, code: CodeType | None, in_body: bool = False) -> None:
        if self._cell:
            cell_state.locate(self._shared, code, in_body)

    def note_error(self, is_showing: bool) -> None:
        if self._cell:
            self._shared.is_showing_error = is_showing

    def prepare_restart(
        self, *, is_reset: bool, in_cell: bool, tries_loading: bool = False
    ) -> Restart:
        """Write the archive with the snapshot standing by.

        That takes over if the packing crashes, or freezes a forced cell with the GIL held. It goes
        only if the archive needs its memory.
        """
        options = {"is_reset": is_reset, "in_cell": in_cell, "tries_loading": tries_loading}
        self._shared.is_packing = True
        try:
            if self._shared.called_snapshot == self._shared.snapshot:  # for a GIL that is free now
                self.drop_snapshot()
            try:
                return super().prepare_restart(**options)
            except reports.CannotRestart as why:
                pid = self._shared.snapshot
                if not (why.is_for_memory and pid and self._is_in_the_way(pid)):
                    raise
            self.drop_snapshot("its memory was needed to save the variables")
            return super().prepare_restart(**options)
        finally:
            # An unanswered question from before must not count as a held GIL now.
            self._shared.answered_at, self._shared.is_packing = time.monotonic(), False

    def drop_snapshot(self, why: str = "it was dropped for a restart") -> None:
        if (cell := self._cell) and (snapshot := cell.snapshot):
            debug("no more snapshot for step %d, as %s", cell.step.id, why)
            cell.snapshot, cell.why_no_snapshot, self._shared.snapshot = None, why, 0
            self._held.snapshot = 0
            self._forker.drop(snapshot, wait=True)

    def _begin(self, cell: RunningCell) -> None:
        step = cell.step
        try:
            self._take_snapshot(cell)
        except NoSnapshot as why:
            cell.why_no_snapshot = str(why)
            debug("no snapshot for step %d, as %s", step.id, cell.why_no_snapshot)
        except (OSError, MemoryError) as error:  # the cell may be the one that makes room
            cell.why_no_snapshot = f"it could not be made ({cancel.summarize(error)})"
            debug("no snapshot for step %d: %s", step.id, describe_error(error))
        if not step.crash and step.manager.level < cancel.Level.BREAK_SHIELD:  # or it is over
            self._announce(cell)

    def _new_restart(self, recovery: Recovery, **options: bool) -> Restart:
        return Restart(self.app, self.link.contact, recovery, **options)

    def _let_go(self, restart: Restart, serving: Serving | None) -> None:
        self._forker.reap()
        self._shared.step_id = 0
        call_and_log(self.app.flush_output)
        time.sleep(_IN_FLIGHT_SECONDS)

    def _is_in_the_way(self, snapshot: int) -> bool:
        """Or was, until the supervisor killed it."""
        return not procfs.is_alive(snapshot) or memory.held_alone(snapshot) > _SMALL_SNAPSHOT_BYTES

    def _hear(self, *message: Any) -> None:
        cell = self._cell
        match message:
            case ("ping",):
                self._shared.answered_at = time.monotonic()
            case ("press",):
                self._stops.note_press()
            case ("pressed", step_id, level) if cell and cell.step.id == step_id:
                self._stops.catch_up(cell.step, level)
            case ("cancel", step_id, force) if cell and cell.step.id == step_id:
                cell.step.cancel(force)
            case ("advised", step_id) if cell and cell.step.id == step_id:
                cell.step.skip_advice()
            case ("forecast", step_id) if cell and cell.step.id == step_id:
                tell = functools.partial(self.link.tell, "forecast", step_id)
                self._forecast.start(tell, self._forecast_here)

    def _announce(self, cell: RunningCell) -> None:
        step, snapshot = cell.step, cell.snapshot
        self.app.send_queued_output()
        cell_state.begin(self._shared, step, snapshot.pid if snapshot else 0)
        why, runtimes = cell.why_restart, live_runtimes()
        advice = reports.advice_with_gil_held(why, runtimes, has_snapshot=bool(snapshot))
        request = cell.request_id or ""
        self.link.tell("cell", CellStart(step.id, request, cell.number, advice, self._shows_line()))

    def _why_restart(self, cell: RunningCell) -> str | None:
        return cell.why_restart or (reports.ARCHIVED if self._shared.is_archived else None)

    def _take_snapshot(self, cell: RunningCell) -> None:
        if cell.step.is_query:
            raise NoSnapshot("none is made for a query")
        if why := self.app.obstacle() if self._may_fork() else cell.why_no_snapshot:
            raise NoSnapshot(why)
        in_snapshot = functools.partial(self._successor.run, cell)
        cell.snapshot = self._forker.fork(in_snapshot)
        self._held.snapshot = cell.snapshot.pid if cell.snapshot else 0

    def _without_snapshot(self, wait: Callable[..., Any]) -> Callable[..., Any]:
        """Code that waits for all of its children would wait for the snapshot for ever."""

        @functools.wraps(wait)
        @transparent
        def wait_for_any_child(*args: Any, **kwargs: Any) -> Any:
            self.drop_snapshot("the cell waits for all child processes")
            return wait(*args, **kwargs)

        return wait_for_any_child

    def _after_cell(self, cell: RunningCell) -> None:
        # First, or the supervisor might end this kernel for a snapshot that is gone.
        self._shared.step_id = self._shared.snapshot = 0
        super()._after_cell(cell)
        if cell.snapshot:
            self._forker.drop(cell.snapshot)
        participants.after_snapshot()

    def _should_suspend(self) -> bool:
        """Other threads come by too, once the holder has begun to run Python."""
        holder: int = self._shared.gil_holder
        return self._cell is not None and holder == threading.get_native_id()

    def _on_suspend(self) -> None:
        self._shared.gil_holder = 0
        # An archive that was being written may now be half done, and must not be used.
        if (cell := self._cell) and (cell.recovering.acquire(False) or self._shared.is_packing):
            spawn("recovery", self._hand_over, cell, None)

    def _recover(self, cell: RunningCell, reason: object) -> None:
        (self._restart if cell.why_restart else self._hand_over)(cell, reason or "cancelled")

    def _hand_over(self, cell: RunningCell, reason: object) -> None:
        with self._ending:
            snapshot = cell.snapshot
            if self._cell is not cell or snapshot is None:
                return
            debug("step %d is stuck: handing over to snapshot %d", cell.step.id, snapshot.pid)
            if reason is not None:  # or the supervisor has called on the snapshot already
                kind = Expired if isinstance(reason, Expired) else str
                self.link.tell("stuck", kind(str(reason)[:_LONGEST_REASON]))
            with contextlib.suppress(OSError, EOFError):
                handover.send(self.app, cell, snapshot, self._held.files())
            while snapshot.is_alive:  # it has this process ended, unless it has just given up
                time.sleep(0.01)
        self._restart(cell, reason or "Stop was pressed")
