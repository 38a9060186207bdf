"""The fresh interpreter: it takes the old one's ports, answers its cell, and unpacks.

Invariant: no cell runs before the variables are back.
"""

from __future__ import annotations

import linecache
import os
import pickle
import signal
import sys
from collections.abc import Callable
from typing import IO, Any

import psutil

from ...adapters import shelter
from ...adapters.broods import reap_later
from ...adapters.patches import Patches
from ...core.errors import summarize
from ...core.helpers import call_and_log
from ...variables import modules, randomness
from . import luggage, native, reports, rewiring
from .connections import Connections
from .departure import Manifest

#: What the extension left for itself. It takes this when it is loaded.
extension_state: dict[str, Any] = {}
after_unpacking: list[Callable[[], object]] = []


def main(parcel: int) -> None:
    with open(parcel, "rb") as file:
        manifest, variables = pickle.load(file)
    if manifest.waiter:
        native.die_with_parent()
    for child in psutil.Process().children():
        reap_later(child.pid)  # whatever would have waited for it has gone
    sys.argv[1:] = manifest.arguments
    linecache.cache.update(manifest.sources)
    app = manifest.app_class.instance()
    manifest.extension_state["report"] = "" if manifest.request else manifest.report
    extension_state.update(manifest.extension_state, waiter=manifest.waiter)
    shelter.start(manifest.shelter)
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
            return self._fail(manifest.error)
        self._unpack()
        if kwargs.get("silent") and not answering:  # a front end's own query, which nobody reads
            return await self._do_execute(*args, **kwargs)
        self._patches.undo()
        if answering:
            print(manifest.report)
            kwargs.update(code=manifest.remainder, store_history=False)
        print(self._untold, end="", file=sys.stderr)
        return await self._do_execute(*args, **kwargs)

    def _fail(self, error: BaseException) -> dict[str, Any]:
        print(self._manifest.report, file=sys.stderr)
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

    def _unpack(self) -> None:
        file, self._variables = self._variables, None
        if file is None:
            return
        namespace = self._shell.user_ns
        lost: dict[str, str] = {}
        sys.path[:] = self._manifest.path
        for extension in self._manifest.extensions:
            try:
                self._shell.extension_manager.load_extension(extension)
            except Exception as error:
                lost[f"the extension {extension}"] = summarize(error)
        with file:
            file.seek(0)
            try:
                for group in luggage.read(file):
                    lost.update(luggage.unpack(group, namespace))
            except (MemoryError, OSError) as error:  # the cell must still be answered
                lost["the variables that are now missing"] = f"lost: {summarize(error)}"
        submodules = self._manifest.submodules
        modules.import_quietly(name for name in submodules if name.split(".")[0] in sys.modules)
        while after_unpacking:
            call_and_log(after_unpacking.pop())
        randomness.restore(self._manifest.random_states)
        if (folder := self._manifest.deleted_folder) is not None:
            os.fchdir(folder)  # or a relative path would lead to some other folder's file
            os.close(folder)
        if lost:
            self._untold = f"nbcancel: trouble on arrival: {reports.with_causes(lost)}.\n"
