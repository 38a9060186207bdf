"""The one line under a cell that has run for a second.

Invariant: it is displayed only while its cell runs, and is emptied before that cell's reply, so a
notebook that is saved afterwards holds no widget of ours. One that is saved meanwhile shows the
words of ``supervisor/stand_in.py``.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

from nbcancel._util import call_and_log
from nbcancel.kernel import versions
from nbcancel.steps import Step
from nbcancel.supervisor.output_area import OutputArea

from . import markup
from .canvas import Canvas
from .rows import Row, Rows
from .shown_steps import RunningSteps

# A cell that keeps clearing its output would make the line blink.
_CALM_SECONDS = 2.0


class AutoPanel:
    """That line, for one cell. ``between_prints`` calls on the thread that sends prints."""

    def __init__(self, step: Step, area: OutputArea, between_prints: Callable[..., object]) -> None:
        self.area, self._between_prints = area, between_prints
        self._step = step
        self._rows: Rows | None = None
        self._lock = threading.Lock()
        self._shown_at = 0.0
        self._is_over = False

    def end(self) -> None:
        """Empty the line. Any thread may call this, and it waits for no painting."""
        with self._lock:
            shown_at, self._shown_at, self._is_over = self._shown_at, 0.0, True
        if shown_at:
            self.area.empty()

    def paint(self, canvas: Canvas, running: RunningSteps, unfinished: list[Step]) -> bool:
        """Draw a frame. False once it is over, and its widgets are closed."""
        if self._is_over:
            if self._rows:
                self._rows.close()
            return False
        step, shown = self._step, running.show(self._step)
        awaited = [other for other in unfinished if step in other.lineage() and other.progress]
        doing = step.activity(with_children=False)
        line = markup.compact_step(step, shown, doing, awaited[-1] if awaited else step)
        rows = [Row(line, shown.add_button())]
        if self._rows is None:
            self._rows = Rows(canvas, "nbcancel-auto", rows, canvas.style_sheet())
        self._rows.paint(rows)
        if self._is_due():
            # A front end without widgets shows the text.
            data = {**versions.view_of(self._rows.widget), "text/plain": ""}
            text = self._rows.text.model_id
            self._between_prints(functools.partial(call_and_log, self._show, data, text))
        return True

    def _is_due(self) -> bool:
        was_cleared = self._shown_at < self.area.cleared_at < time.monotonic() - _CALM_SECONDS
        return (not self._shown_at or was_cleared) and self.area.takes_output and not self._is_over

    def _show(self, data: dict[str, Any], text: str) -> None:
        with self._lock:
            if self._is_due():
                self._shown_at = time.monotonic()
                self.area.display(data, text=text)  # which tells the supervisor where to write
