"""The one judge of whether a thread is stuck in native code."""

from __future__ import annotations

import math
import time
from dataclasses import KW_ONLY, dataclass

from . import procfs


@dataclass(eq=False, repr=False)
class StuckWatch:
    """Watches a thread, of any process, that has been asked to run Python and has yet to do so.

    Silence alone proves nothing, as a busy machine may have given the thread no core. So it is
    stuck once it has computed for ``cpu`` seconds, or is asleep after ``blocked`` seconds, or
    whatever it does after ``at_most`` seconds. Call ``reset`` whenever it gives a sign of life.
    """

    pid: int
    thread_id: int
    _: KW_ONLY
    cpu: float = 0.08
    blocked: float = math.inf
    at_most: float = math.inf

    def __post_init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        #: The monotonic time of the last sign of life.
        self.since = time.monotonic()
        self._cpu_before = procfs.cpu_seconds(self.pid, self.thread_id)

    @property
    def cpu_used(self) -> float:
        return procfs.cpu_seconds(self.pid, self.thread_id) - self._cpu_before

    @property
    def is_stuck(self) -> bool:
        silent_for = time.monotonic() - self.since
        if silent_for >= self.at_most or self.cpu_used >= self.cpu:
            return True
        return silent_for >= self.blocked and not procfs.is_running(self.pid, self.thread_id)
