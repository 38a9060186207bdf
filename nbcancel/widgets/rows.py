"""A list whose rows may each have a button.

All the text is one widget, so a frame is one message however many rows change. A style rule in
that text puts each button beside its row, so a button is never drawn beside another's.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from .canvas import Canvas, id_class


class Row(NamedTuple):
    markup: str
    button: Any = None


class Rows:
    """The widgets of one such list."""

    def __init__(self, canvas: Canvas, kind: str, rows: Iterable[Row] = (), *extra: Any) -> None:
        self._canvas = canvas
        self._kind = kind
        self._extra = extra
        markup, buttons = self._arrange(rows)
        self.text = canvas.html(markup, "nbcancel-text")
        self.widget = canvas.box([*extra, self.text, *buttons], "nbcancel-rows", kind)

    def paint(self, rows: Iterable[Row]) -> None:
        markup, buttons = self._arrange(rows)
        self._canvas.change(self.text, value=markup)
        self._canvas.change(self.widget, children=(*self._extra, self.text, *buttons))

    def close(self) -> None:
        for widget in (self.widget, self.text):
            self._canvas.close(widget)

    def _arrange(self, rows: Iterable[Row]) -> tuple[str, list[Any]]:
        parts, rules, buttons = [], [], []
        for place, (markup, button) in enumerate(rows, 1):
            parts.append(f'<div class="nbcancel-row" style="grid-row:{place}">{markup}</div>')
            if button:
                selector = (
                    f".nbcancel-rows.{self._kind}>.{id_class(button.model_id)}.jupyter-button"
                )
                rules.append(f"{selector}{{display:block;grid-row:{place}}}")
                buttons.append(button)
        return f"<style>{''.join(rules)}</style>{''.join(parts)}", buttons
