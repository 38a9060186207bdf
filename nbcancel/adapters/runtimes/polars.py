"""Polars. Its frames are host data and travel; its runtime is a pool of threads."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

from .base import Runtime

_POOL_THREAD = re.compile(r"polars-\d|async-executor")


class Polars(Runtime):
    name = "Polars"
    module = "polars"

    def is_live(self) -> bool:
        threads = Path("/proc/self/task")
        if not threads.is_dir():
            return True  # asking Polars would start the pool
        for thread in threads.iterdir():
            with contextlib.suppress(OSError):
                if _POOL_THREAD.match((thread / "comm").read_text()):
                    return True
        return False
