"""Loading and unloading. Whatever loading changes is put back by one exit stack."""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from tornado.ioloop import IOLoop

from nbcancel._util import (
    Patches,
    call_and_log,
    on_main_thread,
    parse_duration,
    parse_timeout,
    platform,
)
from nbcancel.adapters import runtimes
from nbcancel.adapters.processes import child_process_group
from nbcancel.devices import reset_hooks
from nbcancel.devices.session import Session
from nbcancel.kernel import hidden
from nbcancel.kernel.cells import CellSteps
from nbcancel.kernel.clicks import ClickRouter
from nbcancel.kernel.insides import Unsupported
from nbcancel.kernel.stops import StopListener
from nbcancel.recovery import reports
from nbcancel.steps import Step
from nbcancel.variables import settings as notebook_settings
from nbcancel.variables import tracker

from . import cell_timeout, leading_comments
from .magics import NbCancelMagics
from .settings import NbCancel
from .worker_cells import WorkerCells

if TYPE_CHECKING:
    from nbcancel.widgets.views import Views


class Extension:
    def __init__(self, shell: InteractiveShell) -> None:
        if not on_main_thread():
            raise UsageError("nbcancel must be loaded in the main shell, not in a subshell")
        self.shell = shell
        self._closed = False
        self.why_no_rescue = "terminal IPython"
        self._kernel: Any = getattr(shell, "kernel", None)
        self._settings = NbCancel(parent=shell)
        self._session: Session | None = None
        self.views: Views | None = None
        self._router = ClickRouter(self._kernel)
        self._stops = StopListener(self._kernel)
        self.cells = CellSteps(shell, self.session, self._stops)
        self.worker_cells = WorkerCells(self)
        with contextlib.ExitStack() as undo:
            self._install(undo)
            self._undo = undo.pop_all()

    def close(self) -> None:
        self._closed = True
        self._undo.close()

    def session(self) -> Session:
        """The notebook's session. Cells must run, so one that the user closed is replaced."""
        if self._session is None or self._session.closed:
            self._session = Session()
            self._session.add_listener(self._on_change)
            self._session.reset_hooks.append(lambda: hidden.release(self.shell))
            self._apply_settings()
        return self._session

    def wants_snapshots(self) -> bool:
        return self._settings.snapshot != "off"

    def wants_auto_panel(self) -> bool:
        return bool(self._settings.auto_panel)

    def session_to_show(self) -> Session:
        return self._session or self.session()

    def live_runtimes(self) -> list[str]:
        return runtimes.live_runtimes()

    def can_reset_deeply(self) -> bool:
        return self.cells.rescuer is not None

    def reset_deeply(self, accepted: str, ask: Callable[[str], None]) -> None:
        from . import deep_reset

        deep_reset.by_button(self, accepted, ask)

    def after_resuming(self) -> None:
        self._router.after_resuming()
        if self.views:
            self.views.after_resuming()

    def after_reconnecting(self) -> None:
        if self.views:
            self.views.after_reconnecting()

    def before_leaving(self) -> None:
        """Local workers end with this interpreter, but a cluster would wait for its lease."""
        if self.views:
            self.views.before_leaving()
        session = self.session()
        for name in list(session.devices_by_name):
            if name not in ("kernel", "cpu") and ":" not in name:
                call_and_log(session.disconnect, name)

    def bring_in_results(self) -> None:
        self.worker_cells.bring_in_results()

    def state_to_carry(self) -> dict[str, Any]:
        names = self._settings.trait_names(config=True)
        own_hooks = [key for key in reset_hooks.registered if isinstance(key, tuple)]
        return {
            "settings": {name: getattr(self._settings, name) for name in names},
            "next_step": next(self.session()._ids),
            "setups": self.worker_cells.setups_to_carry(),
            "hooks": [name for module, name in own_hooks if module == "__main__"],
            "views": self.views and self.views.state_to_carry(),
        }

    def cell_step(self, magic: str) -> Step:
        step = self.cells.current_step
        if step is None:
            raise UsageError(f"{magic} must be in a cell of its own, after %load_ext nbcancel")
        return step

    def _install(self, undo: contextlib.ExitStack) -> None:
        shell = self.shell
        self._stops.start()
        undo.callback(self._stops.stop)
        self._start_click_router()
        undo.callback(self._router.stop)
        if self._kernel:
            self._start_views(undo)
        self.session()
        undo.callback(lambda: self._session.close() if self._session else None)
        history = shell.history_manager
        tracker.start(
            history.input_hist_raw if history else (),
            shell.input_transformer_manager.transform_cell,
        )
        undo.callback(tracker.stop)
        self._settings.observe(lambda change: self._apply_settings())
        if self._kernel:
            self._shelter_children(undo)
            self._start_rescuer(undo)
        self.cells.install()
        undo.callback(self.cells.uninstall)
        _append(undo, shell.configurables, self._settings)
        for transformer in (leading_comments.move_below_the_magic, cell_timeout.rewrite):
            _append(undo, shell.input_transformers_cleanup, transformer)
        self._register_magics(undo)
        for event, hook in (
            ("pre_run_cell", self._before_cell),
            ("post_run_cell", self._after_cell),
        ):
            shell.events.register(event, hook)
            undo.callback(shell.events.unregister, event, hook)
        atexit.register(unload)
        undo.callback(atexit.unregister, unload)

    def _start_views(self, undo: contextlib.ExitStack) -> None:
        from nbcancel.widgets.views import (
            Views,  # ipywidgets is slow to import, and a terminal has none
        )

        self.views = Views(self._kernel, self._router, self)
        self.cells.around_cell = self.views.around_cell
        undo.callback(self.views.close)

    def _shelter_children(self, undo: contextlib.ExitStack) -> None:
        do_shutdown, patches = self._kernel.do_shutdown, Patches()

        def shut_down(restart: bool) -> Any:
            child_process_group.terminate_all()  # ipykernel ends only the children in its own group
            return do_shutdown(restart)

        child_process_group.start()
        undo.callback(child_process_group.stop)
        patches.replace(self._kernel, "do_shutdown", shut_down)
        undo.callback(patches.undo)

    def _start_rescuer(self, undo: contextlib.ExitStack) -> None:
        try:
            if not platform.LINUX:
                raise Unsupported("this operating system")
            from nbcancel.recovery import arrival, rescuer

            self.cells.rescuer = rescuer.Rescuer(self._kernel, self._stops, self._router, self)
        except Unsupported as why:
            self.why_no_rescue = str(why)
            self.cells.force_advice = reports.without_rescue(str(why))
            return
        undo.callback(self.cells.rescuer.close)
        carried, arrival.extension_state = arrival.extension_state, {}
        if carried:
            rescuer.waiter = carried["waiter"]
            self._restore(carried)
            arrival.run_as_step.append(self.cells.run_between_cells)
            arrival.after_unpacking.append(lambda: self._restore_after_variables(carried))

    def _restore(self, carried: dict[str, Any]) -> None:
        for name, value in carried["settings"].items():
            setattr(self._settings, name, value)
        self.session()._ids = itertools.count(carried["next_step"])

    def _restore_after_variables(self, carried: dict[str, Any]) -> None:
        self.worker_cells.restore_setups(carried["setups"])
        for name in carried["hooks"]:
            if callable(hook := self.shell.user_ns.get(name)):
                reset_hooks.on_reset(hook)
        if self.views and carried["views"]:
            self.views.take_over(carried["views"], carried["report"])

    def _start_click_router(self) -> None:
        if self._kernel is None or self._closed:
            return
        if not hasattr(self._kernel, "io_loop"):  # loaded by a setting, before the kernel serves
            IOLoop.current().add_callback(self._start_click_router)
            return
        try:
            self._router.start()
        except Unsupported as error:
            _warn_once(
                f"nbcancel: with this ipykernel the panel's buttons work only between cells "
                f"({error}). Stop and timeouts work as usual."
            )

    def _register_magics(self, undo: contextlib.ExitStack) -> None:
        manager: Any = self.shell.magics_manager
        magics = NbCancelMagics(self)
        for kind, table in magics.magics.items():
            for name, magic in table.items():
                replaced = manager.magics[kind].get(name)
                undo.callback(_restore, manager.magics[kind], name, magic, replaced)
        manager.register(magics)
        undo.callback(manager.registry.pop, type(magics).__name__, None)
        undo.callback(_remove, self.shell.configurables, magics)

    def _apply_settings(self) -> None:
        if session := self._session:
            session.default_timeout = parse_timeout(self._settings.timeout)
            session.grace_periods.grace = parse_duration(self._settings.grace)
            session.grace_periods.shield_limit = parse_duration(self._settings.shield_limit)

    def _on_change(self) -> None:
        if self.cells.rescuer:
            self.cells.rescuer.refresh()
        if self.views:
            self.views.refresh()

    def _before_cell(self, info: Any) -> None:
        tracker.note_cell(info.raw_cell)
        if not self.cells.is_in_statement:  # as when a cell runs another
            self.bring_in_results()

    def _after_cell(self, _: object = None) -> None:
        if self.cells.is_in_statement or not on_main_thread():
            return
        if self.worker_cells.has_results and not self.cells.current_step:
            seconds = self.session().default_timeout
            self.cells.run_between_cells("bring in results", self.bring_in_results, seconds)
        else:
            self.bring_in_results()
        notebook_settings.remember_this_thread()


def _append(undo: contextlib.ExitStack, items: list[Any], item: object) -> None:
    items.append(item)
    undo.callback(_remove, items, item)


def _remove(items: list[Any], item: object) -> None:
    if item in items:
        items.remove(item)


def _restore(table: dict[str, Any], name: str, ours: Callable[..., Any], replaced: object) -> None:
    if table.get(name) is ours:
        del table[name]
        if replaced is not None:
            table[name] = replaced


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


_loaded: Extension | None = None


def load(shell: InteractiveShell) -> None:
    global _loaded
    unload()
    _loaded = Extension(shell)


def unload() -> None:
    global _loaded
    extension, _loaded = _loaded, None
    if extension:
        extension.close()


def loaded_session() -> Session | None:
    return _loaded.session() if _loaded else None
