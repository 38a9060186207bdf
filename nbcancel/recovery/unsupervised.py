"""The coordinator of a kernel with no supervisor, as on macOS and Windows.

It needs neither a fork nor /proc. Its one way out is a restart, for which the kernel must be able
to run Python, and in which it passes Jupyter's ports and the waiting requests on by itself.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import stat
import time
from collections.abc import Callable
from typing import Any

from nbcancel._util import Recovery
from nbcancel.cancel import PRESS_SECONDS, Scope

from .coordinator import Coordinator
from .restart.leave import Restart, Serving
from .restart.own_ports import OwnPorts
from .restore.history import History
from .restore.users_things import UsersThings
from .running_cell import RunningCell


class UnsupervisedCoordinator(Coordinator):
    """``free_shell`` makes every thread of ours let go of the shell's socket."""

    is_supervised = False

    def __init__(self, kernel: Any, why: str, free_shell: Callable[[], None]) -> None:
        super().__init__(kernel)
        self._why, self._free_shell = why, free_shell
        self._context = contextvars.Context()
        self._has_forecast = False
        self._take_part(*UsersThings(self.app, self._files, None).all)

    def _files(self) -> list[int]:
        """The descriptors of files and folders that the user's variables may stand for."""
        shell = self.app.shell
        found, history = list[int](), History(shell).path
        for number in {value for value in shell.user_ns.copy().values() if type(value) is int}:
            with contextlib.suppress(OSError, OverflowError):
                status = os.fstat(number)
                is_history = os.path.exists(history) and os.path.samestat(status, os.stat(history))
                is_file = stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)
                if number > 2 and is_file and not is_history:
                    found.append(number)
        return found

    def _begin(self, cell: RunningCell) -> None:
        cell.why_no_snapshot = f"none can be made with {self._why}"
        # ipykernel 7 tells only in this context which request the main thread is serving.
        self._context, self._has_forecast = contextvars.copy_context(), False

    def _new_restart(self, recovery: Recovery, **options: bool) -> Restart:
        return Restart(self.app, OwnPorts.now(), recovery, **options)

    def _let_go(self, restart: Restart, serving: Serving | None) -> None:
        History(self.app.shell).write_out()
        self._free_shell()
        context = self._context.copy() if self._cell else contextvars.copy_context()
        context.run(OwnPorts.now().give_up, self.app, restart.recovery, serving is not None)

    def _on_owed(self, owed: Scope) -> None:
        super()._on_owed(owed)
        cell = self._cell
        if not (cell and owed.on_main_thread) or self._has_forecast or owed.manager.is_forced:
            return
        if time.monotonic() - cell.first_owed > PRESS_SECONDS and not cell.step.is_shielded:
            self._has_forecast = True
            self._forecast.start(cell.step.set_forecast, self._forecast_here)
