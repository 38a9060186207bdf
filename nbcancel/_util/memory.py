"""How much more memory this process may use, as Linux tells it."""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path

from .procfs import read

_LEAST_RESERVE = 192 * 2**20
_MOST_RESERVE = 1024 * 2**20


def spare() -> int:
    """Bytes that may still be used, less a reserve, under the tightest limit. Can be negative."""
    total, available = _of_the_machine("MemTotal:", "MemAvailable:")
    least = available - _reserve(total)
    for limit_file, usage_file, stat_file in _cgroup_files():
        with contextlib.suppress(OSError, ValueError):  # "max" is no number, and no limit
            limit = int(read(limit_file))
            room = limit - int(read(usage_file)) - _reserve(limit)
            if room < least:
                least = min(least, room + _cached(stat_file, "inactive_file"))
    return least


def would_be_fatal(size: int) -> bool:
    """Whether filling that many new bytes must get a process killed, with all caches dropped."""
    try:
        available, swap = _of_the_machine("MemAvailable:", "SwapFree:")
        groups = _cgroup_files()
    except (OSError, ValueError):
        return False
    if os.path.exists("/proc/spl/kstat/zfs"):  # whose cache Linux does not count as available
        available = _of_the_machine("MemTotal:")[0]
    for limit_file, usage_file, stat_file in groups:
        with contextlib.suppress(OSError, ValueError):
            room = int(read(limit_file)) - int(read(usage_file))
            available = min(available, room + _cached(stat_file, "inactive_file", "active_file"))
    return size > available + swap


def _of_the_machine(*keys: str) -> list[int]:
    words = read("/proc/meminfo").split()
    return [1024 * int(words[words.index(key) + 1]) for key in keys]


def _cached(stat_file: str, *keys: str) -> int:
    words = read(stat_file).split()
    prefix = "total_" if "total_inactive_file" in words else ""
    return sum(int(words[words.index(prefix + key) + 1]) for key in keys)


def _reserve(total: int) -> int:
    return min(max(total // 10, _LEAST_RESERVE), _MOST_RESERVE)


@functools.cache
def _cgroup_files() -> list[tuple[str, str, str]]:
    found = []
    for line in read("/proc/self/cgroup").splitlines():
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
