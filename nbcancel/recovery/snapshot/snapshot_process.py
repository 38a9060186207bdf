"""The snapshot's life: it watches the cell, and takes over only if that is forced and stuck.

Invariant: until it takes over, it changes nothing outside itself, and it is the first to go when
memory is short. Only it ends the stuck process, so that never happens without a successor.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from nbcancel import cancel
from nbcancel._util import StuckWatch, debug, memory, procfs
from nbcancel.cancel import PRESS_SECONDS, Expired, Level, Presses, deliveries
from nbcancel.steps import Step

from . import native

_TICK_SECONDS = 0.02
# The GIL counts as held once the kernel has been silent for this much CPU time, or real time.
_SILENT_CPU_SECONDS = 0.08
_SILENT_SECONDS = 1.0


class SharedCellState(ctypes.Structure):
    """A page in which the snapshot reads what the kernel can no longer say. Times are monotonic."""

    cancelled_at: float

    _fields_ = (
        ("answered_at", ctypes.c_double),
        ("cancelled_at", ctypes.c_double),
        ("level", ctypes.c_int),
        ("shielded", ctypes.c_bool),
        ("gil_holder", ctypes.c_int),
        ("force_at", ctypes.c_double),
        ("break_shield_at", ctypes.c_double),
        ("deadline_reason", ctypes.c_char * 120),
    )

    def clear(self) -> None:
        self.cancelled_at, self.gil_holder = math.inf, 0

    def answer_probe(self) -> None:
        self.answered_at = time.monotonic()

    def describe(self, step: Step) -> None:
        by_hand = step.manager.is_cancelled and not isinstance(step.manager.reason, Expired)
        self.cancelled_at = min(self.cancelled_at, time.monotonic()) if by_hand else math.inf
        self.level = step.manager.level if by_hand else Level.NONE
        self.shielded = any(open_scope.shields for open_scope in list(deliveries.main_scopes))
        first = cancel.main_thread_deadlines.first()
        self.deadline_reason = first.reason.encode()[:119] if first else b""
        self.force_at = first.when + first.grace_periods.grace if first else math.inf
        self.break_shield_at = first.when + first.grace_periods.shield_limit if first else math.inf


@dataclass
class SnapshotProcess:
    """A snapshot from the inside: it watches its kernel, and can end it. Signals are blocked."""

    pipe: Connection
    #: The descriptors that it must not let go of.
    kept: set[int]
    why_no_rollback: str | None
    _kernel: int
    _first_pid: int
    _kernels_mask: set[Any]
    _shared: SharedCellState
    _probe: Callable[[], None]
    _suspender: native.ThreadSuspender
    #: None if the first pid is the waiter already.
    _trigger: native.ExecTrigger | None
    _presses: Presses = field(default_factory=Presses)
    _cpu_while_silent: dict[int, float] = field(default_factory=dict)

    def sleep(self) -> object | None:
        """Wait for a force. Returns None if the kernel hands over, and else the cancel's reason."""
        self.pipe.send_bytes(b"ready")
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        policy, reason = os.sched_getscheduler(0), None
        _schedule_as(os.SCHED_BATCH, policy)  # so that its waking or dying preempts no cell
        while not self._is_called():
            if (due := self._reason_to_force()) and self._is_silent():
                reason = due
                break
        _schedule_as(policy, policy)
        return reason

    def replace_lost_threads(self) -> None:
        native.replace_lost_threads(len(procfs.thread_ids(self._kernel)))

    def suspend_gil_holder(self) -> None:
        kernel, cpu = self._kernel, self._cpu_while_silent
        # The main thread may spin beside helpers of its own that hold no GIL.
        others_spin = max(cpu.values()) > 4 * cpu[kernel]
        holder = self._shared.gil_holder = max(cpu, key=cpu.__getitem__) if others_spin else kernel
        debug("the GIL is held: suspending thread %d", holder)
        watch = StuckWatch(kernel, holder, cpu=_SILENT_CPU_SECONDS / 2, at_most=_SILENT_SECONDS / 4)
        self._suspender.catch_at_next_free()
        while self._shared.gil_holder and not self.pipe.poll(0.004):
            if watch.is_stuck:
                self._suspender.catch_now(kernel, holder)
                return

    def end_kernel(self) -> None:
        """End the stuck process, and become the waiter's child, with all signals but SIGINT."""
        waiter = self._first_pid
        debug("ending kernel %d; the waiter is %d", self._kernel, waiter)
        if self._trigger is not None:
            self._trigger.set_off()
        else:
            os.kill(waiter, native.SUCCESSION_SIGNAL)
            os.kill(self._kernel, signal.SIGKILL)
        program = Path(f"/proc/{waiter}/cmdline")
        while os.getppid() != waiter or b"nbcancel waiter" not in program.read_bytes():
            if not procfs.thread_ids(waiter):
                give_up("the waiter is gone")
            time.sleep(0.002)
        native.die_with_parent()
        self.pipe.close()
        with contextlib.suppress(OSError):
            score = Path(f"/proc/{waiter}/oom_score_adj").read_text()
            Path("/proc/self/oom_score_adj").write_text(score)
        while signal.sigtimedwait(signal.valid_signals(), 0):
            pass  # each was meant for the old kernel, even one more press of Stop
        # New threads inherit the mask.
        signal.pthread_sigmask(signal.SIG_SETMASK, {*self._kernels_mask, signal.SIGINT})

    def _is_called(self) -> bool:
        called = self.pipe.poll(_TICK_SECONDS)
        if os.getppid() != self._kernel:
            give_up("the kernel has died")
        if not called and memory.spare() < 0:
            give_up("memory is short")
        if called:
            try:
                self.pipe.recv()
            except (EOFError, ConnectionError):
                give_up("the kernel has died, or has become another program")
        if signal.sigtimedwait({signal.SIGINT}, 0):
            earlier_click = time.monotonic() - self._shared.cancelled_at >= PRESS_SECONDS
            counts = self._presses.count(earlier_click)
            debug("saw a press; counts: %s, level %d", counts, self._presses.level)
        return called

    def _reason_to_force(self) -> object | None:
        cell = self._shared
        needed = Level.BREAK_SHIELD if cell.shielded else Level.FORCE
        if max(self._presses.level, cell.level) >= needed:
            return "Stop was pressed"
        if time.monotonic() >= max(cell.force_at, cell.break_shield_at if cell.shielded else 0):
            return Expired(cell.deadline_reason.decode(errors="replace"))
        return None

    def _is_silent(self) -> bool:
        kernel, asked_at = self._kernel, time.monotonic()
        watches = {
            tid: StuckWatch(kernel, tid, cpu=_SILENT_CPU_SECONDS, at_most=_SILENT_SECONDS)
            for tid in {kernel, *procfs.thread_ids(kernel)}
        }
        self._probe()
        while not self.pipe.poll(0.01) and self._shared.answered_at < asked_at:
            if any(watch.is_stuck for watch in watches.values()):
                self._cpu_while_silent = {tid: watch.cpu_used for tid, watch in watches.items()}
                return self._reason_to_force() is not None
        return False


def _schedule_as(policy: int, usual: int) -> None:
    if usual == os.SCHED_OTHER:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, policy, os.sched_param(0))


def give_up(why: str) -> NoReturn:
    debug("giving up, as %s", why)
    os._exit(0)  # no buffer is flushed and no finalizer runs
