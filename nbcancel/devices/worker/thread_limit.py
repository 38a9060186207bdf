"""How many cores there are, and how a worker keeps its numerical libraries to its share."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may run on, or its container's quota if that is less."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return max(1, min([cores, *_quotas(cgroups)]))


def _quotas(root: Path) -> Iterator[int]:
    folders = [root]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::/"):
                mine = Path(line.removeprefix("0::/"))
                folders += [root / folder for folder in (mine, *mine.parents)]
    version_1 = [root / "cpu/cpu.cfs_quota_us", root / "cpu/cpu.cfs_period_us"]
    for files in [version_1, *([folder / "cpu.max"] for folder in folders)]:
        with contextlib.suppress(OSError, ValueError):  # no limit reads "max"
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            if quota > 0:
                yield math.ceil(quota / period)


class ThreadLimit:
    """Use it on the worker's main thread: OpenMP's limit is kept for each thread."""

    def __init__(self) -> None:
        self._limit: int | None = None
        self._modules = 0
        self._pools: list[Any] = []

    def set(self, limit: int | None) -> None:
        """None lifts it. Where the user has set a lower one in the environment, that holds."""
        if limit == self._limit:
            return
        self._limit = limit
        chosen = {name: os.environ.get(name, "") for name in _VARIABLES}
        count = min([limit or usable_cores(), *(int(v) for v in chosen.values() if v.isdigit())])
        count = max(1, count)
        # For libraries that are loaded later. These stay out of os.environ, the notebook's own.
        for name, value in chosen.items():
            if limit or value:
                os.putenv(name, str(count) if limit else value)
            else:
                os.unsetenv(name)
        if self._modules != len(sys.modules):
            from threadpoolctl import ThreadpoolController

            self._pools = ThreadpoolController().lib_controllers
            self._modules = len(sys.modules)
        for pool in self._pools:
            pool.set_num_threads(count)
        if set_torch_threads := getattr(sys.modules.get("torch"), "set_num_threads", None):
            set_torch_threads(count)
