"""The files in memory that pickles are written to and read from, without a second copy."""

from __future__ import annotations

import io
import itertools
from typing import Any

from nbcancel._util import format_bytes, memory

_CHECK_BYTES = 2 << 20
_MARGIN_BYTES = 48 << 20
_FIRST_ITEMS = 1000


class Sink(io.BytesIO):
    """Raises ``MemoryError`` before it has grown so large that the process would be killed.

    ``copies`` is how many more of its size must still fit beside it.
    """

    def __init__(self, copies: int = 0) -> None:
        self._copies = copies
        self._unchecked = 0

    def write(self, data: Any) -> int:
        size = memoryview(data).nbytes
        self._unchecked += size
        if self._unchecked > _CHECK_BYTES:
            self._unchecked = 0
            self._check(size)
        return super().write(data)

    def expect(self, value: Any) -> None:
        """Pickle copies a long text before it writes it, and that would be too late to refuse."""
        items = value.values() if type(value) is dict else value
        items = (
            itertools.islice(items, _FIRST_ITEMS) if type(value) in (list, tuple, dict) else [value]
        )
        longest = max((len(item) for item in items if type(item) is str), default=0)
        if longest > _CHECK_BYTES:
            self._check(2 * longest)

    def _check(self, size: int) -> None:
        total = self.tell() + size
        if memory.would_be_fatal(size + self._copies * total + _MARGIN_BYTES):
            self.truncate(0)
            raise MemoryError(
                f"there is not enough memory to pickle more than {format_bytes(total)}"
            )


class Source(io.RawIOBase):
    """Reads one buffer after another."""

    def __init__(self, *parts: Any) -> None:
        self._parts = [memoryview(part).cast("B") for part in parts]

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        while self._parts and not self._parts[0]:
            del self._parts[0]
        if not self._parts:
            return 0
        taken = self._parts[0][: len(target)]
        target[: len(taken)] = taken
        self._parts[0] = self._parts[0][len(taken) :]
        return len(taken)
