"""The magics. Their docstrings are what ``?`` shows."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class

from nbcancel._util import format_duration
from nbcancel.cancel import PRESS_SECONDS, context
from nbcancel.devices.session import Session
from nbcancel.steps import PartialRun, Step, current_step
from nbcancel.widgets import tables

from . import abilities, deep_reset, transformers
from .arguments import Parser, find_steps, read_timeout
from .notebook import Notebook
from .worker_cells import WorkerCells

_MOST_STEPS_LISTED = 20

_STEPS = Parser("%steps", "")
_WAIT = Parser("%wait", "[ID ...]")
_WAIT.add_argument("ids", nargs="*")
_CANCEL = Parser("%cancel", "[ID ... | all] [--force]")
_CANCEL.add_argument("ids", nargs="*")
_CANCEL.add_argument("--force", action="store_true")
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

    def __init__(self, notebook: Notebook, worker_cells: WorkerCells) -> None:
        super().__init__(notebook.shell)
        self._notebook, self._worker_cells = notebook, worker_cells

    @line_magic
    def steps(self, line: str) -> None:
        """Show the steps and the devices, with buttons to cancel and to reset them.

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
        """Ask steps to stop.

        Usage: %cancel [ID ... | all] [--force]

        An ID is a step's number or a background step's name. Without one, it cancels the newest
        unfinished step. --force interrupts clean-up code, breaks shields, and ends a worker that is
        stuck in native code.
        """
        arguments = _CANCEL.parse_line(line)
        session = self._notebook.session()
        if arguments.ids in ([], ["all"]):
            steps = session.other_steps()[0 if arguments.ids else -1 :]
        else:
            steps = find_steps(session, arguments.ids, current_step())
        if not steps:
            print("No step is running.")
        had_ended = {step for step in steps if step.done()}
        for step in steps:
            step.cancel(arguments.force)
        concurrent.futures.wait(steps, 4 * PRESS_SECONDS if arguments.force else PRESS_SECONDS)
        for step in steps:
            if step in had_ended:
                print(f"{step.title} had already ended: {step.state}")
            elif step.done() or arguments.force:
                print(f"{step.title}: {step.state}")
            else:
                print(f"{step.title}: still stopping; %cancel {step.id} --force forces it")

    @line_magic
    def wait(self, line: str) -> None:
        """Wait for background steps, bring in their variables, and raise the first error.

        Usage: %wait [ID ...]

        An ID is a step's number or name. Without one, it waits for all of them. Stop cancels the
        steps that it is waiting for.
        """
        arguments = _WAIT.parse_line(line)
        session, owner = self._notebook.session(), context.owner()
        if arguments.ids:
            steps = find_steps(session, arguments.ids, current_step())
        else:
            steps = [step for step in session.steps if _is_worth_waiting_for(step)]
        called_off = {step for step in steps if step.state == "cancelling" and not arguments.ids}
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

    @cell_magic
    def timeout(self, line: str, cell: str) -> Any:
        """Run a plain cell with a deadline, in place of NbCancel.timeout.

        Usage: %%timeout DURATION

        Write seconds, or a time such as 500ms, 2m or 1h30m; 0 means never. When it is over, the
        cell is cancelled, and forced if it has not stopped NbCancel.grace seconds later.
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

        The cell sees the notebook's variables, and what it binds or changes comes back.

        --device      cpu (the default) or gpu:N; %devices lists them
        --timeout     a deadline such as 30s or 2m, in place of NbCancel.timeout; 0 means never
        --background  return at once; the variables arrive between cells, or with %wait
        --name        what the panel, %wait and %cancel call the step
        --setup       run this cell again whenever the device starts afresh
        """
        return self._worker_cells.run(line, cell)

    @line_magic
    def devices(self, line: str) -> None:
        """List the devices: state, processes, memory, live runtimes and resident values.

        The last line says what this platform and this front end can do.

        Usage: %devices
               %devices connect ADDRESS [--name NAME] [--keep-alive DURATION]
               %devices disconnect NAME

        connect makes a Dask cluster the device NAME (cluster by default), and its workers NAME:N.
        What runs or lives there is destroyed once the cluster has not heard from this kernel for
        the keep-alive: 10 minutes by default, and 0 means never. disconnect frees it at once.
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
        """Start the workers afresh, keeping the kernel and its variables.

        Usage: %reset_devices [NAME ...] [--deep] [--yes]

        Steps on those devices are cancelled, Out is emptied, and --setup cells run again. Resident
        values are kept where they can be read, and the report names the others.

        --deep  also reset a framework that plain cells have started, by moving the variables to
                a fresh interpreter. Models and all other values come back whole when they are
                next used. It lists what cannot be kept, and asks first.
        --yes   do not ask
        """
        arguments = _RESET.parse_line(line)
        names = arguments.names
        if arguments.deep and names not in ([], ["kernel"]):
            raise UsageError("--deep resets the kernel and so all devices: leave the names out")
        if arguments.deep:
            deep_reset.by_magic(self._notebook, confirmed=arguments.yes)
        session = self._notebook.session()
        try:
            report = session.reset_devices(*names)
        except ValueError as error:
            raise UsageError(str(error)) from None
        self._worker_cells.bring_in_results()
        print(report)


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
