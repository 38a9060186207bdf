"""Leaves this interpreter for a fresh one under the same pid.

Invariant: until ``leave``, nothing has been given up. By then the variables are written out in
full, and a fresh interpreter has been seen to start, if there is memory for one, and to load them,
if anybody can be asked.
"""

from __future__ import annotations

import contextlib
import errno
import gc
import os
import pickle
import sys
from dataclasses import dataclass, field
from typing import IO, NamedTuple, NoReturn

from nbcancel._util import Loss, Recovery, debug, describe_error, hash_seed, memory, participants
from nbcancel._util.files import file_in_memory, file_on_disk
from nbcancel.adapters import cuda, gpu_values
from nbcancel.cancel import Cancelled, DeadlineExceeded, Expired, summarize
from nbcancel.kernel.application import KernelApp
from nbcancel.kernel.hidden_references import is_ipythons_own
from nbcancel.kernel.launch import Launch
from nbcancel.recovery import reports
from nbcancel.recovery.link import Contact
from nbcancel.recovery.reports import CannotRestart, Losses
from nbcancel.recovery.restore.loss_names import with_names
from nbcancel.recovery.running_cell import RunningCell
from nbcancel.recovery.time_limit import run_with_timeout
from nbcancel.steps import Report
from nbcancel.steps.report import MAKE_AGAIN
from nbcancel.supervisor.protocol import Order
from nbcancel.variables import archive
from nbcancel.variables.archive import Archive, Extras

from . import fresh_process
from .own_ports import OwnPorts
from .trial import TrialInterpreter

_BOOT = """# nbcancel kernel
import os, sys
{wait}
os.chdir({folder!r})
sys.path[:] = {path}
from nbcancel.recovery.restart.boot import main
main({state})
"""
# A snapshot that has given up its memory imports nothing until the supervisor calls on it.
_WAIT = """import select
os.write({link}, {archived!r})
poller = select.poll()
poller.register({standby}, select.POLLIN)
poller.poll()"""
# Room in the boot state's file for what is added at the last moment, such as the report.
_LATE_BYTES = 1 << 20
# How long work on a GPU may take to end. A reset can wait, as nothing is known to be stuck.
_GPU_SECONDS, _GPU_SECONDS_IN_A_RESET = 1.0, 10.0
_IN_A_COPY = "GPU memory cannot be read after such a force or a crash"
_UNLESS_STUCK = "kept only if the stuck call lets Python run and the GPU still answers"


class Serving(NamedTuple):
    """The request that the fresh interpreter must answer, and the number of its cell."""

    request_id: str | None
    number: int


class AbandonedCell(NamedTuple):
    """A cell that was forced, or has lost its kernel."""

    title: str
    why_no_rollback: str
    losses: Losses
    first_mark: int


@dataclass
class BootState:
    """All that the fresh interpreter needs besides the variables."""

    launch: Launch
    inputs: tuple[list[str], list[str]]
    extensions: list[str]
    contact: Contact | OwnPorts
    recovery: Recovery
    sample_hash: int | None = field(default_factory=hash_seed.sample)
    #: The archive's groups that must not be loaded.
    fatal: set[int] = field(default_factory=set)
    #: When the deadline of the cell that is being served is over.
    deadline: float | None = None
    #: That of the cell that is being served, or else of the next one.
    cell_number: int = 1
    #: The request that is being served, what to print for it, and the error that ends it.
    request_id: str | None = None
    report: Report | None = None
    error: BaseException | None = None
    #: The rest of that request's cell.
    remainder: str = ""
    #: A descriptor of the working folder, if that has been deleted.
    deleted_folder: int | None = None
    abandoned: AbandonedCell | None = None
    #: Whether the cell is still running in the old kernel, and may yet end well.
    waits: bool = False

    def conclude(self, order: Order, stuck_at: str) -> None:
        """Have the abandoned cell end with the error and the report for this order."""
        assert self.abandoned is not None
        title, why, losses, _ = self.abandoned
        if order.error:
            self.error = reports.after_crash(order.error, losses, why)
            return
        reason, late = order.reason, isinstance(order.reason, Expired)
        self.error = DeadlineExceeded(f"{title} {reason}") if late else Cancelled(str(reason))
        place, rolled_back = stuck_at or order.place, self.recovery.from_snapshot
        self.report = reports.after_restart(title, place, losses, why, rolled_back=rolled_back)


class Restart:
    """A restart that is ready. Making one writes the archive, or raises ``CannotRestart``.

    ``in_cell`` is as for ``archive.pack``. ``tries_loading`` adds what fails to load to the losses.
    While ``recovery.kernel_lives`` no fresh interpreter is tried, which saves its memory, and for a
    forecast nothing is written.
    """

    def __init__(
        self,
        app: KernelApp,
        contact: Contact | OwnPorts,
        recovery: Recovery,
        *,
        in_cell: bool,
        tries_loading: bool = False,
    ) -> None:
        self._app, self._contact, self._files = app, contact, contextlib.ExitStack()
        self.recovery = recovery
        # First, as a step may finish in between.
        self.ended = with_names(participants.losses(recovery), app.shell)
        if not recovery.is_forecast:
            self._bring_in_results()
        # What the trial failed to load, and what there was no memory to try.
        self._doubts: dict[str, str] = {}
        try:
            if not os.path.exists(app.launch.connection_file):
                raise CannotRestart("the kernel's connection file is gone")
            start = _interpreter(app), _path(), _starting_folder(), type(app.kernel).__module__
            if recovery.is_forecast:
                self._pack(in_cell)
            elif recovery.kernel_lives:
                self._write(self._pack(in_cell))
            else:
                with contextlib.closing(TrialInterpreter(*start, loads=tries_loading)) as trial:
                    self._write(self._pack(in_cell), trial if tries_loading else None)
                    if not tries_loading:
                        trial.wait_for_start()
        except BaseException as error:
            debug("cannot restart: %s", describe_error(error))
            self.abandon()
            if not isinstance(error, MemoryError | OSError | CannotRestart):
                raise
            why = summarize(error) if isinstance(error, OSError) else str(error)
            if isinstance(error, MemoryError):
                why = f"there is not enough memory to save {why or 'the variables'}"
            is_for_memory = _is_for_memory(error)
        else:
            return
        gc.collect()  # the pickles must not outlive the attempt, as they would in a traceback
        raise CannotRestart(why, is_for_memory=is_for_memory)

    @property
    def losses(self) -> list[str]:
        """What it would cost, for the question beforehand."""
        return [*reports.by_cause(self.lost | self._doubts), *(loss.what for loss in self.ended)]

    def told_losses(self) -> Losses:
        """What it has cost, for the report afterwards."""
        names = tuple(name for name in self.lost if name in self._app.shell.user_ns)
        lost = [Loss("; ".join(reports.by_cause(self.lost)), MAKE_AGAIN, names=names)]
        set_order = [reports.SET_ORDER] * (hash_seed.sample() is None)
        told = Losses.of([*lost * bool(self.lost), *self.ended, *set_order])
        if self._new_versions:
            told.lines.append(f"Now in the version that is on disk: {self._new_versions}.")
        if fresh_process.would_keep_memory():
            told.lines.append(reports.OLD_MEMORY_STAYS)
        return told

    def abandon_cell(self, cell: RunningCell, why: str) -> None:
        """Make ready for ``BootState.conclude``. There is no rollback, for the reason ``why``."""
        losses = self.told_losses()
        self.state.abandoned = AbandonedCell(cell.step.title, why, losses, cell.first_mark)

    def abandon(self) -> None:
        self.recovery.objects.clear()
        with contextlib.suppress(OSError):  # the disk is still full
            self._files.close()

    def leave(self, cell: Serving | None) -> NoReturn:
        """Become the fresh interpreter. The participants must have had ``before_recovery``."""
        app, state, folder = self._app, self.state, _starting_folder()
        debug("restarting; lost %s and %d more", list(self.lost), len(self.ended))
        state.request_id = cell.request_id if cell else None
        state.cell_number = cell.number if cell else app.shell.execution_count
        self.recovery.report = "" if cell else str(state.report or "")
        kept = [*self.recovery.descriptors]
        if folder != os.curdir:
            state.deleted_folder = os.open(os.curdir, getattr(os, "O_PATH", os.O_RDONLY))
            kept.append(state.deleted_folder)
        wait = ""
        if state.waits and isinstance(state.contact, Contact):
            archived = pickle.dumps(("archived", os.getpid()))
            wait = _WAIT.format(archived=archived, **vars(state.contact.ends))
        number = self._state_file.fileno()
        boot = _BOOT.format(wait=wait, state=number, folder=folder, path=_path())
        _overwrite(self._state_file, (state, self._stored))
        app.restore_standard_streams()
        fresh_process.replace([*_interpreter(app), "-c", boot], kept, self.recovery.handles)

    def _bring_in_results(self) -> None:
        if self.recovery.is_reset:  # on this thread, which some settings belong to
            participants.before_archive(self.recovery)
            return
        try:
            run_with_timeout(lambda: 0, participants.before_archive, self.recovery)
        except TimeoutError:
            self.ended.append(Loss("the results of the background cells that had finished"))

    def _gpu_trouble(self) -> str:
        recovery = self.recovery
        if recovery.from_snapshot:
            return _UNLESS_STUCK if recovery.is_forecast else _IN_A_COPY
        return cuda.trouble(_GPU_SECONDS_IN_A_RESET if recovery.is_reset else _GPU_SECONDS)

    def _pack(self, in_cell: bool) -> Archive:
        shell = self._app.shell
        names = [name for name in shell.user_ns.copy() if not is_ipythons_own(shell, name)]
        recovery = self.recovery
        extras = Extras(participants.unnamed_values(recovery), participants.reducers(recovery))
        with gpu_values.out_of_reach(self._gpu_trouble()):
            packed = archive.pack(shell.user_ns, names, run_with_timeout, in_cell, extras)
        self.lost, self._new_versions, self.size = packed.lost, packed.new_versions, packed.size
        return packed

    def _write(self, packed: Archive, trial: TrialInterpreter | None = None) -> None:
        """The ``trial`` loads it. It ends before the bulk is written, as both take memory."""
        app, shell, history = self._app, self._app.shell, self._app.shell.history_manager
        inputs = list(history.input_hist_parsed), list(history.input_hist_raw)
        extensions = sorted(shell.extension_manager.loaded)
        self.state = BootState(app.launch, inputs, extensions, self._contact, self.recovery)
        try:
            new_file = file_in_memory if packed.size < memory.spare() else file_on_disk
            self._stored = packed.write(lambda: self._files.enter_context(new_file()).fileno())
            if trial:
                self._try_loading(trial, packed)
            packed.finish()
            self._state_file = self._files.enter_context(file_in_memory())
            _overwrite(self._state_file, (self.state, bytes(_LATE_BYTES)))
            self.recovery.descriptors |= {self._state_file.fileno(), *self._stored.descriptors}
        except (OSError, MemoryError) as error:
            why = f"the variables could not be written ({summarize(error)})"
            raise CannotRestart(why, is_for_memory=_is_for_memory(error)) from None

    def _try_loading(self, trial: TrialInterpreter, packed: Archive) -> None:
        trial.wait_for_start()
        groups = packed.groups
        homes = {name: group for group in groups for name in group.names}
        tried, untried, room = set(), list[str](), memory.spare()
        for index, group in sorted(enumerate(groups), key=lambda pair: pair[1].size):
            parts = [group, *(homes[name] for name in group.shared)]
            if group.is_plain or any(part.reaches_outside for part in parts):
                continue
            if (room := room - 2 * sum(part.size for part in parts)) > 0:
                tried.add(index)
                packed.finish(parts)
            else:
                untried += group.shown_names()
        if tried:
            self._doubts, self.state.fatal = trial.load(self._stored, tried)
            names = [name for index in self.state.fatal for name in groups[index].shown_names()]
            self.lost |= dict.fromkeys(names, "loading it crashes Python")
        trial.close()
        self._doubts |= dict.fromkeys(untried, "perhaps: there is no memory to check that it loads")


def _is_for_memory(error: BaseException) -> bool:
    if isinstance(error, CannotRestart):
        return error.is_for_memory
    return isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM


def _overwrite(file: IO[bytes], value: object) -> None:
    pickle.dump(value, file, 5)
    file.seek(0)
    file.flush()


def _path() -> list[str]:
    """Without the working folder, whose files must not shadow what the kernel itself imports."""
    return [str(folder) for folder in sys.path if folder]


def _starting_folder() -> str:
    """IPython and many libraries cannot start in a folder that has been deleted."""
    with contextlib.suppress(OSError):
        os.getcwd()
        return os.curdir
    return os.sep


def _interpreter(app: KernelApp) -> list[str]:
    """The command and the options that this Python was started with."""
    return [sys.executable, *(word for word in app.launch.options if word != "-P"), "-P"]
