"""``%%step``: the kernel's side of running a cell on a device.

A foreground cell's own step moves to the device, so the panel shows one row and Stop needs no
passing on. A background cell gets a step of its own, and its variables arrive between cells.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import re
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from IPython.core.error import UsageError

from nbcancel._util import Participant, Recovery, debug, describe_error, on_main_thread
from nbcancel.cancel import Cancelled, Expired, cancellation, checkpoint, describe_reason
from nbcancel.kernel.hidden_references import is_ipythons_own
from nbcancel.recovery.restore.live_objects import reach
from nbcancel.steps import Device, Holder, Job, Step
from nbcancel.variables import Place, identify, notebook_settings, tracker
from nbcancel.variables.handles.handle import Handle, target_of

from . import ids, transformers
from .arguments import Parser, read_timeout
from .carried_handles import CarriedHandles
from .cell_job import CellJob
from .notebook import Notebook

_FIRST_WORD_OF_LINE = re.compile(r"^[ \t]*([^#\s]\S*)", re.MULTILINE)
_USAGE = "[--device NAME] [--timeout DURATION] [--background] [--name TEXT] [--setup]"
_STEP = Parser("%%step", _USAGE)
_STEP.add_argument("--device", default="cpu")
_STEP.add_argument("--timeout", nargs="+")
_STEP.add_argument("--name", nargs="+")
_STEP.add_argument("--background", action="store_true")
_STEP.add_argument("--setup", action="store_true")


@dataclass
class _Setup:
    """A ``--setup`` cell. A replay renews what it bound, except names that the user has reused."""

    body: str
    #: The identity of each value that it last bound.
    bound: dict[str, int] = field(default_factory=dict)
    reused: set[str] = field(default_factory=set)
    #: What it first assigned in modules and libraries, each with the identity of its value.
    places: dict[Place, Any] = field(default_factory=dict)

    def own_places(self) -> list[Place]:
        """Those that the user has not set since, so that each worker's own replay may decide."""
        return [place for place, _ in self.places.items() & identify(self.places).items()]

    def note_bound(self, names: Iterable[str], namespace: dict[str, Any]) -> None:
        self.bound.update({name: id(namespace[name]) for name in names if name in namespace})

    def note_reused(self, namespace: dict[str, Any]) -> None:
        """Note what is rebound. Do so often: a later value may get the old one's identity."""
        for name, was in self.bound.items():
            if name not in namespace:
                self.reused.discard(name)
            elif id(namespace[name]) != was:
                self.reused.add(name)


class WorkerCells(Participant):
    """Runs ``%%step`` cells, brings in their results, and remembers the ``--setup`` cells."""

    def __init__(self, notebook: Notebook) -> None:
        self._notebook = notebook
        self._shell = notebook.shell
        self._setups: dict[tuple[str, str], _Setup] = {}
        self._arrived: collections.deque[tuple[CellJob, _Setup | None]] = collections.deque()
        self._handles = CarriedHandles(notebook.session, self.bring_in_results)

    def run(self, line: str, body: str) -> Any:
        """Run a ``%%step`` cell."""
        given = _STEP.parse_line(line)
        name = ids.read_name(given.name) if given.name else ""
        setup, background = given.setup, given.background
        # 0 means never, and None the default.
        timeout = given.timeout and (read_timeout(" ".join(given.timeout)) or 0)
        cell, session = self._notebook.cell_step("%%step"), self._notebook.session()
        try:
            target: Any = session.find_device(given.device)
        except ValueError as error:
            raise UsageError(str(error)) from None
        body, inner_timeout = transformers.take_first_line(body)
        if inner_timeout is not None:
            timeout = min(filter(None, (timeout, read_timeout(inner_timeout))), default=0)
        if setup and background:
            why = "later cells need the set-up to be finished"
            raise UsageError(f"--setup and --background cannot be combined: {why}")
        if target.name == "kernel" and (setup or background):
            raise UsageError("--setup and --background need a worker, such as --device cpu")
        if background:
            seconds = session.default_timeout if timeout is None else timeout
            self._submit(target, body, cell, name, seconds)
            return None
        cell.name, cell.is_named = name or cell.name, bool(name)
        cell.device = target.name
        cell.notify()
        if timeout is not None:
            cell.choose_deadline(timeout or None)
        if target.name == "kernel":
            return transformers.run_body(self._shell, body)
        target.set_up()  # what --setup cells bind must be there before this cell's inputs are taken
        self.bring_in_results()
        job = self._run_in_foreground(target, body, cell)
        if setup:
            # An edited cell replaces its earlier self, if the front end says which cell it is.
            key = name or self._notebook.cells.current_cell_id or body
            made = _Setup(body, dict.fromkeys(job.bound, 0), places=dict.fromkeys(job.places))
            self._remember_setup(target, key, made, job.holder)
        return None

    def before_cell(self, info: Any) -> None:
        tracker.note_cell(info.raw_cell)
        cells = self._notebook.cells
        if cells.current_step and not cells.is_in_statement and self._only_manages(info.raw_cell):
            cells.current_step.is_users_work = False
        # One cell may run another. What there is to say of the results is for the user to read.
        if not (cells.is_in_statement or cells.is_query(info.raw_cell)):
            self.bring_in_results()

    def after_cell(self, result: Any = None) -> None:
        cells = self._notebook.cells
        if cells.is_in_statement or not on_main_thread():
            return
        self._handles.drop_copies()
        if result and result.info and cells.is_query(result.info.raw_cell):
            self._note_reused()
        elif self._arrived and not cells.current_step:
            seconds = self._notebook.session().default_timeout
            cells.run_between_cells("bring in results", self.bring_in_results, seconds)
        else:
            self.bring_in_results()
        notebook_settings.remember_this_thread()

    def note_loaded(self, name: str, placeholder: object, value: object) -> None:
        """A value that a restart had put off is no reuse of its name."""
        for setup in self._setups.values():
            if setup.bound.get(name) == id(placeholder):
                setup.bound[name] = id(value)

    def before_archive(self, recovery: Recovery) -> None:
        self.bring_in_results()

    def before_recovery(self, recovery: Recovery) -> None:
        if recovery.restarts:
            self._note_reused()
            recovery.carried["setups"] = {
                key: replace(setup, places=dict.fromkeys(setup.own_places()))
                for key, setup in self._setups.items()
            }

    def after_recovery(self, recovery: Recovery) -> None:
        for (device, key), setup in recovery.carried.get("setups", {}).items():
            with contextlib.suppress(ValueError):  # a remote device, which has to be connected anew
                self._remember_setup(self._notebook.session().find_device(device), key, setup, None)

    def bring_in_results(self) -> None:
        """Apply the variables of background steps that have ended. Call between cells."""
        self._note_reused()
        while self._arrived:
            job, setup = self._arrived.popleft()
            try:
                notes = self._apply_setup(job, setup) if setup else job.apply()
            except Exception as error:
                debug("the results of step %d were lost: %s", job.step.id, describe_error(error))
                notes = [f"The variables of {job.step.title} did not arrive: {error}"]
            for note in notes:
                job.step.notes.append(note)
                print(f"nbcancel: {note}", file=sys.stderr)

    def _only_manages(self, raw_cell: str) -> bool:
        """Whether a cell holds nothing but nbcancel's own line magics, and comments."""
        magics = self._shell.magics_manager.magics["line"]
        words = _FIRST_WORD_OF_LINE.findall(raw_cell)
        used = (magics.get(word[1:]) if word.startswith("%") else None for word in words)
        modules = (getattr(magic, "__module__", None) or "" for magic in used)
        return bool(words) and all(module.startswith("nbcancel.") for module in modules)

    def _run_in_foreground(self, device: Device, body: str, cell: Step) -> CellJob:
        checkpoint()
        cell_job = CellJob(self._shell, body, device.name, background=False)
        device.start(cell_job.job_for(cell))
        for note in cell_job.apply():
            cell.note(note)
        error = cell_job.error()
        if cell.manager.is_cancelled:
            stopped = cancellation(cell.manager)
            error = error or stopped
        if error is not None:
            self._notebook.cells.show_without_magic(error)
            raise error
        return cell_job

    def _submit(
        self, device: Device, body: str, cell: Step, name: str, seconds: float | None
    ) -> None:
        session = self._notebook.session()
        cell_job = CellJob(self._shell, body, device.name, background=True)
        step = session.open_step(
            Step, name or cell.name, device.name, seconds or None, foreground=False
        )
        step.cell_number, step.is_named = cell.cell_number, bool(name)
        cell.is_users_work = False  # or the panel would list the work as done
        its_id = ids.name_or_id_of(step)
        print(
            f"{ids.subject(step)} was started in the background on {device.name}. "
            f"%wait {its_id} waits for it, and %cancel {its_id} stops it."
        )
        device.start_or_fail(self._background_job(cell_job, step, None))

    def _background_job(self, cell_job: CellJob, step: Step, setup: _Setup | None) -> Job:
        def conclude() -> None:
            error, has_results = cell_job.error(), cell_job.has_results
            self._arrived.append((cell_job, setup))
            if error is not None and not isinstance(error, Cancelled):
                shown = "".join(traceback.format_exception(error))
                step.outlet.say(f"{ids.subject(step)} failed:\n{shown}")
            elif step.manager.is_cancelled:
                _tell_of_stop(step, has_results)
            step.conclude(error=error)

        return cell_job.job_for(step, then=conclude)

    def _remember_setup(self, device: Any, key: str, setup: _Setup, worker: Holder | None) -> None:
        """Have the device replay it. What its names and places hold now counts as its own."""

        def replay(step: Step, is_home: bool) -> Job:
            cell_job = CellJob(
                self._shell,
                setup.body,
                device.name,
                background=True,
                wants_variables=is_home,
                own_places=setup.own_places(),
            )
            return self._background_job(cell_job, step, setup)

        names, setup.bound, setup.places = setup.bound, {}, identify(setup.places)
        setup.note_bound(names, self._shell.user_ns)
        self._setups[device.name, key] = setup
        device.add_setup(key, replay, ran_on=worker)
        device.find_renewed = functools.partial(self._renewed_keys, device.name)

    def _renewed_keys(self, device: str) -> set[int]:
        """Of the residents that no variable will lead to once the setup cells have run again."""
        namespace, target = self._shell.user_ns.copy(), self._notebook.session().find_device(device)
        names = {
            name
            for (its_device, key), setup in self._setups.copy().items()
            if its_device == device and key in getattr(target, "setups", ())
            for name, was in setup.bound.copy().items()
            if name in namespace and id(namespace[name]) == was and name not in setup.reused
        }

        def keys_in(names: Iterable[str]) -> set[int]:
            parts = (part for name in names for part in reach([namespace[name]]).values())
            return {target_of(part).resident.key for part in parts if type(part) is Handle}

        others = (n for n in namespace if n not in names and not is_ipythons_own(self._shell, n))
        return keys - keys_in(others) if (keys := keys_in(names)) else keys

    def _apply_setup(self, job: CellJob, setup: _Setup) -> list[str]:
        namespace = self._shell.user_ns
        reused = {name: namespace[name] for name in setup.reused}
        notes = job.apply()
        namespace.update(reused)
        setup.note_bound(job.bound, namespace)
        return notes

    def _note_reused(self) -> None:
        for setup in self._setups.values():
            setup.note_reused(self._shell.user_ns)


def _tell_of_stop(step: Step, has_results: bool) -> None:
    """Say what has become of a stopped background cell's work."""
    fate = "What it had done so far is kept." if has_results else "It left no results."
    text = f"{ids.subject(step)} has stopped ({describe_reason(step.manager)}). {fate}\n"
    is_as_asked = has_results and not isinstance(step.manager.reason, Expired)
    step.outlet.say(text, "stdout" if is_as_asked else "stderr")
