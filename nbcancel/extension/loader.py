"""Loading and unloading. Whatever loading changes is put back by one exit stack."""

from __future__ import annotations

import atexit
import functools
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from tornado.ioloop import IOLoop

from nbcancel._util import Patches, debug, on_main_thread, participants, platform
from nbcancel.adapters import runtimes
from nbcancel.adapters.processes import child_process_group
from nbcancel.devices.session import Session
from nbcancel.kernel.clicks import ClickRouter
from nbcancel.kernel.private_names import Unsupported
from nbcancel.kernel.stops import StopListener
from nbcancel.recovery import reports
from nbcancel.variables import tracker

from . import deep_reset, transformers
from .magics import NbCancelMagics
from .notebook import Notebook
from .worker_cells import WorkerCells


class _Extension:
    """Puts the parts together. A process has one, which may be loaded again and again."""

    def __init__(self) -> None:
        self._notebook: Notebook | None = None
        self._undo = ExitStack()

    def load(self, shell: InteractiveShell) -> None:
        self.unload()
        if not on_main_thread():
            raise UsageError("nbcancel must be loaded in the main shell, not in a subshell")
        with ExitStack() as undo:
            self._notebook = self._install(shell, undo)
            self._undo = undo.pop_all()

    def unload(self) -> None:
        self._notebook = None
        self._undo.close()

    def session(self) -> Session | None:
        return self._notebook.session() if self._notebook else None

    def _install(self, shell: InteractiveShell, undo: ExitStack) -> Notebook:
        kernel: Any = getattr(shell, "kernel", None)
        stops, self._router = StopListener(kernel), ClickRouter(kernel)
        notebook = Notebook(shell, stops)
        worker_cells = WorkerCells(notebook)
        stops.start()
        undo.callback(stops.stop)
        if kernel:
            self._start_click_router(kernel)
            undo.callback(self._router.stop)
            _start_views(kernel, notebook, self._router, undo)
        notebook.session()
        undo.callback(lambda: notebook.latest_session().close())
        inputs = shell.history_manager.input_hist_raw if shell.history_manager else ()
        tracker.start(inputs, shell.input_transformer_manager.transform_cell)
        undo.callback(tracker.stop)
        for participant in (notebook.settings, worker_cells):
            participants.add(participant)
            undo.callback(participants.remove, participant)
        if kernel:
            _start_child_group(kernel, undo)
            if why := _start_recovery(kernel, notebook, stops, self._router, undo):
                debug("plain cells cannot be forced with %s", why)
                notebook.why_no_recovery = why
                notebook.cells.force_advice = reports.without_recovery(why)
        notebook.cells.install()
        undo.callback(notebook.cells.uninstall)
        undo.callback((lists := Patches()).undo)
        lists.append(shell.configurables, notebook.settings)
        for transformer in (transformers.move_comments_down, transformers.rewrite_timeout):
            lists.append(shell.input_transformers_cleanup, transformer)
        _register_magics(shell, NbCancelMagics(notebook, worker_cells), undo)
        hooks = {"pre_run_cell": worker_cells.before_cell, "post_run_cell": worker_cells.after_cell}
        for event, hook in hooks.items():
            shell.events.register(event, hook)
            undo.callback(shell.events.unregister, event, hook)
        atexit.register(self.unload)
        undo.callback(atexit.unregister, self.unload)
        return notebook

    def _start_click_router(self, kernel: Any) -> None:
        if not hasattr(kernel, "io_loop"):  # loaded by a setting, before the kernel serves
            router = self._router

            def start_if_still_loaded() -> None:
                if self._notebook and self._router is router:
                    self._start_click_router(kernel)

            IOLoop.current().add_callback(start_if_still_loaded)
            return
        try:
            self._router.start()
        except Unsupported as error:
            _warn_once(
                f"nbcancel: with this ipykernel the panel's buttons work only between cells "
                f"({error}). Stop and timeouts work as usual."
            )


class _PanelTarget:
    """The notebook as a ``ResetTarget``."""

    def __init__(self, notebook: Notebook) -> None:
        self._notebook = notebook

    def session_to_show(self) -> Session:
        return self._notebook.latest_session()

    def live_runtimes(self) -> list[str]:
        return runtimes.live_runtimes()

    def wants_auto_panel(self) -> bool:
        return bool(self._notebook.settings.auto_panel)

    def can_reset_deeply(self) -> bool:
        return self._notebook.coordinator is not None

    def reset_deeply(self, accepted: str, ask: Callable[[str], None]) -> None:
        deep_reset.by_button(self._notebook, accepted, ask)


def _start_views(kernel: Any, notebook: Notebook, router: ClickRouter, undo: ExitStack) -> None:
    from nbcancel.widgets.views import Views  # late: ipywidgets is slow, and a terminal has none

    notebook.views = Views(kernel, router, _PanelTarget(notebook))
    notebook.cells.around_cell = notebook.views.around_cell
    undo.callback(notebook.views.close)


def _start_child_group(kernel: Any, undo: ExitStack) -> None:
    do_shutdown, patches = kernel.do_shutdown, Patches()

    def shut_down(restart: bool) -> Any:
        child_process_group.terminate_all()  # ipykernel ends only the children in its own group
        return do_shutdown(restart)

    child_process_group.start()
    undo.callback(child_process_group.stop)
    patches.replace(kernel, "do_shutdown", shut_down)
    undo.callback(patches.undo)


def _start_recovery(
    kernel: Any, notebook: Notebook, stops: StopListener, router: ClickRouter, undo: ExitStack
) -> str | None:
    """Let plain cells be forced, or return what that does not work with."""
    if not platform.LINUX:
        return "this operating system"
    from nbcancel.recovery.coordinator import Coordinator  # late: it imports only on Linux

    try:
        made = Coordinator(kernel, stops, router, lambda: notebook.settings.snapshot != "off")
    except Unsupported as why:
        return str(why)
    notebook.coordinator, notebook.cells.guard = made, made.guarding
    undo.callback(made.close)
    return None


def _register_magics(shell: Any, magics: NbCancelMagics, undo: ExitStack) -> None:
    manager = shell.magics_manager
    for kind, table in magics.magics.items():
        for name, magic in table.items():
            replaced = manager.magics[kind].get(name)
            undo.callback(_restore, manager.magics[kind], name, magic, replaced)
    manager.register(magics)
    undo.callback(manager.registry.pop, type(magics).__name__, None)
    undo.callback(lambda: magics in shell.configurables and shell.configurables.remove(magics))


def _restore(table: dict[str, Any], name: str, ours: Callable[..., Any], replaced: object) -> None:
    if table.get(name) is ours:
        del table[name]
        if replaced is not None:
            table[name] = replaced


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


_loaded = _Extension()
load, unload, loaded_session = _loaded.load, _loaded.unload, _loaded.session
