"""Guards each plain cell, and chooses how to get out of one that is stuck.

Invariant: a cell either ends or is left, never both. Whoever takes ``_ending`` to leave keeps it
until the process is gone.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from nbcancel._util import Patches, participants, procfs, report_failure, spawn
from nbcancel.adapters.processes import child_process_group
from nbcancel.adapters.runtimes import live_runtimes
from nbcancel.cancel import (
    BlockScope,
    Cancelled,
    DeadlineExceeded,
    Expired,
    Scope,
    deliveries,
    main_thread_deadlines,
    summarize,
    transparent,
)
from nbcancel.kernel.clicks import ClickRouter
from nbcancel.kernel.insides import Unsupported
from nbcancel.kernel.stops import StopListener
from nbcancel.steps import Step
from nbcancel.variables.archive import RuntimesGo

from . import (
    descriptors,
    forking,
    handover,
    hangs,
    history,
    native,
    pools,
    reports,
    resuming,
    rewiring,
)
from .connections import Connections
from .departure import CannotMove, Departure
from .guarded import Guarded, Host
from .salvage import Baseline
from .sleeper import Bequest, Sleeper, give_up
from .snapshot import Board, Snapshot, reap_earlier
from .stuck import own_thread_burns_on, runs_the_notebook, runtime_that_burns_on

if TYPE_CHECKING:
    from nbcancel.devices.session import Session

_READY_SECONDS = 2.0
_LAST_CHANCE_SECONDS = 0.3

# Once the kernel's first process has become the waiter, its pid.
waiter: int | None = None


class Rescuer:
    """Use it on the main thread. Making one raises ``Unsupported`` if it cannot work here."""

    def __init__(self, kernel: Any, stops: StopListener, router: ClickRouter, host: Host) -> None:
        if not native.is_available():
            raise Unsupported("this C library or processor")
        self.app = rewiring.application(kernel)
        self._stops = stops
        self._router = router
        self._host = host
        self._connections = Connections(self.app)
        self._board = Board.shared()
        self._cell: Guarded | None = None
        self._ending = threading.Lock()
        self._pid = os.getpid()
        self._trapdoor: native.Trapdoor | None = None
        self._freezer = native.Freezer(self._wants_freezing, self._on_freeze)
        self._patches = Patches()
        for name in ("wait", "wait3"):
            self._patches.replace(os, name, self._without_snapshot(getattr(os, name)))
        stops.on_probe = self._answer_probe
        deliveries.on_owed.append(self._on_owed)
        main_thread_deadlines.observers.append(self.refresh)

    def close(self) -> None:
        self._let_go()
        self._patches.undo()
        reap_earlier()
        main_thread_deadlines.observers.remove(self.refresh)
        deliveries.on_owed.remove(self._on_owed)
        if os.getpid() == self._pid:
            self._freezer.remove()
            if self._trapdoor:
                self._trapdoor.remove()

    @contextlib.contextmanager
    def guarding(self, step: Step, cell_scope: BlockScope, raw_cell: str) -> Iterator[None]:
        """Enter it before the cell has done anything. It may be a resumed snapshot that goes on."""
        baseline, request = Baseline(self.app.shell.user_ns), rewiring.being_served(self.app.kernel)
        number = self.app.shell.execution_count
        cell = self._cell = Guarded(
            step, cell_scope, raw_cell, self._host.session(), baseline, request, number
        )
        step.force_advice = lambda: self._advice(cell)
        if self._host.wants_snapshots():
            try:
                self._take_snapshot(cell)
            except forking.Unsafe as why:
                cell.why_no_snapshot = str(why)
            except (OSError, MemoryError) as error:  # the cell may be the one that makes room
                cell.why_no_snapshot = f"it could not be taken ({summarize(error)})"
        try:
            yield
            if step.manager.is_cancelled and self._cell is cell:
                self._outwait_work(cell)
        finally:
            self._let_go()

    def refresh(self) -> None:
        """Tell the snapshot how the cell stands. Any thread may call this."""
        if (cell := self._cell) and os.getpid() == self._pid:
            self._board.describe(cell.step, time.monotonic())

    def drop_snapshot(self, why: str = "it was dropped for a move") -> None:
        """Needed before packing, which the snapshot might take for a held GIL."""
        if (cell := self._cell) and (snapshot := cell.snapshot):
            cell.snapshot, cell.why_no_snapshot = None, why
            snapshot.drop(wait=True)

    def leave(self, departure: Departure) -> NoReturn:
        """Go to a fresh interpreter. The main thread must be the caller, or out of action."""
        self._host.before_leaving()
        reap_earlier()
        kernel, peers = self.app.kernel, self._connections.count()
        requests = handover.unserved_requests(kernel, self._router)
        requests += handover.hang_up(self.app, self._router)
        self._depart(departure, Bequest(requests=requests, peers=peers))

    def pack(
        self, runtimes_go: RuntimesGo, *, in_cell: bool, tries_loading: bool = False
    ) -> Departure:
        """Write the notebook out, with the results of the background steps that have finished."""
        running = self._ended_by_a_move()  # first, as one may finish in between
        try:
            hangs.unless_it_hangs(int, self._host.bring_in_results)
        except TimeoutError:
            running.append("the results of the background steps that had finished")
        departure = Departure(self.app, runtimes_go, in_cell=in_cell, tries_loading=tries_loading)
        departure.ended = running
        return departure

    def _ended_by_a_move(self) -> list[str]:
        session = self._host.session()
        steps = [step.title for step in session.unfinished_steps() if step.is_background]
        threads = (thread.name for thread in forking.users_threads() if runs_the_notebook(thread))
        return [*steps, *(f"the thread {name}" for name in threads)]

    def _without_snapshot(self, wait: Callable[..., Any]) -> Callable[..., Any]:
        """Code that waits for all of its children would wait for the snapshot for ever."""

        @functools.wraps(wait)
        @transparent
        def wait_for_any_child(*args: Any, **kwargs: Any) -> Any:
            if os.getpid() == self._pid:
                self.drop_snapshot("the cell waits for all child processes")
            return wait(*args, **kwargs)

        return wait_for_any_child

    def _let_go(self) -> None:
        if os.getpid() != self._pid:  # the cell has forked, and this is its child
            return
        with self._ending:
            cell, self._cell = self._cell, None
        if cell and cell.snapshot:
            cell.snapshot.drop()
        if cell:
            participants.after_snapshot()

    def _advice(self, cell: Guarded) -> str:
        why = cell.why_carried
        return reports.before_carrying(why, live_runtimes()) if why else reports.before_resuming()

    def _take_snapshot(self, cell: Guarded) -> None:
        if why := rewiring.obstacle(self.app):
            raise forking.Unsafe(why)
        if waiter is None and self._trapdoor is None:
            self._trapdoor = native.Trapdoor()
        reap_earlier()
        runtimes, threads = live_runtimes(), forking.users_threads()
        self._freezer.prepare()
        self._board.cancelled_at, self._board.gil_holder = math.inf, 0
        self.refresh()
        database, kept = history.database_path(self.app.shell), self._kept_descriptors(cell.session)
        must_wait = descriptors.any_is_urgent(
            lambda number, target: (
                number in kept
                or target == database
                or self._connections.is_harmless(number, target)
            )
        )
        ours, theirs = multiprocessing.Pipe()
        # In the snapshot, the user's signal handlers and finalizers would act on old data.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        collecting = gc.isenabled()
        gc.disable()
        try:
            with history.at_rest(self.app.shell):
                pid = forking.fork(threads)
            cannot_resume = forking.why_a_copy_cannot_go_on(runtimes)
            if pid == 0:
                ours.close()
                self._be_the_snapshot(cell, theirs, kept, threads, cannot_resume, mask)
                return
        finally:
            if collecting:
                gc.enable()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()
        cell.snapshot = Snapshot(pid, ours, cannot_resume)
        if self._trapdoor:
            self._trapdoor.name_successor(pid)
        # It must have let go of the user's descriptors before the cell may close one.
        if not must_wait or ours.poll(_READY_SECONDS):
            return
        cell.snapshot.drop()
        cell.snapshot = None
        raise forking.Unsafe("the fork did not come up")

    def _be_the_snapshot(
        self,
        cell: Guarded,
        line: Any,
        kept: set[int],
        threads: list[threading.Thread],
        cannot_resume: str | None,
        mask: set[Any],
    ) -> None:
        """Returns only as the kernel."""
        global waiter
        try:
            cut = self._cut_off({*kept, line.fileno()})
            line.send_bytes(b"ready")
            sleeper = Sleeper(line, self._board, self._pid, self._stops.probe)
            reason = sleeper.sleep()
            departure = self._pack_snapshot() if cannot_resume else None
            peers = self._connections.count()
            if "duckdb" in sys.modules:
                native.stand_in_for_lost_threads(len(procfs.thread_ids(self._pid)))
            if reason is not None:
                sleeper.freeze_kernel(self._freezer)
            bequest = sleeper.receive(reason, cell.baseline.digest)
            bequest.peers = bequest.peers or peers
            waiter = waiter or self._pid
            sleeper.end_kernel(waiter, self._trapdoor)
            while signal.sigtimedwait(signal.valid_signals(), 0):
                pass  # each was meant for the old kernel, even one more press of Stop
            signal.pthread_sigmask(signal.SIG_SETMASK, {*mask, signal.SIGINT})  # threads inherit it
            if departure and cannot_resume:
                self._connections.hang_up(listening=False)
                bequest.requests[:0] = rewiring.waiting_requests(self.app.kernel)
                self._describe_force(departure, cell, bequest, cannot_resume, True)
                self._depart(departure, bequest)
            self._resume(cell, cut, bequest, threads)
        except BaseException as error:
            report_failure("the snapshot", error)
            give_up()

    def _kept_descriptors(self, session: Session) -> set[int]:
        kept = (
            self._stops.descriptors()
            | child_process_group.descriptors()
            | pools.tracker_descriptors()
        )
        return kept | rewiring.own_descriptors(self.app) | _descriptors_of(session)

    def _cut_off(self, kept: set[int]) -> list[descriptors.Descriptor]:
        database = history.database_path(self.app.shell)
        return descriptors.cut_off(
            lambda number, target: (
                number in kept or target == database or self._connections.owns(number, target)
            )
        )

    def _pack_snapshot(self) -> Departure:
        on_gpu = reports.uses_gpu(live_runtimes())
        return self.pack("not" if on_gpu else "whole", in_cell=True)

    def _resume(
        self,
        cell: Guarded,
        cut: list[descriptors.Descriptor],
        bequest: Bequest,
        threads: list[threading.Thread],
    ) -> None:
        self._cell, self._pid, self._trapdoor = None, os.getpid(), None
        self._ending = threading.Lock()
        leftovers = resuming.become_the_kernel(self.app, cut, bequest, self._host.after_resuming)
        self._freezer.after_resuming()
        self._stops.after_resuming()
        self._connections.wait_for(bequest.peers)
        self._host.after_reconnecting()
        resuming.conclude(cell, bequest, leftovers, threads)

    def _answer_probe(self) -> None:
        self._board.answered_at = time.monotonic()

    def _on_owed(self, owed: Scope) -> None:
        cell = self._cell
        if cell is None or not owed.on_main_thread or os.getpid() != self._pid:
            return
        if not cell.attempt.locked() and cell.watch.is_stuck(owed) and cell.attempt.acquire(False):
            way_out = self._carry if cell.why_carried else self._hand_over
            spawn("rescue", way_out, cell, owed.manager.reason)

    def _wants_freezing(self) -> bool:
        """Other threads come by too, once the holder has begun to run Python."""
        return self._cell is not None and self._board.gil_holder == threading.get_native_id()

    def _on_freeze(self) -> None:
        self._board.gil_holder = 0
        if (cell := self._cell) and cell.attempt.acquire(False):
            spawn("rescue", self._hand_over, cell, None)

    def _hand_over(self, cell: Guarded, reason: object) -> None:
        with self._ending:
            snapshot = cell.snapshot
            if self._cell is not cell or snapshot is None:
                return
            with contextlib.suppress(OSError, EOFError):
                handover.to_snapshot(self.app, self._router, cell, snapshot, reason)
            while snapshot.is_alive:  # it ends this process, unless it has just given up
                time.sleep(0.01)
        self._carry(cell, reason or "Stop was pressed")

    def _carry(self, cell: Guarded, reason: object) -> None:
        why = cell.why_carried or "its work goes on in the background"
        with self._ending:
            if self._cell is not cell:
                return
            self.drop_snapshot()
        try:
            departure = self.pack("whole", in_cell=False)
        except Exception as error:
            cause = error if isinstance(error, CannotMove) else summarize(error)
            cell.step.note(
                f"{cell.step.title} cannot be forced, as {cause}. The kernel is left as it is."
            )
            return
        with self._ending:
            if self._cell is cell:
                bequest = Bequest(reason, stuck_at=reports.whereabouts(cell.step))
                cell.scope.kill_processes()
                self._describe_force(departure, cell, bequest, why, False)
                self.leave(departure)
        departure.abandon()

    def _describe_force(
        self, departure: Departure, cell: Guarded, bequest: Bequest, why: str, rolled_back: bool
    ) -> None:
        manifest, title, reason = departure.manifest, cell.step.title, bequest.reason
        late = isinstance(reason, Expired)
        manifest.error = DeadlineExceeded(f"{title} {reason}") if late else Cancelled(str(reason))
        lines = bequest.stuck_at + reports.of_the_move(manifest, departure.ended)
        manifest.report = "\n".join([reports.after_carrying(title, why, rolled_back), *lines])

    def _depart(self, departure: Departure, bequest: Bequest) -> NoReturn:
        manifest, cell = departure.manifest, self._cell
        request = rewiring.as_sent(self.app.kernel, *cell.request) if cell else None
        manifest.cell_number = cell.number if cell else self.app.shell.execution_count
        manifest.request, manifest.peers, manifest.waiter = request, bequest.peers, waiter
        known = [request] if request else []
        manifest.requests = handover.without_repeats(self.app.kernel, bequest.requests, known)
        manifest.extension_state = self._host.state_to_carry()
        departure.depart()

    def _outwait_work(self, cell: Guarded) -> None:
        """A cancelled cell is not over while a framework, or its own forced thread, computes."""
        step, forced_at = cell.step, math.inf
        if step.manager.is_forced and own_thread_burns_on(step) and cell.attempt.acquire(False):
            (self._carry if cell.why_carried else self._hand_over)(cell, step.manager.reason)
        while name := runtime_that_burns_on():
            if step.manager.is_forced:
                forced_at = min(forced_at, time.monotonic())
            if time.monotonic() - forced_at > _LAST_CHANCE_SECONDS:
                if cell.attempt.acquire(False):
                    self._carry(cell, step.manager.reason)
                step.note(f"{name} is still computing for {step.title}.")
                return
            time.sleep(0.01)


def _descriptors_of(session: Session) -> set[int]:
    for _ in range(500):
        if (kept := participants.before_snapshot()) is not None:
            return kept
        time.sleep(0.002)
    raise forking.Unsafe("a device was in the middle of a transfer")
