"""Keeps IPython's history database sound across a snapshot."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Any

from nbcancel._util import Participant, Recovery, Stage, suppress_and_log


class History(Participant):
    """The shell's history manager, whose file a snapshot keeps open."""

    stage = Stage.OBJECTS

    def __init__(self, shell: Any) -> None:
        self._shell = shell

    @property
    def path(self) -> str:
        return os.path.realpath(str(getattr(self._shell.history_manager, "hist_file", "")))

    def at_rest(self) -> contextlib.AbstractContextManager[object]:
        """A block in which no write is under way."""
        if (manager := self._shell.history_manager) is None:
            return contextlib.nullcontext()
        if hasattr(manager, "_restart_thread_if_stopped") and hasattr(manager, "_stop_thread"):
            # Its own hook would do this during the fork, and let other threads run meanwhile.
            manager._stop_thread()
            return contextlib.nullcontext()
        lock: threading.Lock = manager.db_input_cache_lock
        return lock

    def after_recovery(self, recovery: Recovery) -> None:
        """Forget this cell: the parent may have stored it, and storing it twice is an error."""
        manager = self._shell.history_manager
        if recovery.restarts or manager is None or not manager.enabled:
            return
        with suppress_and_log(), manager.db:
            first = min([self._shell.execution_count, *(row[0] for row in manager.db_input_cache)])
            query = "DELETE FROM history WHERE session = ? AND line >= ?"
            manager.db.execute(query, (manager.session_number, first))
        self.renew()

    def write_out(self) -> None:
        if manager := self._shell.history_manager:
            manager.writeout_cache()

    def renew(self) -> None:
        """Replace the locks and the thread, in a fork that goes on as the kernel."""
        if (manager := self._shell.history_manager) is None or not manager.enabled:
            return
        manager.db_input_cache_lock = threading.Lock()
        manager.db_output_cache_lock = threading.Lock()
        if (thread := manager.save_thread) is not None and not thread.is_alive():
            thread.db = None  # older IPythons keep a dead thread, and so its connection, until exit
            manager.save_thread = type(thread)(manager)
            manager.save_thread.start()
