"""The panel's reset buttons: say what it would cost, and reset every device that is in use.

Invariant: no step is cancelled and no value is given up before the user has accepted that.

What a reset loses is only known once the workers are idle and, for a restart, the kernel too. So
a reset goes through these stages, and goes back to the first whenever it has had to ask:

    a thread         the steps in the way are cancelled
                     without a restart: the workers are asked what they would lose, and are reset
    the main thread  once the kernel is idle: the variables are packed, and the kernel restarts
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError

from nbcancel._util import list_names
from nbcancel.adapters.runtimes import live_runtimes
from nbcancel.cancel import Cancelled
from nbcancel.kernel import hidden_references
from nbcancel.kernel.buttons.idle import call_when_idle
from nbcancel.steps import Outlet, Step, Stream, current_step

from . import deep_reset
from .deep_reset import DeepReset, Stopped, Trial
from .notebook import Notebook

if TYPE_CHECKING:  # a terminal has no widgets
    from nbcancel.widgets.resets import ResetDialog


@dataclass
class _Cost:
    """What a reset would do that the user must agree to."""

    #: The frameworks, as in "JAX in the kernel" and "JAX on cpu".
    in_kernel: list[str]
    in_workers: list[str]
    steps: list[Step]
    #: The residents of the workers that those steps are using.
    at_risk: list[str]
    #: Each is "name", "name (why)" or "name, name (why)".
    losses: list[str] = field(default_factory=list)
    empties_out: bool = False
    #: Whether packing the variables, which is yet to come, may find more.
    may_lose_more: bool = False

    def items(self) -> set[str]:
        """What is worth a second question. A new reason is not, nor is a worker's framework."""
        # A loop of calls has a new step each time that the user answers.
        work = {step.name if step.cell_number is None else step.label for step in self.steps}
        return work | _names([*self.in_kernel, *self.losses, *["Out"] * self.empties_out])

    def sentences(self) -> list[str]:
        said = [deep_reset.would_lose("A reset", self.losses)]
        if at_risk := [name for name in self.at_risk if name not in _names(self.losses)]:
            said[0] += f" But if running work has to be forced, it loses: {list_names(at_risk)}."
        if self.may_lose_more:
            said[0] += " It asks again if it finds something that it cannot keep."
        parts = {
            "restart:": ", ".join(self.in_kernel + self.in_workers),
            "cancel:": list_names([step.title for step in self.steps]),
            "empty": deep_reset.OUT * self.empties_out,
        }
        return said + [f"It would {verb} {what}." for verb, what in parts.items() if what]


def _names(descriptions: list[str]) -> set[str]:
    return {name for each in descriptions for name in each.partition(" (")[0].split(", ")}


def begin(notebook: Notebook, names: tuple[str, ...], dialog: ResetDialog) -> None:
    """Reset the named devices, or all that are in use. Call it on a thread of its own."""
    _Reset(notebook, names, dialog).proceed()


class _Reset:
    """One reset. One thread at a time is at work on it."""

    def __init__(self, notebook: Notebook, names: tuple[str, ...], dialog: ResetDialog) -> None:
        self._notebook, self._names, self._dialog = notebook, names, dialog
        self._session = notebook.latest_session()
        self._accepted: set[str] = set()
        self._has_asked = False
        self._trial: Trial | None = None
        self._stopped = Stopped()

    def proceed(self) -> None:
        can_restart = not self._names and self._notebook.coordinator is not None
        restarts = can_restart and bool(live_runtimes())
        if self._device_steps() or (restarts and self._has_cell()):
            if not self._is_accepted(self._cost(restarts)):
                return
            self._dialog.tell("Cancelling what runs on the devices…")
            stopped = deep_reset.stop_device_steps(self._session, self._names)
            self._dialog.done_so_far += stopped.lines()
            self._stopped.cancelled += stopped.cancelled
            self._stopped.lost += stopped.lost
        if not restarts:
            if self._is_accepted(self._cost(restarts=False)):
                self._reset_workers()
            return
        self._dialog.tell("The reset waits until no cell is running or queued…", lambda: None)
        call_when_idle(
            self._notebook.shell.kernel,  # type: ignore[attr-defined]
            functools.partial(self._dialog.attempt, self._restart),
            self._has_cell,
            lambda: not self._dialog.is_over,
        )

    def _has_cell(self) -> bool:
        return any(step.is_cell for step in self._session.unfinished_steps())

    def _device_steps(self) -> list[Step]:
        devices = self._session.worker_devices(self._names)
        names, at_work = {d.name for d in devices}, {s for d in devices for s in d.steps()}
        return [s for s in self._session.unfinished_steps() if s.device in names or s in at_work]

    def _cost(self, restarts: bool) -> _Cost:
        """As far as it is known without packing the variables."""
        session, steps = self._session, self._device_steps()
        statuses = [device.status() for device in session.worker_devices(self._names)]
        in_kernel = [f"{name} in the kernel" for name in live_runtimes()] if restarts else []
        in_workers = [f"{name} on {each.name}" for each in statuses for name in each.runtimes]
        busy = deep_reset.busy_workers(session, self._names)
        at_risk = [name for residents in busy.values() for name in residents]
        if restarts:
            steps = [s for s in session.unfinished_steps() if s.is_background or s in steps]
        cost = _Cost(in_kernel, in_workers, steps, at_risk)
        cost.losses += [] if restarts else session.reset_losses(*self._names)
        cost.empties_out = hidden_references.has_outputs(self._notebook.shell)
        cost.may_lose_more = restarts
        return cost

    def _is_accepted(self, cost: _Cost) -> bool:
        """If it is not, the user is asked."""
        if self._accepted >= cost.items() and (self._has_asked or not cost.in_workers):
            return not self._dialog.is_over
        self._accepted |= cost.items()  # nothing goes on unless the answer is yes
        self._has_asked = True
        self._dialog.ask(cost.sentences(), self.proceed)
        return False

    def _reset_workers(self) -> None:
        notebook, transcript = self._notebook, _Transcript()
        had_outputs = hidden_references.has_outputs(notebook.shell)

        def reset_devices() -> Any:
            step: Any = current_step()
            step.outlet, step.name = transcript, "reset devices"
            step.mark_as_ours("the reset")
            return self._session.reset_devices(*self._names)

        self._dialog.tell("Resetting…")
        report, lines = self._session.run(reset_devices, timeout=0), []
        if report.not_reset and notebook.coordinator is None:
            runtimes, report.not_reset = " and ".join(report.not_reset), []
            lines.append(f"Not reset: {runtimes} in the kernel, as {deep_reset.why_not(notebook)}.")
        self._dialog.done_so_far += [deep_reset.OUT_IS_EMPTY] * had_outputs + lines
        words = report.in_words()
        words.but += self._stopped.lost
        self._dialog.end(f"{words}\n{transcript.text}".rstrip())

    def _restart(self) -> None:
        dialog, cells = self._dialog, self._notebook.cells
        try:
            step, reset = cells.run_between_cells("prepare a reset", self._pack, None)
        except Cancelled:
            dialog.call_off()
            return
        except UsageError as why:
            dialog.end(f"{str(why)[0].upper()}{str(why)[1:]}.")
            return
        try:
            if step.manager.is_cancelled:  # by a Stop that came too late to interrupt it
                dialog.call_off()
            cost, self._trial = self._cost(restarts=True), reset.trial
            titles = {step.title for step in cost.steps}
            cost.losses[:0] = [loss for loss in reset.restart.losses if loss not in titles]
            cost.may_lose_more = False
            if self._is_accepted(cost) and dialog.commit("Restarting Python with your variables…"):
                reset.go(self._stopped)
        finally:
            reset.restart.abandon()

    def _pack(self) -> DeepReset:
        step, trial = current_step(), self._trial
        assert step is not None
        if trial and not trial.holds_for(self._notebook.shell):
            trial = None
        doing = "" if trial else ", and checking that they load again"
        self._dialog.tell(f"Saving your variables{doing}…", step.cancel)
        return DeepReset(self._notebook, in_cell=False, asks=True, trial=trial)


class _Transcript(Outlet):
    """What a reset prints."""

    text, has_buttons = "", True

    def write(self, stream: Stream, text: str) -> None:
        self.text += text

    def advise(self, key: object, text: str) -> None:
        """It would outlast its cause here, and the step's row has its Force stop."""
