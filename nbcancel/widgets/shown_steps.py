"""What the panels keep about each unfinished step that they show: its button and its pace."""

from __future__ import annotations

import time
from typing import Any

from nbcancel.cancel import PRESS_SECONDS
from nbcancel.steps import Step

from .canvas import Canvas, sendable

_FORCE = "Force stop"
_FIRST_ESTIMATE_SECONDS = 0.9


class ShownStep:
    """One step's button and pace. All panels share them, so they cannot disagree."""

    def __init__(self, canvas: Canvas, step: Step) -> None:
        self.button: Any = None
        self._canvas = canvas
        self._step = step
        self._cancelling_since: float | None = None
        # When it was seen, and the progress then.
        self._first: tuple[float, float, float | None] | None = None
        self._latest = 0.0, 0.0

    def add_button(self) -> Any:
        if self.button is None:
            self.button = self._canvas.button("Cancel", self._on_click, tooltip=self._tooltip())
            if self._step.is_cell:
                self._canvas.on_step_button(self._step.id, self.button.model_id)
        return self.button

    def paint_button(self) -> None:
        if self.button is None or self._step.done():
            return
        self._canvas.change(self.button, tooltip=self._tooltip())  # --name renames a step
        if not self._step.manager.is_cancelled:
            return
        now = time.monotonic()
        self._cancelling_since = self._cancelling_since or now
        # Not at once, or a double click would force. Disabling it would drop the focus.
        if now - self._cancelling_since < 0.8 * PRESS_SECONDS:
            self._canvas.change(self.button, description="Stopping…")
        else:
            self._canvas.change(self.button, description=_FORCE, button_style="danger")

    def seconds_to_go(self, done: float, total: float | None) -> float | None:
        """At the average pace since this loop was first seen."""
        now = time.monotonic()
        if self._first is None or done < self._latest[1] or total != self._first[2]:
            self._first, self._latest = (now, done, total), (now, done)
        if done != self._latest[1]:
            self._latest = now, done
        seconds, items = self._latest[0] - self._first[0], done - self._first[1]
        if not total or done >= total or items <= 0 or seconds < _FIRST_ESTIMATE_SECONDS:
            return None
        each = seconds / items
        return (total - done) * each - min(each, now - self._latest[0])

    def _tooltip(self) -> str:
        return sendable(f"Stop {self._step.label}: {self._step.name[:200]}")

    def _on_click(self) -> None:
        button = self.button  # None if the click has overtaken its making
        self._step.cancel(force=button is not None and button.description == _FORCE)


class RunningSteps:
    """The steps that the current frame shows."""

    def __init__(self, canvas: Canvas) -> None:
        self._canvas = canvas
        self.shown: dict[Step, ShownStep] = {}
        self._wanted: set[Step] = set()

    def show(self, step: Step) -> ShownStep:
        self._wanted.add(step)
        if step not in self.shown:
            self.shown[step] = ShownStep(self._canvas, step)
        return self.shown[step]

    def end_frame(self) -> None:
        """Bring the buttons up to date, and close those that this frame has not shown."""
        wanted, self._wanted = self._wanted, set()
        for step, shown in list(self.shown.items()):
            if step in wanted:
                shown.paint_button()
                continue
            del self.shown[step]
            if shown.button:
                self._canvas.wait_for_turn()
                self._canvas.close(shown.button)
