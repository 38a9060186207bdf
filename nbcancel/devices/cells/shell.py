"""The IPython shell inside a worker. It shows nothing itself: it sends all to the kernel."""

from __future__ import annotations

import asyncio
import sys
from types import CodeType, ModuleType
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from nbcancel.cancel import BlockScope, call_interruptibly, context, deliver_to
from nbcancel.devices.worker.job_loop import caller
from nbcancel.steps import activity, current_step

from .messages import Clear, Display, Result

_WIDGET = "application/vnd.jupyter.widget-view+json"
_KERNEL_ONLY_MAGICS = {
    "line": ("debug", "pdb", "gui", "steps", "cancel", "wait", "take", "devices", "reset_devices"),
    "cell": ("debug", "step", "timeout"),
}


def _without_widget(data: dict[str, Any]) -> dict[str, Any]:
    if _WIDGET in data:
        print(
            "nbcancel: widgets do not work under %%step, so this one is shown as text. "
            "Make and show it in a plain cell.",
            file=sys.stderr,
        )
    return {kind: value for kind, value in data.items() if kind != _WIDGET}


class _Publisher(DisplayPublisher):
    def publish(  # type: ignore[override]
        self,
        data: dict[str, Any],
        metadata: dict[str, Any] | None = None,
        *,
        transient: dict[str, Any] | None = None,
        update: bool = False,
        **kwargs: Any,
    ) -> None:
        deliver_to(sys._getframe(1))
        caller.tell(Display(_without_widget(data), metadata, transient, update))

    def clear_output(self, wait: bool = False) -> None:
        deliver_to(sys._getframe(1))
        caller.tell(Clear(wait))


class _ResultHook(DisplayHook):
    def __call__(self, result: object = None) -> None:
        shell: Any = self.shell
        if result is not None:
            shell.last_value = result
            data, metadata = shell.display_formatter.format(result)
            if data:
                caller.tell(Result(_without_widget(data), metadata))


class WorkerShell(InteractiveShell):
    """Runs a cell's statements, and keeps its value and error for the runner to send."""

    last_value: object = None
    error: BaseException | None = None
    #: Of the last cell: its token, the names that it bound, and its packed error.
    last_cell: tuple[str, list[str], Any] | None = None
    cell_awaits = False
    loop: asyncio.AbstractEventLoop

    @classmethod
    def around(cls, module: ModuleType) -> WorkerShell:
        config = Config({"HistoryManager": {"enabled": False}})
        shell: WorkerShell = cls.instance(
            user_module=module,
            config=config,
            display_pub_class=_Publisher,
            displayhook_class=_ResultHook,
        )
        for kind, names in _KERNEL_ONLY_MAGICS.items():
            for name in names:
                shell.register_magic_function(_refusal(kind, name), kind, name)
        shell.loop = asyncio.new_event_loop()
        return shell

    def init_virtualenv(self) -> None:
        """``sys.path`` is the notebook's."""

    def enable_gui(self, gui: str | None = None) -> None:
        if gui not in (None, "inline"):
            raise UsageError(f"a {gui} window cannot be opened under %%step: use a plain cell")

    def ask_exit(self) -> None:
        raise UsageError("exit() cannot end the kernel from under %%step: use a plain cell")

    async def run_code(
        self, code_obj: CodeType, result: Any = None, *, async_: bool = False
    ) -> bool:
        """Run a statement. Its error is kept for the kernel to show, or raised if it is nested."""
        if step := current_step():
            step.announce(activity.before(code_obj))
        try:
            if async_:
                self.loop.run_until_complete(self._await_statement(code_obj))
            else:
                context.live().scope.raise_if_owed()  # type: ignore[union-attr]
                self._run_statement(code_obj)
        except BaseException as error:
            self.error = error
            return True
        return self.error is not None

    def _run_statement(self, code: CodeType) -> None:
        # In a cell that awaits, the other statements may make tasks, as they do in a kernel.
        if awaits := self.cell_awaits:
            asyncio._set_running_loop(self.loop)
        try:
            call_interruptibly(exec, code, self.user_global_ns, self.user_ns)
        finally:
            if awaits:
                asyncio._set_running_loop(None)

    async def _await_statement(self, code: CodeType) -> None:
        outer = context.live().scope
        assert outer is not None
        scope, around = BlockScope(outer.manager), list(outer.enclosing())
        scope.delivered = outer.delivered
        for enclosing in around:
            enclosing.delivered = True  # this task takes the cancel
        try:
            await scope.run_async(eval, code, self.user_global_ns, self.user_ns)
        except BaseException as error:  # a KeyboardInterrupt must not reach the loop
            self.error = error
        for enclosing in around:
            enclosing.delivered = scope.delivered
            enclosing.attempt()
        if scope.manager.is_cancelled:
            await scope.settle_async()

    def follow_matplotlib(self) -> None:
        """Its inline backend joins a shell when it is imported, which may have been earlier."""
        inline: Any = sys.modules.get("matplotlib_inline.backend_inline")
        if inline is None or inline.flush_figures in self.events.callbacks["post_execute"]:
            return
        if "inline" in sys.modules["matplotlib"].get_backend():
            self.enable_matplotlib("inline")  # type: ignore[no-untyped-call]


def _refusal(kind: str, name: str) -> Any:
    magic = f"%%{name}" if kind == "cell" else f"%{name}"

    def refuse(line: str, cell: str | None = None) -> None:
        raise UsageError(f"{magic} does not work under %%step: use it in a plain cell")

    return refuse
