"""Keeps IPython's history database sound across a snapshot."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Any

from nbcancel._util import suppress_and_log


def database_path(shell: Any) -> str:
    return os.path.realpath(str(getattr(shell.history_manager, "hist_file", "")))


def at_rest(shell: Any) -> contextlib.AbstractContextManager[object]:
    """No write is under way inside this block."""
    manager = shell.history_manager
    if manager is None:
        return contextlib.nullcontext()
    if hasattr(manager, "_restart_thread_if_stopped") and hasattr(manager, "_stop_thread"):
        # Its own hook would do this during the fork, and let other threads run meanwhile.
        manager._stop_thread()
        return contextlib.nullcontext()
    lock: threading.Lock = manager.db_input_cache_lock
    return lock


def resume(shell: Any, cell_number: int) -> None:
    """The parent may have stored this cell already, and storing it twice is an error."""
    manager = shell.history_manager
    if manager is None or not manager.enabled:
        return
    manager.db_input_cache_lock, manager.db_output_cache_lock = threading.Lock(), threading.Lock()
    with suppress_and_log(), manager.db:
        first = min([cell_number, *(line[0] for line in manager.db_input_cache)])
        manager.db.execute(
            "DELETE FROM history WHERE session = ? AND line >= ?", (manager.session_number, first)
        )
    if (thread := manager.save_thread) is not None and not thread.is_alive():
        thread.db = None  # older IPythons keep a dead thread, and so its connection, until exit
        manager.save_thread = type(thread)(manager)
        manager.save_thread.start()
