"""What /proc and the cgroup files say about threads and memory."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import time
from pathlib import Path

_libc_with_gil = ctypes.PyDLL(None)
_LEAST_RESERVE = 192 * 2**20
_MOST_RESERVE = 1024 * 2**20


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
        fields = _read(path).rpartition(") ")[2].split()
    except OSError:
        return 0.0
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def exact_cpu_seconds(thread_id: int) -> float:
    """Of a thread of this process. Linux derives the id of its CPU clock from its own."""
    try:
        return time.clock_gettime(~thread_id << 3 | 6)
    except OSError:  # it has ended
        return 0.0


def spare_memory() -> int:
    """Bytes that may still be used, less a reserve, under the tightest limit. Can be negative."""
    sizes = _read("/proc/meminfo").split()
    total, available = (int(sizes[sizes.index(key) + 1]) for key in ("MemTotal:", "MemAvailable:"))
    spare = available * 1024 - _reserve(total * 1024)
    for limit_file, usage_file, stat_file in _cgroup_files():
        with contextlib.suppress(OSError, ValueError):  # "max" is no number, and no limit
            limit = int(_read(limit_file))
            room = limit - int(_read(usage_file)) - _reserve(limit)
            if room < spare:
                stats = _read(stat_file).split()
                key = "total_inactive_file" if "total_inactive_file" in stats else "inactive_file"
                spare = min(spare, room + int(stats[stats.index(key) + 1]))
    return spare


def _reserve(total: int) -> int:
    return min(max(total // 10, _LEAST_RESERVE), _MOST_RESERVE)


@functools.cache
def _cgroup_files() -> list[tuple[str, str, str]]:
    found = []
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, names = Path("/sys/fs/cgroup"), ("memory.max", "memory.current")
        elif "memory" in controllers.split(","):
            root = Path("/sys/fs/cgroup/memory")
            names = ("memory.limit_in_bytes", "memory.usage_in_bytes")
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (root / ancestor for ancestor in (own, *own.parents)):
            if (folder / names[0]).exists():
                limit, usage, stat = (str(folder / name) for name in (*names, "memory.stat"))
                found.append((limit, usage, stat))
    return found


def _read(path: str) -> str:
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, 8192).decode(errors="replace")
    finally:
        os.close(fd)
