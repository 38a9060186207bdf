"""``%%step``: the kernel's side of running a cell on a device.

A foreground cell's own step moves to the device, so the panel shows one row and Stop needs no
passing on. A background cell gets a step of its own, and its variables arrive between cells.
"""

from __future__ import annotations

import collections
import contextlib
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError

from nbcancel.cancel import Cancelled, cancellation, checkpoint
from nbcancel.steps import Device, Holder, Job, Step
from nbcancel.variables import Place, state

from . import cell_timeout
from .arguments import read_timeout
from .cell_job import CellJob

if TYPE_CHECKING:
    from .loader import Extension

#: Of each setup cell: its text, the names that it bound, those reused since, and its own places.
_Carried = dict[tuple[str, str], tuple[str, list[str], set[str], list[Place]]]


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
        return [place for place, _ in self.places.items() & state.identify(self.places).items()]

    def note_bound(self, names: Iterable[str], namespace: dict[str, Any]) -> None:
        self.bound.update({name: id(namespace[name]) for name in names if name in namespace})

    def note_reused(self, namespace: dict[str, Any]) -> None:
        """Call it often, as a later value may get the identity of the cell's own."""
        for name, was in self.bound.items():
            if name not in namespace:
                self.reused.discard(name)
            elif id(namespace[name]) != was:
                self.reused.add(name)


class WorkerCells:
    def __init__(self, extension: Extension) -> None:
        self._extension = extension
        self._shell = extension.shell
        self._setups: dict[tuple[str, str], _Setup] = {}
        self._arrived: collections.deque[tuple[CellJob, _Setup | None]] = collections.deque()

    def run(
        self,
        body: str,
        *,
        device: str,
        timeout: float | None,
        name: str | None,
        background: bool,
        setup: bool,
    ) -> Any:
        """``timeout`` is 0 for never, and None for the default."""
        cell, session = self._extension.cell_step("%%step"), self._extension.session()
        try:
            target: Any = session.find_device(device)
        except ValueError as error:
            raise UsageError(str(error)) from None
        body, inner_timeout = cell_timeout.take_first_line(body)
        if inner_timeout is not None:
            timeout = min(filter(None, (timeout, read_timeout(inner_timeout))), default=0)
        if setup and background:
            raise UsageError(
                "--setup and --background cannot be combined: later steps need it done"
            )
        if target.name == "kernel" and (setup or background):
            raise UsageError("--setup and --background need a worker, such as --device cpu")
        if background:
            seconds = session.default_timeout if timeout is None else timeout
            started = self._start_in_background(target, body, name or cell.name, seconds)
            cell.name = f"start {started.title}"  # or the panel would list the work as done
            return None
        cell.name, cell.device = name or cell.name, target.name
        cell.notify()
        if timeout is not None:
            cell.choose_deadline(timeout or None)
        if target.name == "kernel":
            return cell_timeout.run_body(self._shell, body)
        target.set_up()  # what --setup cells bind must be there before this cell's inputs are taken
        self.bring_in_results()
        job = self._run_in_foreground(target, body, cell)
        if setup:
            # An edited cell replaces its earlier self, if the front end says which cell it is.
            key = name or self._extension.cells.current_cell_id or body
            self._remember_setup(
                target, key, _Setup(body, places=state.identify(job.places)), job.holder
            )
            self._setups[target.name, key].note_bound(job.bound, self._shell.user_ns)
        return None

    def setups_to_carry(self) -> _Carried:
        self._note_reused()
        return {
            key: (s.body, list(s.bound), s.reused, s.own_places())
            for key, s in self._setups.items()
        }

    def restore_setups(self, carried: _Carried) -> None:
        """Call it once the variables are back."""
        for (device, key), (body, bound, reused, places) in carried.items():
            with contextlib.suppress(ValueError):  # a remote device, which has to be connected anew
                target = self._extension.session().find_device(device)
                self._remember_setup(
                    target, key, _Setup(body, {}, reused, state.identify(places)), None
                )
                self._setups[device, key].note_bound(bound, self._shell.user_ns)

    @property
    def has_results(self) -> bool:
        return bool(self._arrived)

    def bring_in_results(self) -> None:
        """Apply the variables of background steps that have ended. Call between cells."""
        self._note_reused()
        while self._arrived:
            job, setup = self._arrived.popleft()
            try:
                notes = self._apply_setup(job, setup) if setup else job.apply()
            except Exception as error:
                notes = [f"the variables of {job.step.title} did not arrive: {error}"]
            for note in notes:
                job.step.notes.append(note)
                print(f"nbcancel: {note}", file=sys.stderr)

    def _run_in_foreground(self, device: Device, body: str, cell: Step) -> CellJob:
        from nbcancel.devices.client.foreground import run_and_wait

        checkpoint()
        cell_job = CellJob(self._shell, body, device.name, background=False)
        run_and_wait(device, cell_job.job_for(cell))
        for note in cell_job.apply():
            cell.note(note)
        error = cell_job.error()
        if cell.manager.is_cancelled:
            stopped = cancellation(cell.manager)
            error = error or stopped
        if error is not None:
            self._extension.cells.show_without_magic(error)
            raise error
        return cell_job

    def _start_in_background(
        self, device: Device, body: str, name: str, seconds: float | None
    ) -> Step:
        session = self._extension.session()
        cell_job = CellJob(self._shell, body, device.name, background=True)
        step = session.open_step(Step, name, device.name, seconds or None, foreground=False)
        print(f"{step.title} is running in the background on {device.name}.")
        session.dispatch(device, self._background_job(cell_job, step, None))
        return step

    def _background_job(self, cell_job: CellJob, step: Step, setup: _Setup | None) -> Job:
        def conclude() -> None:
            error = cell_job.error()
            self._arrived.append((cell_job, setup))
            if error is not None and not isinstance(error, Cancelled):
                shown = "".join(traceback.format_exception(error))
                step.outlet.write("stderr", f"{step.title} failed:\n{shown}")
            elif step.manager.is_cancelled:
                step.outlet.write("stderr", f"{step.title} stopped: {step.manager.reason}\n")
            step.conclude(error=error)

        return cell_job.job_for(step, then=conclude)

    def _remember_setup(self, device: Any, key: str, setup: _Setup, worker: Holder | None) -> None:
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

        self._setups[device.name, key] = setup
        device.add_setup(key, replay, ran_on=worker)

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
