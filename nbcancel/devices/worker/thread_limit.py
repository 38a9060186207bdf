"""Keeps a worker's numerical libraries to its share of the cores."""

from __future__ import annotations

import os
import sys
from typing import Any

from threadpoolctl import ThreadpoolController

from nbcancel.devices.resources import usable_cores

_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


class ThreadLimit:
    """The limit of threads. Set it on the main thread: OpenMP keeps one for each thread."""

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
            self._pools = ThreadpoolController().lib_controllers
            self._modules = len(sys.modules)
        for pool in self._pools:
            pool.set_num_threads(count)
        if set_torch_threads := getattr(sys.modules.get("torch"), "set_num_threads", None):
            set_torch_threads(count)
