"""``%reset_devices --deep``: a restart, for a runtime that is live in the kernel itself."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from IPython.core.error import StdinNotImplementedError, UsageError

from nbcancel._util import debug, list_names
from nbcancel.adapters.runtimes import live_runtimes
from nbcancel.cancel import Cancelled, Deadline, checkpoint, frames
from nbcancel.devices.reset import ResetReport, begin_hooks
from nbcancel.devices.session import Session
from nbcancel.kernel import hidden_references
from nbcancel.kernel.output.cell_outlet import CellOutlet
from nbcancel.recovery import reports
from nbcancel.steps import Holder, Report
from nbcancel.steps.report import not_kept, run_again

from .notebook import Notebook
from .remainder import rest_of_cell

if TYPE_CHECKING:  # a terminal has no use for it
    from nbcancel.recovery.coordinator import Coordinator

OUT = "Out (IPython's cache of cell results)"
OUT_IS_EMPTY = f"{OUT} was emptied."


@dataclass
class Stopped:
    """What making way for a reset has cost."""

    cancelled: list[str] = field(default_factory=list)
    #: The residents of the workers that had to be forced.
    lost: list[str] = field(default_factory=list)

    def loss_lines(self) -> list[str]:
        what = f"{list_names(self.lost)} (only in a worker that had to be forced)"
        return [not_kept(what, run_again(self.lost))] if self.lost else []

    def cancelled_lines(self) -> list[str]:
        return [f"Cancelled: {list_names(self.cancelled)}."] if self.cancelled else []

    def lines(self) -> list[str]:
        return self.loss_lines() + self.cancelled_lines()


class Trial(NamedTuple):
    """What trying to load the variables has found, so that it need not be tried again."""

    notebook_state: object
    fatal: set[int]
    lost: dict[str, str]

    def holds_for(self, shell: Any) -> bool:
        return self.notebook_state == _state_of(shell)


def _state_of(shell: Any) -> object:
    """It differs after any cell, and once a callback or a thread has bound a variable."""
    variables = shell.user_ns.copy().items()
    return shell.execution_count, [(name, id(value)) for name, value in variables]


class DeepReset:
    """A deep reset that is ready, and has given nothing up. Use it on the main thread."""

    def __init__(
        self, notebook: Notebook, *, in_cell: bool, asks: bool, trial: Trial | None = None
    ) -> None:
        """If it ``asks``, it also finds out what would fail to load, unless a ``trial`` has."""
        self._coordinator = _coordinator_of(notebook)
        self._shell, self._session = notebook.shell, notebook.session()
        self._runtimes, self._in_cell = live_runtimes(), in_cell
        try:
            restart = self._coordinator.prepare_restart(
                is_reset=True, in_cell=in_cell, tries_loading=asks and trial is None
            )
        except reports.CannotRestart as why:
            raise UsageError(f"nothing was reset, as {why}") from None
        if trial and trial.fatal:
            restart.state.fatal, restart.lost = trial.fatal, trial.lost | restart.lost
        self.restart = restart
        self.trial = Trial(_state_of(self._shell), restart.state.fatal, restart.lost)

    def go(
        self, stopped: Stopped, remainder: str = "", deadline: Deadline | None = None
    ) -> NoReturn:
        debug("a deep reset goes ahead, for the runtimes %s", self._runtimes)
        state, report = self.restart.state, ResetReport()
        state.remainder, state.deadline = remainder, deadline.when if deadline else None
        workers = [device.name for device in self._session.worker_devices(()) if device.has_started]
        begin_hooks(report)  # their second halves would start things in an interpreter that ends
        self._session.cancel_all(force=True)
        losses = self.restart.told_losses()
        afresh = f", so {' and '.join(self._runtimes)} will start afresh" * bool(self._runtimes)
        details = [f"Python was restarted{afresh}."]
        details += [f"Also reset: {', '.join(workers)}."] * bool(workers)
        details += stopped.cancelled_lines()
        details += [OUT_IS_EMPTY] * hidden_references.has_outputs(self._shell)
        state.report = Report(
            "Full reset done.",
            but=losses.variables + stopped.lost,
            losses=losses.lines + stopped.loss_lines(),
            details=details,
            warnings=report.problems,
        )
        self._coordinator.leave(self.restart, in_cell=self._in_cell)


def by_magic(notebook: Notebook, *, confirmed: bool) -> None:
    """Ask about the losses unless ``confirmed``, and go. It returns only by raising."""
    cell = notebook.cell_step("%reset_devices --deep")
    if (remainder := rest_of_cell(notebook.shell, "reset_devices")) is None:
        raise UsageError("%reset_devices --deep must be on a line of its own, and not indented")
    _coordinator_of(notebook)  # before anything is cancelled
    stopped = stop_device_steps(notebook.session(), ()) if confirmed else Stopped()
    try:
        reset = DeepReset(notebook, in_cell=True, asks=not confirmed)
    except UsageError as why:
        raise UsageError("\n".join([str(why), *stopped.lines()])) from None
    try:
        if reset.restart.losses and not confirmed:
            _ask(
                CellOutlet(notebook.shell),
                reset.restart.losses,
                hidden_references.has_outputs(notebook.shell),
            )
        checkpoint()
        reset.go(stopped, remainder, cell.deadline)
    finally:
        reset.restart.abandon()


def busy_workers(session: Session, names: tuple[str, ...]) -> dict[Holder, list[str]]:
    """Those that are running a step, each with the names of its residents."""
    workers = [each for device in session.worker_devices(names) for each in [*device.pool.running]]
    return {each: list(dict.fromkeys(each.residents.copy().values())) for each in workers}


def stop_device_steps(session: Session, names: tuple[str, ...]) -> Stopped:
    """End them, so that the workers' residents can be read."""
    busy, cancelled = busy_workers(session, names), session.stop_device_steps(*names)
    lost = [name for worker, residents in busy.items() if worker.lost for name in residents]
    return Stopped(cancelled, lost)


def would_lose(reset: str, losses: list[str]) -> str:
    """The first line of the question before a reset."""
    if not losses:
        return f"{reset} would keep your variables."
    return f"{reset} would lose: {'; '.join(losses)}. All other variables would be kept."


def why_not(notebook: Notebook) -> str:
    """For a notebook that has no coordinator."""
    return (
        f"a full reset does not work with {notebook.why_no_recovery}: "
        "use the framework under %%step, where %reset_devices does reset it"
    )


def _coordinator_of(notebook: Notebook) -> Coordinator:
    if notebook.coordinator is None:
        raise UsageError(why_not(notebook))
    return notebook.coordinator


def _ask(outlet: CellOutlet, losses: list[str], has_outputs: bool) -> None:
    cost = would_lose("A full reset", losses) + f" It would empty {OUT}." * has_outputs
    outlet.say(f"{cost}\n", "stdout")
    try:
        answer = frames.call_interruptibly(input, "Reset anyway? [y/N] ")
    except (StdinNotImplementedError, EOFError):
        raise UsageError("nothing was reset, as nobody can confirm it here: add --yes") from None
    if answer.strip().lower() not in ("y", "yes"):
        raise Cancelled("the full reset was declined, and nothing was reset")
