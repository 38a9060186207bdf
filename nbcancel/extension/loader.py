"""Loading and unloading. Whatever loading changes is put back by one ``Patches``."""

from __future__ import annotations

import atexit
import functools
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from tornado.ioloop import IOLoop

from nbcancel._util import Patches, debug, on_main_thread, participants, platform
from nbcancel.adapters import runtimes
from nbcancel.adapters.processes import child_process_group
from nbcancel.devices.session import Session
from nbcancel.kernel import host, unanswered_input, versions
from nbcancel.kernel.buttons.clicks import ClickRouter
from nbcancel.kernel.private_names import Unsupported
from nbcancel.kernel.shell_state import ShellState
from nbcancel.kernel.stopped_frames import StoppedFrames
from nbcancel.kernel.stops import StopListener
from nbcancel.recovery import reports
from nbcancel.recovery.link import Link
from nbcancel.variables import origins, tracker
from nbcancel.variables.archive import deferred

from . import cuda_errors, reset_button, transformers
from .magics import NbCancelMagics
from .notebook import Notebook
from .take import Offers
from .worker_cells import WorkerCells

if TYPE_CHECKING:
    from nbcancel.recovery.coordinator import Coordinator


class _Extension:
    """Puts the parts together. A process has one, which may be loaded again and again."""

    _notebook: Notebook | None = None
    _undo = Patches()

    def load(self, shell: InteractiveShell) -> None:
        self.unload()
        if not on_main_thread():
            raise UsageError("nbcancel must be loaded in the main shell, not in a subshell")
        with Patches() as undo:
            self._notebook = self._install(shell, undo)
            StoppedFrames(shell, self._notebook.latest_session).install(undo)
            self._undo = undo.pop_all()

    def unload(self) -> None:
        self._notebook = None
        self._undo.close()

    def session(self) -> Session | None:
        return self._notebook.session() if self._notebook else None

    def _install(self, shell: InteractiveShell, undo: Patches) -> Notebook:
        kernel: Any = getattr(shell, "kernel", None)
        stops, router = _stop_listener(kernel), ClickRouter(kernel)
        notebook = Notebook(shell, stops)
        worker_cells, offers = WorkerCells(notebook), Offers(notebook)
        # Neither is filled before the kernel serves, as the supervisor may fork it then.
        listening, guarding = undo.enter_context(Patches()), Patches()
        if kernel:
            origins.count_as_installed(host.code_places(kernel))
            _start_views(kernel, notebook, router, undo)
            unanswered_input.install(kernel, undo)
        notebook.session()
        undo.callback(lambda: notebook.latest_session().close())
        inputs = shell.history_manager.input_hist_raw if shell.history_manager else ()
        tracker.start(inputs, shell.input_transformer_manager.transform_cell)
        undo.callback(tracker.stop)
        for participant in (notebook.settings, worker_cells, offers, ShellState(shell)):
            participants.add(participant)
            undo.callback(participants.remove, participant)
        undo.append(deferred.on_bound, worker_cells.note_loaded)
        if kernel:
            _start_child_group(kernel, undo)
        undo.enter_context(guarding)
        notebook.cells.install()
        undo.callback(notebook.cells.uninstall)
        versions.show_our_notes(shell, undo)
        undo.append(shell.configurables, notebook.settings)
        for transformer in (transformers.move_comments_down, transformers.rewrite_timeout):
            undo.append(shell.input_transformers_cleanup, transformer)
        _register_magics(shell, NbCancelMagics(notebook, worker_cells, offers), undo)
        hooks: list[tuple[str, Callable[..., None]]] = [
            ("pre_run_cell", worker_cells.before_cell),
            ("post_run_cell", worker_cells.after_cell),
            ("post_run_cell", functools.partial(cuda_errors.after_cell, notebook)),
        ]
        for event, hook in hooks:
            shell.events.register(event, hook)
            undo.callback(shell.events.unregister, event, hook)
        atexit.register(self.unload)
        undo.callback(atexit.unregister, self.unload)

        def start(in_cell: bool) -> None:
            if not in_cell and self._notebook is not notebook:  # it has been unloaded since
                return
            link = _supervise(kernel, notebook) if kernel else None
            stops.start(has_supervisor=link is not None)
            listening.callback(stops.stop)
            if kernel:
                _start_router(router)
                listening.callback(router.stop)
                _start_recovery(kernel, link, notebook, stops, router, guarding)
            if notebook.coordinator and not link:
                from . import early_move  # late: a terminal has no use for it

                early_move.try_to_move(notebook.coordinator, shell, in_cell=in_cell)

        if kernel and not hasattr(kernel, "io_loop"):  # loaded by a setting, or in a restart
            IOLoop.current().add_callback(start, False)
        else:
            start(True)
        return notebook


def _stop_listener(kernel: Any) -> StopListener:
    if sys.platform == "win32" and kernel:
        from nbcancel.kernel.windows_stops import WindowsStopListener

        return WindowsStopListener(kernel)
    return StopListener(kernel)


def _start_router(router: ClickRouter) -> None:
    try:
        router.start()
    except Unsupported as error:
        _warn_once(
            f"nbcancel: with this ipykernel the panel's buttons work only between cells "
            f"({error}). Stop and timeouts work as usual."
        )


def _start_views(kernel: Any, notebook: Notebook, router: ClickRouter, undo: Patches) -> None:
    from nbcancel.widgets.resets import ResetTarget
    from nbcancel.widgets.views import Views  # late: ipywidgets is slow, and a terminal has none

    target = ResetTarget(
        notebook.latest_session,
        runtimes.live_runtimes,
        wants_auto_panel=lambda: notebook.settings.auto_panel,
        reset=functools.partial(reset_button.begin, notebook),
    )
    notebook.views = Views(kernel, router, target)
    notebook.cells.around_cell = notebook.views.around_cell
    undo.callback(notebook.views.close)


def _start_child_group(kernel: Any, undo: Patches) -> None:
    do_shutdown = kernel.do_shutdown

    def shut_down(restart: bool) -> Any:
        child_process_group.terminate_all()  # ipykernel ends only the children in its own group
        return do_shutdown(restart)

    child_process_group.start()
    undo.callback(child_process_group.stop)
    undo.replace(kernel, "do_shutdown", shut_down)


def _supervise(kernel: Any, notebook: Notebook) -> Link | None:
    """Start the supervisor, or note what that does not work with."""
    try:
        if not platform.LINUX:
            raise Unsupported("this operating system")
        from nbcancel.recovery import supervision  # late: it imports only on Linux

        return supervision.start(kernel)
    except Unsupported as why:
        debug("there is no supervisor with %s", why)
        notebook.why_no_recovery = str(why)
        return None


def _start_recovery(
    kernel: Any,
    link: Link | None,
    notebook: Notebook,
    stops: StopListener,
    router: ClickRouter,
    undo: Patches,
) -> None:
    # Late: each is slow to import, and a kernel needs only one.
    views, settings = notebook.views, notebook.settings
    assert views is not None
    made: Coordinator
    if link:
        from nbcancel.recovery.supervised import SupervisedCoordinator

        views.draw_with(link.tell)
        made = SupervisedCoordinator(
            kernel, link, stops, lambda: settings.snapshot != "off", lambda: views.shows_line
        )
    else:
        from nbcancel.recovery.unsupervised import UnsupervisedCoordinator

        try:
            made = UnsupervisedCoordinator(kernel, notebook.why_no_recovery, router.stop)
        except Unsupported as why:
            notebook.why_no_recovery = str(why)
            notebook.cells.force_advice = reports.without_recovery(str(why))
            return
    notebook.coordinator = notebook.cells.guard = made
    undo.callback(made.close)


def _register_magics(shell: Any, magics: NbCancelMagics, undo: Patches) -> None:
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
