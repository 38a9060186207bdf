"""The ``%steps`` panel. Every display of it is a view of the same widgets.

Only the painter thread changes them, ten times a second at most, and it sleeps while nothing runs.
"""

from __future__ import annotations

import functools
import html
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import comm
import ipywidgets

from ..core import ambient
from ..core.errors import summarize
from ..core.helpers import call_and_log, spawn
from ..core.outlet import Outlet, Stream
from ..core.step import PRESS_SECONDS, Step
from ..kernel.clicks import ClickRouter
from . import tables

if TYPE_CHECKING:
    from ..devices.session import Session

#: Takes the losses that the user has accepted, and what to call if there would be others.
DeepReset = Callable[[str, Callable[[str], None]], None]

_FRAME_SECONDS = 0.1
_TICK_SECONDS = 0.25
_MOST_RUNNING = 20
_MOST_ENDED = 8

_STYLE = """<style>
.nbcancel-panel { max-width: 60em; }
.nbcancel-panel .widget-html, .nbcancel-panel .widget-html-content { min-width: 0; }
.nbcancel-line { display: grid; gap: 0 0.8em; line-height: 2; margin-right: 104px;
  grid-template-columns: 3em minmax(8em, 3fr) 4.5em 6em 6em minmax(6em, 3fr); }
.nbcancel-line span { overflow: hidden; text-overflow: ellipsis; white-space: nowrap; }
.nbcancel-line.heading { font-weight: 600; border-bottom: 1px solid var(--jp-border-color2, #ccc); }
.nbcancel-line.running { margin-right: 0; }
.nbcancel-note { margin: 0 0 0.4em 3.8em; line-height: 1.4; }
.nbcancel-line.ended { color: var(--jp-ui-font-color2, #666); }
.nbcancel-message { white-space: pre-wrap; line-height: 1.4; }
</style>"""


class Panel:
    def __init__(
        self,
        session: Callable[[], Session],
        router: ClickRouter,
        reset_deeply: DeepReset | None,
        shown_as: str | None,
    ) -> None:
        self._reset_deeply = reset_deeply
        self._session = session
        self._router = router
        self._rows: dict[Step, _RunningRow] = {}
        self._message = ""
        self._resetting = False
        # The button that stands beside "Keep" while the panel asks something, and what it does.
        self._offer: tuple[str, Callable[[], object]] | None = None
        self._shown_offer: object = None
        self._closed = threading.Event()
        self._stale = threading.Event()
        self._running = ipywidgets.VBox()
        self._ended = ipywidgets.HTML()
        self._status = ipywidgets.HTML()
        self._cancel_all = self.button("Cancel all", lambda: self._session().cancel_all())
        self._reset = self.button("Reset devices", self._ask_to_reset)
        self._confirm: list[Any] = []
        self._buttons = ipywidgets.HBox([self._cancel_all, self._reset])
        heading = ipywidgets.HTML(_STYLE + tables.as_html(tables.STEP_HEADINGS, "heading"))
        parts = [self._buttons, self._status, heading, self._running, self._ended]
        taken_over = {"comm": _reopen(shown_as)} if shown_as else {}
        self.widget = ipywidgets.VBox(parts, **taken_over).add_class("nbcancel-panel")
        self.widget.send_state()
        self._painter = spawn("panel", self._paint_until_closed)
        self.refresh()

    def refresh(self) -> None:
        """Have the panel redrawn soon. Any thread may call this."""
        self._stale.set()

    def say(self, message: str, offer: tuple[str, Callable[[], object]] | None = None) -> None:
        self._message, self._offer = message, offer
        self.refresh()

    def after_resuming(self) -> None:
        self._closed, self._stale = threading.Event(), threading.Event()
        self._resetting = False
        self._painter = spawn("panel", self._paint_until_closed)
        # The front end shows what the abandoned process last drew.
        for part in (self._running, self._ended, self._status, self._buttons, self._reset):
            part.send_state()
        self.refresh()

    def close(self) -> None:
        self._closed.set()
        self._stale.set()
        self._painter.join()
        parts, self.widget.children = self.widget.children, ()
        for part in parts:
            self.discard(part)
        self.widget.children = [ipywidgets.HTML("nbcancel was unloaded, so this panel is closed.")]

    def button(self, label: str, action: Callable[[], object], **traits: Any) -> Any:
        button = ipywidgets.Button(description=label, **traits)
        button.on_click(lambda _: self._act(action))
        self._router.add(button)
        return button

    def discard(self, widget: Any) -> None:
        self._router.remove(widget)
        for child in getattr(widget, "children", ()):
            self.discard(child)
        for part in (widget, widget.layout, getattr(widget, "style", None)):
            if part is not None:
                part.close()

    def _act(self, action: Callable[[], object]) -> None:
        try:
            action()
        except Exception as error:
            self.say(summarize(error))
        self.refresh()

    def _ask_to_reset(self) -> None:
        if losses := self._session()._reset_losses():
            self.say(
                f"A reset would lose: {', '.join(losses)}.", ("Confirm reset", self._start_reset)
            )
        else:
            self._start_reset()

    def _start_reset(self) -> None:
        if not self._resetting:
            self._resetting = True
            self.say("Resetting…")
            spawn("reset", self._act, self._reset_devices)  # other buttons must work meanwhile

    def _start_deep_reset(self, accepted: str = "") -> None:
        def ask(losses: str) -> None:
            confirm = functools.partial(self._start_deep_reset, losses)
            self.say(f"A deep reset cannot keep: {losses}.", ("Confirm reset", confirm))

        assert self._reset_deeply is not None
        self.say("Moving the variables, once no cell is running…")
        self._router.on_main_thread(self._act, functools.partial(self._reset_deeply, accepted, ask))

    def _reset_devices(self) -> None:
        session, transcript = self._session(), _Transcript()

        def reset_devices() -> Any:
            ambient.live().step._outlet = transcript  # type: ignore[union-attr]
            return session.reset_devices()

        try:
            report = session.run(reset_devices, timeout=0)
            deeper = report.not_reset and self._reset_deeply
            offer = ("Deep reset", self._start_deep_reset) if deeper else None
            self.say(f"{transcript.text}{report}", offer)
        finally:
            self._resetting = False

    def _paint_until_closed(self) -> None:
        while True:
            self._stale.wait(_TICK_SECONDS if self._rows else None)
            # Most cells are over by the end of this pause, and so never need a row of their own.
            if self._closed.wait(_FRAME_SECONDS):
                return
            self._stale.clear()
            call_and_log(self._paint)

    def _paint(self) -> None:
        running, ended = self._session()._latest_steps(_MOST_ENDED)
        self._paint_rows(running[:_MOST_RUNNING])
        lines = [tables.as_html(tables.step_row(step), "ended") for step in ended]
        if len(running) > _MOST_RUNNING:
            lines.insert(0, f"<div>and {len(running) - _MOST_RUNNING} more unfinished steps</div>")
        self._ended.value = "".join(lines)
        message = html.escape(self._message)
        self._status.value = message and f'<div class="nbcancel-message">{message}</div>'
        self._reset.disabled = self._resetting
        self._paint_confirmation()

    def _paint_rows(self, steps: list[Step]) -> None:
        before = self._rows
        self._rows = {s: before.pop(s) if s in before else _RunningRow(self, s) for s in steps}
        for row in self._rows.values():
            row.paint()
        self._running.children = [row.widget for row in self._rows.values()]
        for row in before.values():
            self.discard(row.widget)

    def _paint_confirmation(self) -> None:
        offer = self._offer
        if offer is self._shown_offer:
            return
        before, self._confirm, self._shown_offer = self._confirm, [], offer
        if offer:
            self._confirm = [
                self.button(*offer, button_style="danger"),
                self.button("Keep", lambda: self.say("")),
            ]
        self._buttons.children = [self._cancel_all, self._reset, *self._confirm]
        for button in before:
            self.discard(button)


def _reopen(comm_id: str) -> Any:
    """Our end of a comm that the front end still has open, from an earlier interpreter."""
    reopened = comm.create_comm(target_name="jupyter.widget", comm_id=comm_id, primary=False)
    comm.get_comm_manager().register_comm(reopened)
    # ipywidgets stays silent on a comm that has never sent anything.
    reopened.send({"method": "update", "state": {}, "buffer_paths": []})
    return reopened


class _Transcript(Outlet):
    """A click has no cell, so what a reset prints goes to the panel."""

    text = ""

    def write(self, stream: Stream, text: str) -> None:
        self.text += text


class _RunningRow:
    def __init__(self, panel: Panel, step: Step) -> None:
        self._step = step
        self._cancelling_since: float | None = None
        self._text = ipywidgets.HTML(layout={"flex": "1"})
        layout = {"width": "100px", "flex": "none"}
        self._button = panel.button("Cancel", self._on_click, layout=layout)
        self.widget = ipywidgets.HBox([self._text, self._button])

    def paint(self) -> None:
        line = tables.as_html(tables.step_row(self._step), "running")
        self._text.value = line + tables.notes_as_html(self._step)
        if not self._step.manager.is_cancelled:
            return
        self._cancelling_since = self._cancelling_since or time.monotonic()
        # Not at once, or a double click would force.
        may_force = time.monotonic() - self._cancelling_since > PRESS_SECONDS - _FRAME_SECONDS
        with self._button.hold_sync():
            self._button.description = "Force stop" if may_force else "Stopping…"
            self._button.button_style = "danger" if may_force else ""
            self._button.disabled = not may_force

    def _on_click(self) -> None:
        self._step.cancel(force=self._button.description == "Force stop")
