"""The ``%steps`` panel. Every display of it is a view of the same widgets."""

from __future__ import annotations

import collections
import functools
import time
from collections.abc import Callable
from typing import Any

from nbcancel._util import clock
from nbcancel.steps import DeviceStatus, Step

from . import markup
from .canvas import Canvas
from .resets import CONFIRM, Notice, ResetDialog, ResetTarget
from .rows import Row, Rows
from .shown_steps import RunningSteps

_MOST_RUNNING = 10
_MOST_ENDED = 6
_MOST_NEW_BUTTONS = 4
_MEMORY_SAMPLES = 60
_SAMPLE_SECONDS = 1.0
_READING_SECONDS = 5.0
_NO_NOTICE = Notice()
_NOTHING_TO_CANCEL = "Nothing is running, so nothing was cancelled."


class Panel:
    """Its widgets. Any thread may call ``say``; the rest is for whoever has the canvas."""

    def __init__(
        self, canvas: Canvas, target: ResetTarget, refresh: Callable[[], None], shown_as: str | None
    ) -> None:
        #: Noted between cells: asking a framework that is half imported could break it.
        self.kernel_runtimes: list[str] = []
        self._canvas, self._target, self._refresh = canvas, target, refresh
        self._dialog: ResetDialog | None = None
        self.notice = self._shown_notice = _NO_NOTICE
        self._is_new = True
        self._memory: dict[str, collections.deque[int]] = {}
        self._sampled_at = 0.0
        # The first look imports and finds the devices, which must not go on beside a fork.
        self._sample_memory(target.session_to_show().statuses([]))
        self._device_buttons: dict[str, Any] = {}
        cancel_all = canvas.button("Cancel all", self._cancel_all)
        self._reset_all = canvas.button("Reset devices", self._reset)
        title = canvas.html(markup.heading("nbcancel"))
        toolbar = canvas.box([title, cancel_all, self._reset_all], "nbcancel-toolbar")
        self._message = canvas.html()
        self._answers: list[Any] = []
        self._question = canvas.box([self._message], "nbcancel-notice")
        self._steps = Rows(canvas, "nbcancel-steps")
        self._devices = Rows(canvas, "nbcancel-devices")
        self._recent = Rows(canvas, "nbcancel-recent")
        lists = (rows.widget for rows in (self._steps, self._devices, self._recent))
        parts = [canvas.style_sheet(), toolbar, self._question, *lists]
        self.widget = canvas.box(parts, "nbcancel-panel", shown_as=shown_as)

    def say(self, notice: Notice) -> None:
        self.notice = notice
        self._refresh()
        if notice.words and not notice.buttons:
            clock.call_later(_READING_SECONDS, self._refresh)

    def paint(self, running: RunningSteps) -> None:
        session = self._target.session_to_show()
        unfinished, ended = session.latest_steps(_MOST_ENDED)
        self._paint_notice(self._current_notice([*unfinished, *ended]))
        self._steps.paint(self._step_rows(unfinished, running))
        self._paint_devices(session.statuses(self.kernel_runtimes))
        recent = [Row(markup.ended_step(step)) for step in ended]
        self._recent.paint([Row(markup.heading("Recent")), *recent] if recent else [])
        self._is_new = False

    def drop_reset(self) -> None:
        """Give up a reset that asks or waits. For a panel whose buttons are going away."""
        if dialog := self._dialog:
            dialog.drop()

    @property
    def _is_resetting(self) -> bool:
        return self._dialog is not None and self._dialog.is_busy

    def _reset(self, *names: str) -> None:
        if not self._is_resetting:  # or it is a double click: the button is about to be disabled
            self.drop_reset()
            dialog = self._dialog = ResetDialog(self.say)
            dialog.start(functools.partial(self._target.reset, names, dialog))

    def _cancel_all(self) -> None:
        session = self._target.session_to_show()
        if not session.unfinished_steps() and not self._is_resetting:
            self.drop_reset()
            self.say(Notice(_NOTHING_TO_CANCEL))
        session.cancel_all()

    def _step_rows(self, unfinished: list[Step], running: RunningSteps) -> list[Row]:
        first = sorted(unfinished, key=lambda step: (step.is_background, not step.running()))
        shown = first[:_MOST_RUNNING]
        self._add_buttons(shown, running, is_crowded=len(unfinished) > _MOST_NEW_BUTTONS)
        states = collections.Counter(step.state for step in unfinished)
        counts = [f"{n:,} {s}" for s in ("running", "cancelling", "pending") if (n := states[s])]
        rows = [Row(markup.heading("Steps", " · ".join(counts) or "none is running"))]
        for step in sorted(shown, key=lambda step: step.id):
            state, doing = running.show(step), step.activity(with_children=True)
            rows.append(Row(markup.running_step(step, state, doing), state.button))
        if more := len(unfinished) - len(shown):
            words = f"and {more:,} more, which Cancel all stops too"
            rows.append(Row(markup.text(words, "quiet")))
        return rows

    def _add_buttons(self, shown: list[Step], running: RunningSteps, is_crowded: bool) -> None:
        """In a crowd, most steps are gone by the next frame, and are not worth two messages."""
        if self._is_new:
            for step in shown:
                running.show(step).add_button()
            return
        lasting = [running.show(step) for step in shown if step in running.shown or not is_crowded]
        for state in [state for state in lasting if state.button is None][:_MOST_NEW_BUTTONS]:
            self._canvas.wait_for_turn()
            state.add_button()

    def _paint_devices(self, statuses: list[DeviceStatus]) -> None:
        self._sample_memory(statuses)
        before, self._device_buttons = self._device_buttons, {}
        rows = [Row(markup.heading("Devices"))]
        for status in statuses:
            name = status.name
            if name != "kernel" and status.state != "not started":
                button = before.pop(name) if name in before else self._reset_button(name)
                self._device_buttons[name] = button
                self._canvas.change(button, disabled=self._is_resetting)
            line = markup.device(status, self._memory[name])
            rows.append(Row(line, self._device_buttons.get(name)))
        self._devices.paint(rows)
        for button in before.values():
            self._canvas.close(button)

    def _sample_memory(self, statuses: list[DeviceStatus]) -> None:
        now, before, self._memory = time.monotonic(), self._memory, {}
        if is_due := now - self._sampled_at >= _SAMPLE_SECONDS:
            self._sampled_at = now
        for status in statuses:
            history = before.get(status.name) or collections.deque(maxlen=_MEMORY_SAMPLES)
            self._memory[status.name] = history
            if is_due or not history:
                history.append(0)
            history[-1] = status.memory_bytes or 0

    def _reset_button(self, name: str) -> Any:
        reset = functools.partial(self._reset, name)
        return self._canvas.button(f"Reset {name}", reset, tooltip=f"Start {name} afresh")

    def _current_notice(self, steps: list[Step]) -> Notice:
        """A report goes once the user has had time to read it, and has gone on to other work."""
        notice = self.notice
        if not notice.words or (self._dialog and not self._dialog.is_over):
            return notice
        has_gone_on = any(s.is_users_work and s.opened_at > notice.said_at for s in steps)
        was_read = time.monotonic() - notice.said_at >= _READING_SECONDS
        is_enough = any if notice.words == _NOTHING_TO_CANCEL else all
        return _NO_NOTICE if is_enough([has_gone_on, was_read]) else notice

    def _paint_notice(self, notice: Notice) -> None:
        canvas = self._canvas
        canvas.change(self._reset_all, disabled=self._is_resetting)
        if notice is self._shown_notice:
            return
        before = []
        if notice.buttons is not self._shown_notice.buttons:
            before, self._answers = self._answers, []
            for label, action in notice.buttons.items():
                style = "danger" if label == CONFIRM else ""
                self._answers.append(canvas.button(label, action, button_style=style))
        self._shown_notice = notice
        canvas.change(self._message, value=markup.message(notice.words))
        canvas.change(self._question, children=(self._message, *self._answers))
        for button in before:
            canvas.close(button)
        notice.is_painted.set()
