"""Tells, while the GIL is free, that forced work is in native code and will not come back."""

from __future__ import annotations

import os
import threading
import time

from nbcancel._util import procfs
from nbcancel.adapters.runtimes import live_runtimes
from nbcancel.cancel import Level, Scope, deliveries, frames, interrupts
from nbcancel.steps import Step

from . import forking

# An adapter may be stopping the library's call, which takes a moment.
_ADAPTER_SECONDS = 0.4
# A thread that only waits for a CPU is not stuck, so its time counts only while it has one.
_CPU_SECONDS = 0.08
_BLOCKED_SECONDS = 0.25
_WORKS_BEHIND_ITS_CALLER = {"JAX", "Polars"}
_PARKED_IN = ("threading", "queue", "selectors", "concurrent.futures.thread")


class StuckWatch:
    def __init__(self) -> None:
        self._first_owed = 0.0
        self._since = 0.0
        self._cpu = 0.0

    def is_stuck(self, owed: Scope) -> bool:
        """Call it again and again while ``owed``, a scope of the main thread, is owed a cancel."""
        now, pid = time.monotonic(), os.getpid()
        self._first_owed = self._first_owed or now
        if not owed.manager.is_forced:
            return False
        scopes = list(deliveries.main_scopes)
        shielded = any(s.shields for s in scopes) and owed.manager.level < Level.BREAK_SHIELD
        answered = any(s.last_raised > self._since for s in scopes)
        in_users_code = frames.is_interruptible(interrupts.top_frame(owed.thread_id))
        cpu = procfs.cpu_seconds(pid, pid)
        if shielded or answered or not in_users_code or not self._since:
            self._since, self._cpu = now, cpu
            return False
        blocked = now - self._since >= _BLOCKED_SECONDS and not procfs.is_running(pid, pid)
        spinning = cpu - self._cpu >= _CPU_SECONDS
        return (blocked or spinning) and now - self._first_owed >= _ADAPTER_SECONDS


def runtime_that_burns_on() -> str | None:
    """JAX lets its caller go at a cancel, and keeps computing on threads of its own."""
    names = _WORKS_BEHIND_ITS_CALLER.intersection(live_runtimes())
    if not names or not all(map(_is_parked, forking.users_threads())):
        return None  # the work may be another thread's
    pid, pythons = os.getpid(), {thread.native_id for thread in threading.enumerate()}
    native_threads = (tid for tid in procfs.thread_ids(pid) if tid not in pythons)
    busy = any(procfs.is_running(pid, tid) for tid in native_threads)
    return " or ".join(sorted(names)) if busy else None


def own_thread_burns_on(step: Step) -> bool:
    """Whether a thread of the step keeps computing in native code with ``Cancelled`` waiting."""
    pid = os.getpid()

    def unanswered() -> dict[int, float]:
        told = {ident for ident, sent in deliveries.in_flight.copy().items() if sent.step is step}
        ids = (t.native_id for t in threading.enumerate() if t.ident in told and t.native_id)
        return {tid: procfs.cpu_seconds(pid, tid) for tid in ids if procfs.is_running(pid, tid)}

    before = unanswered()
    while now := {tid: cpu for tid, cpu in unanswered().items() if tid in before}:
        if any(cpu - before[tid] >= _CPU_SECONDS for tid, cpu in now.items()):
            return True
        time.sleep(0.01)
    return False


def runs_the_notebook(thread: threading.Thread) -> bool:
    """Whether it is in the user's own code. A library starts its helpers again by itself."""
    stack = frames.outwards(interrupts.top_frame(thread.ident or 0))
    in_notebook = any(frame.f_globals.get("__name__") == "__main__" for frame in stack)
    return in_notebook and not thread.name.startswith("nbcancel-")


def _is_parked(thread: threading.Thread) -> bool:
    frame = interrupts.top_frame(thread.ident or 0)
    return frame is None or frame.f_globals.get("__name__") in _PARKED_IN
