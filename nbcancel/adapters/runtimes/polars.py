"""Polars. Its frames are host data and travel; its runtime is a pool of threads."""

from __future__ import annotations

import contextlib
from pathlib import Path

from .base import Runtime

_THREAD_NAMES = ("polars-", "async-executor")


class Polars(Runtime):
    name = "Polars"
    module = "polars"

    def is_live(self) -> bool:
        threads = Path("/proc/self/task")
        if not threads.is_dir():
            return True  # asking Polars would start the pool
        for thread in threads.iterdir():
            with contextlib.suppress(OSError):
                if (thread / "comm").read_text().startswith(_THREAD_NAMES):
                    return True
        return False
