"""The cell on the main thread, and how to tell, while the GIL is free, that it is stuck."""

from __future__ import annotations

import os
import threading
import time
from dataclasses import dataclass, field

from nbcancel._util import StuckWatch, platform, procfs
from nbcancel.adapters.processes.process_marks import marks
from nbcancel.adapters.runtimes import live_runtimes
from nbcancel.cancel import BlockScope, Level, Scope, deliveries, frames, interrupts
from nbcancel.steps import Step

from .restore.salvage import CellBaseline
from .snapshot.forking import Snapshot, users_threads

# An adapter may be stopping the library's call, which takes a moment.
_ADAPTER_SECONDS = 0.4
# Only Linux tells whether a thread is asleep, or is merely waiting for a core.
_BLOCKED_SECONDS = 0.25 if platform.LINUX else 1.0
_WORKS_BEHIND_ITS_CALLER = {"JAX", "Polars"}
_PARKED_IN = ("threading", "queue", "selectors", "concurrent.futures.thread")


@dataclass
class RunningCell:
    """What a recovery needs to know of the cell that it would abandon."""

    step: Step
    scope: BlockScope
    raw_cell: str
    baseline: CellBaseline
    request_id: str | None
    number: int
    #: Each process that it starts gets a later mark.
    first_mark: int = field(default_factory=marks.new)
    snapshot: Snapshot | None = None
    why_no_snapshot: str = "NbCancel.snapshot is off"
    #: Taken by whoever begins a recovery, so that there is only one.
    recovering: threading.Lock = field(default_factory=threading.Lock)
    #: When the main thread was first seen not to take a cancel at once.
    first_owed: float = 0.0
    _watch: StuckWatch | None = None

    @property
    def why_restart(self) -> str | None:
        """Why a force would restart, if it would not roll back."""
        if self.snapshot is None:
            return f"there is no backup from before the cell, as {self.why_no_snapshot}"
        if not self.snapshot.is_alive:
            return "the backup from before the cell is gone, as happens when memory runs short"
        return self.snapshot.why_no_rollback

    def is_stuck(self, owed: Scope) -> bool:
        """Call it again and again while ``owed``, a scope of the main thread, is owed a cancel."""
        now, watch = time.monotonic(), self._watch
        self.first_owed = self.first_owed or now
        if not owed.manager.is_forced:
            return False
        scopes = list(deliveries.main_scopes)
        shielded = any(s.shields for s in scopes) and owed.manager.level < Level.BREAK_SHIELD
        in_users_code = frames.is_interruptible(interrupts.top_frame(owed.thread_id))
        unanswered = watch and all(s.last_raised <= watch.since for s in scopes)
        if watch and unanswered and in_users_code and not shielded:
            return now - self.first_owed >= _ADAPTER_SECONDS and watch.is_stuck
        self._watch = StuckWatch(os.getpid(), os.getpid(), blocked=_BLOCKED_SECONDS)
        return False

    def has_stuck_thread(self) -> bool:
        """Whether a thread of its own keeps computing in native code with ``Cancelled`` waiting."""
        pid, step = os.getpid(), self.step

        def unanswered() -> set[int]:
            in_flight = deliveries.in_flight.copy()
            told = {ident for ident, sent in in_flight.items() if sent.step is step}
            ids = (t.native_id for t in threading.enumerate() if t.ident in told and t.native_id)
            return {tid for tid in ids if procfs.is_running(pid, tid)}

        watches = {tid: StuckWatch(pid, tid) for tid in unanswered()}
        while still := unanswered().intersection(watches):
            if any(watches[tid].is_stuck for tid in still):
                return True
            time.sleep(0.01)
        return False


def busy_runtime() -> str | None:
    """A runtime that has let its caller go at a cancel and computes on, as JAX does."""
    names = _WORKS_BEHIND_ITS_CALLER.intersection(live_runtimes())
    if not names or not all(map(_is_parked, users_threads())):
        return None  # the work may be another thread's
    native_threads = procfs.other_thread_ids(threading.enumerate())
    busy = any(procfs.is_running(os.getpid(), tid) for tid in native_threads)
    return " or ".join(sorted(names)) if busy else None


def _is_parked(thread: threading.Thread) -> bool:
    frame = interrupts.top_frame(thread.ident or 0)
    return frame is None or frame.f_globals.get("__name__") in _PARKED_IN
