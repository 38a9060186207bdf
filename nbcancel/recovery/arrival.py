"""The fresh interpreter: it takes the old one's ports, answers its cell, and unpacks.

Invariant: no cell runs before the variables are back.
"""

from __future__ import annotations

import os
import pickle
import signal
import sys
import time
from collections.abc import Callable
from typing import IO, Any

import psutil

from nbcancel._util import Patches, call_and_log
from nbcancel.adapters.processes import child_process_group
from nbcancel.adapters.processes.child_processes import reap_later
from nbcancel.cancel import Cancelled, summarize
from nbcancel.steps import Step
from nbcancel.variables import settings
from nbcancel.variables.archive import Loader

from . import native, reports, rewiring
from .connections import Connections
from .departure import Manifest

#: What the extension left for itself. It takes this when it is loaded.
extension_state: dict[str, Any] = {}
after_unpacking: list[Callable[[], object]] = []
#: The extension puts ``CellSteps.run_between_cells`` here.
run_as_step: list[Callable[[str, Callable[[], object], float | None], Step]] = []


def main(parcel: int) -> None:
    with open(parcel, "rb") as file:
        manifest, variables = pickle.load(file)
    if manifest.waiter:
        native.die_with_parent()
    for child in psutil.Process().children():
        reap_later(child.pid)  # whatever would have waited for it has gone
    sys.argv[1:] = manifest.arguments
    manifest.shared.adopt()
    app = manifest.app_class.instance()
    manifest.extension_state["report"] = "" if manifest.request else manifest.report
    extension_state.update(manifest.extension_state, waiter=manifest.waiter)
    child_process_group.start(manifest.shelter)
    app.initialize(manifest.arguments)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    _Arrival(app, manifest, open(variables, "rb"))  # noqa: SIM115 (closed once it has been read)
    app.start()


class _Arrival:
    def __init__(self, app: Any, manifest: Manifest, variables: IO[bytes]) -> None:
        self._kernel, self._shell, self._manifest = app.kernel, app.shell, manifest
        self._variables: IO[bytes] | None = variables
        self._connections = Connections(app)
        self._patches = Patches()
        self._do_execute = self._kernel.do_execute
        self._unanswered = manifest.request is not None
        self._untold = ""
        self._restore_history()
        self._shell.extension_manager.load_extension("nbcancel")
        self._patches.replace(self._kernel, "start", self._start)
        self._patches.replace(self._kernel, "do_execute", self._execute)

    def _restore_history(self) -> None:
        manifest, history = self._manifest, self._shell.history_manager
        length = manifest.cell_number + self._unanswered  # a snapshot has not seen its own cell
        lists = (history.input_hist_parsed, history.input_hist_raw)
        for inputs, carried in zip(lists, manifest.inputs, strict=True):
            inputs[:] = carried + [""] * (length - len(carried))
        self._shell.execution_count = manifest.cell_number

    def _start(self) -> None:
        manifest = self._manifest
        rewiring.start_quietly(self._kernel)
        for request in filter(None, [manifest.request, *manifest.requests]):
            rewiring.enqueue(self._kernel, request)
        self._connections.wait_for(manifest.peers)
        if not self._unanswered:
            self._kernel.io_loop.add_callback(self._unpack)

    async def _execute(self, *args: Any, **kwargs: Any) -> Any:
        manifest, answering, self._unanswered = self._manifest, self._unanswered, False
        self._shell.execution_count += answering
        if answering and manifest.error is not None:
            # Importing the user's libraries can take long, and the cell's answer need not wait.
            self._kernel.io_loop.call_later(0.1, self._unpack)
            print(manifest.report, file=sys.stderr)
            return self._fail(manifest.error)
        stop = self._unpack()
        settings.restore_this_thread()  # the unpacking may have had a context of its own
        if kwargs.get("silent") and not answering:  # a front end's own query, which nobody reads
            return await self._do_execute(*args, **kwargs)
        self._patches.undo()
        if answering:
            print(manifest.report)
            kwargs.update(code=manifest.remainder, store_history=False)
        print(self._untold, end="", file=sys.stderr)
        if stop:
            return self._fail(stop)
        return await self._do_execute(*args, **kwargs)

    def _fail(self, error: BaseException) -> dict[str, Any]:
        self._shell.showtraceback((type(error), error, None))
        return {
            "status": "error",
            "ename": type(error).__name__,
            "evalue": str(error),
            "traceback": [summarize(error)],
            "execution_count": self._manifest.cell_number,
            "user_expressions": {},
            "payload": [],
        }

    def _unpack(self) -> BaseException | None:
        """Returns the error for the cell that waits, if the loading was stopped."""
        if self._variables is None:
            return None
        when = self._manifest.deadline
        seconds = when and max(when - time.monotonic(), 1e-3)
        step = run_as_step.pop()("load the variables", self._load, seconds)
        while after_unpacking:
            call_and_log(after_unpacking.pop())
        settings.remember_this_thread()
        if (folder := self._manifest.deleted_folder) is not None:
            os.fchdir(folder)  # or a relative path would lead to some other folder's file
            os.close(folder)
        if step.state == "timed_out":
            return step.exception()
        return Cancelled(str(step.manager.reason)) if step.manager.is_cancelled else None

    def _load(self) -> None:
        manifest, troubles, notes = self._manifest, dict[str, str](), list[str]()
        file, self._variables = self._variables, None
        assert file is not None
        try:
            with file:
                file.seek(0)
                loader = Loader(file, self._shell.user_ns)
                troubles, notes = loader.troubles, loader.notes
                with loader.with_state():
                    self._load_extensions(troubles)
                    for index, group in enumerate(loader.groups()):
                        if index not in manifest.fatal:
                            loader.load(group)
        except (MemoryError, OSError) as error:  # the cell must still be answered
            troubles["the variables that are now missing"] = f"lost: {summarize(error)}"
        if parts := [*filter(None, [reports.with_causes(troubles)]), *notes]:
            self._untold = f"nbcancel: trouble on arrival: {'; '.join(parts)}.\n"

    def _load_extensions(self, troubles: dict[str, str]) -> None:
        for extension in self._manifest.extensions:
            try:
                self._shell.extension_manager.load_extension(extension)
            except Exception as error:
                troubles[f"the extension {extension}"] = summarize(error)
