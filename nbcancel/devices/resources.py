"""How much memory processes hold."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable


def resident_bytes(pids: Iterable[int]) -> int:
    """Quick, but a page that the processes share counts for each."""
    import psutil

    total = 0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            total += psutil.Process(pid).memory_info().rss
    return total


def bytes_freed_by_ending(pids: Iterable[int]) -> int:
    """What these processes and their descendants hold, with shared pages counted once."""
    import psutil

    family = set()
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            family |= {process, *process.children(recursive=True)}
    total = 0
    for process in family:
        with contextlib.suppress(psutil.Error):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.uss)
    return total
