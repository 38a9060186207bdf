"""A sleeping fork of the kernel, from the kernel's side, and the page of memory that they share.

Invariant: a snapshot lives no longer than its cell, unless it takes over.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import os
import signal
from dataclasses import dataclass
from multiprocessing.connection import Connection

from nbcancel._util import clock
from nbcancel.cancel import Expired, Level, deliveries, main_thread_deadlines
from nbcancel.steps import Step


class Board(ctypes.Structure):
    """What the snapshot must know even when the kernel can no longer speak. Times are monotonic."""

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

    @classmethod
    def shared(cls) -> Board:
        return cls.from_buffer(mmap.mmap(-1, mmap.PAGESIZE))

    def describe(self, step: Step, now: float) -> None:
        by_hand = step.manager.is_cancelled and not isinstance(step.manager.reason, Expired)
        self.cancelled_at = min(self.cancelled_at, now) if by_hand else math.inf
        self.level = step.manager.level if by_hand else Level.NONE
        self.shielded = any(open_scope.shields for open_scope in list(deliveries.main_scopes))
        first = main_thread_deadlines.first()
        self.deadline_reason = first.reason.encode()[:119] if first else b""
        self.force_at = first.when + first.grace_periods.grace if first else math.inf
        self.break_shield_at = first.when + first.grace_periods.shield_limit if first else math.inf


@dataclass
class Snapshot:
    pid: int
    line: Connection
    #: Why a copy of this moment could not go on, so that its variables would be carried.
    cannot_resume: str | None

    @property
    def is_alive(self) -> bool:
        """It gives up by itself when memory runs short."""
        try:
            return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
        except ChildProcessError:
            return False

    def drop(self, *, wait: bool = False) -> None:
        if self.is_alive:
            os.kill(self.pid, signal.SIGKILL)
        self.line.close()
        _dying.add(self.pid)
        if wait:
            reap_earlier()
        else:
            # Freeing a large copy takes a while, and the cell's reply need not wait for that.
            clock.call_later(0.005, self._reap)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            if self.pid in _dying and not os.waitpid(self.pid, os.WNOHANG)[0]:
                clock.call_later(0.01, self._reap)
                return
        _dying.discard(self.pid)


_dying: set[int] = set()


def reap_earlier() -> None:
    """Wait for dropped snapshots, so that a cell's ``os.wait()`` finds only its own children."""
    for pid in list(_dying):
        _dying.discard(pid)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)
