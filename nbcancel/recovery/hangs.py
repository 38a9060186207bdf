"""Gives up on packing a value that hangs, as one does whose lock or threads are stuck or gone."""

from __future__ import annotations

import os
import pickle
import time
from collections.abc import Callable
from typing import Any

from nbcancel._util import procfs, spawn
from nbcancel.cancel import BlockScope, CancellationManager, Level, scope_here

# A value is given up when its packing has used no CPU, or has produced nothing, for this long.
_BLOCKED_SECONDS = 2.0
_BARREN_SECONDS = 20.0
_LOOK_SECONDS = 0.1
_STIR_SECONDS = 0.001


def unless_it_hangs(progress: Callable[[], int], work: Callable[..., Any], *args: Any) -> Any:
    """Call ``work`` on a thread. Raises ``TimeoutError``, or the caller's own ``Cancelled``."""
    manager = CancellationManager()
    outcome: list[tuple[Any, BaseException | None]] = []

    def run() -> None:
        try:
            outcome.append((BlockScope(manager).run(work, *args), None))
        except BaseException as error:
            outcome.append((None, error))

    try:
        thread = spawn("pack", run)
    except RuntimeError:  # no room for its stack
        raise MemoryError from None
    native_id, fruitful_at = thread.native_id or 0, time.monotonic()
    cpu, made, idle_for = 0.0, 0, 0.0
    try:
        thread.join(_LOOK_SECONDS)
        raise_if_stopped()
        while not outcome:
            now, cpu_before, made_before = time.monotonic(), cpu, made
            cpu, made = procfs.cpu_seconds(os.getpid(), native_id), progress()
            # Looks are counted, not time: a thread that waits for a core or the GIL is not blocked.
            is_busy = cpu > cpu_before + _STIR_SECONDS or procfs.is_running(os.getpid(), native_id)
            idle_for = 0.0 if is_busy else idle_for + _LOOK_SECONDS
            fruitful_at = now if made > made_before else fruitful_at
            if idle_for > _BLOCKED_SECONDS or now - fruitful_at > _BARREN_SECONDS:
                raise TimeoutError("reading it did not end")
            thread.join(_LOOK_SECONDS)
            raise_if_stopped()
    except BaseException:
        manager.escalate(Level.FORCE)
        raise
    result, error = outcome[0]
    if error is not None:
        raise error if isinstance(error, Exception) else pickle.PicklingError(repr(error))
    return result


def raise_if_stopped() -> None:
    """For a deep reset, which runs in a cell or a step. A force has no scope of its own."""
    if scope := scope_here():
        scope.raise_if_owed()
