"""Finds native work that computes on although its step's main thread has been stopped.

The kernel could only leave such work behind. A worker can be killed, so the step waits for it.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time

from nbcancel._util import platform, procfs
from nbcancel.adapters.runtimes import live_runtimes
from nbcancel.cancel import owned

# A cancelled thread that has run no Python for this long is in native code.
_MOMENT = 0.03


def is_busy() -> bool:
    """Whether a cancelled step's threads compute, or JAX does after freeing its caller."""
    threads = _cancelled_threads()
    if not threads and not any(name.lower() == "jax" for name in live_runtimes()):
        return False
    return _computes(threads) or _computes(threads)  # twice: one look may fall between two tasks


def is_stuck() -> bool:
    """Whether a cancelled step's thread computes and does not answer."""
    scopes = {ident: owned.of_thread(ident) for ident in _cancelled_threads()}
    deaf = {ident for ident, scope in scopes.items() if scope and scope.blocked_for > _MOMENT}
    return bool(deaf) and _computes(deaf)


def _cancelled_threads() -> set[int]:
    return {i for i, family in owned.running.copy().items() if family.manager.is_cancelled}


def _computes(idents: set[int]) -> bool:
    """Whether any of these threads is on a core or waiting for one, or any that is not Python's."""
    if not platform.LINUX:
        before = time.process_time()
        time.sleep(0.02)
        return time.process_time() - before > 0.004
    others = {thread.native_id for thread in threading.enumerate() if thread.ident not in idents}
    others.add(os.getpid())  # before Python 3.12, the main thread's native_id is stale in a fork
    for thread_id in set(procfs.thread_ids(os.getpid())) - others:
        with contextlib.suppress(OSError):  # not is_running: a thread that wants the GIL counts too
            if procfs.read(f"/proc/self/task/{thread_id}/stat").rpartition(") ")[2][:1] == "R":
                return True
    return False
