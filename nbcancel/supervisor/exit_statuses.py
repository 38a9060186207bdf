"""How each child has ended, for a kernel that is no longer its parent.

Whoever reaps a process writes that down: the supervisor for orphans, and the kernel for what a cell
waits for. The entries lie by pid behind the shared page, in a file that is all holes.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct

from .protocol import SharedState

# The process that has had it, and the exit code, which is negative for a signal.
_ENTRY = struct.Struct("ii")
#: In place of a process that has had it.
NOBODY = -1


def write(shared: int, pid: int, code: int, had_by: int = NOBODY) -> None:
    with contextlib.suppress(OSError):
        os.pwrite(shared, _ENTRY.pack(had_by, code), _place(pid))


def read(shared: int, pid: int) -> int | None:
    """The exit code, unless there is none or this process has had it."""
    entry = os.pread(shared, _ENTRY.size, _place(pid)).ljust(_ENTRY.size, b"\0")
    had_by, code = _ENTRY.unpack(entry)
    return None if had_by in (0, os.getpid()) else int(code)


def _place(pid: int) -> int:
    return ctypes.sizeof(SharedState) + pid * _ENTRY.size
