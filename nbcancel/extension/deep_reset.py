"""``%reset_devices --deep``: a move to a fresh interpreter, for a runtime in the kernel itself."""

from __future__ import annotations

import ast
import linecache
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from IPython.core.error import StdinNotImplementedError, UsageError

from nbcancel.adapters.runtimes import live_runtimes
from nbcancel.cancel import Cancelled, Deadline, checkpoint, context, frames
from nbcancel.devices.reset import ResetReport, begin_hooks
from nbcancel.recovery import reports

if TYPE_CHECKING:
    from nbcancel.recovery.departure import Departure
    from nbcancel.recovery.rescuer import Rescuer

    from .loader import Extension


class DeepReset:
    """Making one writes the variables out and gives nothing up. Use it on the main thread."""

    def __init__(self, extension: Extension, *, in_cell: bool, asks: bool) -> None:
        """If it ``asks``, it also finds out what would fail to load."""
        from nbcancel.recovery.departure import CannotMove

        if extension.cells.rescuer is None:
            raise UsageError(
                f"a deep reset does not work with {extension.why_no_rescue}: "
                "use the framework under %%step, which a plain reset does reset"
            )
        self._rescuer: Rescuer = extension.cells.rescuer
        self._session = extension.session()
        self._runtimes = live_runtimes()
        self._rescuer.drop_snapshot()
        extension.bring_in_results()  # here, as some settings belong to this thread
        try:
            self._departure: Departure = self._rescuer.pack(
                "as data", in_cell=in_cell, tries_loading=asks
            )
        except CannotMove as why:
            raise UsageError(f"nothing was reset, as {why}") from None

    @property
    def losses(self) -> str:
        manifest = self._departure.manifest
        untried = dict.fromkeys(manifest.untried, "perhaps: there is no memory to try loading it")
        lost = reports.with_causes(manifest.lost | manifest.will_fail | untried)
        return "; ".join(filter(None, [lost, ", ".join(self._departure.ended)]))

    def abandon(self) -> None:
        self._departure.abandon()

    def go(self, remainder: str = "", deadline: Deadline | None = None) -> NoReturn:
        manifest = self._departure.manifest
        manifest.deadline = deadline.when if deadline else None
        report = ResetReport()
        begin_hooks(report)  # their second halves would start things in an interpreter that ends
        self._session.cancel_all(force=True)
        what = f"{' and '.join(self._runtimes)} will start afresh" if self._runtimes else "done"
        lines = [f"Deep reset: {what}. The variables have moved to a fresh interpreter."]
        lines += reports.of_the_move(manifest, self._departure.ended)
        manifest.report, manifest.remainder = "\n".join([*lines, *report.problems]), remainder
        self._rescuer.leave(self._departure)


def by_magic(extension: Extension, *, confirmed: bool) -> None:
    cell = extension.cell_step("%reset_devices --deep")
    remainder = _rest_of_the_cell()
    reset = DeepReset(extension, in_cell=True, asks=not confirmed)
    try:
        if reset.losses and not confirmed:
            _ask(reset.losses)
        checkpoint()
        reset.go(remainder, cell.deadline)
    finally:
        reset.abandon()


def by_button(extension: Extension, accepted: str, ask: Callable[[str], None]) -> None:
    """Go ahead if it loses no more than was ``accepted``, and otherwise ``ask``."""
    if extension.cells.current_step is not None:
        raise UsageError("a deep reset needs an idle kernel: stop the running cell first")
    made: list[DeepReset] = []
    try:
        extension.cells.run_between_cells(
            "deep reset", lambda: made.append(DeepReset(extension, in_cell=False, asks=True)), None
        )
    except Cancelled:
        raise UsageError("nothing was reset, as it was stopped") from None
    reset = made.pop()
    try:
        if reset.losses in ("", accepted):
            reset.go()
        ask(reset.losses)
    finally:
        reset.abandon()


def _ask(losses: str) -> None:
    print(f"A deep reset cannot keep: {losses}.", flush=True)
    try:
        answer = frames.call_interruptibly(input, "Reset all the same? [y/N] ")
    except (StdinNotImplementedError, EOFError):
        raise UsageError("nothing was reset, as nobody can confirm it here: add --yes") from None
    if answer.strip().lower() not in ("y", "yes"):
        raise Cancelled("the deep reset was declined, and nothing was reset")


def _rest_of_the_cell() -> str:
    """This stack will be gone, so what follows the magic must run in the new interpreter."""
    scope = context.live().scope
    stack = frames.outwards(sys._getframe())
    frame = next((frame for frame in stack if scope and frame.f_code is scope.code), None)
    lines = linecache.getlines(frame.f_code.co_filename) if frame else []
    for statement in ast.parse("".join(lines)).body:
        is_here = frame and statement.lineno == statement.end_lineno == frame.f_lineno
        if is_here and isinstance(statement, ast.Expr) and "reset_devices" in ast.dump(statement):
            return "".join(lines[statement.lineno :])
    raise UsageError("%reset_devices --deep must be on a line of its own, and not indented")
