"""The panels of one kernel, and the thread that paints them.

Invariant: the thread exists only while there is a panel, and sleeps while no step is unfinished.
Nothing that a cell does waits for it, but for making the ``%steps`` panel.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import ipywidgets
from IPython.display import display

from nbcancel import _util
from nbcancel._util import Participant, Patches, Recovery, Stage, clock, participants, spawn
from nbcancel.kernel import versions
from nbcancel.kernel.buttons.clicks import ClickRouter
from nbcancel.kernel.buttons.page_reloads import retried
from nbcancel.kernel.output.output_watch import OutputWatch, area_of
from nbcancel.steps import Step
from nbcancel.supervisor import stand_in
from nbcancel.supervisor.output_area import LINE_SECONDS
from nbcancel.supervisor.protocol import Look

from .auto_panel import AutoPanel
from .canvas import Canvas, style_sheet
from .panel import Panel
from .resets import Notice, ResetTarget
from .shown_steps import RunningSteps
from .user_widgets import UserWidgets

_FRAME_SECONDS = 0.1
_TICK_SECONDS = 0.4
_STOPPING_TICK_SECONDS = 0.1


class Views(Participant):
    """Shows the ``%steps`` panel and the line under a running cell."""

    stage, second_stage = Stage.PLUMBING, Stage.NOTEBOOK
    _panel: Panel | None
    _drawing: threading.Lock

    def __init__(self, kernel: Any, router: ClickRouter, target: ResetTarget) -> None:
        self._kernel = kernel
        self._target = target
        self._canvas = Canvas(router)
        self._patches = Patches()
        self._watch = OutputWatch(kernel, self._patches)
        export = retried(ipywidgets.Widget.get_manager_state)  # a cell may, while a panel is drawn
        self._patches.replace(ipywidgets.Widget, "get_manager_state", staticmethod(export))
        self._auto: AutoPanel | None = None
        self._complaints: set[type] = set()
        self._begin_afresh()
        self._users_widgets = UserWidgets(self._canvas.has, self._patches)
        for participant in (self, self._users_widgets):
            participants.add(participant)

    @contextlib.contextmanager
    def around_cell(self, step: Step) -> Iterator[None]:
        request, timer = self._kernel.get_parent("shell"), None
        # nbclient, and so nbconvert and papermill, say that there is nobody to ask.
        if request.get("content", {}).get("allow_stdin") and self._target.wants_auto_panel():
            area = self._watch.area = area_of(self._kernel, request["header"])
            self._auto = AutoPanel(step, area, self._kernel.iopub_thread.schedule)
            show = functools.partial(self._show_auto_panel, self._auto)
            timer = clock.call_later(LINE_SECONDS, show)
        try:
            yield
        finally:
            if timer:
                timer.cancel()
            self._hide_auto_panel()
            if panel := self._panel:
                panel.kernel_runtimes = self._target.live_runtimes()

    @property
    def shows_line(self) -> bool:
        """Whether the running cell has a line, or will get one."""
        return self._auto is not None

    def draw_with(self, tell_supervisor: Callable[..., None]) -> None:
        """Let the supervisor stand in for the line and its button while the GIL is held."""
        self._canvas.on_step_button = functools.partial(tell_supervisor, "button")
        versions = ipywidgets.HTML._model_module_version.default(), ipywidgets.__protocol_version__
        tell_supervisor("look", Look(style_sheet(), *versions))

    def _hide_auto_panel(self) -> None:
        auto, self._auto, self._watch.area = self._auto, None, None
        if auto:
            auto.end()
            self.refresh()

    def show_panel(self, text: str) -> None:
        """Display the one ``%steps`` panel. A front end without widgets shows the text."""
        view = self._open_panel()
        display(stand_in.FOR_PANEL, raw=True, transient={"display_id": "nbcancel-stand-in"})
        display({**view, "text/plain": text}, raw=True)

    def _open_panel(self, shown_as: str | None = None) -> dict[str, Any]:
        if self._panel is None or not self._canvas.is_intact:
            with self._drawing:
                self._drop_if_broken()
                self._panel = Panel(self._canvas, self._target, self.refresh, shown_as)
                self._panel.kernel_runtimes = self._target.live_runtimes()
            self._start_painter()
        return versions.view_of(self._panel.widget)

    def refresh(self) -> None:
        """Have the panels redrawn soon. Any thread may call this."""
        if self._painter:
            self._stale.set()

    def before_recovery(self, recovery: Recovery) -> None:
        if not recovery.restarts:
            return
        if not recovery.from_snapshot:
            # Draw no more: what is sent from now on may be lost, so the successor tidies up.
            self._canvas.closing.set()
            if self._auto:
                self._auto.end()
        recovery.carried["views"] = self._shown()

    def after_recovery(self, recovery: Recovery) -> None:
        if recovery.stage is Stage.NOTEBOOK:
            self._replace(recovery.report, *recovery.carried["views"])
        elif not recovery.restarts:  # no timer or click may find the snapshot's stale copies
            recovery.carried["views"], self._auto = self._shown(), None
            self._drop_reset()
            self._canvas.forget_all()
            self._begin_afresh()

    def _shown(self) -> tuple[str | None, list[str], Any]:
        """The ids of the panel and of all open widgets, and the header of the cell with a line."""
        panel = self._panel.widget.model_id if self._panel and self._canvas.is_intact else None
        return panel, self._canvas.listed(), self._auto and self._auto.area.header

    def _replace(self, report: str, panel: str | None, widgets: list[str], cell: Any) -> None:
        """Replace what a process that is gone has left in the front end."""
        if cell and widgets:
            area_of(self._kernel, cell).empty()
        if panel:
            self._open_panel(panel)
        if self._panel:
            self._panel.say(Notice(report))
        with self._drawing:
            self._canvas.close_abandoned(widgets)

    def close(self) -> None:
        for participant in (self, self._users_widgets):
            participants.remove(participant)
        self._hide_auto_panel()
        self._drop_reset()
        self._patches.undo()
        self._canvas.closing.set()
        self._stale.set()
        if painter := self._painter:
            painter.join()
        panel, self._panel = self._panel, None
        if panel is None or not self._canvas.is_intact:
            self._canvas.close_all()
            return
        words = self._canvas.html("nbcancel was unloaded, so this panel is closed.")
        panel.widget.children = [words]
        self._canvas.close_all(but=[panel.widget, words, words.layout, words.style])

    def _drop_reset(self) -> None:
        if panel := self._panel:
            panel.drop_reset()

    def _begin_afresh(self) -> None:
        self._panel = None
        self._autos: list[AutoPanel] = []
        self._running = RunningSteps(self._canvas)
        self._painter: threading.Thread | None = None
        self._starting, self._drawing = threading.Lock(), threading.Lock()
        self._stale = threading.Event()

    def _show_auto_panel(self, auto: AutoPanel) -> None:
        if auto is self._auto:
            self._autos.append(auto)
            self._start_painter()

    def _start_painter(self) -> None:
        with self._starting:
            self._stale.set()
            self._painter = self._painter or spawn("panel", self._paint_while_needed)

    def _paint_while_needed(self) -> None:
        # A thread's first message opens a socket. Later, that might be just as a snapshot is made,
        # which would not know of it and never close it.
        self._kernel.iopub_thread.schedule(lambda: None)
        closing, pause = self._canvas.closing, 0.0 if self._panel is None else _FRAME_SECONDS
        # Most cells are over by the end of the pause, and so never need a row of their own.
        while not closing.wait(pause):
            self._stale.clear()
            if closing.is_set():  # and its wake-up has just been cleared
                return
            with self._drawing:
                try:
                    self._paint()
                except Exception as error:  # the log ends up in the user's cell, so once is enough
                    if type(error) not in self._complaints:
                        self._complaints.add(type(error))
                        _util.report_failure("drawing the panel", error)
            with self._starting:
                if not (self._panel or self._autos):
                    self._painter = None
                    return
            stopping = [step.manager.is_cancelled for step in self._running.shown]
            tick = _STOPPING_TICK_SECONDS if any(stopping) else _TICK_SECONDS
            self._stale.wait(tick if stopping else None)
            pause = _FRAME_SECONDS

    def _paint(self) -> None:
        self._drop_if_broken()
        unfinished = self._target.session_to_show().unfinished_steps()
        try:
            for auto in list(self._autos):
                if not auto.paint(self._canvas, self._running, unfinished):
                    self._autos.remove(auto)
            if self._panel:
                self._panel.paint(self._running)
        finally:
            self._running.end_frame()
        if not (self._panel or self._autos):
            self._canvas.close_all()

    def _drop_if_broken(self) -> None:
        if not self._canvas.is_intact:
            for auto in self._autos:
                auto.end()
            self._drop_reset()
            self._canvas.close_all()
            self._panel, self._autos, self._running = None, [], RunningSteps(self._canvas)
