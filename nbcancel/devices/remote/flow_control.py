"""Bounds the bytes in flight between a caller and a remote worker.

The relay, the scheduler and the Dask worker then hold little however big a value is, and a cancel
is never queued behind much.
"""

from __future__ import annotations

import queue
from collections.abc import Callable

CHUNK_BYTES = 1 << 19
_WINDOW_BYTES = 8 * CHUNK_BYTES


class Window:
    """The sender's half. One thread at a time may ``take``; a signal handler may call the rest."""

    def __init__(self) -> None:
        self._taken = self._freed = 0
        self._is_lifted = False
        self._wakeup: queue.SimpleQueue[None] = queue.SimpleQueue()

    def take(self, size: int) -> None:
        while self._taken - self._freed >= _WINDOW_BYTES and not self._is_lifted:
            self._wakeup.get()
        self._taken += size
        while not self._wakeup.empty():
            self._wakeup.get()

    def free(self, size: int) -> None:
        self._freed += size
        self._wakeup.put(None)

    def lift(self, is_lifted: bool = True) -> None:
        self._is_lifted = is_lifted
        self._wakeup.put(None)


class Receipts:
    """The receiver's half: has the sender's ``free`` called now and then."""

    def __init__(self, send: Callable[[int], object]) -> None:
        self._send = send
        self._owed = 0

    def add(self, size: int) -> None:
        self._owed += size
        if self._owed >= 2 * CHUNK_BYTES:
            owed, self._owed = self._owed, 0
            self._send(owed)
