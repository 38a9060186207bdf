"""The snapshot's life: it watches the cell, and takes over only if that is forced and stuck.

Invariant: until it takes over, it changes nothing outside itself, and it is the first to go when
memory is short. Only it ends the stuck process, so that never happens without a successor.
"""

from __future__ import annotations

import collections
import contextlib
import math
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from nbcancel._util import memory, procfs, suppress_and_log
from nbcancel.cancel import PRESS_SECONDS, Expired, Level

from . import native
from .rewiring import Request
from .snapshot import Board

_TICK_SECONDS = 0.02
# The GIL counts as held once the kernel has been silent for this much CPU time, or real time.
_SILENT_CPU_SECONDS = 0.08
_SILENT_SECONDS = 1.0
# How long the stuck process may pause in its last words.
_PATIENCE_SECONDS = 2.0


@dataclass
class Bequest:
    """What the stuck process could still pass on. Any of it may be missing."""

    reason: object = None
    requests: list[Request] = field(default_factory=list)
    peers: collections.Counter[str] = field(default_factory=collections.Counter)
    stuck_at: list[str] = field(default_factory=list)
    salvaged: dict[str, bytes] = field(default_factory=dict)
    unsalvaged: list[str] = field(default_factory=list)
    is_complete: bool = False


class Sleeper:
    """The snapshot's watch over its kernel. All signals must be blocked."""

    def __init__(
        self, line: Connection, board: Board, kernel: int, probe: Callable[[], None]
    ) -> None:
        self._line = line
        self._board = board
        self._kernel = kernel
        self._probe = probe
        self._burnt_while_silent: dict[int, float] = {}
        self._presses = 0
        self._last_press = -math.inf
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")

    def sleep(self) -> object | None:
        """Return None if the kernel hands over, or the cancel's reason if it holds the GIL."""
        policy, reason = os.sched_getscheduler(0), None
        _schedule_as(os.SCHED_BATCH, policy)  # so that its waking or dying preempts no cell
        while not self._is_called():
            if (due := self._reason_to_force()) and self._is_silent():
                reason = due
                break
        _schedule_as(policy, policy)
        return reason

    def freeze_kernel(self, freezer: native.Freezer) -> None:
        kernel, burnt = self._kernel, self._burnt_while_silent
        # The main thread may spin beside helpers of its own that hold no GIL.
        others_spin = max(burnt.values(), default=0) > 4 * burnt.get(kernel, 0)
        holder = self._board.gil_holder = (
            max(burnt, key=burnt.__getitem__) if others_spin else kernel
        )
        cpu_then, give_up_at = (
            procfs.cpu_seconds(kernel, holder),
            time.monotonic() + _SILENT_SECONDS / 4,
        )
        freezer.catch_at_next_free()
        while self._board.gil_holder and not self._line.poll(0.004):
            spins_on = procfs.cpu_seconds(kernel, holder) - cpu_then >= _SILENT_CPU_SECONDS / 2
            if spins_on or time.monotonic() > give_up_at:
                freezer.catch_now(kernel, holder)
                return

    def receive(self, reason: object, digest_of: Callable[[str], object]) -> Bequest:
        bequest = Bequest(reason)
        with suppress_and_log():  # a frozen process may break off anywhere
            while not bequest.is_complete and self._line.poll(_PATIENCE_SECONDS):
                match self._line.recv():
                    case ("digest", name):
                        self._line.send(digest_of(name))
                    case ("value", name):
                        bequest.salvaged[name] = self._line.recv_bytes()
                    case ("requests", requests):
                        bequest.requests += requests
                    case ("reason", given):
                        bequest.reason = reason or given
                    case (name, value):
                        setattr(bequest, name, value)
        return bequest

    def end_kernel(self, waiter: int, trapdoor: native.Trapdoor | None) -> None:
        if trapdoor is not None:
            trapdoor.set_off()
        else:
            os.kill(waiter, native.SUCCESSION_SIGNAL)
            os.kill(self._kernel, signal.SIGKILL)
        program = Path(f"/proc/{waiter}/cmdline")
        while os.getppid() != waiter or b"nbcancel waiter" not in program.read_bytes():
            if not procfs.thread_ids(waiter):
                give_up()
            time.sleep(0.002)
        native.die_with_parent()
        self._line.close()
        with contextlib.suppress(OSError):
            score = Path(f"/proc/{waiter}/oom_score_adj").read_text()
            Path("/proc/self/oom_score_adj").write_text(score)

    def _is_called(self) -> bool:
        called = self._line.poll(_TICK_SECONDS)
        if os.getppid() != self._kernel or (not called and memory.spare() < 0):
            give_up()
        if called:
            try:
                self._line.recv()
            except EOFError:  # the kernel has died, or has become another program
                give_up()
        if signal.sigtimedwait({signal.SIGINT}, 0):
            now = time.monotonic()
            if now - self._last_press >= PRESS_SECONDS:
                earlier_click = now - self._board.cancelled_at >= PRESS_SECONDS
                self._presses = max(self._presses, earlier_click) + 1
            self._last_press = now
        return called

    def _reason_to_force(self) -> object | None:
        board = self._board
        needed = Level.BREAK_SHIELD if board.shielded else Level.FORCE
        if max(self._presses, board.level) >= needed:
            return "Stop was pressed"
        if time.monotonic() >= max(board.force_at, board.break_shield_at if board.shielded else 0):
            return Expired(board.deadline_reason.decode(errors="replace"))
        return None

    def _is_silent(self) -> bool:
        kernel, asked_at = self._kernel, time.monotonic()
        before = {tid: procfs.cpu_seconds(kernel, tid) for tid in procfs.thread_ids(kernel)}
        self._probe()
        while not self._line.poll(0.01) and self._board.answered_at < asked_at:
            burnt = {tid: procfs.cpu_seconds(kernel, tid) - cpu for tid, cpu in before.items()}
            spins = max(burnt.values(), default=0) >= _SILENT_CPU_SECONDS
            if spins or time.monotonic() - asked_at >= _SILENT_SECONDS:
                self._burnt_while_silent = burnt
                return self._reason_to_force() is not None
        return False


def _schedule_as(policy: int, usual: int) -> None:
    if usual == os.SCHED_OTHER:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, policy, os.sched_param(0))


def give_up() -> NoReturn:
    os._exit(0)  # no buffer is flushed and no finalizer runs
