"""The magics. Their docstrings are what ``?`` shows."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class

from nbcancel._util import format_duration
from nbcancel.cancel import PRESS_SECONDS, context
from nbcancel.devices.session import Session
from nbcancel.kernel.output.cell_outlet import CellOutlet
from nbcancel.steps import PartialRun, Step, current_step
from nbcancel.widgets import tables

from . import abilities, deep_reset, ids, transformers
from .arguments import Parser, read_timeout
from .notebook import Notebook
from .take import Offers
from .worker_cells import WorkerCells

_MOST_STEPS_LISTED = 20

_STEPS = Parser("%steps", "")
_WAIT = Parser("%wait", "[ID ... | all]")
_WAIT.add_argument("ids", nargs="*")
_CANCEL = Parser("%cancel", "[ID ... | all] [--force]")
_CANCEL.add_argument("ids", nargs="*")
_CANCEL.add_argument("--force", action="store_true")
_TAKE = Parser("%take", "[NAME ...] [--from ID]")
_TAKE.add_argument("names", nargs="*")
_TAKE.add_argument("--from", dest="source")
_RESET = Parser("%reset_devices", "[NAME ...] [--deep] [--yes]")
_RESET.add_argument("names", nargs="*")
_RESET.add_argument("--deep", action="store_true")
_RESET.add_argument("--yes", action="store_true")
_CONNECT_USAGE = "connect ADDRESS [--name NAME] [--keep-alive DURATION]"
_DEVICES = Parser("%devices", f"[{_CONNECT_USAGE} | disconnect NAME]")
_CONNECT = Parser("%devices", _CONNECT_USAGE)
_CONNECT.add_argument("address", metavar="ADDRESS")
_CONNECT.add_argument("--name", default="cluster")
_CONNECT.add_argument("--keep-alive", nargs="+", default=["600"])
_DISCONNECT = Parser("%devices", "disconnect NAME")
_DISCONNECT.add_argument("name", nargs="?", default="cluster")


@magics_class
class NbCancelMagics(Magics):
    """All of the extension's magics."""

    def __init__(self, notebook: Notebook, worker_cells: WorkerCells, offers: Offers) -> None:
        super().__init__(notebook.shell)
        self._notebook, self._worker_cells = notebook, worker_cells
        self._offers = offers

    @line_magic
    def steps(self, line: str) -> None:
        """Show the panel: what is running and on which device, with buttons to stop and reset.

        Usage: %steps

        The panel stays live, and its buttons work while a cell is busy. In a terminal it is a
        table.
        """
        _STEPS.parse_line(line)
        running, ended = self._notebook.session().latest_steps(_MOST_STEPS_LISTED)
        steps = [step for step in (*running, *ended) if step is not current_step()]
        text = tables.as_text(tables.STEP_HEADINGS, map(tables.step_row, steps))
        if views := self._notebook.views:
            views.show_panel(f"When %steps ran:\n{text}")
        else:
            print(text)

    @line_magic
    def cancel(self, line: str) -> None:
        """Stop work that is running in the background.

        Usage: %cancel [ID ... | all] [--force]

        An ID is a cell's number in brackets, as in %cancel [4], or its --name. For a call made
        through a Session, it is the call's id or name. Without an ID, the newest work is stopped.
        What a background cell has done so far is kept, unless its worker has to be ended.

        --force  also interrupt clean-up code and shield() blocks, and end a worker that is stuck
        """
        arguments = _CANCEL.parse_line(line)
        session = self._notebook.session()
        if arguments.ids == [ids.ALL]:
            steps = session.other_steps()
        elif arguments.ids:
            steps = _find(session, arguments.ids, is_at_stake=lambda step: not step.done())
        else:
            steps = _running_work(session)[-1:]
        if not steps:
            print("Nothing is running.")
        had_ended = {step for step in steps if step.done()}
        for step in steps:
            step.cancel(arguments.force)
        concurrent.futures.wait(steps, 4 * PRESS_SECONDS if arguments.force else PRESS_SECONDS)
        for step in steps:
            print(ids.subject(step), _after_cancel(step, step in had_ended, arguments.force))
        if had_ended and _running_work(session):  # one of those may have been meant
            print(_describe_running(session))

    @line_magic
    def wait(self, line: str) -> None:
        """Wait for background work, bring in its variables, and raise the first error.

        Usage: %wait [ID ... | all]

        An ID is a cell's number in brackets, as in %wait [4], or its --name. For a call made
        through a Session, it is the call's id or name. Without an ID, it waits for all of them.
        Stop also stops the work that it is waiting for.
        """
        words = _WAIT.parse_line(line).ids
        session, owner = self._notebook.session(), context.owner()
        if is_for_all := words in ([], [ids.ALL]):
            steps = [step for step in session.steps if _is_worth_waiting_for(step)]
        else:
            steps = _find(session, words)
        called_off = {step for step in steps if step.state == "cancelling" and is_for_all}
        try:
            with contextlib.ExitStack() as stack:
                for step in steps:
                    pass_on = functools.partial(step.stop_with, owner)
                    stack.enter_context(step.awaited_by(owner, pass_on))
                for step in steps:
                    step.wait_until_ended()
        finally:
            self._worker_cells.bring_in_results()
        for step in steps:
            if step.state != "done" and not (step.cancelled() and step in called_off):
                step.result()

    @line_magic
    def take(self, line: str) -> None:
        """List the values that cells have set aside, or take the ones that you name.

        Usage: %take [NAME ...] [--from ID]

        When a cell is forced, your variables go back to how they were before it, and what it had
        made is set aside. So is a background cell's value for a variable that you have changed
        meanwhile. They stay on offer until a full reset, though older large ones are dropped.

        Without names, it changes nothing. It lists the values, and marks those that may be half
        done and those that would replace a variable. With names, it takes all of them or none.

        --from  the cell to take from, as in --from [4]; by default, the newest that has the name
        """
        arguments = _TAKE.parse_line(line)
        if names := ids.split_list(arguments.names):
            self._offers.take(list(dict.fromkeys(names)), arguments.source)
        else:
            self._offers.show(arguments.source)

    @cell_magic
    def timeout(self, line: str, cell: str) -> Any:
        """Run a cell with a time limit, in place of NbCancel.timeout.

        Usage: %%timeout DURATION

        Write seconds, or a time such as 500ms, 2m or 1h30m; 0 means never. When it is over, the
        cell is stopped, and forced if it is still running NbCancel.grace seconds later.
        """
        if not line.strip():
            raise UsageError("%%timeout needs a duration, as in: %%timeout 30s")
        seconds = read_timeout(line)
        self._notebook.cell_step("%%timeout").choose_deadline(seconds)
        if cell == transformers.BODY_SET_ASIDE:
            return None
        return transformers.run_body(self._notebook.shell, cell)

    @cell_magic
    def step(self, line: str, cell: str) -> Any:
        """Run the cell in a worker process, where it can always be stopped.

        Usage: %%step [--device NAME] [--timeout DURATION] [--background] [--name TEXT] [--setup]

        The cell sees your variables, and what it assigns or changes comes back.

        --device      cpu (the default) or gpu:N; %devices lists them
        --timeout     a time limit such as 30s or 2m, in place of NbCancel.timeout; 0 means never
        --background  go on with other cells; its variables arrive once it ends, or with %wait
        --name        a name for the panel, %wait and %cancel; not a number, a flag or "all"
        --setup       run this cell again whenever the device starts afresh
        """
        return self._worker_cells.run(line, cell)

    @line_magic
    def devices(self, line: str) -> None:
        """List the devices, each with its memory and the frameworks and variables that it holds.

        The last line says what this platform and this front end can do.

        Usage: %devices
               %devices connect ADDRESS [--name NAME] [--keep-alive DURATION]
               %devices disconnect NAME

        connect makes a Dask cluster the device NAME (cluster by default), and its workers NAME:N.
        Your work and variables there are removed once the cluster has not heard from this notebook
        for the keep-alive: 10 minutes by default, and 0 means never. disconnect does so at once.
        """
        session = self._notebook.session()
        command, rest = (*line.split(maxsplit=1), "", "")[:2]
        if command == "connect":
            _connect(session, rest)
        elif command == "disconnect":
            name = _DISCONNECT.parse_line(rest).name
            try:
                session.disconnect(name)
            except ValueError as error:
                raise UsageError(str(error)) from None
            print(f"Disconnected {name}.")
        else:
            _DEVICES.parse_line(line)
            print(tables.as_text(tables.DEVICE_HEADINGS, map(tables.device_row, session.devices)))
            print(abilities.describe(self._notebook))

    @line_magic
    def reset_devices(self, line: str) -> None:
        """Start the workers afresh, and keep your variables.

        Usage: %reset_devices [NAME ...] [--deep] [--yes]

        Variables that are in a worker are kept too if they can be read, and the report names any
        that are not. Work on those devices is stopped, Out is emptied, and --setup cells run again.

        --deep  a full reset, which also restarts Python itself, and so any framework that your
                cells have started. Your variables stay, models included. If some cannot be kept,
                it lists them and asks first.
        --yes   do not ask
        """
        arguments = _RESET.parse_line(line)
        names = arguments.names
        if arguments.deep and names not in ([], ["kernel"]):
            raise UsageError(
                "--deep is a full reset, which covers all devices: leave the names out"
            )
        if arguments.deep:
            deep_reset.by_magic(self._notebook, confirmed=arguments.yes)
        session = self._notebook.session()
        try:
            report = session.reset_devices(*names)
        except ValueError as error:
            raise UsageError(str(error)) from None
        self._worker_cells.bring_in_results()
        report.in_words().show(CellOutlet(self._notebook.shell))


def _find(
    session: Session, words: list[str], is_at_stake: Callable[[Step], bool] = lambda step: False
) -> list[Step]:
    def if_unknown(what: str) -> str:
        return f"cannot find {what}. {_describe_running(session)}"

    steps = [step for step in session.steps if step is not current_step()]
    return ids.find_steps(steps, words, if_unknown=if_unknown, is_at_stake=is_at_stake)


def _running_work(session: Session) -> list[Step]:
    return [step for step in session.other_steps() if step.is_users_work]


def _describe_running(session: Session) -> str:
    steps = _running_work(session)
    return f"Still running: {ids.list_titles(steps)}." if steps else "Nothing is running."


def _after_cancel(step: Step, had_ended: bool, was_forced: bool) -> str:
    """What ``%cancel`` says of a step, after its title."""
    state = step.state.replace("_", " ")
    if had_ended:
        return f"had already ended: {state}."
    if step.done():
        return "has stopped." if step.cancelled() else f"has ended: {state}."
    advice = "" if was_forced else f" %cancel {step.magic_id} --force forces it."
    return f"has not stopped yet.{advice}"


def _connect(session: Session, line: str) -> None:
    arguments = _CONNECT.parse_line(line)
    name, seconds = arguments.name, read_timeout(" ".join(arguments.keep_alive))
    try:
        session.connect(arguments.address, name=name, keep_alive=seconds or 0)
    except (ValueError, ImportError, ConnectionError, RuntimeError) as error:
        raise UsageError(str(error)) from None
    count = sum(device.name.startswith(f"{name}:") for device in session.devices)
    workers = f"{count} Dask worker{'s' * (count != 1)}"
    lease = format_duration(seconds) if seconds else "never expires"
    print(f"Connected {name} to {arguments.address}: {workers}, keep-alive {lease}.")


def _is_worth_waiting_for(step: Step) -> bool:
    """Unfinished, or failed without anybody having been told by a wait."""
    if not step.is_background or isinstance(step, PartialRun):
        return False
    return not step.done() or (step.state not in ("done", "cancelled") and not step.was_read)
