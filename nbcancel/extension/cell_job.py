"""One run of a cell's text in a worker: its request, its messages and its reply."""

from __future__ import annotations

import getpass
from collections.abc import Callable
from typing import Any

from IPython.core.error import StdinNotImplementedError
from IPython.core.interactiveshell import InteractiveShell

from nbcancel import variables
from nbcancel._util import list_names
from nbcancel.cancel import call_interruptibly
from nbcancel.devices.cells import messages
from nbcancel.kernel import versions
from nbcancel.kernel.output.cell_outlet import CellOutlet
from nbcancel.steps import Holder, Job, Step
from nbcancel.variables import Place

_IPYTHONS_OWN = {"In", "Out", "_dh", "_ih", "_oh", "exit", "get_ipython", "open", "quit"}


class CellJob:
    """The kernel's end of that run. It takes the cell's inputs when it is made."""

    step: Step

    def __init__(
        self,
        shell: InteractiveShell,
        body: str,
        device: str,
        *,
        background: bool,
        wants_variables: bool = True,
        own_places: list[Place] | None = None,
    ) -> None:
        self._shell = shell
        self._background = background
        self._number = shell.displayhook.prompt_count
        # The magic's own line and any blank ones keep their places, so line numbers are right.
        blank_lines = body[: len(body) - len(body.lstrip())].count("\n")
        source = "# %%step" + "\n" * (1 + blank_lines) + shell.transform_cell(body)
        filename = shell.compile.cache(source, self._number, raw_code=source)
        shell.compile.ast_parse(source, filename)  # a syntax error needs no worker
        self._outgoing: Any = variables.KernelSide(
            shell.user_ns,
            source,
            background=background,
            hidden=self._is_ipythons_own,
            device=device,
            own_places=own_places,
        )
        quiet = versions.ends_with_semicolon(source)
        shown = "none" if quiet else shell.ast_node_interactivity
        self._request: messages.CellRequest | None = messages.CellRequest(
            source, filename, self._outgoing.request, shown, wants_variables
        )
        self._reply: messages.CellReply | None = None
        self._failure: BaseException | None = None
        self.holder: Holder | None = None
        #: What the cell assigned, once its reply has been applied.
        self.bound: list[str] = []
        self.places: list[Place] = []

    def job_for(self, step: Step, then: Callable[[], object] = lambda: None) -> Job:
        def finish(
            result: Any = None, error: BaseException | None = None, *, got_away: bool = False
        ) -> None:
            self._reply, self._failure, self.holder = result, error, jobs.pop().holder
            if self._background and result and result.variables and self.holder:
                # They have no handles until the reply is applied, but a reset must save them.
                self.holder.residents.update({r.key: r.name for r in result.variables.residents})
            then()

        self.step = step
        for note in self._outgoing.notes():
            step.note(note)
        request, self._request = self._request, None
        job = Job(step, messages.run_cell, (request,), finish, not self._background, raw=True)
        job.holder, job.on_message = self._outgoing.holder, self._on_message
        job.saved = self._outgoing.saved
        jobs = [job]  # emptied at the end, so that no cycle keeps large values alive
        return job

    def error(self) -> BaseException | None:
        """What the cell raised, or what kept it from running."""
        failure, self._failure = self._failure, None
        if self._reply and self._reply.error:
            error: BaseException = variables.unpack_error(self._reply.error)
            return error
        return failure

    @property
    def has_results(self) -> bool:
        """Whether the worker has sent variables that are yet to be applied."""
        return self._reply is not None and self._reply.variables is not None

    def apply(self) -> list[str]:
        """Change the notebook as the cell did. Returns what the user must be told."""
        outgoing, self._outgoing = self._outgoing, None
        if self._reply is None or self._reply.variables is None:
            return []
        packed, self._reply.variables = self._reply.variables, None
        is_partial = bool(self._reply.error) or self.step.manager.is_cancelled
        applied = outgoing.apply(packed, self.holder, is_partial=is_partial)
        notes, self.bound, self.places = list(applied.notes), packed.bound, applied.places
        if applied.withheld:
            self.step.withheld.update(applied.withheld)
            notes.insert(0, self._describe_withheld(list(applied.withheld)))
        if not self._background and applied.value is not None:
            self._shell.displayhook.check_for_underscore()
            self._shell.displayhook.update_user_ns(applied.value)
            self._shell.displayhook.fill_exec_result(applied.value)
        return notes

    def _describe_withheld(self, names: list[str]) -> str:
        were, they, values = ("were", "they", "values") if names[1:] else ("was", "it", "value")
        return (
            f"Your {list_names(sorted(names))} {were} not replaced: {they} changed while "
            f"{self.step.title} was running, so that cell's {values} {were} set aside. "
            "Run %take to see the cell's values and choose."
        )

    def _is_ipythons_own(self, name: str) -> bool:
        hidden, namespace = self._shell.user_ns_hidden, self._shell.user_ns
        own = name in _IPYTHONS_OWN or (name.startswith("__") and name.strip("_") != "")
        return own and name in hidden and hidden[name] is namespace.get(name)

    def _on_message(self, message: object) -> object:
        outlet = self.step.outlet
        if not isinstance(outlet, CellOutlet):  # a --setup cell, replayed for the Reset button
            outlet = CellOutlet(self._shell)
        match message:
            case messages.VariableQuestion(question):
                return self._outgoing.answer(question)
            case messages.Prompt(text, secret):
                return self._ask_user(text, secret)
            case messages.Display(data, metadata, transient, update):
                outlet.display(data, metadata, transient, update)
            case messages.Result(data, metadata) if self._background:
                outlet.display(data, metadata)
            case messages.Result(data, metadata):
                outlet.result(data, metadata, self._number)
            case messages.Clear(wait):
                outlet.clear(wait)
        return None

    def _ask_user(self, prompt: str, secret: bool) -> object:
        if self._background:
            return StdinNotImplementedError("input() does not work in a background cell")
        try:
            return call_interruptibly(getpass.getpass if secret else input, prompt)
        except BaseException as error:
            return error.with_traceback(None)
