"""The worker's stand-in for the notebook's globals."""

from __future__ import annotations

import builtins
import functools
import sys
import threading
from types import ModuleType
from typing import Any

from nbcancel.cancel import frames, interrupts


class WorkerGlobals:
    """Decides which of the names in a worker's ``__main__`` outlast a job."""

    def __init__(self) -> None:
        #: Those that function calls have put there. A suspended generator may still need them.
        self.lent_to_calls: set[str] = set()
        #: The process's first ``__main__``, which is still running.
        self.replaced: ModuleType | None = None
        self._shells_own: dict[str, Any] | None = None

    def clear(self, absent: list[str], *, also_lent: bool) -> None:
        """Drop the names before a step, as what the notebook does not send again could be stale."""
        namespace, lent = worker_namespace(), self.lent_to_calls
        if self._shells_own is None:
            self._shells_own = {name: namespace[name] for name in namespace.keys() - lent}
        if also_lent:
            lent.clear()
        kept = (lent | _names_in_use_by_threads()) - set(absent)
        for name in namespace.keys() - kept - self._shells_own.keys():
            del namespace[name]
        namespace.update(self._shells_own)


worker_globals = WorkerGlobals()


def main_namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


@functools.cache
def worker_module() -> ModuleType:
    """The module that cells and the notebook's functions run in. It becomes ``__main__``."""
    module = ModuleType("__main__")
    vars(module).update(__builtins__=builtins, __builtin__=builtins)
    worker_globals.replaced, sys.modules["__main__"] = sys.modules["__main__"], module
    return module


def worker_namespace() -> dict[str, Any]:
    return vars(worker_module())


def _names_in_use_by_threads() -> set[str]:
    """A thread that an earlier step started must not lose its globals."""
    namespace, tops = worker_namespace(), interrupts.top_frames()
    del tops[threading.get_ident()]  # this very frame would form a cycle
    running = (frame for top in tops.values() for frame in frames.outwards(top))
    return set(namespace) if any(frame.f_globals is namespace for frame in running) else set()
