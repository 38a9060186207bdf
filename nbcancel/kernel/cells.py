"""Makes every cell a step.

Invariant: ``Cancelled`` is raised only while the cell's own code is on the stack, where IPython
is ready for it, so no cancel can lose a reply. A cancelled cell shows one error, at its very end,
once what it started is gone too.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import CodeType, FrameType, TracebackType
from typing import Any, Protocol, TypeVar

from IPython.core.interactiveshell import ExecutionResult, InteractiveShell

from nbcancel._util import Patches, on_main_thread
from nbcancel._util.cell_source import magics_body, name_of
from nbcancel.cancel import BlockScope, Cancelled, describe_reason, frames, tasks
from nbcancel.steps import FORCE_ADVICE, BaseSession, Step, current_step, front_end, is_query

from . import private_names
from .output.cell_outlet import CellOutlet
from .output.pacing import Pace
from .stops import StopListener

_T = TypeVar("_T")
_RUNS_IN_A_WORKER = re.compile(r"\s*+(#.*\s*+)*+%%step(?!.*kernel)")
# A statement that changes the default deadline must not be subject to it, however short that is.
_SETS_THE_DEADLINE = re.compile(
    r"%%timeout|%%step.*--timeout|%config\s+NbCancel|%(un|re)load_ext\s+nbcancel"
)

#: Each is called with a statement that is about to run, its globals, and whether it is a front
#: end's own query. They outlast a reload of the extension.
before_code: list[Callable[[CodeType, dict[str, Any], bool], None]] = []


class Guard(Protocol):
    """What makes a plain cell survive a force or a crash."""

    def guarding(
        self, step: Step, scope: BlockScope, raw_cell: str, number: int, /
    ) -> AbstractContextManager[None]:
        """A block around the whole cell."""

    def note_statement(self, code: CodeType | None, in_body: bool = False) -> None:
        """The cell, or its magic's body, is in this top-level statement, or in none."""

    def note_error(self, is_showing: bool) -> None:
        """IPython begins or ends to format the cell's own error."""


@dataclass
class _Cell:
    step: Step
    scope: BlockScope
    front_end_id: str | None
    # The default deadline starts only with the first statement that does not set it.
    deadline_waits: bool = False
    awaits: bool = False
    guard: Guard | None = None
    # An error from a worker, and the part of its traceback that is the cell's own.
    remote: tuple[BaseException, TracebackType | None] | None = None
    # What IPython wanted to show after the cancel.
    held_error: BaseException | None = None


class CellSteps:
    """Wraps the shell's methods that run a cell, from ``install`` until ``uninstall``."""

    def __init__(
        self, shell: InteractiveShell, session: Callable[[], BaseSession], stops: StopListener
    ) -> None:
        self.guard: Guard | None = None
        self.force_advice = FORCE_ADVICE
        #: Entered around each cell that the user has run in the main shell.
        self.around_cell: Callable[[Step], AbstractContextManager[object]] = contextlib.nullcontext
        self._shell = shell
        self._session = session
        self._stops = stops
        self._patches = Patches()
        self._pace = Pace(shell)
        self._installed = self._has_run_a_cell = False
        # By thread, as ipykernel's subshells run cells on threads of their own.
        self._running: dict[int, _Cell] = {}
        self._run_cell_async = shell.run_cell_async
        self._run_code: Any = shell.run_code
        self._showtraceback = shell.showtraceback
        self._user_expressions: Any = shell.user_expressions
        self._trigger = shell.events.trigger
        self._hooks_have_run: set[int] = set()
        # The notes of queries, for the user's next cell.
        self._untold: list[str] = []

    @staticmethod
    def of(shell: Any) -> CellSteps:
        """Those that are installed in the shell."""
        cells: CellSteps = shell.meta[__name__]
        return cells

    def install(self) -> None:
        # ipykernel reads the signature, to learn which arguments it may pass.
        @functools.wraps(self._run_cell_async)
        async def run_cell_async(raw_cell: str, *args: Any, **kwargs: Any) -> ExecutionResult:
            run = functools.partial(self._run_cell_async, raw_cell, *args, **kwargs)
            self._has_run_a_cell = True
            if step := self.current_step:
                with step.own_deadline_afterwards():  # a nested cell may have a %%timeout
                    return await run()
            if not self._installed or not raw_cell.strip() or current_step():
                return await run()
            return await self._run_as_step(raw_cell, self._shell.execution_count, run, kwargs)

        self._patches.replace(self._shell, "run_cell_async", run_cell_async)
        self._patches.replace(self._shell, "run_code", self._run_statement)
        self._patches.replace(self._shell, "showtraceback", self._show_or_hold)
        self._patches.replace(self._shell.events, "trigger", self._trigger_once)
        self._patches.replace(self._shell, "user_expressions", self._evaluate)
        self._pace.start(self._patches)
        if hasattr(self._shell, "kernel"):
            front_end.note_kernel(sys.orig_argv, self._shell.user_ns)
            front_end.note_request(self._request(), self._shell.user_ns)
        self._installed, self._shell.meta[__name__] = True, self

    def uninstall(self) -> None:
        self._installed = False
        del self._shell.meta[__name__]
        self._patches.undo()

    @property
    def current_step(self) -> Step | None:
        """The step of the cell that this thread is running."""
        cell = self._running.get(threading.get_ident())
        return cell.step if cell else None

    @property
    def current_cell_id(self) -> str | None:
        cell = self._running.get(threading.get_ident())
        return cell.front_end_id if cell else None

    @property
    def is_in_statement(self) -> bool:
        cell = self._running.get(threading.get_ident())
        return cell is not None and cell.scope.code is not None

    def is_query(self, raw_cell: str | None) -> bool:
        """Whether this code is a front end's own query, and not a cell that something else runs."""
        request = self._request()
        return is_query(request) and request["content"].get("code") == raw_cell

    def show_without_magic(self, error: BaseException) -> None:
        """Once ``error`` is raised, show the frames that it has now, and not the magic's."""
        self._running[threading.get_ident()].remote = error, error.__traceback__

    def run_between_cells(
        self, name: str, work: Callable[[], _T], seconds: float | None
    ) -> tuple[Step, _T]:
        """Do work of ours on the main thread, as a step that Stop and a deadline can reach."""
        session = self._session()
        step = session.open_step(Step, name, "kernel", seconds, foreground=True)
        step.mark_as_ours()
        step.skip_advice()  # a second Stop would do no more than the first
        step.mark_started()
        scope = BlockScope(step.manager, step)
        try:
            with self._stops.listening(), self._stops.aimed_at(step):
                scope.open()
                try:
                    return step, work()
                finally:
                    scope.close()
        finally:
            step.conclude()
            session.forget(step)

    def _request(self) -> dict[str, Any]:
        kernel: Any = getattr(self._shell, "kernel", None)
        return kernel.get_parent("shell") if kernel else {}

    async def _run_as_step(
        self,
        raw_cell: str,
        number: int,
        run: Callable[[], Awaitable[ExecutionResult]],
        kwargs: dict[str, Any],
    ) -> ExecutionResult:
        session = self._session()
        front_end.note_request(self._request(), self._shell.user_ns)
        query = bool(kwargs.get("silent")) or self.is_query(raw_cell)
        default = None if query else session.default_timeout
        waits = bool(default and _SETS_THE_DEADLINE.search(raw_cell))
        name, seconds = name_of(raw_cell), None if waits else default
        step = session.open_step(Step, name, "kernel", seconds, foreground=True, is_query=query)
        step.is_cell, step.cell_number = True, number
        self._pace.renew()
        step.outlet = outlet = CellOutlet(self._shell)
        step.force_advice = lambda: self.force_advice
        cell = _Cell(step, BlockScope(step.manager, step), kwargs.get("cell_id"), waits)
        self._running[threading.get_ident()] = cell
        step.mark_started()
        is_seen = on_main_thread() and not query
        if is_seen and (missed := front_end.take_missed_report(self._request())):
            self._untold.insert(0, missed)
        while is_seen and self._untold:
            outlet.say(f"nbcancel: {self._untold.pop(0)}\n")
        if on_main_thread() and not _RUNS_IN_A_WORKER.match(raw_cell):
            cell.guard, step.is_guarded = self.guard, self.guard is not None
        number -= query  # which takes no number of its own
        guarding = cell.guard and cell.guard.guarding(step, cell.scope, raw_cell, number)
        try:
            with (
                self._stops.aimed_at(step),
                self.around_cell(step) if is_seen else contextlib.nullcontext(),
                guarding or contextlib.nullcontext(),
            ):
                cell.scope.open()
                try:
                    result: ExecutionResult = await run()
                    self._draw_figures(cell)
                finally:
                    cell.scope.close()
                if step.manager.is_cancelled and cell.awaits:
                    await cell.scope.settle_async()
                elif step.manager.is_cancelled:
                    cell.scope.settle()
        except BaseException as error:
            step.conclude(error=error)
            raise
        finally:
            del self._running[threading.get_ident()]
            outlet.cell_is_running = False
        self._conclude(cell, result)
        if query:
            self._untold += step.notes
        elif is_seen and (step.crash or step.manager.is_forced or step.state == "lost"):
            cause = [str(step.exception())] if step.state in ("failed", "lost") else []
            front_end.note_report(self._request(), "\n".join([*step.facts, *cause]))
        return result

    def _draw_figures(self, cell: _Cell) -> None:
        """IPython would run these hooks after the step, out of reach of deadlines and force."""
        if self._installed and not cell.step.manager.is_cancelled:
            self._hooks_have_run.add(threading.get_ident())
            try:
                frames.call_interruptibly(self._trigger, "post_execute")
            except Cancelled as error:
                self._hold(cell, error)

    def _trigger_once(self, event: str, *args: Any, **kwargs: Any) -> None:
        thread = threading.get_ident()
        has_run = event == "post_execute" and thread in self._hooks_have_run
        self._hooks_have_run.discard(thread)
        if not has_run:
            self._trigger(event, *args, **kwargs)

    async def _run_statement(
        self, code: CodeType, result: ExecutionResult | None = None, *, async_: bool = False
    ) -> bool:
        cell = self._running.get(threading.get_ident())
        if cell is None:
            if result and result.info and (rest := self._rest_of_loading_cell(sys._getframe(1))):
                number = result.execution_count or self._shell.execution_count
                with self._stops.listening():
                    await self._run_as_step(result.info.raw_cell or "", number, rest, {})
                return not result.success
            return bool(await self._run_code(code, result, async_=async_))
        scope = cell.scope
        if cell.deadline_waits and not _sets_the_deadline(code):
            cell.deadline_waits = False
            if self._installed and not cell.step.deadline_is_chosen:
                cell.step.set_deadline(self._session().default_timeout)
        try:
            scope.raise_if_owed()
            for prepare in before_code:
                prepare(code, self._shell.user_global_ns, cell.step.is_query)
            scope.raise_if_owed()
        except Cancelled as error:
            self._hold(cell, error)
            if result is not None:
                result.error_in_exec = error
            return True
        outer_code, scope.code = scope.code, code
        guard, has_failed = cell.guard if outer_code is None else None, False
        if guard:
            guard.note_statement(code)
        elif cell.guard and outer_code and magics_body(outer_code) and not magics_body(code):
            cell.guard.note_statement(code, in_body=True)
        frames.add_boundary(code)
        try:
            running = self._run_code(code, result, async_=async_)
            cell.awaits |= async_ and outer_code is None
            has_failed = bool(await (scope.relay(running, boundary=False) if async_ else running))
            return has_failed
        finally:
            frames.remove_boundary(code)
            if guard:
                guard.note_error(has_failed)  # IPython goes on to format it for its history
                guard.note_statement(None)
            scope.code = outer_code
            if cell.held_error and outer_code is None and result is not None:
                result.error_in_exec = None  # or IPython formats it for its history, which is slow

    def _evaluate(self, expressions: dict[str, str]) -> Any:
        """For the expressions that come with a request."""
        for text, prepare in itertools.product(expressions.values(), before_code):
            with contextlib.suppress(SyntaxError, ValueError, TypeError):  # IPython reports those
                prepare(compile(text, "<expression>", "eval"), self._shell.user_global_ns, True)
        return self._user_expressions(expressions)

    def _rest_of_loading_cell(
        self, caller: FrameType
    ) -> Callable[[], Awaitable[ExecutionResult]] | None:
        """The cell that has loaded the extension began as no step of ours, but may go on as one."""
        is_ours = self._installed and not self._has_run_a_cell and on_main_thread()
        if not is_ours or ((outer := current_step()) and not outer.is_cell):
            return None
        self._has_run_a_cell = True
        return private_names.take_remaining_statements(self._shell, caller)

    def _show_or_hold(self, exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        cell = self._running.get(threading.get_ident())
        error = exc_tuple[1] if exc_tuple else sys.exception()
        if cell is None or error is None:
            self._showtraceback(exc_tuple, *args, **kwargs)
            return
        if cell.remote and cell.remote[0] is error and error.__traceback__:
            error.__traceback__.tb_next = cell.remote[1]  # IPython skips the first frame, its own
        if cell.step.manager.is_cancelled:
            self._hold(cell, error)
        else:
            frames.without_our_frames(error)
            if isinstance(error.__cause__, Cancelled):  # that of a step which was waited for
                _fold_library_frames(error.__cause__)
            with contextlib.ExitStack() as stack:
                if cell.guard:
                    cell.guard.note_error(True)
                    stack.callback(cell.guard.note_error, False)
                self._showtraceback(exc_tuple, *args, **kwargs)

    def _hold(self, cell: _Cell, error: BaseException) -> None:
        frames.without_our_frames(error)  # IPython formats it for its history, source and all
        if cell.held_error is None or not tasks.is_cancellation(error):
            cell.held_error = error
        if tasks.is_cancellation(error):
            # %run and %%capture swallow it, which the code around them did not ask for.
            cell.scope.deliver_again()

    def _conclude(self, cell: _Cell, result: ExecutionResult) -> None:
        step, held = cell.step, cell.held_error
        error = held or result.error_before_exec or result.error_in_exec
        step.conclude(error=error)
        was_stopped = step.state in ("cancelled", "timed_out") and not (error and not held)
        if not (was_stopped or step.crash):
            return
        final = step.exception() if step.state in ("timed_out", "failed") else None
        final = final or Cancelled(describe_reason(step.manager))
        if held is None or tasks.is_cancellation(held):
            final.__cause__ = None
            final.__suppress_context__ = True
            final.__traceback__ = held.__traceback__ if held else None
            _fold_library_frames(final)
        else:
            final.__cause__ = held
        result.error_before_exec, result.error_in_exec = None, final
        self._shell.last_execution_succeeded = False
        self._showtraceback((type(final), final, final.__traceback__))


def _fold_library_frames(error: BaseException) -> None:
    """IPython can take a second to highlight a library's source, so a line says where it was."""
    kept = error.__traceback__
    entry = innermost = kept.tb_next if kept else None  # the first is IPython's, and is not shown
    while kept and entry:
        innermost, entry = entry, entry.tb_next
        if frames.is_library_file(innermost.tb_frame.f_code.co_filename):
            kept.tb_next = entry
        else:
            kept = innermost
    if innermost is not None and innermost is not kept:
        frame = innermost.tb_frame
        if not (module := str(frame.f_globals.get("__name__"))).startswith("ipykernel."):
            error.add_note(f"It was in {module}.{frame.f_code.co_qualname}.")


def _sets_the_deadline(statement: CodeType) -> bool:
    sign = {"run_line_magic": "%", "run_cell_magic": "%%"}.get("".join(statement.co_names[-1:]))
    name, line = [*(text for text in statement.co_consts if type(text) is str), "", ""][:2]
    return bool(sign and _SETS_THE_DEADLINE.match(f"{sign}{name} {line}"))
