"""The worker's stand-in for the notebook's globals."""

from __future__ import annotations

import builtins
import functools
import sys
import threading
from types import ModuleType
from typing import Any

from nbcancel.cancel import outwards, top_frames

#: The names that function calls have put there. A suspended generator may still need them.
lent_to_calls: set[str] = set()
_replaced: list[ModuleType] = []


@functools.cache
def worker_module() -> ModuleType:
    """The module that cells and the notebook's functions run in. It becomes ``__main__``."""
    module = ModuleType("__main__")
    vars(module).update(__builtins__=builtins, __builtin__=builtins)
    _replaced.append(sys.modules["__main__"])  # it is still running
    sys.modules["__main__"] = module
    return module


def worker_namespace() -> dict[str, Any]:
    return vars(worker_module())


def names_in_use_by_threads() -> set[str]:
    """A thread that an earlier step started must not lose its globals."""
    namespace, tops = worker_namespace(), top_frames()
    del tops[threading.get_ident()]  # this very frame would form a cycle
    frames = (frame for top in tops.values() for frame in outwards(top))
    return set(namespace) if any(frame.f_globals is namespace for frame in frames) else set()
