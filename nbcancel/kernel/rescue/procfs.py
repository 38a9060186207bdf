"""What /proc says about threads."""

from __future__ import annotations

import ctypes
import os
import time

from ...core.memory import read

_libc_with_gil = ctypes.PyDLL(None)


def is_running(pid: int, thread_id: int) -> bool:
    """Whether the thread wants a CPU. The GIL is kept, so no Python thread starts meanwhile."""
    fd = _libc_with_gil.open(f"/proc/{pid}/task/{thread_id}/stat".encode(), os.O_RDONLY)
    if fd < 0:
        return False
    text = ctypes.create_string_buffer(128)
    _libc_with_gil.read(fd, text, len(text) - 1)
    _libc_with_gil.close(fd)
    return text.value.rpartition(b") ")[2].startswith(b"R")


def thread_ids(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def cpu_seconds(pid: int, thread_id: int | None = None) -> float:
    path = f"/proc/{pid}/stat" if thread_id is None else f"/proc/{pid}/task/{thread_id}/stat"
    try:
        fields = read(path).rpartition(") ")[2].split()
    except OSError:
        return 0.0
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def exact_cpu_seconds(thread_id: int) -> float:
    """Of a thread of this process. Linux derives the id of its CPU clock from its own."""
    try:
        return time.clock_gettime(~thread_id << 3 | 6)
    except OSError:  # it has ended
        return 0.0
