"""The fresh interpreter: it takes the old one's place, answers its cell, and unpacks.

Invariant: no cell runs before each variable is back, or has a placeholder that can load it.
"""

from __future__ import annotations

import os
import pickle
import sys
import time
from typing import Any

from nbcancel._util import Patches, Stage, debug, hash_seed, participants
from nbcancel.adapters.processes import child_process_group, child_processes
from nbcancel.adapters.runtimes import live_runtimes
from nbcancel.cancel import Cancelled, summarize
from nbcancel.kernel import ports, versions
from nbcancel.kernel.application import KernelApp
from nbcancel.kernel.cells import CellSteps
from nbcancel.kernel.output.cell_outlet import CellOutlet
from nbcancel.recovery import reports
from nbcancel.recovery.link import Link
from nbcancel.recovery.restore import carried_streams, children
from nbcancel.recovery.restore.resource_trackers import ResourceTrackers
from nbcancel.steps import Report, current_step, front_end, is_query
from nbcancel.steps.report import not_kept
from nbcancel.variables import notebook_settings
from nbcancel.variables.archive import Loader, Stored

from . import first_use, fresh_process
from .leave import BootState
from .own_ports import OwnPorts

_AT_ONCE = "an extension, or a value that a widget or a connection refers to"


def main(state_file: int) -> None:
    """Run the kernel. ``leave`` has left a ``BootState`` under that descriptor."""
    with open(state_file, "rb") as file:
        state, variables = pickle.load(file)
    link: Link | OwnPorts
    if isinstance(contact := state.contact, OwnPorts):
        link, shared = contact, None
    else:
        link, shared = Link(contact), contact.ends.shared
        if state.waits:
            _wait_for_order(link, state)
    debug("the fresh interpreter is up")
    children.reap_for_later(state.recovery, shared)
    carried_streams.receive(state.recovery)
    # These two do not wait for the extension, as IPython's start-up files may start children.
    child_process_group.start()
    participants.add(trackers := ResourceTrackers())
    participants.after_recovery(state.recovery, Stage.INTERPRETER)
    participants.remove(trackers)
    if isinstance(link, OwnPorts):
        link.arrive()

    def before_start(app: Any) -> None:
        fresh_process.accept_stops()
        _Boot(KernelApp.of(app.kernel), link, state, variables)
        if os.getpid() != contact.first_pid and isinstance(link, Link):
            app.poller = None  # it would end an orphan, and the supervisor follows Jupyter

    state.launch.run_again(ports.unbound, before_start)


def _wait_for_order(link: Link, state: BootState) -> None:
    try:
        _, order = link.wait_on_standby("order")
    except EOFError:
        os._exit(0)
    link.take_over(state.request_id)
    assert state.abandoned is not None
    child_processes.kill_marked_since(state.abandoned.first_mark)
    state.conclude(order, "")


class _Boot:
    """Stands in for the kernel's ``start`` and ``do_execute`` until the variables are back."""

    def __init__(
        self, app: KernelApp, link: Link | OwnPorts, state: BootState, variables: Stored
    ) -> None:
        self._app, self._kernel, self._shell, self._state = app, app.kernel, app.shell, state
        self._variables: Stored | None = variables
        self._link = link
        app.keep_cell_files_of(state.contact.first_pid)
        self._patches = Patches()
        self._do_execute = self._kernel.do_execute
        self._unanswered = state.request_id is not None
        #: What the user's next cell is to show: a report, and what has gone wrong since.
        self._untold_report: Report | None = None
        self._untold = ""
        self._restore_history()
        self._shell.extension_manager.load_extension("nbcancel")
        for stage in (Stage.PLUMBING, Stage.OBJECTS, Stage.TIMERS):
            participants.after_recovery(state.recovery, stage)
        self._patches.replace(self._kernel, "start", self._start)
        execute = versions.naming_arguments(self._do_execute, self._execute)
        self._patches.replace(self._kernel, "do_execute", execute)

    def _restore_history(self) -> None:
        state, history = self._state, self._shell.history_manager
        length = state.cell_number + self._unanswered  # a snapshot has not seen its own cell
        lists = (history.input_hist_parsed, history.input_hist_raw)
        for inputs, carried in zip(lists, state.inputs, strict=True):
            inputs[:] = carried + [""] * (length - len(carried))
        self._shell.execution_count = state.cell_number

    def _start(self) -> None:
        app, inheritance = self._app, self._link.take_over(self._state.request_id)
        self._unanswered &= self._state.request_id in inheritance.requests
        app.start_quietly()
        ports.restore_subshells(app, inheritance.subshells)
        app.enqueue(inheritance.requests, but=set())
        self._link.connect(app)
        if not self._unanswered:
            self._kernel.io_loop.add_callback(self._unpack)

    async def _execute(self, **kwargs: Any) -> Any:
        state, answering, self._unanswered = self._state, self._unanswered, False
        self._shell.execution_count += answering
        nobody_reads = is_query(self._kernel.get_parent("shell"))
        if answering and state.error is not None:
            # The cell's answer need not wait for that.
            self._kernel.io_loop.call_later(0.1, self._unpack)
            if state.report and nobody_reads:
                self._untold_report = state.report
            elif state.report:
                state.report.show(CellOutlet(self._shell), "nbcancel: ")
            if not nobody_reads:
                told = str(state.report or state.error)
                front_end.note_report(self._kernel.get_parent("shell"), told)
            return self._fail(state.error)
        stop = self._unpack()
        notebook_settings.restore_this_thread()  # the unpacking may have had a context of its own
        if nobody_reads and not answering:
            return await versions.execute(self._do_execute, kwargs)
        self._patches.undo()
        if self._untold_report:
            self._untold_report.show(CellOutlet(self._shell), "nbcancel: ")
        if answering:
            if state.report:
                state.report.show(CellOutlet(self._shell))
            kwargs.update(code=state.remainder, store_history=False)
        print(self._untold, end="", file=sys.stderr)
        if stop:
            return self._fail(stop)
        if answering and state.remainder.strip():
            self._keep_cell_number()
        return await versions.execute(self._do_execute, kwargs)

    def _keep_cell_number(self) -> None:
        """The rest of a cell goes by that cell's number, so count it only once it has begun."""
        shell = self._shell

        def count() -> None:
            shell.events.unregister("pre_execute", count)
            shell.execution_count += 1

        shell.execution_count -= 1
        shell.events.register("pre_execute", count)

    def _fail(self, error: BaseException) -> dict[str, Any]:
        self._shell.showtraceback((type(error), error, None))
        return {
            "status": "error",
            "ename": type(error).__name__,
            "evalue": str(error),
            "traceback": [summarize(error)],
            "execution_count": self._state.cell_number,
            "user_expressions": {},
            "payload": [],
        }

    def _unpack(self) -> BaseException | None:
        """Load the variables, once. Returns the error for the cell that waits, if it is stopped."""
        if self._variables is None:
            return None
        when = self._state.deadline
        seconds = when and max(when - time.monotonic(), 1e-3)
        cells = CellSteps.of(self._shell)
        step, _ = cells.run_between_cells("load the variables", self._load, seconds)
        carried_streams.close_unclaimed()
        participants.after_recovery(self._state.recovery, Stage.NOTEBOOK)
        self._link.tell("serving")
        notebook_settings.remember_this_thread()
        if (folder := self._state.deleted_folder) is not None:
            os.fchdir(folder)  # or a relative path would lead to some other folder's file
            os.close(folder)
        if step.state == "timed_out":
            return step.exception()
        return Cancelled(str(step.manager.reason)) if step.manager.is_cancelled else None

    def _load(self) -> None:
        state, troubles, notes = self._state, dict[str, str](), list[str]()
        stored, self._variables = self._variables, None
        assert stored is not None
        if step := current_step():
            step.purpose = "loading your variables"
        first_use.begin(self._kernel)
        try:
            loader = Loader(stored, self._shell.user_ns)
            troubles, notes = loader.troubles, loader.notes
            with loader.with_state(but=state.fatal):
                self._load_extensions(troubles)
                loader.load_what_cannot_wait()
            if started := live_runtimes():
                notes.append(f"{' and '.join(started)} had to start at once, for {_AT_ONCE}")
        except (MemoryError, OSError) as error:  # the cell must still be answered
            troubles["the variables that are now missing"] = f"lost: {summarize(error)}"
        if trouble := state.launch.trouble:
            troubles["what the kernel's launcher sets up"] = f"lost: {trouble}"
        debug("loaded the variables; trouble with %s", list(troubles))
        if parts := [*reports.by_cause(troubles), *notes]:
            self._untold += f"nbcancel: trouble after the restart: {'; '.join(parts)}.\n"
        if state.sample_hash not in (None, hash_seed.sample()):
            self._untold += not_kept(reports.SET_ORDER.what, reports.SET_ORDER.remedy) + "\n"
        if state.report:  # which may not have been shown yet
            missing = (name for name in troubles if name not in self._shell.user_ns)
            state.report.but += filter(str.isidentifier, missing)

    def _load_extensions(self, troubles: dict[str, str]) -> None:
        for extension in self._state.extensions:
            try:
                self._shell.extension_manager.load_extension(extension)
            except Exception as error:
                troubles[f"the extension {extension}"] = summarize(error)
